"""How do the two layers of icl-far answer CE, and is it a shortcut for seven items?"""

from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits, viz

LINKS = {"AB, FG": ["AB", "FG"], "BC, EF": ["BC", "EF"], "CD, DE": ["CD", "DE"]}


def mechanism(run):
    model, ce = run.model, run.episodes(256, ["CE", "EC"])
    scores = circuits.head_scores(model, run.episodes(240, "adjacent"))
    readers = scores.index[scores[["induction", "mirror"]].max(axis=1) > 0.5]
    gatherers = [head for head in scores.index[scores.previous_token < 0.5] if head[0] == 0]

    def look():
        attention = circuits.attention_by_role(model, ce.by_link(LINKS)).attention.unstack()
        return attention.loc[readers, list(LINKS)].mean()

    def accuracy():
        return (
            tic.evaluate(run, 128).by_pair(ordered=False).accuracy[["CD", "CE", "BD", "BE", "BF"]]
        )

    found = {("intact", "attention"): look(), ("intact", "accuracy"): accuracy()}
    with circuits.ablate(model, gatherers, "mean", run.episodes(420), role="query"):
        found["query gathers<br>nothing", "attention"] = look()
        found["query gathers<br>nothing", "accuracy"] = accuracy()

    # With CD cut, nothing says how C and E compare. Ridge regression still has an opinion.
    for name, episodes in {"whole": ce, "CD cut": circuits.break_link(ce, "CD")}.items():
        ridge = tic.reference.ridge()(episodes.origin.batch)[:, 0] * ce.targets.cpu()
        found.setdefault(("model", "broken"), {})[name] = circuits.measure(model, episodes)
        found.setdefault(("ridge", "broken"), {})[name] = (ridge > 0).float().mean().item()
    return found


def other_sizes(run):
    """Eight items are left out. Adjacent pairs show whether the new length alone is the trouble."""
    folder = study.options.runs / "models/icl-far-sizes" / f"seed_{run.config.seed}"
    settings = {"train_sizes": "5+6+9", "steps": 1600, "lr": 4e-3, "seed": run.config.seed}
    tuned = tic.train("icl-far", start=run, out=folder, **settings)
    found = {}
    for name, each in {"trained on 7": run, "also on 5, 6, 9": tuned}.items():
        for n_items in (5, 6, 7, 8, 9):
            accuracy = (
                tic.evaluate(each, 256, n_items=n_items, extrapolate=True).by_group().accuracy
            )
            for group in ("adjacent", "inner"):
                found.setdefault((name, group), {})[n_items] = accuracy[group]
    return found


study = Study(__file__, __doc__)
table = over_seeds([mechanism(run) | other_sizes(run) for run in study.runs("icl-far")])
plots = {
    "Where the label-reading heads look, for CE": bars(table, "attention", "Attention"),
    "Accuracy by pair": bars(table, "accuracy", "Accuracy"),
    "Inner pairs at other sizes": bars(table, "inner", "Accuracy", "Items"),
    "A broken chain": bars(table, "broken", "Share that say C beats E"),
}
study.publish(table.replace("<br>", " ", regex=True), viz.panels(plots))
