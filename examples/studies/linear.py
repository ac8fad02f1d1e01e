"""Does linear attention give the paper's Figure 5, with no loss spikes and no huge outputs?"""

from pathlib import Path

import numpy as np
import pandas as pd
from common import Study, over_seeds

import ticircuits as tic
from ticircuits import viz

PAPER = pd.read_csv(Path(__file__).parents[1] / "paper_figure5.csv", index_col="pair", comment="#")
CELLS = {"regression-linear": {}, "two-linear": {"n_layers": 2, "orthogonal_items": True}}


def rms_from_paper(margins):
    return np.sqrt(((margins - PAPER.margin) ** 2).mean())


def rms_from_links(margins):
    """How far the 15 far pairs are from the sum of their links, which linear attention obeys."""
    ranks = dict(zip("ABCDEFG", [0, *margins[PAPER.index[:6]].cumsum()], strict=True))
    far = margins[PAPER.index[6:]]
    return np.sqrt(((far - [ranks[low] - ranks[high] for high, low in far.index]) ** 2).mean())


def ridge_from_paper(run):
    """The rival: ridge regression, whose penalty and gain are fitted to the paper's margins."""
    errors = []
    for penalty in np.geomspace(0.01, 3, 16):
        evaluation = tic.evaluate(run, 256, predictor=tic.reference.ridge(penalty))
        margins = evaluation.by_pair(ordered=False).margin
        errors.append(rms_from_paper(margins * (margins @ PAPER.margin) / (margins @ margins)))
    return min(errors)


def analyse(cell, run):
    evaluation, losses = tic.evaluate(run), run.history.loss.dropna()
    margins = evaluation.by_pair(ordered=False).margin
    return {
        (cell, "accuracy"): evaluation.by_group().accuracy,
        (cell, "pair_margin"): margins,
        (cell, "from_paper"): {"each_seed": rms_from_paper(margins)},
        (cell, "largest"): {
            "output": np.abs(evaluation.outputs).max(),
            "contexts_above_10": (np.abs(evaluation.outputs).max(axis=1) > 10).sum(),
            "rise_in_loss": (losses / losses.cummin()).max(),
        },
    }


study = Study(__file__, __doc__, seeds=10)
results, plots = [], {}
for cell, changes in CELLS.items():
    runs = study.runs("regression-linear", cell, checkpoints=0, **changes)
    seeds = [analyse(cell, run) for run in runs]
    means = pd.DataFrame([seed[cell, "pair_margin"] for seed in seeds]).mean()
    worst = pd.DataFrame([seed[cell, "largest"] for seed in seeds]).max()
    results += seeds
    results.append({(cell, "from_paper"): {"mean": rms_from_paper(means)}, (cell, "worst"): worst})
softmax = list(study.runs("regression", records=10, checkpoints=0))
means = pd.DataFrame([tic.evaluate(run).by_pair(ordered=False).margin for run in softmax]).mean()
rivals = {
    ("regression", "from_paper"): {"mean": rms_from_paper(means)},
    ("regression", "from_links"): {"mean": rms_from_links(means)},
    ("paper", "from_links"): {"mean": rms_from_links(PAPER.margin)},
    ("ridge", "from_paper"): {"mean": ridge_from_paper(softmax[0])},
}
table = over_seeds([*results, rivals])

for cell, title in zip(CELLS, ("Three layers", "Two layers, orthogonal items"), strict=True):
    rows = table[table.cell == cell]
    plot = viz.cell_pairs(rows, tic.preset("regression-linear").task.build(), "margin")
    marks = {"mode": "markers", "marker": {"symbol": "x", "color": "black", "size": 5}}
    plots[title] = plot.add_scatter(x=PAPER.index, y=PAPER.margin, name="Geerts et al.", **marks)
study.publish(table, plots, "Linear attention after regression, beside the paper")
