"""The field's models that learn a value for each item, trial by trial.

Each runs many parameter settings on many sessions at once. Values start at 0.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

Batch = Float[np.ndarray, "setting session"]
Parameters = Mapping[str, Batch]
_PRIOR_SPREADS = np.geomspace(0.1, 10, 21)


@dataclass(frozen=True)
class Sessions:
    """Each session's trials in order. Short sessions are padded with trials that teach nothing."""

    winner: Int[np.ndarray, "trial session"]
    loser: Int[np.ndarray, "trial session"]
    feedback: Bool[np.ndarray, "trial session"]
    n_items: int


Gaps = Callable[[Parameters], Iterator[Batch]]


@dataclass(frozen=True)
class TrialModel:
    """`prepare` gives a function from parameters to the winner's lead before each trial."""

    prepare: Callable[[Sessions], Gaps]
    bounds: dict[str, tuple[float, float]]  # a range that starts above 0 is searched by its log


def _updating(rule: Callable[[Batch, Batch, Parameters], tuple[Batch, Batch]]) -> Callable:
    """From a rule for the changes to the winner's and the loser's value."""

    def prepare(sessions: Sessions) -> Gaps:
        def gaps(parameters: Parameters) -> Iterator[Batch]:
            n_settings, n_sessions = next(iter(parameters.values())).shape
            values, each = (
                np.zeros((n_settings, n_sessions, sessions.n_items)),
                np.arange(n_sessions),
            )
            for winner, loser, told in zip(
                sessions.winner, sessions.loser, sessions.feedback, strict=True
            ):
                high, low = values[:, each, winner], values[:, each, loser]
                yield high - low
                up, down = rule(high, low, parameters)
                values[:, each, winner], values[:, each, loser] = (
                    high + up * told,
                    low + down * told,
                )

        return gaps

    return prepare


def _elo(high: Batch, low: Batch, p: Parameters) -> tuple[Batch, Batch]:
    """Kumaran et al. (2016). Only the product of its rate and its gain can be told from choices."""
    change = p["rate"] * expit(low - high)
    return change, -change


def _value_transfer(high: Batch, low: Batch, p: Parameters) -> tuple[Batch, Batch]:
    """With no transfer it is Rescorla-Wagner."""
    return p["rate"] * (1 - high), p["rate"] * (-1 - low) + p["transfer"] * high


def _asymmetric_q(high: Batch, low: Batch, p: Parameters) -> tuple[Batch, Batch]:
    """Ciranka et al. (2022). The clip binds only where settings make the values explode."""
    lead = np.clip(p["eta"] * (high - low), -1e6, 1e6)
    return p["winner_rate"] * (1 - lead - high), p["loser_rate"] * (-1 + lead - low)


def _bradley_terry(sessions: Sessions) -> Gaps:
    """The most probable values given the trials so far, kept up by Newton steps."""
    (n_trials, n_sessions), n_items = sessions.winner.shape, sessions.n_items
    each, precision = np.arange(n_sessions), _PRIOR_SPREADS[:, None, None] ** -2
    wins = np.zeros((n_sessions, n_items, n_items))
    values = np.zeros((len(_PRIOR_SPREADS), n_sessions, n_items))
    leads = np.empty((n_trials, *values.shape[:2]))
    for trial, (winner, loser) in enumerate(zip(sessions.winner, sessions.loser, strict=True)):
        leads[trial] = values[:, each, winner] - values[:, each, loser]
        wins[each, winner, loser] += sessions.feedback[trial]
        for _ in range(2):
            upset = expit(values[..., None, :] - values[..., None])
            surprise, curve = wins * upset, (wins + wins.swapaxes(1, 2)) * upset * (1 - upset)
            slope = surprise.sum(axis=3) - surprise.sum(axis=2) - precision * values
            hessian = (curve.sum(axis=3) + precision)[..., None] * np.eye(n_items) - curve
            values = values + np.linalg.solve(hessian, slope[..., None])[..., 0]

    def gaps(parameters: Parameters) -> Iterator[Batch]:
        at = np.interp(
            np.log(parameters["prior_sd"]), np.log(_PRIOR_SPREADS), range(len(_PRIOR_SPREADS))
        )
        below = at.astype(int).clip(max=len(_PRIOR_SPREADS) - 2)
        for lead in leads:
            yield lead[below, each] * (below + 1 - at) + lead[below + 1, each] * (at - below)

    return gaps


MODELS = {
    "rl_elo": TrialModel(_updating(_elo), {"rate": (0.003, 10)}),
    "value_transfer": TrialModel(
        _updating(_value_transfer),
        {"rate": (0.002, 1), "transfer": (0, 0.5), "temperature": (0.02, 20)},
    ),
    "asymmetric_q": TrialModel(
        _updating(_asymmetric_q),
        {
            "winner_rate": (0, 0.2),
            "loser_rate": (0, 0.2),
            "eta": (0, 10),
            "temperature": (0.003, 1),
        },
    ),
    "bradley_terry": TrialModel(_bradley_terry, {"prior_sd": (0.1, 10)}),
}
