"""How much of iwl's behaviour is set by its scales, initial weights and learning rate?"""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__, seeds=10)
recipes = {"iwl preset": tic.preset("iwl"), "as icl": tic.preset("icl", regime="iwl", steps=500)}
result = study.sweep(recipes)
margins = result.by_seed.query("model == 'transformer' and measure == 'distance_margin'")
rising = margins.groupby(["cell", "seed"]).value.is_monotonic_increasing
print("Seeds whose margin rises with every step of distance:", rising.groupby("cell").sum())
plots = {
    str(cell): viz.cell_pairs(rows, result.tasks[cell], "margin")
    for cell, rows in result.table.groupby("cell", sort=False)
}
study.publish(result.table, viz.panels(plots))
