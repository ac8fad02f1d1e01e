"""Has the five-layer regression model a short account, as a program or as a circuit?"""

import numpy as np
import torch
from common import Study, bars, over_seeds
from linear_program import r2

import ticircuits as tic
from ticircuits import circuits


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


def skipping(model, episodes, numbers, reference):
    """For each layer, r between the changes from silencing it and from skipping its step."""
    said, batch = outputs(model, episodes), episodes.origin.batch
    agreement = {}
    for layer in range(1, model.cfg.n_layers):
        heads = [(layer, head) for head in range(model.cfg.n_heads)]
        with circuits.ablate(model, heads, "mean", reference, role="query"):
            change = outputs(model, episodes) - said
        predicted = program(batch, numbers, skip=layer) - program(batch, numbers)
        agreement[layer] = np.corrcoef(change, predicted)[0, 1]
    return agreement


def matching_head(model, episodes):
    """An induction head looks up a label by what a previous-token head wrote beside it."""
    scores = circuits.head_scores(model, episodes)
    best = scores.induction.idxmax()
    copiers = [head for head in scores.index[scores.previous_token > 0.5] if head[0] < best[0]]
    with circuits.ablate(model, copiers, "mean", episodes):
        without = circuits.induction_scores(model, episodes).induction[best]
    return {"intact": scores.induction[best], "no previous-token heads": without}


def analyse(run):
    model, train, test = run.model, run.episodes(420), run.episodes(840, seed=1)
    numbers = fit(model, train)
    inner = run.episodes(600, "inner", seed=2).by_part()
    circuit = circuits.find_circuit(model, inner, keep=0.9, by="role", method="resample")
    return {
        ("model", "r2"): {
            "program": r2(program(test.origin.batch, numbers), outputs(model, test)),
            "ridge": tic.reference.fit(run).r2["ridge"],
        },
        ("model", "skipping"): skipping(model, test, numbers, train),
        ("model", "induction"): matching_head(model, run.episodes(240, "adjacent")),
        ("model", "circuit"): {
            "edges": len(circuit),
            "of": circuit.n_model_edges,
            "statements": len(circuit.statements),
            "r2": circuit.r2,
        },
    }


if __name__ == "__main__":
    study = Study(__file__, __doc__)
    runs = study.runs("regression", records=10, checkpoints=0)
    table = over_seeds([analyse(run) for run in runs])
    words = {"program": "gradient descent", "ridge": "ridge regression"}
    plots = {
        "Accounts of the model's outputs": bars(table, "r2", "R² with the model", "", words),
        "A layer silenced, and its step skipped": bars(table, "skipping", "Correlation", "Layer"),
    }
    study.publish(table, plots, "Five softmax layers after regression")
