"""Depth under regression, pair by pair, beside gradient descent and ridge regression."""

from common import Study, groups

from ticircuits import viz

study = Study(__file__, __doc__)
result = study.sweep("regression", grid={"n_layers": [2, 3, 4, 5, 6]})
plots = {"Accuracy by depth": groups(result.table, "n_layers", "Layers")}
words = {"gd_1": "1 step of descent", "gd_3": "3 steps of descent", "ridge": "ridge regression"}
for (cell, depth), rows in result.table.replace({"model": words}).groupby(["cell", "n_layers"]):
    references = list(words.values())
    plots[f"{depth} layers"] = viz.cell_pairs(rows, result.tasks[cell], "margin", references)
study.publish(result.table, plots, "Softmax layers after regression", height=170)
