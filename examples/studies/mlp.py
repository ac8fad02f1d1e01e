"""Does an MLP change the icl result?"""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__)
recipes = {
    "attention only": tic.preset("icl"),
    "MLP": tic.preset("icl", mlp=True),
    "MLP,LayerNorm": tic.preset("icl", mlp=True, layer_norm=True),
}
table = study.sweep(recipes).table
study.publish(table, viz.group_plot(table))
