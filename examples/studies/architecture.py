"""Which part of the architecture lets a model infer, after regression and after icl training?

Each cell makes one change to two layers of linear attention, with joined tokens and a mask that
shows the whole context. The items are orthogonal, so that a model that cannot order C and E has a
margin of 0 there. Alternating tokens learn nothing in so few steps, so they are also tried with a
head that is clamped to join each label to its pair.
"""

import numpy as np
from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits

# A short recipe with two heads, under which softmax attention learns too.
BASE = {
    "orthogonal_items": True,
    "n_layers": 2,
    "n_heads": 2,
    "d_head": 25,
    "label_scale": 1,
    "contexts": 32,
    "steps": 1500,
    "init_scale": 0.3,
    "lr": 6e-3,
    "warmup_steps": 50,
    "records": 5,
    "checkpoints": 0,
}
ALTERNATING = {"layout": "alternating", "n_positions": 25}
CLAMPED = {**ALTERNATING, "hooks": [circuits.clamp_to_previous_token(0, 0)]}
CHANGES = {
    "1 layer": {"n_layers": 1},
    "2 layers": {},
    "3 layers": {"n_layers": 3},
    "4 layers": {"n_layers": 4},
    "causal": {"mask": "causal"},
    "softmax": {"attention": "softmax"},
    "alternating": ALTERNATING,
    "clamped": CLAMPED,
    "all three": {**CLAMPED, "mask": "causal", "attention": "softmax"},
}
RANKS = {f"rank {rank}": {"x_rank": rank} for rank in (4, 24)}


def analyse(cell, run):
    evaluation = tic.evaluate(run, 256)
    pairs = evaluation.by_pair(ordered=False)
    links = pairs.margin[["AB", "BC", "CD", "DE", "EF", "FG"]].to_numpy()
    far = pairs.query("distance > 1").margin
    sums = [links["ABCDEFG".index(high) : "ABCDEFG".index(low)].sum() for high, low in far.index]
    return {
        (cell, "accuracy"): evaluation.by_group().accuracy,
        (cell, "pair_accuracy"): pairs.accuracy[["BF", "CE"]],
        (cell, "pair_margin"): pairs.margin[["CD", "BF", "CE", "AG"]],
        (cell, "sum_of_links"): {"rms_error": np.sqrt(((far - sums) ** 2).mean())},
        (cell, "learning"): {"final_loss": run.history.loss.iloc[-1]},
    }


study = Study(__file__, __doc__, seeds=10)
results = []
for regime, cells in {"regression": CHANGES | RANKS, "icl": CHANGES}.items():
    for name, changes in cells.items():
        cell = f"{regime},{name}"
        runs = study.runs("regression-linear", cell, regime=regime, **BASE | changes)
        results += [analyse(cell, run) for run in runs]
table = over_seeds(results)

WORDS = {
    "regression": "after regression",
    "icl": "after training on shown pairs",
    "causal": "causal mask",
    "all three": "paper's text",
}
plots = {}
for pair in ("BF", "CE"):
    rows = table[table.name == pair].copy()
    rows[["cell", "name"]] = rows.cell.str.split(",", expand=True)
    plots[f"On the pair {pair}"] = bars(rows, "pair_accuracy", "Accuracy", words=WORDS)
study.publish(table, plots, "One change at a time to two linear layers")
