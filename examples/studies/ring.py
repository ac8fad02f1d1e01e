"""Can iwl and icl learn a ring, and does the regression model fail on it?"""

import pandas as pd
from common import Study, groups, over_seeds

import ticircuits as tic

study = Study(__file__, __doc__)
fresh = study.sweep(["iwl", "icl"], paradigm="ring")
# Is a ring beyond the copying circuit, or only hard to learn it from? Start from the shipped model.
recipe = {"icl after a line": tic.preset("icl", paradigm="ring", steps=500)}
tuned = study.sweep(recipe, folder="ring_after_line", start="icl")
# A ring of seven is as long as a line of eight, a length that regression is trained on.
rings = [tic.evaluate(run, paradigm="ring") for run in study.runs("regression")]
asked = over_seeds([{("regression", "accuracy"): ring.by_group().accuracy} for ring in rings])
table = pd.concat([fresh.table, tuned.table, asked])
words = {"iwl": "in weights", "icl": "in context", "icl after a line": "in context,after a line"}
study.publish(table, {"": groups(table, words=words)}, "The links of a ring")
