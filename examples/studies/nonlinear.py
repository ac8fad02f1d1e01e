"""Does non-linear pre-training also give transitive inference?"""

from common import Study

from ticircuits import viz

study = Study(__file__, __doc__)
table = study.sweep(["regression", "nonlinear"]).table
study.publish(table, viz.group_plot(table))
