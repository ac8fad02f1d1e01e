"""Figure 5: transitive inference after in-context linear regression.

python examples/figure5.py [RUN_FOLDER]
"""

import sys

import ticircuits as tic
from ticircuits import circuits, viz

run = tic.load(sys.argv[1] if len(sys.argv) > 1 else "regression")
evaluation = tic.evaluate(run)
pca = circuits.pca(run.model, run.episodes(64 * len(run.task.pairs)))
induction = circuits.induction_scores(run.model, run.episodes(256, "adjacent", source="context"))

print(evaluation.by_group().round(3).to_string())
print(f"Best induction score: {induction.induction.max():.3f}")
figure = viz.figure5(evaluation.by_pair(ordered=False), run.head_history, pca)
print("Wrote", viz.save(figure, "figures/figure5.html"))
