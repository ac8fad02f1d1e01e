"""Figure 5: transitive inference after in-context linear regression.

The shipped model has five layers. With the two of the paper's text (the preset
`regression-2layer`), inner pairs stay near chance.

python examples/figure5.py [RUN_FOLDER] [--out figures/figure5.pdf]
"""

import argparse
from pathlib import Path

import ticircuits as tic
from ticircuits import circuits, viz

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", nargs="?", default="regression")
parser.add_argument("--out", type=Path, default=Path("figures/figure5.html"))
options = parser.parse_args()

run = tic.load(options.run)
evaluation = tic.evaluate(run)
pca = circuits.pca(run.model, run.episodes(64 * len(run.task.pairs)))
induction = circuits.induction_scores(run.model, run.episodes(256, "adjacent", source="context"))

print(f"{run.model.cfg.n_layers} layers of {run.model.cfg.n_heads} heads")
print(evaluation.by_group().round(3).to_string())
print(f"Best induction score: {induction.induction.max():.3f}")
figure = viz.figure5(evaluation.by_pair(ordered=False), run.head_history, pca)
size = {} if options.out.suffix == ".html" else {"width": 183}  # two columns of a journal, in mm
print("Wrote", viz.save(figure, options.out, **size))
