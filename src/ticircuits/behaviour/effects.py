"""The classic effects of transitive inference, each a weighted sum of the pairs' margins."""

import numpy as np
from jaxtyping import Bool, Float

from ticircuits.config import Task

EFFECTS = ("distance", "distance_inner", "terminal", "memorisation", "memorisation_residual")
Weights = Float[np.ndarray, " pair"]
Chosen = Bool[np.ndarray, " pair"]


def _slope(distance: np.ndarray, chosen: Chosen) -> Weights | None:
    if len(set(distance[chosen])) < 2:
        return None
    centred = (distance - distance[chosen].mean()) * chosen
    return centred / (centred**2).sum()


def _difference(first: Chosen, second: Chosen) -> Weights | None:
    return first / first.sum() - second / second.sum() if first.any() and second.any() else None


def _above_trend(distance: np.ndarray, shown: Chosen, inner: Chosen) -> Weights | None:
    """`shown` pairs minus what a line through the `inner` pairs predicts at their distance."""
    slope, difference = _slope(distance, inner), _difference(shown, inner)
    if slope is None or difference is None:
        return None
    return difference - slope * (distance[shown].mean() - distance[inner].mean())


def effect_weights(task: Task) -> dict[str, Weights]:
    """The effects that this task can measure.

    - distance: the slope of margin on distance, over pairs that were not shown.
    - distance_inner: the same without terminal items, which are commoner in long pairs.
    - terminal: unshown pairs with a terminal item minus inner pairs, at equal distances.
    - memorisation: shown pairs minus the nearest unshown ones, without terminal items.
    - memorisation_residual: those shown pairs minus the inner pairs' trend with distance.
    """
    distance = np.array([abs(task.signed_distance(pair)) for pair in task.pairs])
    has_terminal = np.array([bool(task.terminal_items & set(pair)) for pair in task.pairs])
    unshown = np.array([task.is_inferred(pair) for pair in task.pairs])
    inner, shown = unshown & ~has_terminal, ~has_terminal & (distance == task.max_distance)
    by_distance = [
        _difference(unshown & has_terminal & (distance == d), inner & (distance == d))
        for d in np.unique(distance[inner])
    ]
    matched = [weights for weights in by_distance if weights is not None]
    effects = {
        "distance": _slope(distance, unshown),
        "distance_inner": _slope(distance, inner),
        "terminal": np.mean(matched, axis=0) if matched else None,
        "memorisation": _difference(shown, inner & (distance == task.max_distance + 1)),
        "memorisation_residual": _above_trend(distance, shown, inner),
    }
    return {name: weights for name, weights in effects.items() if weights is not None}
