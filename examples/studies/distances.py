"""Does icl generalise to longer distances once it is trained on distances up to 2 or 3?"""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__)
recipes = {f"up to {k}": tic.preset("icl", max_distance=k, steps=3000) for k in (2, 3)}
# With the queried pair left out of the context, copying is no longer enough.
recipes["up to 2, query held out"] = tic.preset(
    "icl", max_distance=2, hold_out_query=True, steps=3000
)
result = study.sweep(recipes)
plots = {
    f"Shown {cell}": viz.cell_pairs(rows, result.tasks[cell])
    for cell, rows in result.table.groupby("cell", sort=False)
}
study.publish(result.table, plots, "Training in context on longer distances", columns=3)
