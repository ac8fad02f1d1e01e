"""Figure 4: the induction circuit.

The left column is a model trained on in-context classification, as in the authors' code. The
right is one trained on hierarchies with labels of +1 and -1, as in the paper's text.

python examples/figure4.py [RUN_FOLDER ...] [--out figures/figure4.pdf]
"""

import argparse
from pathlib import Path

import ticircuits as tic
from ticircuits import circuits, viz


def panels_of(run):
    model, episodes = run.model, run.episodes(480, pairs="adjacent", source="context")
    scores = circuits.head_scores(model, episodes)
    attention = circuits.attention(model, episodes, heads=[scores.previous_token.idxmax()])

    ablated = circuits.ablate_each(model, episodes)
    essential = circuits.essential_set(model, episodes, layer=0)
    kept = circuits.keep_each(model, episodes, beside=essential)
    # The authors' code applies one mask to both layers, so its "head 4" is two heads.
    by_index = circuits.ablate_each_index(model, episodes)

    print(run, scores.assign(ablated=ablated.accuracy, kept=kept.accuracy).round(2), sep="\n")
    print("Essential alone:", circuits.essential_heads(ablated))
    print("Essential together, in the first layer:", essential)
    return viz.figure4_panels(attention, run.head_history, scores, ablated, kept, by_index)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="*", default=["classification", "icl"])
parser.add_argument("--out", type=Path, default=Path("figures/figure4.html"))
options = parser.parse_args()

runs = [tic.load(name) for name in options.runs]
if len({run.name for run in runs}) < len(runs):
    parser.error("Give runs of different regimes, one for each column.")
columns = [
    [(f"{run.name}: {title}", plot) for title, plot in panels_of(run).items()] for run in runs
]
plots = dict(panel for row in zip(*columns, strict=True) for panel in row)
letters = [letter for letter in "ABCDE" for _ in columns]
figure = viz.panels(plots, columns=len(columns), height=225, letters=letters)
size = {} if options.out.suffix == ".html" else {"width": 183}  # two columns of a journal, in mm
print("Wrote", viz.save(figure, options.out, **size))
