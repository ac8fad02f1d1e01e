"""Depth under regression, pair by pair, beside gradient descent and ridge regression."""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__)
result = study.sweep("regression", grid={"n_layers": [2, 3, 4, 5, 6]})
plots = {"Accuracy by depth": viz.group_plot(result.table, "n_layers")}
for (cell, depth), rows in result.table.groupby(["cell", "n_layers"]):
    references = ["gd_1", "gd_3", "ridge"]
    plots[f"{depth} layers"] = viz.cell_pairs(rows, result.tasks[cell], "margin", references)
study.publish(result.table, viz.panels(plots))
