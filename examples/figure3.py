"""Figure 3: learning in context.

As in the authors' code, panel D is 2 · accuracy - 1, and panel E averages 1,000 episodes a pair,
each with its own two labels. Panel F is ours: there all episodes have the same two.

python examples/figure3.py [RUN ...] [--out figure3.png]
"""

import numpy as np
from drawing import components_plot, options, save, set_up, title

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.viz.figures import learning_panels

for name, paths in options(3, __doc__, "classification"):
    run = tic.load(name)
    evaluation = tic.evaluate(run)
    print(run, evaluation.by_group().round(3), sep="\n")
    pairs, n_pairs = evaluation.by_pair(ordered=False), len(run.task.pairs)
    same_labels = circuits.pca(run.model, run.episodes(64 * n_pairs))
    loss, accuracy, _, ours = learning_panels(run.history, pairs, same_labels).values()
    pairs[["margin", "margin_low", "margin_high"]] = 2 * pairs.filter(like="accuracy") - 1
    parts = [run.episodes(50 * n_pairs, seed=seed) for seed in range(20)]
    vectors = np.mean([circuits.site_vectors(run.model, part) for part in parts], axis=0)
    plots = {
        "The set-up": set_up(run),
        "Training loss": loss,
        "Accuracy through training": accuracy,
        "Output for each pair": viz.pair_plot(pairs).update_yaxes(title="2 · accuracy − 1"),
        "Final residual stream at the query": components_plot(vectors, parts[0]),
        "The same, with one pair of labels": ours,
    }
    save(viz.panels(plots, title=title(3, run)), paths)
