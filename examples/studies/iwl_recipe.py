"""How much of iwl's behaviour is set by its scales, initial weights and learning rate?"""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__, seeds=10)
recipes = {
    "iwl preset": tic.preset("iwl"),
    "scales 3": tic.preset("iwl", position_scale=3, label_scale=3),
    "scales 12,small weights": tic.preset(
        "iwl", position_scale=12, label_scale=12, init_scale=0.25, lr=3e-4, steps=500
    ),
}
result = study.sweep(recipes)
margins = result.by_seed.query("model == 'transformer' and measure == 'distance_margin'")
rising = margins.groupby(["cell", "seed"]).value.is_monotonic_increasing
print("Seeds whose margin rises with every step of distance:", rising.groupby("cell").sum())
plots = {
    str(cell): viz.cell_pairs(rows, result.tasks[cell], "margin")
    for cell, rows in result.table.groupby("cell", sort=False)
}
study.publish(result.table, viz.panels(plots, columns=3))
