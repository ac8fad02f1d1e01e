"""How many far pairs must training ask for before two layers infer in context?"""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__)
result = study.sweep("icl-far", grid={"far_share": ["all", 0.25, 0.05, 0]})
plot = viz.group_plot(result.table[::-1], "far_share")
study.publish(result.table, viz.panels({"Far pairs in training": plot}, letters=""))
