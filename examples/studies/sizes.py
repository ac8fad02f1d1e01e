"""How do iwl and regression fare with 5, 7 and 9 items?"""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__)
result = study.sweep(["iwl", "regression"], grid={"n_items": [5, 7, 9]})
study.publish(result.table, viz.grid_figure(result.table, "n_items", result.grid_keys))
