"""Do the models that infer share a number line, other than the one that holds their answer?"""

import numpy as np
from common import Study, bars, over_seeds
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

from ticircuits import circuits, viz

PRESETS = {
    "iwl": {},
    "regression-linear": {"checkpoints": 0},
    "icl-far": {"records": 10, "checkpoints": 0},
    "icl": {},
}


def distances(run):
    """Between inner pairs alone, since knowing the two ends would make any two models alike."""
    episodes = run.episodes(1536, "inner")
    pairs = np.array(episodes.pairs)

    def means(layer):
        vectors = circuits.site_vectors(run.model, episodes, layer=layer)
        return np.array([vectors[pairs == pair].mean(axis=0) for pair in np.unique(pairs)])

    last, readout = means(-1), run.model.W_U.detach().cpu().numpy()
    without = last - last @ readout @ readout.T / (readout**2).sum()
    places = {"last layer": last, "without the readout": without, "layer before": means(-2)}
    return {place: pdist(vectors) for place, vectors in places.items()}


def analyse(runs):
    found = {name: distances(run) for name, run in zip(PRESETS, runs, strict=True)}
    found["untrained"] = distances(runs[-1].at_step(0))
    task = runs[0].task
    line = pdist([[task.signed_distance(pair)] for pair in sorted(task.select("inner"))])
    results = {}
    for name, places in found.items():
        results[name, "like_a_line"] = {at: spearmanr(places[at], line)[0] for at in places}
        if name != "iwl":
            iwl = found["iwl"]
            results[name, "like_iwl"] = {at: spearmanr(places[at], iwl[at])[0] for at in places}
    return results


study = Study(__file__, __doc__, seeds=10)
by_preset = [study.runs(name, **changes) for name, changes in PRESETS.items()]
table = over_seeds([analyse(runs) for runs in zip(*by_preset, strict=True)])
plot = bars(table, "like_a_line", "Rank correlation of distances")
study.publish(table, viz.panels({"Likeness to a number line, on inner pairs": plot}, letters=""))
