"""Depth under regression, pair by pair, beside k steps of gradient descent."""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__)
result = study.sweep("regression", grid={"n_layers": [2, 3, 4]})
plots = {}
for column in ("accuracy", "margin"):
    for (cell, depth), rows in result.table.groupby(["cell", "n_layers"]):
        references = ["gd_1", "gd_2", "gd_3"]
        plots[f"{depth} layers, {column}"] = viz.cell_pairs(
            rows, result.tasks[cell], column, references
        )
study.publish(result.table, viz.panels(plots, columns=3))
