"""Maximum likelihood for many subjects at once, in the unit cube. It draws no random numbers.

A wide scan finds the best point in each region of the cube. Damped Fisher scoring climbs from all
of them, and the highest few go on to the top.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.stats import qmc

Points = Float[np.ndarray, "subject setting parameter"]
# The chance of a right answer on each of a subject's observations.
Chances = Callable[[Points], Float[np.ndarray, "subject setting observation"]]
Starts = Float[np.ndarray, "subject fit start parameter"]
Tallies = Float[np.ndarray, "subject fit observation"]

_SETTINGS_A_SCAN, _SETTINGS_A_CLIMB = 128, 512  # at once, for each subject
_STEP = 1e-6  # of the finite differences
_FIRST_CLIMB, _LAST_CLIMB, _FINALISTS = 10, 60, 3
_SETTLED = 1e-3  # a step that promises less log-likelihood than this is not worth taking


@dataclass(frozen=True)
class Problem:
    """Each subject has several fits, which count different ones of their answers."""

    chances: Chances
    right: Tallies
    wrong: Tallies

    def log_likelihood(self, chance: np.ndarray) -> np.ndarray:
        """By (subject, setting, fit), for chances by (subject, setting, observation)."""
        right, wrong = (each.swapaxes(-1, -2) for each in (self.right, self.wrong))
        return np.log(chance) @ right + np.log1p(-chance) @ wrong


def _scan(problem: Problem, n_parameters: int) -> Starts:
    points = qmc.Sobol(n_parameters, seed=0).random(2 ** min(7 + n_parameters, 11))
    points = (1.3 * points - 0.15).clip(0, 1)  # a maximum often lies on a bound
    n_regions = 8 if n_parameters < 3 else 16
    region = np.linalg.norm(points[:, None] - points[:n_regions], axis=2).argmin(axis=1)
    values = np.concatenate(
        [
            problem.log_likelihood(problem.chances(np.tile(part, (len(problem.right), 1, 1))))
            for part in np.array_split(points, max(len(points) // _SETTINGS_A_SCAN, 1))
        ],
        axis=1,
    )
    best = [
        points[region == number][values[:, region == number].argmax(axis=1)]
        for number in range(n_regions)
    ]
    return np.stack(best, axis=2)


def _measure(problem: Problem, fits: np.ndarray, points: Starts) -> list[np.ndarray]:
    """The log-likelihood at each point of those fits, its gradient, and the Fisher information."""
    size = max(1, _SETTINGS_A_CLIMB // (points.shape[2] * (points.shape[3] + 1)))
    some = (slice(first, first + size) for first in range(0, len(fits), size))
    parts = [_measure_some(problem, fits[each], points[:, each]) for each in some]
    return [np.concatenate(each, axis=1) for each in zip(*parts, strict=True)]


def _measure_some(problem: Problem, fits: np.ndarray, points: Starts) -> tuple[np.ndarray, ...]:
    n_subjects, n_fits, n_starts, n_parameters = points.shape
    nudges = _STEP * np.vstack([np.zeros(n_parameters), np.eye(n_parameters)])
    settings = (points[..., None, :] + nudges).reshape(n_subjects, -1, n_parameters)
    chances = problem.chances(settings).reshape(n_subjects, n_fits, n_starts, len(nudges), -1)
    chance = chances[..., 0, :]
    slopes = (chances[..., 1:, :] - chance[..., None, :]) / _STEP
    right, wrong = problem.right[:, fits, None], problem.wrong[:, fits, None]
    value = (right * np.log(chance) + wrong * np.log1p(-chance)).sum(axis=-1)
    gradient = (slopes @ (right / chance - wrong / (1 - chance))[..., None])[..., 0]
    weights = (right + wrong) / (chance * (1 - chance))
    return value, gradient, (slopes * weights[..., None, :]) @ slopes.swapaxes(-1, -2)


def _climb(problem: Problem, points: Starts, n_steps: int) -> tuple[Starts, np.ndarray]:
    """Levenberg and Marquardt's rule: less damping after a step that gains, and more otherwise."""
    points, identity = points.copy(), np.eye(points.shape[-1])
    fits = np.arange(points.shape[1])  # those that have not settled
    value, gradient, information = _measure(problem, fits, points)
    damping = np.full(value.shape, 10.0)
    for _ in range(n_steps):
        at, slope = points[:, fits], gradient[:, fits]
        is_free = ~(((at == 0) & (slope < 0)) | ((at == 1) & (slope > 0)))
        curvature = information[:, fits] * (is_free[..., None] & is_free[..., None, :])
        curvature = curvature * (1 + 1e-9 * identity) + damping[:, fits, :, None, None] * identity
        step = np.linalg.solve(curvature, (slope * is_free)[..., None])[..., 0]
        goes_on = (step * slope).sum(axis=-1).max(axis=(0, 2)) >= _SETTLED
        if not goes_on.any():
            break
        fits, tried = fits[goes_on], (at + step).clip(0, 1)[:, goes_on]
        measured = _measure(problem, fits, tried)
        gains = measured[0] > value[:, fits]
        subject, fit, start = gains.nonzero()
        for kept, new in zip(
            (points, value, gradient, information), (tried, *measured), strict=True
        ):
            kept[subject, fits[fit], start] = new[gains]
        damping[:, fits] = (damping[:, fits] * np.where(gains, 1 / 4, 6)).clip(1e-4, 1e12)
    return points, value


def _highest(points: Starts, values: np.ndarray, count: int) -> Starts:
    order = np.argsort(-values, axis=2, kind="stable")[..., :count, None]
    return np.take_along_axis(points, order, axis=2)


def maximise(problem: Problem, n_parameters: int) -> Points:
    """The best point for each subject and fit."""
    if n_parameters == 0:
        return np.empty((*problem.right.shape[:2], 0))
    finalists = _highest(*_climb(problem, _scan(problem, n_parameters), _FIRST_CLIMB), _FINALISTS)
    return _highest(*_climb(problem, finalists, _LAST_CLIMB), 1)[:, :, 0]
