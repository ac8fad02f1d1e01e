"""Do the -wide presets, at the paper's own width, infer and copy? Pass Omniglot as --items."""

from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits


def analyse(preset, run):
    scores = circuits.head_scores(run.model, run.episodes(120, "adjacent"))
    return {
        (preset, "accuracy"): tic.evaluate(run, 256).by_group().accuracy,
        (preset, "heads"): scores.max(),
    }


study = Study(__file__, __doc__)
presets = ("iwl-wide", "icl-wide")
table = over_seeds([analyse(name, run) for name in presets for run in study.runs(name, records=4)])
words = {"iwl-wide": "in weights", "icl-wide": "in context"}
plots = {"": bars(table, "accuracy", "Accuracy", "Pairs", words)}
study.publish(table, plots, "At the paper's width of 1,088")
