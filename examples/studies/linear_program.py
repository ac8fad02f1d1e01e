"""What algorithm do the weights of two layers of linear attention hold?"""

import torch
from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits

FIRST, SECOND = (0, 0), (1, 0)
# Each step of the program, and the edges of the model that should carry it.
STEPS = {
    "guess": (FIRST, "output", "readout"),
    "shrink": (FIRST, SECOND, ["q", "k"]),
    "subtract": (FIRST, SECOND, "v"),
    "correct": (SECOND, "output", "readout"),
}
FROM_INPUT = [("embed", [FIRST, SECOND], ["q", "k", "v"]), ("embed", "output", "readout")]


def r2(predicted, actual):
    """The share of the mean square that is explained, so that predicting no change scores 0."""
    return (1 - (predicted - actual).square().mean() / actual.square().mean()).item()


@torch.no_grad()
def matrices(model):
    """Each layer's QK and OV circuits, and the readout. A token is [x, label]."""
    qk = model.W_Q[:, 0] @ model.W_K[:, 0].mT / model.cfg.d_head**0.5
    ov = model.W_V[:, 0] @ model.W_O[:, 0]
    return qk.cpu(), ov.cpu(), model.W_U[:, 0].cpu()


def multiple_of_identity(matrix):
    """The nearest to the block from x to x, and the share of that block's square that it holds."""
    block = matrix[:-1, :-1]
    multiple = block.diagonal().mean()
    return multiple.item(), (len(block) * multiple**2 / block.square().sum()).item()


@torch.no_grad()
def read_numbers(model):
    """A number for each step, from the weights alone."""
    qk, ov, readout = matrices(model)
    first, second, moved = (multiple_of_identity(m)[0] for m in (qk[0], qk[1], ov[0]))
    written = ov[0, -1]  # where layer 0 puts its guess
    read = ov[1] @ readout  # what layer 1 reads from each example
    label_scale = model.layout.label_scale
    return {
        "guess": first * label_scale * (written @ readout).item(),
        "shrink": -first * moved,
        "subtract": -first * (written @ read / read[-1]).item(),
        "correct": second * label_scale * read[-1].item(),
    }


def program(batch, guess, shrink, subtract, correct):
    """Two steps of GD++ (von Oswald et al., 2023): descent that also whitens its inputs."""
    x, y = torch.cat([batch.examples, batch.queries], dim=1), batch.labels[..., None]
    n = y.shape[1]

    def pool(x, values):
        """For each token, the mean of the examples' values, each times its likeness to it."""
        return x @ x[:, :n].mT @ values / n

    first = pool(x, y)
    shrunk = x - shrink * pool(x, x[:, :n])
    errors = y - subtract * first[:, :n]
    return (guess * first + correct * pool(shrunk, errors))[:, n, 0]


def with_steps_cut(model, episodes):
    """The model's margins with each step's edges cut in turn."""

    def without(step):
        edges = FROM_INPUT + [row for name, row in STEPS.items() if name != step]
        return torch.tensor(circuits.run_circuit(model, episodes, edges, "zero").circuit.values)

    return {step: without(step) for step in STEPS}


def causal_test(model, episodes, numbers):
    """Does cutting a step's edges change each episode as skipping the step changes the program?"""
    batch, signs = episodes.origin.batch, episodes.targets.cpu()
    intact, whole = (
        circuits.per_episode(model, episodes, circuits.margin),
        program(batch, **numbers),
    )
    predicted = {step: (program(batch, **numbers | {step: 0}) - whole) * signs for step in STEPS}
    found = {}
    for step, margins in with_steps_cut(model, episodes).items():
        fits = {name: r2(change, margins - intact) for name, change in predicted.items()}
        found.setdefault(("that step", "cut_r2"), {})[step] = fits.pop(step)
        found.setdefault(("best other step", "cut_r2"), {})[step] = max(fits.values())
    return found


def analyse(run):
    model, numbers, episodes = run.model, read_numbers(run.model), run.episodes(840)
    said = circuits.per_episode(model, episodes, circuits.output)
    qk, ov, _ = matrices(model)
    blocks = {"QK 0": qk[0], "OV 0": ov[0], "QK 1": qk[1]}
    fitted, inner = tic.reference.fit(run).r2, run.episodes(480, "inner")
    on_inner = circuits.per_episode(model, inner, circuits.output)
    found = {
        ("program", "numbers"): numbers,
        ("model", "identity_share"): {n: multiple_of_identity(m)[1] for n, m in blocks.items()},
        ("model", "r2"): {
            "program": r2(program(episodes.origin.batch, **numbers), said),
            "program, inner pairs": r2(program(inner.origin.batch, **numbers), on_inner),
            **fitted[["ridge", "gd_1", "gd_2"]],
        },
        **causal_test(model, episodes, numbers),
    }
    for pair in ("CD", "CE", "BE", "BF", "AG"):
        asked = run.episodes(128, [pair, pair[::-1]], seed=1)
        batch, signs = asked.origin.batch, asked.targets.cpu()
        margins = {
            "model": circuits.per_episode(model, asked, circuits.margin),
            "program": program(batch, **numbers) * signs,
            "model, no shrink": with_steps_cut(model, asked)["shrink"],
            "program, no shrink": program(batch, **numbers | {"shrink": 0}) * signs,
        }
        for cell, each in margins.items():
            found.setdefault((cell, "margin"), {})[pair] = each.mean().item()
    return found


if __name__ == "__main__":
    study = Study(__file__, __doc__, seeds=10)
    settings = {"n_layers": 2, "orthogonal_items": True, "checkpoints": 0}
    runs = study.runs("regression-linear", "two-linear", **settings)
    table = over_seeds([analyse(run) for run in runs])
    words = {"gd_1": "1 step", "gd_2": "2 steps", "program, inner pairs": "on inner pairs"}
    plots = {
        "The numbers in the weights": bars(table, "numbers", "Value", "Step"),
        "The program and its rivals": bars(table, "r2", "R² with the model", "", words),
        "Cutting one step's edges": bars(table, "cut_r2", "R² of the change", "Step"),
        "With and without shrinking": bars(table, "margin", "Margin", "Pair"),
    }
    study.publish(table, plots, "The program in two linear layers", height=160)
