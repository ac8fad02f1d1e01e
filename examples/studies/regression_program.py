"""What does each layer of the regression model compute?"""

import numpy as np
import pandas as pd
import torch
from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits, viz


def program(batch, numbers, flip=None, skip=None):
    """Gradient descent, carried out on the query. Each layer has two numbers.

    A layer weighs each example by its likeness to the query, and adds their labels to the answer.
    Then it takes from the query what they explain, so that the next layer works on the rest.
    """
    x, y, query = batch.examples, batch.labels, batch.queries[:, 0]
    unit, answer = x.square().sum(dim=2).mean(), torch.zeros(len(x))
    for layer, (add, take) in enumerate(numbers):
        if layer != skip:
            likeness = torch.einsum("bed,bd->be", x, query) / unit
            answer = answer + add * (likeness * (-y if layer == flip else y)).sum(dim=1)
            query = query - take * torch.einsum("be,bed->bd", likeness, x)
    return answer


def outputs(model, episodes):
    return circuits.per_episode(model, episodes, circuits.output)


@torch.no_grad()
def flipped_for(model, episodes, layer):
    """The outputs when one layer writes to the query what it would if every label were flipped."""
    source = circuits.activations(model, circuits.flip_links(episodes, "adjacent"), "z", layer)
    edit = {("z", layer): lambda z: torch.cat([z[:, :-1], source[:, -1:].to(z)], dim=1)}
    return circuits.forward(model, episodes, edit)[0][:, 0].cpu()


def fit(model, episodes):
    """The outputs alone cannot tell which layer does what, so the flipped ones count a little."""
    layers, batch, said = range(model.cfg.n_layers), episodes.origin.batch, outputs(model, episodes)
    flipped = [flipped_for(model, episodes, layer) for layer in layers]
    numbers = torch.full((len(layers), 2), 0.15, requires_grad=True)
    optimiser = torch.optim.Adam([numbers], 0.05)
    for _ in range(300):
        errors = [(program(batch, numbers, flip=n) - flipped[n]).square().mean() for n in layers]
        optimiser.zero_grad()
        ((program(batch, numbers) - said).square().mean() + 0.1 * sum(errors)).backward()
        torch.nn.utils.clip_grad_norm_([numbers], 1)
        optimiser.step()
    return numbers.detach()


def r2(predicted, actual):
    return (1 - (predicted - actual).square().mean() / actual.var()).item()


def analyse(run):
    model, train, test = run.model, run.episodes(420), run.episodes(840, seed=1)
    numbers, said, batch = fit(model, train), outputs(model, test), test.origin.batch
    predicted, later = program(batch, numbers), range(1, model.cfg.n_layers)
    untrained = run.at_step(0).model
    control = program(batch, fit(untrained, train))
    found = {
        ("model", "r2"): {"program": r2(predicted, said)},
        ("untrained", "r2"): {"program": r2(control, outputs(untrained, test))},
        ("add", "numbers"): dict(enumerate(numbers[:, 0].tolist())),
        ("take", "numbers"): dict(enumerate(numbers[:-1, 1].tolist())),
    }

    def agreement(change, **intervention):
        return np.corrcoef(change - said, program(batch, numbers, **intervention) - predicted)[0, 1]

    # On new episodes, does an intervention change the model as it changes the program?
    for layer in later:
        flipped = flipped_for(model, test, layer)
        heads = [(layer, head) for head in range(model.cfg.n_heads)]
        with circuits.ablate(model, heads, "mean", train, role="query"):
            silenced = outputs(model, test)
        results = {
            "labels flipped": agreement(flipped, flip=layer),
            "another step's": np.mean([agreement(flipped, flip=n) for n in later if n != layer]),
            "step skipped": agreement(silenced, skip=layer),
        }
        for name, r in results.items():
            found.setdefault((name, "intervention"), {})[layer] = r

    by_layer = tic.reference.by_layer(run)
    for learner in ("gd_1", "gd_2", "gd_4", "online", "newton_4", "newton_12", "ridge"):
        found[learner, "lens_r2"] = by_layer.r2.xs(learner, level="learner").clip(lower=0)
    found["model", "lens_inner"] = dict(enumerate(by_layer.attrs["inner"]))

    # Where does the news of a link's labels travel, on its way to the answer for CE?
    ce = run.episodes(128, ["CE", "EC"])
    sets = {"AB, FG": ["AB", "FG"], "BC, EF": ["BC", "EF"], "CD, DE": ["CD", "DE"]}
    signs = ce.targets.cpu()
    for name, links in sets.items():
        flipped = circuits.flip_links(ce, *links)
        mine = program(ce.origin.batch, numbers) - program(flipped.origin.batch, numbers)
        found.setdefault(("program", "link_effect"), {})[name] = (mine * signs).mean().item()
        change = (outputs(model, ce) - outputs(model, flipped)) * signs
        found.setdefault(("model", "link_effect"), {})[name] = change.mean().item()
        paths = circuits.patch(model, ce, flipped, "z", "role").effect.xs("query", level="role")
        found[name, "into_query"] = paths.groupby("layer").sum()

    # An induction head looks up a label by what a previous-token head wrote beside it.
    shown = run.episodes(240, "adjacent")
    scores = circuits.head_scores(model, shown)
    best = scores.induction.idxmax()
    copiers = [head for head in scores.index[scores.previous_token > 0.5] if head[0] < best[0]]
    roles = circuits.attention_by_role(model, shown.by_item()).per_token[best]
    found["model", "matching_head"] = {
        "induction": scores.induction[best],
        "to the matching label": roles["matching_label"],
        "to a half-matching label": roles[["first_left_label", "second_right_label"]].mean(),
        "to another token": roles["other"],
    }
    with circuits.ablate(model, copiers, "mean", shown):
        without = circuits.induction_scores(model, shown).induction[best]
    found["model", "matching_head"]["induction without previous-token heads"] = without
    return found


study = Study(__file__, __doc__)
table = over_seeds([analyse(run) for run in study.runs("regression")])
lens = table[table.measure == "lens_r2"].pivot_table("value", "name", "cell", sort=False)
plots = {
    "Each layer's running answer": viz.plot(
        pd.DataFrame(lens).rename_axis(index="step")
    ).update_layout(xaxis_title="Layer", yaxis_title="R² of the learner"),
    "One intervention, on the model and on the program": bars(
        table, "intervention", "r of the changes", "Layer"
    ),
    "What each link adds to CE": bars(table, "link_effect", "Margin lost when it is flipped"),
    "Which layer brings it to the query": bars(table, "into_query", "Margin", "Layer"),
}
study.publish(table, viz.panels(plots))
