"""How do iwl's effects change through training, and with its recipe? Does PC2 code the second item?

The authors' model has LayerNorm and a low learning rate, and their Figure 2 is of an early step.
"""

from common import Study, lines, over_seeds

import ticircuits as tic
from ticircuits import circuits

LAYER_NORM = {"layer_norm": True, "lr": 1e-4, "contexts": 8, "decay_share": 0, "steps": 600}
SMALL = {"position_scale": 12, "label_scale": 12, "init_scale": 0.25, "lr": 3e-4, "steps": 500}
RECIPES = {
    "preset": {"checkpoints": [0, 12, 18, 24, 30, 60, 120, 300]},
    "LayerNorm": {**LAYER_NORM, "checkpoints": [0, 50, 100, 150, 200, 300, 600]},
    "scales 3": {"position_scale": 3, "label_scale": 3, "checkpoints": [300]},
    "scales 12": {**SMALL, "checkpoints": [500]},
}
EFFECTS = {
    "distance_inner": "distance",
    "terminal": "terminal",
    "memorisation": "memorisation",
    "memorisation_residual": "above the trend",
}


def analyse(cell, run):
    evaluation = tic.evaluate(run, 32)
    pca = circuits.pca(run.model, run.episodes(4 * len(run.task.pairs)))
    # The share of PC2's variance that an item explains. Any seven groups would explain 6/41.
    by_item = {
        slot: pca.PC2.groupby(pca.index.str[place]).transform("mean").var() / pca.PC2.var()
        for place, slot in enumerate(("first_item", "second_item"))
    }
    return {
        (cell, "accuracy"): evaluation.by_group().accuracy[["adjacent", "inner"]],
        (cell, "effect"): evaluation.effects().value[list(EFFECTS)],
        (cell, "pair_margin"): evaluation.by_pair(ordered=False).margin[["AB", "CD", "CE", "AG"]],
        (cell, "pc2"): by_item | {"gap": by_item["second_item"] - by_item["first_item"]},
    }


study = Study(__file__, __doc__, seeds=10)
table = over_seeds(
    [
        analyse(f"{name},{step}", run.at_step(step))
        for name, changes in RECIPES.items()
        for run in study.runs("iwl", f"iwl,{name}", records=1, **changes)
        for step in run.checkpoints
    ]
)
plots = {}
for name, title in {"preset": "Our recipe", "LayerNorm": "With LayerNorm and a low rate"}.items():
    rows = table[table.cell.str.startswith(name)]
    rows = rows.assign(cell=rows.name, name=rows.cell.str.split(",").str[1])
    plots[title] = lines(rows, "effect", EFFECTS, "Effect on the margin", "Training step")
study.publish(table, plots, "The classic effects, while one hierarchy is learned")
