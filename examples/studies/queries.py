"""Does icl learn quickly by asking many queries of each context, or by having many targets?"""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__)
recipes = {
    "12 queries,32 contexts": tic.preset("icl"),
    # Equal compute, at a row for each token: 32 x (24 + 12) = 1,152, and 46 x (24 + 1) = 1,150.
    "1 query,46 contexts": tic.preset("icl", queries=1, contexts=46),
    # About as many targets a step as that.
    "12 queries,4 contexts": tic.preset("icl", contexts=4),
}
table = study.sweep(recipes).table
study.publish(table, viz.group_plot(table))
