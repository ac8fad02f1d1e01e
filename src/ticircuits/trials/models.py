"""The field's models that learn a value for each item, trial by trial.

Each runs many parameter settings on many sessions at once. Values start at 0.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import expit

Batch = Float[np.ndarray, "session setting"]
Parameters = Mapping[str, Batch]
# The winner's value minus the loser's, before each trial.
Leads = Callable[[Parameters], Float[np.ndarray, "trial session setting"]]
_PRIOR_SPREADS = np.geomspace(0.1, 10, 21)


@dataclass(frozen=True)
class Bounds:
    """A parameter's range. It is searched by its logarithm, which turns linear below `fine`."""

    low: float
    high: float
    fine: float = 0.0

    def at(self, unit: np.ndarray) -> np.ndarray:
        """From 0 for `low` to 1 for `high`."""
        ratio = (self.high + self.fine) / (self.low + self.fine)
        return self.low + (self.low + self.fine) * (ratio**unit - 1)


@dataclass(frozen=True)
class Sessions:
    """Each session's trials in order. Short sessions are padded with trials that teach nothing."""

    winner: Int[np.ndarray, "trial session"]  # by the feedback, which may be false
    loser: Int[np.ndarray, "trial session"]
    feedback: Bool[np.ndarray, "trial session"]
    n_items: int


@dataclass(frozen=True)
class TrialModel:
    prepare: Callable[[Sessions], Leads]
    bounds: dict[str, Bounds]


def _updating(rule: Callable[[Batch, Batch, Parameters], tuple[Batch, Batch]]) -> Callable:
    """From a rule for the changes to the winner's and the loser's value."""

    def prepare(sessions: Sessions) -> Leads:
        # One row of values for each item of each session.
        offsets = sessions.n_items * np.arange(sessions.winner.shape[1])
        winners, losers = sessions.winner + offsets, sessions.loser + offsets
        told = sessions.feedback[..., None]
        any_told = [each.any() for each in told]

        def leads(parameters: Parameters) -> np.ndarray:
            n_sessions, n_settings = next(iter(parameters.values())).shape
            values = np.zeros((n_sessions * sessions.n_items, n_settings))
            result = np.empty((len(winners), n_sessions, n_settings))
            for trial, (winner, loser) in enumerate(zip(winners, losers, strict=True)):
                high, low = values[winner], values[loser]
                result[trial] = high - low
                if any_told[trial]:
                    up, down = rule(high, low, parameters)
                    values[winner] = high + up * told[trial]
                    values[loser] = low + down * told[trial]
            return result

        return leads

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
    lead = (p["eta"] * (high - low)).clip(-1e6, 1e6)
    return p["winner_rate"] * (1 - lead - high), p["loser_rate"] * (-1 + lead - low)


def _bradley_terry(sessions: Sessions) -> Leads:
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

    by_spread = leads.swapaxes(1, 2).reshape(n_trials, -1)

    def between_spreads(parameters: Parameters) -> np.ndarray:
        logs = np.log(_PRIOR_SPREADS)
        at = (np.log(parameters["prior_sd"]) - logs[0]) / (logs[1] - logs[0])
        below = at.astype(int).clip(max=len(logs) - 2)
        column = each[:, None] * len(logs) + below
        return by_spread[:, column] * (below + 1 - at) + by_spread[:, column + 1] * (at - below)

    return between_spreads


MODELS = {
    "rl_elo": TrialModel(_updating(_elo), {"rate": Bounds(0.003, 10)}),
    "value_transfer": TrialModel(
        _updating(_value_transfer),
        {
            "rate": Bounds(0.002, 1),
            "transfer": Bounds(0, 0.5, fine=0.002),
            "temperature": Bounds(0.02, 20),
        },
    ),
    "asymmetric_q": TrialModel(
        _updating(_asymmetric_q),
        {
            "winner_rate": Bounds(0, 0.2, fine=0.0005),
            "loser_rate": Bounds(0, 0.2, fine=0.0005),
            "eta": Bounds(0, 10, fine=0.5),
            "temperature": Bounds(0.003, 1),
        },
    ),
    "bradley_terry": TrialModel(_bradley_terry, {"prior_sd": Bounds(0.1, 10)}),
}
