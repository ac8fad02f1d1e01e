"""What is the circuit of icl-far, and what does it do with the items between those asked about?"""

import numpy as np
import torch
from common import Study, bars, over_seeds

from ticircuits import circuits, viz

LINKS = ["AB", "BC", "CD", "DE", "EF", "FG"]
# For each pair: its items' neighbours on the inside and on the outside, and the remaining items.
AROUND = {
    "CE": {"inside": "D", "outside": "BF", "remaining": "AG"},
    "BE": {"inside": "CD", "outside": "AF", "remaining": "G"},
    "BF": {"inside": "CE", "outside": "AG", "remaining": "D"},
}
BYPASSED = ("copy", "gather", "ask")  # without "vote" no path reaches the output
ENOUGH, RANDOM_GROUPS = 0.02, 3


def layer(model, number):
    return [(number, head) for head in range(model.cfg.n_heads)]


def margins(model, episodes):
    return circuits.per_episode(model, episodes, circuits.margin)


def heads_that_matter(model, episodes, role):
    """Of layer 0. Resampling one at that role moves the margins by ENOUGH of their mean square."""
    intact = margins(model, episodes)

    def matters(head):
        with circuits.ablate(model, [head], "resample", episodes, role=role):
            change = margins(model, episodes) - intact
        return change.square().mean() > ENOUGH * intact.square().mean()

    return [head for head in layer(model, 0) if matters(head)]


def statements(copiers, gatherers, readers):
    return {
        "copy": [("embed", copiers, "v", "pair"), (copiers, readers, "k", "label")],
        "gather": [
            ("embed", gatherers, "q", "query"),
            ("embed", gatherers, ["k", "v"], "pair"),
            (gatherers, readers, "q", "query"),
        ],
        "ask": [("embed", readers, "q", "query")],
        "vote": [("embed", readers, "v", "label"), (readers, "output", "readout")],
    }


def circuit_of(model, stated, without=None):
    edges = [row for name, rows in stated.items() if name != without for row in rows]
    edges = [row for row in edges if row[0] and row[1]]  # a group may be empty
    return circuits.make_circuit(model, edges)


def check_statements(model, episodes, copiers, gatherers, seed):
    readers, random = layer(model, 1), np.random.default_rng(seed)
    stated = statements(copiers, gatherers, readers)

    def as_many(group):
        return [(0, int(head)) for head in random.permutation(model.cfg.n_heads)[: len(group)]]

    def agreement(stated, without=None):
        table = circuits.run_circuit(
            model, episodes, circuit_of(model, stated, without), "resample"
        )
        return circuits.circuit_agreement(table)

    by_chance = [
        agreement(statements(as_many(copiers), as_many(gatherers), readers))
        for _ in range(RANDOM_GROUPS)
    ]
    rows = {
        "as stated": agreement(stated),
        "random groups": sum(by_chance) / RANDOM_GROUPS,
        **{f"no {name}": agreement(stated, without=name) for name in BYPASSED},
    }
    return {
        ("circuit", "r2"): {name: row.r2 for name, row in rows.items()},
        ("circuit", "accuracy"): {name: row.accuracy for name, row in rows.items()},
        ("circuit", "size"): {"edges": len(circuit_of(model, stated))},
        ("model", "accuracy"): {"inner": rows["as stated"].model_accuracy},
    }


@torch.no_grad()
def lost_by_hiding(model, episodes, gatherers, items):
    """The margin lost if the query gathers strangers in place of those items.

    The context itself is unchanged, so layer 1 still has every true example and label.
    """
    strangers, heads = episodes, [head for _, head in gatherers]
    for item in items:
        strangers = circuits.replace_item(strangers, item)
    gathered = circuits.activations(model, strangers, "z", 0)

    def swap(z):
        z = z.clone()
        z[:, -1, heads] = gathered[:, -1, heads].to(z)
        return z

    outputs = circuits.forward(model, episodes, {("z", 0): swap})[0][:, 0]
    return (margins(model, episodes) - outputs.cpu() * episodes.targets.cpu()).mean().item()


def votes(model, episodes):
    """What each link's labels add to the margin: half of what is lost by flipping them."""
    intact = margins(model, episodes)
    flipped = {link: margins(model, circuits.flip_links(episodes, link)) for link in LINKS}
    return {link: (intact - each).mean().item() / 2 for link, each in flipped.items()}


def analyse(run):
    model, chosen_on = run.model, run.episodes(128, "inner")
    copiers = heads_that_matter(model, chosen_on, "label")
    gatherers = heads_that_matter(model, chosen_on, "query")
    fresh = run.episodes(192, "inner", seed=1)
    found = check_statements(model, fresh, copiers, gatherers, run.config.seed)
    found["model", "heads"] = {
        "copiers": len(copiers),
        "gatherers": len(gatherers),
        "both": len(set(copiers) & set(gatherers)),
    }
    previous = circuits.previous_token_scores(model, fresh).previous_token
    found["model", "previous_token"] = {"copiers": previous[copiers].mean()}

    asking = {pair: run.episodes(64, [pair, pair[::-1]], seed=2) for pair in AROUND}
    for pair, around in AROUND.items():
        for place, items in around.items():
            lost = lost_by_hiding(model, asking[pair], gatherers, items)
            found.setdefault((place, "lost_by_hiding"), {})[pair] = lost

    def record(cell):
        for pair, episodes in asking.items():
            found[cell, f"votes_{pair}"] = votes(model, episodes)
            found.setdefault((cell, "margin"), {})[pair] = margins(model, episodes).mean().item()

    record("intact")
    with circuits.ablate(model, gatherers, "mean", chosen_on, role="query"):
        record("no gathering")
    return found


def diagram(run):
    model, episodes = run.model, run.episodes(128, "inner")
    groups = [heads_that_matter(model, episodes, role) for role in ("label", "query")]
    figure = viz.plot(circuit_of(model, statements(*groups, layer(model, 1))))
    return figure.update_layout(title_text="Copy, gather, ask and vote, in one seed")


if __name__ == "__main__":
    study = Study(__file__, __doc__, seeds=10)
    runs = list(study.runs("icl-far", records=10, checkpoints=0))
    seeds = [analyse(run) for run in runs]
    worst = {"as stated": min(seed["circuit", "r2"]["as stated"] for seed in seeds)}
    table = over_seeds([*seeds, {("circuit", "worst_r2"): worst}])
    words = {"as stated": "all four", "intact": "the model", "no gathering": "without gathering"}
    words |= {place: f"{place} items hidden" for place in AROUND["CE"]}
    plots = {
        "The statements, and their controls": bars(table, "r2", "R² with the model", "", words),
        "Hiding neighbours from the query": bars(
            table, "lost_by_hiding", "Margin lost", "Pair", words
        ),
        "Each link's vote on CE": bars(table, "votes_CE", "Margin", "Link", words),
        "Each link's vote on BF": bars(table, "votes_BF", "Margin", "Link", words),
    }
    study.publish(table, plots, "How a model that was trained on far pairs infers", height=160)
    study.draw(diagram(runs[0]), "far_diagram")
