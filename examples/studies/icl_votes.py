"""Why is icl above chance on terminal pairs, and below it on inner pairs?"""

from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits

GROUPS = ["inner", "one_terminal", "both_terminal"]
LINKS = ["AB", "BC", "CD", "DE", "EF", "FG"]


def votes(batch):
    """The mean label of the examples that have one of the query's items in the same slot."""
    same_slot = (batch.shown[:, None] == batch.asked[:, :, None]).any(dim=3)
    return (same_slot * batch.labels[:, None]).sum(dim=2) / same_slot.sum(dim=2)


def ends(batch):
    """The rival: each end item of the query adds half of its one label, and no other counts."""
    same_slot = batch.shown[:, None] == batch.asked[:, :, None]
    is_end = same_slot.sum(dim=2, keepdim=True) == 1
    return ((same_slot & is_end).sum(dim=3) * batch.labels[:, None]).sum(dim=2) / 2


def by_link(run):
    """What each link's labels add to the margin on AD: half of what is lost by flipping them."""
    asked = run.episodes(256, ["AD", "DA"])
    answerers = {
        "model": lambda episodes: circuits.per_episode(run.model, episodes, circuits.output),
        "votes": lambda episodes: votes(episodes.origin.batch)[:, 0],
        "ends": lambda episodes: ends(episodes.origin.batch)[:, 0],
    }
    found = {}
    for name, answer in answerers.items():
        changes = {link: answer(asked) - answer(circuits.flip_links(asked, link)) for link in LINKS}
        found[name, "on_AD"] = {
            link: (change * asked.targets.cpu()).mean().item() / 2
            for link, change in changes.items()
        }
    return found


def analyse(run):
    model, predictors = run.model, {"model": None, "votes": votes, "ends": ends}
    tables = {name: tic.evaluate(run, predictor=each) for name, each in predictors.items()}
    tables["untrained"] = tic.evaluate(run.at_step(0), 256)
    found = {(name, "margin"): each.by_group().margin[GROUPS] for name, each in tables.items()}
    unshown = {n: e.by_pair(False).query("distance > 1").margin for n, e in tables.items()}
    for name in ("model", "untrained"):
        found[name, "r"] = {rule: unshown[name].corr(unshown[rule]) for rule in ("votes", "ends")}
    found |= by_link(run)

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
table = over_seeds([analyse(run) for run in study.runs("icl", records=10, checkpoints=[0])])
words = {"model": "the model", "votes": "a vote", "ends": "the end items alone"}
plots = {
    "Unshown pairs": bars(table, "margin", "Margin", "", words),
    "What each link adds to the margin on AD": bars(table, "on_AD", "Margin", "Link", words),
}
study.publish(table, plots, "A model that copies, beside two rules")
