"""Figure 2: learning one hierarchy in the weights. Panel F is ours.

python examples/figure2.py [RUN ...] [--out figure2.png]
"""

from drawing import options, save, set_up, title

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.viz.figures import effect_panels, learning_panels

for name, paths in options(2, __doc__, "iwl"):
    run = tic.load(name)
    evaluation = tic.evaluate(run)
    print(run, evaluation.by_group().round(3), sep="\n")
    pca = circuits.pca(run.model, run.episodes(64 * len(run.task.pairs)))
    plots = {
        "The set-up": set_up(run),
        **learning_panels(run.history, evaluation.by_pair(ordered=False), pca),
        **effect_panels(run.history),
    }
    save(viz.panels(plots, title=title(2, run)), paths)
