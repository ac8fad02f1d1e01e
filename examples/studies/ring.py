"""Can iwl and icl learn a ring, and does the regression model fail on it?"""

import pandas as pd
from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__)
fresh = study.sweep(["iwl", "icl", "regression"], paradigm="ring")
# Is a ring beyond the copying circuit, or only hard to learn it from? Start from the shipped model.
recipe = {"icl after a line": tic.preset("icl", paradigm="ring", steps=500)}
tuned = study.sweep(recipe, folder="ring_after_line", start="icl")
table = pd.concat([fresh.table, tuned.table])
study.publish(table, viz.figure6(table, fresh.tasks | tuned.tasks, ["ridge"], columns=2))
