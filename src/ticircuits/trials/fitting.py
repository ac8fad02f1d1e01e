"""Fitting a learner to each subject's choices, and scoring it on choices left out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import expit

from ticircuits.errors import InputError
from ticircuits.runtime import counting
from ticircuits.trials.models import Sessions, TrialModel
from ticircuits.trials.table import Trials, pair_numbers

FOLDS = 5
MAX_SESSION_TRIALS = 300_000  # the longest session, times the number of sessions
# No choice is taken for certain, or one slip on a left-out trial would cost without bound.
_LAPSE = (0.01, 1.0)
_POPULATION, _GENERATIONS = 16, 100


@dataclass(frozen=True)
class Fit:
    """Of one learner. The arrays have an entry for each row of `Choices.rows`."""

    parameters: pd.DataFrame  # by subject, fitted to all their trials
    fitted: np.ndarray  # the chance of a right answer under those parameters
    held_out: np.ndarray  # and under parameters fitted without that trial's fold


class Choices:
    """The trials that are scored, dealt into folds within each subject."""

    def __init__(self, trials: Trials, seed: int) -> None:
        table = trials.table[trials.table.subject.isin(trials.subjects)]
        self.trials, self.table, self.n_subjects = trials, table, len(trials.subjects)
        self.is_scored = (table.scored & table.correct.notna()).to_numpy()
        self.rows = rows = table[self.is_scored]
        self.subject = pd.Index(trials.subjects).get_indexer(rows.subject)
        if (counts := np.bincount(self.subject, minlength=self.n_subjects)).min() < FOLDS:
            raise InputError(
                f"The subject {trials.subjects[counts.argmin()]!r} has {counts.min()} scored "
                f"trials, and cross-validation needs {FOLDS}."
            )
        self.pair = pair_numbers(trials.task, rows["first"], rows["second"])
        keys = pd.Series(np.random.default_rng(seed).random(len(rows)))
        self.fold = (keys.groupby(self.subject).rank().to_numpy().astype(int)) % FOLDS
        self.right = (rows.weight * rows.correct).to_numpy()
        self.wrong = rows.weight.to_numpy() - self.right

    def log_likelihood(self, chance: np.ndarray) -> Float[np.ndarray, " subject"]:
        return np.bincount(self.subject, _log_likelihood(chance, self.right, self.wrong))

    @property
    def n_trials(self) -> Float[np.ndarray, " subject"]:
        return np.bincount(self.subject, self.right + self.wrong)


def _chance(margin: np.ndarray, temperature: np.ndarray | float, lapse: np.ndarray) -> np.ndarray:
    """The choice rule: a logistic function of the margin, or on a lapse a guess."""
    return lapse / 2 + (1 - lapse) * expit(margin / temperature)


def _log_likelihood(chance: np.ndarray, right: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    return right * np.log(chance) + wrong * np.log1p(-chance)


def fit_margins(choices: Choices, margins: Float[np.ndarray, "#subject pair"]) -> Fit:
    """For a learner whose margins are fixed: a temperature and a lapse, from a fine grid."""
    margins = np.broadcast_to(margins, (choices.n_subjects, margins.shape[1]))
    scale = np.sqrt(np.mean(margins**2)) or 1.0
    grid = np.meshgrid(scale * np.geomspace(0.01, 100, 81), np.linspace(*_LAPSE, 67))
    temperatures, lapses = (axis.ravel() for axis in grid)
    tallies = np.zeros((2, choices.n_subjects, FOLDS + 1, margins.shape[1]))
    for tally, weights in zip(tallies, (choices.right, choices.wrong), strict=True):
        np.add.at(tally, (choices.subject, choices.fold, choices.pair), weights)
    training = tallies.sum(axis=2, keepdims=True) - tallies  # the last "fold" leaves out nothing
    best = np.empty((choices.n_subjects, FOLDS + 1), dtype=int)
    for subject, own in enumerate(margins):
        if subject == 0 or not np.array_equal(own, margins[subject - 1]):
            chance = _chance(own[:, None], temperatures, lapses)
            logs = np.log(chance), np.log1p(-chance)
        best[subject] = (training[0, subject] @ logs[0] + training[1, subject] @ logs[1]).argmax(
            axis=1
        )

    def predicted(fold: np.ndarray | int) -> np.ndarray:
        chosen = best[choices.subject, fold]
        return _chance(margins[choices.subject, choices.pair], temperatures[chosen], lapses[chosen])

    parameters = {"temperature": temperatures[best[:, -1]], "lapse": lapses[best[:, -1]]}
    return Fit(pd.DataFrame(parameters), predicted(FOLDS), predicted(choices.fold))


def _maximise(
    objective: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], seed: int, name: str
) -> np.ndarray:
    """Differential evolution in the unit cube, for many problems at once, which SciPy's cannot do.

    `shape` is that of the problems, and then the number of parameters.
    """
    random = np.random.default_rng(seed)
    points = random.random((_POPULATION, *shape))
    values = objective(points)
    with counting(f"Fitting {name}", _GENERATIONS) as advance:
        for _ in range(_GENERATIONS):
            leader = np.take_along_axis(points, values.argmax(axis=0)[None, ..., None], axis=0)
            a, b = (points[random.permutation(_POPULATION)] for _ in range(2))
            pull, stride = (random.uniform(low, 1, (*values.shape, 1)) for low in (0, 0.4))
            tried = (points + pull * (leader - points) + stride * (a - b)).clip(0, 1)
            better = (scores := objective(tried)) > values
            points[better], values[better] = tried[better], scores[better]
            advance(1)
    return np.take_along_axis(points, values.argmax(axis=0)[None, ..., None], axis=0)[0]


def fit_trial_model(choices: Choices, model: TrialModel, name: str, seed: int) -> Fit:
    """It sees every trial's feedback, which no choice affects, and is scored on the scored ones."""
    table = choices.table
    if not (table.correct.dropna().isin((0, 1)).all() and (choices.rows.weight == 1).all()):
        raise InputError("It learns trial by trial, and these rows are summaries.")
    by_session = table.groupby(["subject", "session"], sort=False)
    place = by_session.cumcount().to_numpy(), by_session.ngroup().to_numpy()
    shape = (place[0].max() + 1, place[1].max() + 1)
    if shape[0] * shape[1] > MAX_SESSION_TRIALS:
        raise InputError(
            f"It learns trial by trial, and is limited to {MAX_SESSION_TRIALS:,} trials."
        )
    scored = place[0][choices.is_scored], place[1][choices.is_scored]

    def laid_out(values: object, at: tuple = place, kind: type = int) -> np.ndarray:
        grid = np.zeros(shape, kind)
        grid[at] = values
        return grid

    items = table[["first", "second"]]
    told = laid_out(table.feedback & table.correct.notna(), kind=bool)
    if not told.any():
        raise InputError("It learns from feedback, and no trial here gave any.")
    sessions = Sessions(
        laid_out(items.min(axis=1)), laid_out(items.max(axis=1)), told, choices.trials.task.n_items
    )
    right, wrong = (laid_out(each, scored, float) for each in (choices.right, choices.wrong))
    fold, gaps = laid_out(choices.fold, scored), model.prepare(sessions)
    owner = pd.Index(choices.trials.subjects).get_indexer(by_session.subject.first())
    bounds = {**model.bounds, "lapse": _LAPSE}

    def settings(points: np.ndarray) -> dict[str, np.ndarray]:
        return {
            key: low * (high / low) ** unit if low > 0 else high * unit
            for (key, (low, high)), unit in zip(
                bounds.items(), np.moveaxis(points, -1, 0), strict=True
            )
        }

    def chances(points: np.ndarray, everywhere: bool = False) -> Iterator[tuple[int, np.ndarray]]:
        """By trial, for points of shape (candidate, fold, subject, parameter)."""
        p = settings(points[:, :, owner].reshape(-1, len(owner), len(bounds)))
        for trial, gap in enumerate(gaps(p)):
            if everywhere or right[trial].any() or wrong[trial].any():
                chance = _chance(gap, p.get("temperature", 1.0), p["lapse"])
                yield trial, chance.reshape(len(points), FOLDS + 1, -1)

    def objective(points: np.ndarray) -> np.ndarray:
        total = np.zeros((len(points), FOLDS + 1, len(owner)))
        for trial, chance in chances(points):
            counted = (fold[trial] != np.arange(FOLDS + 1)[:, None]) * (right[trial] + wrong[trial])
            total += counted * np.log(np.where(right[trial] > 0, chance, 1 - chance))
        return total @ np.eye(choices.n_subjects)[owner]

    best = _maximise(objective, (FOLDS + 1, choices.n_subjects, len(bounds)), seed, name)
    predicted = np.stack([chance[0] for _, chance in chances(best[None], everywhere=True)])
    fitted, held_out = (predicted[scored[0], which, scored[1]] for which in (FOLDS, choices.fold))
    return Fit(pd.DataFrame(settings(best[FOLDS])), fitted, held_out)
