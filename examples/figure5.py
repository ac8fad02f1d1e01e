"""Figure 5: transitive inference after in-context linear regression.

The left column has three layers of linear attention, as in the authors' configuration. The right
has the softmax attention of the paper's text, with five layers in place of two. The crosses are
the margins of the paper's Figure 5B (Geerts et al., 2025), read by eye. Panels E and F test its
claim that the mechanism is distributed, on the head that looks at fewest tokens and on every head.

python examples/figure5.py [RUN_FOLDER ...] [--out figures/figure5.pdf]
"""

import argparse
from pathlib import Path

import pandas as pd

import ticircuits as tic
from ticircuits import circuits, viz

PAPER = pd.read_csv(Path(__file__).with_name("paper_figure5.csv"), index_col="pair", comment="#")


def sharpest_head(attention):
    """The head that gives the largest share of a token's attention to one other token."""
    sizes = attention.abs()
    return (sizes.max(axis=1) / sizes.sum(axis=1)).groupby(["layer", "head"]).mean().idxmax()


def panels_of(run):
    model, evaluation = run.model, tic.evaluate(run)
    adjacent = run.episodes(480, "adjacent", source="context")
    scores = circuits.head_scores(model, adjacent)
    inner = run.episodes(480, "inner")
    intact, ablated = circuits.measure(model, inner), circuits.ablate_each(model, inner)
    layer, head = sharpest_head(circuits.attention(model, adjacent))
    attention = circuits.attention(model, adjacent, heads=[(layer, head)])
    pca = circuits.pca(model, run.episodes(64 * len(run.task.pairs)))
    print(run, evaluation.by_group().round(3), sep="\n")
    print(scores.assign(ablated=ablated.accuracy).round(2))

    is_papers_task = run.task == tic.preset("regression").task.build()
    marks = {"Geerts et al.": PAPER} if is_papers_task else {}
    return {
        **viz.figure5_panels(evaluation.by_pair(ordered=False), run.head_history, pca, marks),
        f"Sharpest attention, L{layer}H{head}": viz.plot(attention),
        f"One head ablated (inner pairs; intact {intact:.2f})": viz.plot(ablated),
    }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("runs", nargs="*", default=["regression-linear", "regression"])
parser.add_argument("--out", type=Path, default=Path("figures/figure5.html"))
options = parser.parse_args()

columns = [
    [(f"{name}: {title}", plot) for title, plot in panels_of(tic.load(name)).items()]
    for name in dict.fromkeys(options.runs)
]
plots = dict(panel for row in zip(*columns, strict=True) for panel in row)
letters = [letter for letter in "BCDEF" for _ in columns]
figure = viz.panels(plots, columns=len(columns), height=225, letters=letters)
size = {} if options.out.suffix == ".html" else {"width": 183}  # two columns of a journal, in mm
print("Wrote", viz.save(figure, options.out, **size))
