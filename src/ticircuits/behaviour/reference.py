"""Simple learners that answer from the context, to set beside a transformer.

Each is a predictor: `evaluate(run, predictor=ridge(0.1))` asks it the same questions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy.optimize import minimize
from torch import Tensor

from ticircuits import circuits
from ticircuits.behaviour.evaluation import Evaluation, Predictor, evaluate, shown_source
from ticircuits.behaviour.learners import (
    gradient_descent,
    kernel_model,
    newton,
    online_descent,
    ridge,
)
from ticircuits.boundary import checked
from ticircuits.errors import InputError, require_choice
from ticircuits.model import choose_forward, predict
from ticircuits.run import Run
from ticircuits.runtime import generator
from ticircuits.tasks import SAMPLERS, AnyBatch, correctness, draw_batch

__all__ = [
    *("by_layer", "compare", "fit"),
    *("gradient_descent", "kernel_model", "newton", "online_descent", "ridge"),
]
_FIT_CONTEXTS = 128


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
_ITERATIVE = {
    **{name: _FAMILIES[name] for name in NAMES[:-1]},
    "online": _Family(online_descent, {"step_size": (0.01, 2.0)}),
    **{f"newton_{n}": _Family(partial(newton, n), {"step_size": (0.1, 1.9)}) for n in (4, 8, 12)},
}


def _fit_family(family: _Family, batch: AnyBatch, outputs: Tensor) -> dict[str, float]:
    """Least squares on the first half of the contexts, and R² on the second."""
    half = len(batch) // 2

    def parameters(logs: np.ndarray) -> dict[str, float]:
        return dict(zip(family.bounds, np.exp(logs).tolist(), strict=True))

    def answers(logs: np.ndarray, rows: slice) -> Tensor:
        return family.build(**parameters(logs))(batch[rows])  # type: ignore[arg-type]

    def fitted(logs: np.ndarray) -> tuple[float, float]:
        said = answers(logs, slice(half))
        gain = (said * outputs[:half]).sum() / (said.square().sum() + 1e-300)
        gain = gain.clamp(min=1e-6)  # a negative gain would reverse the learner's own answers
        return float((gain * said - outputs[:half]).square().mean()), float(gain)

    bounds = np.log(list(family.bounds.values()))
    best = minimize(lambda logs: fitted(logs)[0], bounds.mean(axis=1), bounds=bounds).x
    gain = fitted(best)[1]
    error = float((gain * answers(best, slice(half, None)) - outputs[half:]).square().mean())
    r2 = 1 - error / (float(outputs[half:].var(correction=0)) + 1e-300)
    return {"r2": r2, "gain": gain, **parameters(best)}


@checked
@torch.no_grad()
def fit(run: Run, on: str = "hierarchy", seed: int = 0) -> pd.DataFrame:
    """Fit each reference model, and a gain, to a run's outputs.

    Args:
        run: What `train` or `load` returned.
        on: "hierarchy" for every pair of the task, or "regression" for regression problems.
        seed: Draws the contexts.

    Returns:
        By model: `r2` on held-out contexts, the `gain`, and its fitted parameters.

    Examples:
        >>> tic.reference.fit(tic.load("regression")).r2["ridge"].item() > 0.8
        True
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


@checked
def compare(
    run: Run, fits: pd.DataFrame | None = None, contexts: int = 1024
) -> dict[str, Evaluation]:
    """Ask the run and each fitted reference model the same questions.

    Args:
        run: What `train` or `load` returned.
        fits: From `fit`. By default they are fitted here.
        contexts: How many to ask every pair after.

    Returns:
        An `Evaluation` for "transformer" and for each reference model.

    Examples:
        >>> list(tic.reference.compare(run, contexts=4))[:2]
        ['transformer', 'gd_1']
    """
    fits = fit(run) if fits is None else fits
    return {"transformer": evaluate(run, contexts), **evaluate_fitted(run, fits, contexts)}


def evaluate_fitted(run: Run, fits: pd.DataFrame, contexts: int) -> dict[str, Evaluation]:
    evaluations = {}
    for name, row in fits.iterrows():
        family = _FAMILIES[str(name)]
        predictor = family.build(**row[list(family.bounds)])
        unscaled = evaluate(run, contexts, predictor=predictor)
        evaluations[str(name)] = replace(unscaled, outputs=unscaled.outputs * row.gain)
    return evaluations


@checked
@torch.no_grad()
def by_layer(run: Run, count: int = 840, through: str = "lens", seed: int = 0) -> pd.DataFrame:
    """Which algorithm each layer's running answer is most like.

    Args:
        run: One that answers from its context.
        count: Episodes, over all pairs.
        through: "lens" or "readout"; see `circuits.running_answers`.
        seed: Draws the episodes.

    Returns:
        By layer and learner: `r2` on held-out episodes, and the fitted parameters. The learners are
        k steps of gradient descent, online descent, k Newton steps and ridge. `attrs["inner"]` has
        each layer's accuracy on inner pairs.

    Examples:
        >>> tic.reference.by_layer(run, 84, "readout").r2[1].index[-1]
        'newton_12'
    """
    require_choice("value of through", through, ("lens", "readout"))
    if run.source != "context":
        raise InputError("These learners read the context, and this run answers from its weights.")
    if through == "lens" and count < (fewest := 2 * run.config.d_model):
        raise InputError(f"A lens for this model needs a count of {fewest} or more.")
    episodes = run.episodes(count, seed=seed)
    answers = circuits.running_answers(run.model, episodes)[through].unstack("layer")
    rows, inner = {}, []
    for layer, column in answers.items():
        outputs = torch.tensor(column.to_numpy())
        for name, family in _ITERATIVE.items():
            rows[layer, name] = _fit_family(family, episodes.origin.batch, outputs[:, None])
        right = correctness(outputs * episodes.answers.signs.cpu())
        inner.append(right[np.array(episodes.groups) == "inner"].mean().item())
    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["layer", "learner"]))
    table.attrs = {"inner": inner}
    return table
