"""Is transitive inference due to the pre-training, or to the architecture?"""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__)
recipes = {
    "icl,2 softmax": tic.preset("icl"),
    # The regression preset's very model and optimiser, so that only the data differ.
    "icl,5 softmax": tic.preset("regression", regime="icl"),
    "icl,4 linear": tic.preset("regression-linear", regime="icl"),
    "regression,2 softmax": tic.preset("regression-2layer"),
    "regression,5 softmax": tic.preset("regression"),
    "regression,4 linear": tic.preset("regression-linear"),
}
table = study.sweep(recipes).table
study.publish(table, viz.panels({"Training and architecture": viz.group_plot(table)}, letters=""))
