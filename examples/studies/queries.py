"""One query a context against twelve, at equal compute."""

from common import Study

import ticircuits as tic
from ticircuits import viz

# A step computes one row for each token: 32 x (24 + 12) = 1,152, and 46 x (24 + 1) = 1,150.
study = Study(__file__, __doc__)
recipes = {
    "12 queries,32 contexts": tic.preset("icl"),
    "1 query,46 contexts": tic.preset("icl", queries=1, contexts=46),
}
table = study.sweep(recipes).table
study.publish(table, viz.group_plot(table))
