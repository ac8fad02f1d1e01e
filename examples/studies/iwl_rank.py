"""Is an item's rank a causal variable in iwl, and where?"""

from common import Study, bars, over_seeds

from ticircuits import circuits, viz

PLACES = {
    "input": ("resid_pre", 0),
    "after layer 0": ("resid_post", 0),
    "after layer 1": ("resid_post", 1),
}


def analyse(run):
    episodes, found = run.episodes(840), {}
    for variable in ("first", "difference"):
        for place, site in PLACES.items():
            table = circuits.interchange(run.model, episodes, variable, *site)
            for subspace in ("learned", "random", "untrained"):
                for column in ("accuracy", "when_changed", "r"):
                    key = (subspace, f"{variable}_{column}")
                    found.setdefault(key, {})[place] = table.loc[subspace, column]
    probe = circuits.probe(run.model, episodes).iloc[-1]
    return found | {("model", "probe"): probe}


study = Study(__file__, __doc__)
table = over_seeds([analyse(run) for run in study.runs("iwl")])
plots = {
    "Swapping the first item's rank": bars(table, "first_r", "r with the causal model"),
    "Swapping the difference of ranks": bars(table, "difference_r", "r with the causal model"),
}
study.publish(table, viz.panels(plots))
