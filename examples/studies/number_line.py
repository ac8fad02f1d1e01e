"""Do iwl, regression and icl-far share a number line that icl lacks?"""

from common import Study, bars, over_seeds

from ticircuits import circuits, viz

PRESETS = ["iwl", "regression", "icl-far", "icl"]


def analyse(runs):
    models = dict(zip(PRESETS, runs, strict=True)) | {"untrained": runs[1].at_step(0)}
    found = {}
    for name, run in models.items():
        line = circuits.item_ranks(run.model, run.episodes(2688))
        found[name, "line"] = line.attrs
        if name != "untrained":  # it has no ends to scale a line by
            found[name, "position"] = line.position
    # On inner pairs alone, since knowing the two ends would make any two models alike.
    inner = {name: (run.model, run.episodes(1536, "inner")) for name, run in models.items()}
    likeness = circuits.similarity(inner)
    last = {name: run.model.cfg.n_layers - 1 for name, run in models.items()}
    for name in list(models)[1:]:
        found[name, "like_iwl"] = likeness.loc["iwl", last["iwl"], name, last[name]]
    return found


study = Study(__file__, __doc__)
table = over_seeds([analyse(runs) for runs in zip(*map(study.runs, PRESETS), strict=True)])
plots = {
    "Where the last layer puts each item": bars(table, "position", "Position", "Item"),
    "Likeness to iwl, on inner pairs": bars(table, "like_iwl", "Similarity"),
}
study.publish(table, viz.panels(plots))
