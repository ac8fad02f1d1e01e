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
table = over_seeds(results)

for cell, rows in table.groupby("cell", sort=False):
    plot = viz.cell_pairs(rows, tic.preset("regression-linear").task.build(), "margin")
    marks = {"mode": "markers", "marker": {"symbol": "x", "color": "black", "size": 6}}
    plots[cell] = plot.add_scatter(x=PAPER.index, y=PAPER.margin, name="Geerts et al.", **marks)
study.publish(table, viz.panels(plots))
