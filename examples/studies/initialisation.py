"""How much of iwl's behaviour is set by the size of its initial weights? The paper's is 1."""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__, seeds=10)
result = study.sweep("iwl", grid={"init_scale": [0.25, 1]})
plots = {
    str(cell): viz.cell_pairs(rows, result.tasks[cell], "margin")
    for cell, rows in result.table.groupby("cell")
}
study.publish(result.table, viz.panels(plots))
