"""Can iwl and icl learn a ring, and does the regression model fail on it?"""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__)
result = study.sweep(["iwl", "icl", "regression"], paradigm="ring")
study.publish(result.table, viz.figure6(result.table, result.tasks, ["ridge"], columns=3))
