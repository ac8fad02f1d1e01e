"""Do the size of the positions and their random offset decide whether one head is essential?"""

import numpy as np
from common import Study, bars
from sklearn.decomposition import PCA

import ticircuits as tic
from ticircuits import circuits, viz


def pc1_with_mixed_labels(run):
    """`circuits.pca` gives every episode the same two labels. Here each keeps its own."""
    episodes = run.episodes(64 * len(run.task.pairs))
    vectors, pairs = circuits.site_vectors(run.model, episodes), np.array(episodes.pairs)
    means = [vectors[pairs == pair].mean(axis=0) for pair in np.unique(pairs)]
    return {"pc1_mixed_labels": PCA(1).fit(means).explained_variance_ratio_[0]}


study = Study(__file__, __doc__, seeds=10)
recipes = {
    "preset": tic.preset("classification", records=5),
    "scale 1": tic.preset("classification", position_scale=1),
    "scale 1,no offset": tic.preset("classification", position_scale=1, random_offset=False),
}
result = study.sweep(recipes, measure=pc1_with_mixed_labels, checkpoints=0)
print(result.select("ablation").round(2).T)
worst = result.by_seed.query("name == 'worst_first_layer'")
seeds = worst.assign(name=worst.seed).drop(columns="seed")
words = {"preset": "our recipe", "scale 1": "larger positions"}
words["scale 1,no offset"] = "larger, with no offset"
plots = {"Without the one that costs most": bars(seeds, "ablation", "Accuracy", "Seed", words)}
title = "Is one head of the first layer essential?"
study.draw(viz.panels(plots, letters="", title=title), study.name)
study.store(result.table)
