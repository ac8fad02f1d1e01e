"""How many far pairs must training ask for before two layers infer in context?"""

from common import Study, groups

study = Study(__file__, __doc__)
result = study.sweep("icl-far", grid={"far_share": ["all", 0.25, 0.05, 0]})
plots = {"": groups(result.table[::-1], "far_share", "Share of queries that are far pairs")}
study.publish(result.table, plots, "Far pairs in training")
