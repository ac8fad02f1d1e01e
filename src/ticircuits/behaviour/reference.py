"""Simple learners that answer from the context, to set beside a transformer.

Each is a predictor: `evaluate(run, predictor=ridge(0.1))` asks it the same questions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from scipy.optimize import minimize
from torch import Tensor

from ticircuits.behaviour.evaluation import Evaluation, Predictor, evaluate, shown_source
from ticircuits.errors import InputError, require_choice
from ticircuits.model import choose_forward, predict
from ticircuits.run import Run
from ticircuits.runtime import generator
from ticircuits.tasks import SAMPLERS, AnyBatch, PairBatch, draw_batch

Answers = Float[Tensor, "context query"]
_FIT_CONTEXTS = 128


def _linear_kernels(batch: AnyBatch) -> tuple[Tensor, Tensor]:
    """Examples and queries against the examples, in units of an example's squared length."""
    examples = batch.examples.double()
    scaled = examples.mT / examples.square().sum(dim=2).mean(dim=1)[:, None, None]
    return examples @ scaled, batch.queries.double() @ scaled


def _kernel_ridge(among: Tensor, across: Tensor, labels: Tensor, penalty: float) -> Answers:
    identity = torch.eye(among.shape[1], dtype=among.dtype, device=among.device)
    return (across @ torch.linalg.solve(among + penalty * identity, labels.double()[..., None]))[
        ..., 0
    ]


def _exact_zeros(answers: Answers) -> Answers:
    """A learner that cannot tell should score a half, not the sign of its rounding error."""
    return answers.masked_fill(answers.abs() < 1e-12, 0)


def gradient_descent(steps: int, step_size: float = 0.3) -> Callable[[AnyBatch], Answers]:
    """A linear map from 0, by w += step_size · Σ (y - w·x) x / mean |x|²."""
    if steps < 1:
        raise InputError(f"Gradient descent needs at least 1 step, got {steps}.")

    def predictor(batch: AnyBatch) -> Answers:
        among, across = _linear_kernels(batch)
        labels = batch.labels.double()[..., None]
        weights = torch.zeros_like(labels)
        for _ in range(steps):
            weights = weights + step_size * (labels - among @ weights)
        return _exact_zeros((across @ weights)[..., 0])

    return predictor


def ridge(penalty: float = 0.1) -> Callable[[AnyBatch], Answers]:
    """Ridge regression, with the penalty in units of an example's mean squared length."""
    if penalty <= 0:
        raise InputError(f"The penalty must be above 0, got {penalty}.")
    return lambda batch: _exact_zeros(_kernel_ridge(*_linear_kernels(batch), batch.labels, penalty))


def kernel_model(conjunctivity: float = 0.3, c: float = 5.0) -> Predictor:
    """Lippl et al. (2024): kernel 1, (1 - conjunctivity) / 2 or 0 by slots shared; ridge 1/c."""
    if not (0 <= conjunctivity <= 1 and c > 0):
        raise InputError("The kernel model needs a conjunctivity from 0 to 1, and c above 0.")

    def similarity(pairs: Int[Tensor, "context pair 2"], shown: Tensor) -> Tensor:
        shared = (pairs[:, :, None] == shown[:, None]).sum(dim=3)
        return shared.new_tensor([0, (1 - conjunctivity) / 2, 1], dtype=torch.float64)[shared]

    def predictor(batch: PairBatch) -> Answers:
        kernels = (similarity(pairs, batch.shown) for pairs in (batch.shown, batch.asked))
        return _exact_zeros(_kernel_ridge(next(kernels), next(kernels), batch.labels, 1 / c))

    return predictor


@dataclass(frozen=True)
class _Family:
    build: Callable[..., Predictor]
    bounds: dict[str, tuple[float, float]]  # searched on a log scale


_FAMILIES = {
    **{
        f"gd_{steps}": _Family(partial(gradient_descent, steps), {"step_size": (0.01, 1.0)})
        for steps in (1, 2, 3, 4)
    },
    "ridge": _Family(ridge, {"penalty": (1e-3, 1e2)}),
    "kernel": _Family(kernel_model, {"conjunctivity": (1e-3, 0.999), "c": (1e-2, 1e3)}),
}
NAMES = tuple(_FAMILIES)


def _fit_family(family: _Family, batch: AnyBatch, outputs: Tensor) -> dict[str, float]:
    """Least squares on the first half of the contexts, and R² on the second."""
    half = len(batch) // 2

    def parameters(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(family.bounds, np.exp(logs).tolist(), strict=True))

    def errors(logs: np.ndarray, rows: slice) -> tuple[float, float]:
        answers = family.build(**parameters(logs))(batch)  # type: ignore[arg-type]
        gain = (answers * outputs)[:half].sum() / (answers[:half].square().sum() + 1e-300)
        gain = gain.clamp(min=1e-6)  # a negative gain would reverse the learner's own answers
        return float((gain * answers - outputs)[rows].square().mean()), float(gain)

    bounds = np.log(list(family.bounds.values()))
    best = minimize(lambda logs: errors(logs, slice(half))[0], bounds.mean(axis=1), bounds=bounds).x
    error, gain = errors(best, slice(half, None))
    r2 = 1 - error / (float(outputs[half:].var(correction=0)) + 1e-300)
    return {"r2": r2, "gain": gain, **parameters(best)}


@torch.no_grad()
def fit(run: Run, on: str = "hierarchy", seed: int = 0) -> pd.DataFrame:
    """Fit each reference model, and a gain, to the run's outputs. `r2` is on held-out contexts.

    `on` is "hierarchy" (every pair of the task) or "regression" (linear regression problems).
    """
    require_choice("value of on", on, ("hierarchy", "regression"))
    if on == "regression" and run.config.rules.has_classes:
        raise InputError("A model with classes has no output for a regression problem.")
    world, random = run.world(hold_out_query=False), generator(seed, "reference")
    batch: AnyBatch
    if on == "regression":
        batch, families = draw_batch(SAMPLERS[on], world, _FIT_CONTEXTS, random), NAMES[:-1]
    else:
        pairs = world.pair_tensor(world.task.pairs)
        pairs = pairs[:: 1 + len(pairs) // 100].expand(_FIT_CONTEXTS, -1, -1)  # bounds the memory
        batch, families = world.pose(pairs, random, shown_source(run)), NAMES
    asked = batch
    if on == "hierarchy" and run.source == "weights":
        asked = world.pose(pairs, random, "weights")
    answer = partial(predict, run.model, forward=choose_forward(run.model, asked))
    outputs = torch.cat([answer(asked[at : at + 8]) for at in range(0, len(asked), 8)])
    rows = {name: _fit_family(_FAMILIES[name], batch, outputs.cpu().double()) for name in families}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")


def compare(
    run: Run, fits: pd.DataFrame | None = None, contexts: int = 1024
) -> dict[str, Evaluation]:
    """The run as "transformer", and each fitted reference model, on the same episodes."""
    evaluations = {"transformer": evaluate(run, contexts)}
    for name, row in (fit(run) if fits is None else fits).iterrows():
        family = _FAMILIES[str(name)]
        predictor = family.build(**row[list(family.bounds)])
        unscaled = evaluate(run, contexts, predictor=predictor)
        evaluations[str(name)] = replace(unscaled, outputs=unscaled.outputs * row.gain)
    return evaluations
