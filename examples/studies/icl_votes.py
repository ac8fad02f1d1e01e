"""Why is icl above chance on terminal pairs, and below it on inner pairs?"""

import numpy as np
from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits, viz

GROUPS = ["inner", "one_terminal", "both_terminal"]


def votes(batch):
    """The mean label of the examples that have one of the query's items in the same slot."""
    same_slot = (batch.shown[:, None] == batch.asked[:, :, None]).any(dim=3)
    return (same_slot * batch.labels[:, None]).sum(dim=2) / same_slot.sum(dim=2)


def analyse(run):
    model, tables = (
        run.model,
        {"model": tic.evaluate(run), "votes": tic.evaluate(run, predictor=votes)},
    )
    tables["untrained"] = tic.evaluate(run.at_step(0), 256)
    found = {(name, "margin"): each.by_group().margin[GROUPS] for name, each in tables.items()}
    unshown = {n: e.by_pair(False).query("distance > 1").margin for n, e in tables.items()}
    for name in ("model", "untrained"):
        found[name, "r_with_votes"] = {"pairs": np.corrcoef(unshown[name], unshown["votes"])[0, 1]}

    # Every item here is new to the model, so what it knows of the ends it reads in the context.
    terminal = run.episodes(480, "one_terminal")
    scores = circuits.head_scores(model, run.episodes(240, "adjacent"))
    copying = scores.index[scores[["induction", "mirror"]].max(axis=1) > 0.2]
    found["intact", "terminal"] = {"accuracy": circuits.measure(model, terminal)}
    with circuits.ablate(model, copying, "mean", terminal):
        found["no copying heads", "terminal"] = {"accuracy": circuits.measure(model, terminal)}

    found["intact", "accuracy"] = tables["model"].by_group().accuracy[["adjacent", "inner"]]
    first_layer = [(0, head) for head in range(model.cfg.n_heads)]
    with circuits.ablate(model, first_layer, "mean", run.episodes(420), role="query"):
        accuracy = tic.evaluate(run).by_group().accuracy
    found["query gathers nothing", "accuracy"] = accuracy[["adjacent", "inner"]]
    return found


study = Study(__file__, __doc__, seeds=10)
table = over_seeds([analyse(run) for run in study.runs("icl")])
inner = table[table.name == "inner"].replace("query gathers nothing", "query gathers<br>nothing")
inner[["value", "low", "high"]] -= 0.5
plots = {
    "A vote among half-matching examples": bars(table, "margin", "Margin"),
    "Inner pairs": bars(inner, "accuracy", "Accuracy, minus chance"),
}
study.publish(table, viz.panels(plots))
