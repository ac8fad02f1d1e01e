"""Fitting a learner to each subject's choices, and scoring it on choices left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ticircuits.errors import InputError
from ticircuits.runtime import counting
from ticircuits.trials.models import Bounds, Sessions, TrialModel
from ticircuits.trials.search import Points, Problem, maximise
from ticircuits.trials.table import Trials, pair_numbers

FOLDS = 5
MAX_SESSION_TRIALS = 300_000  # the longest session, times the number of sessions
# No choice is taken for certain, or one slip on a left-out trial would cost without bound.
LAPSE = Bounds(0.01, 1, fine=0.1)
_TRIALS_A_BATCH = 4000  # which bounds the memory
_SURE = 40.0  # a lead at which the logistic function is 1

PerRow = Float[np.ndarray, " row"]
PerFit = Float[np.ndarray, "row fit"]
Margins = Float[np.ndarray, "#subject pair"]
Settings = Mapping[str, Float[np.ndarray, "subject setting"]]


class Choices:
    """The trials that are scored, which are called rows here."""

    def __init__(self, trials: Trials) -> None:
        self.trials, self.n_subjects = trials, len(trials.subjects)
        table = trials.table
        self.owner = pd.Index(trials.subjects).get_indexer(table.subject)  # of every trial
        self.is_scored = (table.scored & table.correct.notna()).to_numpy()
        self.rows = rows = table[self.is_scored]
        self.subject = self.owner[self.is_scored]
        items = np.sort(rows[["first", "second"]].to_numpy())
        self.pair = pair_numbers(trials.task, *items.T)
        self.weight = rows.weight.to_numpy()
        self.right = self.weight * rows.correct.to_numpy()
        self.n_trials = np.bincount(self.subject, self.weight)

    def folds(self, seed: int) -> Int[np.ndarray, " row"]:
        """Dealt at random within each subject."""
        if (counts := np.bincount(self.subject)).min() < FOLDS:
            raise InputError(
                f"The subject {self.trials.subjects[counts.argmin()]!r} has {counts.min()} scored "
                f"trials, and cross-validation needs {FOLDS}."
            )
        keys = pd.Series(np.random.default_rng(seed).random(len(self.rows)))
        return keys.groupby(self.subject).rank().to_numpy().astype(int) % FOLDS

    def log_likelihood(self, chance: PerRow, right: PerRow) -> Float[np.ndarray, " subject"]:
        logs = right * np.log(chance) + (self.weight - right) * np.log1p(-chance)
        return np.bincount(self.subject, logs)


@dataclass(frozen=True)
class _Batch:
    """Subjects that are fitted together, with the right item's lead on their observations."""

    subjects: range
    leads: Callable[[Settings], Float[np.ndarray, "subject setting observation"]]
    n_observations: int


@dataclass(frozen=True)
class Candidate:
    """A learner, made ready for these trials. Rows that it answers alike are one observation."""

    bounds: dict[str, Bounds]
    observation: Int[np.ndarray, " row"]
    batches: list[_Batch]

    def settings(self, points: Points) -> Settings:
        return {name: each.at(points[..., n]) for n, (name, each) in enumerate(self.bounds.items())}

    def chances(self, batch: _Batch, points: Points) -> np.ndarray:
        """The choice rule: a logistic function of the lead, or on a lapse a guess."""
        settings, ones = self.settings(points), np.ones(points.shape[:2])
        temperature, lapse = (
            settings.get(name, ones)[..., None] for name in ("temperature", "lapse")
        )
        # The logistic function is (1 + tanh(x / 2)) / 2, which is faster, and cannot overflow.
        chance = np.tanh(batch.leads(settings) * (0.5 / temperature))
        chance *= (1 - lapse) / 2
        chance += 0.5
        return chance


@dataclass(frozen=True)
class Fit:
    parameters: pd.DataFrame  # by subject, fitted to all their trials
    at_bound: list[str]  # for each subject, the parameters that are at an end of their range
    bic: Float[np.ndarray, " subject"]
    fitted: PerRow  # the chance of a right answer under those parameters
    held_out: PerRow  # and under parameters fitted without that row's fold, if there are folds


def _batches(sizes: np.ndarray) -> list[range]:
    numbers = (np.cumsum(sizes) - sizes) // _TRIALS_A_BATCH
    return [range(*np.flatnonzero(numbers == n)[[0, -1]] + [0, 1]) for n in np.unique(numbers)]


def _from_pairs(choices: Choices, margins: Margins, bounds: dict[str, Bounds]) -> Candidate:
    asked, observation = np.unique(choices.pair, return_inverse=True)
    own = np.broadcast_to(margins[:, asked], (choices.n_subjects, len(asked)))

    def batch(subjects: range) -> _Batch:
        return _Batch(subjects, lambda _: own[subjects][:, None], len(asked))

    return Candidate(bounds, observation, list(map(batch, _batches(np.full(len(own), len(asked))))))


def guessing(choices: Choices) -> Candidate:
    return _from_pairs(choices, np.zeros((1, len(choices.trials.task.pairs))), {})


def one_accuracy(choices: Choices) -> Candidate:
    """With one margin for every pair, a temperature would only repeat the lapse."""
    margins = np.full((1, len(choices.trials.task.pairs)), _SURE)
    return _from_pairs(choices, margins, {"lapse": LAPSE})


def fixed_margins(choices: Choices, margins: Margins) -> Candidate:
    scale = float(np.sqrt(np.mean(margins[:, np.unique(choices.pair)] ** 2))) or 1.0
    bounds = {"temperature": Bounds(scale / 100, scale * 100), "lapse": LAPSE}
    return _from_pairs(choices, margins, bounds)


def _require_learnable(choices: Choices) -> None:
    table = choices.trials.table
    if choices.trials.are_summaries:
        raise InputError("It learns trial by trial, and these rows are summaries.")
    sessions = table.groupby(["subject", "session"], sort=False).feedback.agg(["any", "size"])
    if sessions["size"].max() * len(sessions) > MAX_SESSION_TRIALS:
        raise InputError(
            f"It learns trial by trial, and is limited to {MAX_SESSION_TRIALS:,} trials."
        )
    if not sessions["any"].any():
        raise InputError(
            "It learns from feedback, and no trial here gave any in a session that is scored. A "
            "session means new items: if yours are days with the same items, leave out session."
        )
    if not sessions["any"].all():
        raise InputError(
            f"It learns from feedback, and the subject {sessions['any'].idxmin()[0]!r} has a "
            "session without any. If sessions are days with the same items, leave out session."
        )


def trial_by_trial(choices: Choices, model: TrialModel) -> Candidate:
    """It sees every trial's feedback, and is scored on the scored ones."""
    _require_learnable(choices)
    table = choices.trials.table
    observation = pd.Series(choices.subject).groupby(choices.subject).cumcount().to_numpy()

    def batch(subjects: range) -> _Batch:
        is_in = np.isin(choices.owner, subjects)
        own, owner = table[is_in], choices.owner[is_in] - subjects.start
        by_session = own.groupby(["subject", "session"], sort=False)
        trial, session = by_session.cumcount().to_numpy(), by_session.ngroup().to_numpy()
        shape = (trial.max() + 1, session.max() + 1)
        items = np.sort(own[["first", "second"]].to_numpy())
        misled = own.misled.to_numpy()
        winner, loser, told = np.zeros(shape, int), np.zeros(shape, int), np.zeros(shape, bool)
        winner[trial, session] = np.where(misled, items[:, 1], items[:, 0])
        loser[trial, session] = np.where(misled, items[:, 0], items[:, 1])
        told[trial, session] = own.feedback
        run = model.prepare(Sessions(winner, loser, told, choices.trials.task.n_items))

        session_owner = np.zeros(shape[1], int)
        session_owner[session] = owner
        scored = choices.is_scored[is_in]
        at = owner[scored], observation[np.isin(choices.subject, subjects)]
        place, sign = (np.zeros((len(subjects), at[1].max() + 1), int) for _ in range(2))
        place[at] = (trial * shape[1] + session)[scored]
        sign[at] = np.where(misled[scored], -1, 1)

        def leads(settings: Settings) -> np.ndarray:
            every = run({name: values[session_owner] for name, values in settings.items()})
            picked = every.reshape(-1, every.shape[2])[place]
            picked *= sign[..., None]
            return picked.swapaxes(1, 2)

        return _Batch(subjects, leads, place.shape[1])

    batches = list(map(batch, _batches(np.bincount(choices.owner))))
    return Candidate({**model.bounds, "lapse": LAPSE}, observation, batches)


def _maxima(
    candidate: Candidate, choices: Choices, right: PerFit, wrong: PerFit
) -> tuple[Points, PerFit]:
    """The best parameters for each count of the rows' answers, and the chances that they give."""
    chances, best = np.empty(right.shape), []
    with counting("Fitting", choices.n_subjects) as advance:
        for batch in candidate.batches:
            rows = np.isin(choices.subject, batch.subjects)
            at = choices.subject[rows] - batch.subjects.start, candidate.observation[rows]
            tallies = np.zeros((2, len(batch.subjects), batch.n_observations, right.shape[1]))
            for tally, counts in zip(tallies, (right, wrong), strict=True):
                np.add.at(tally, at, counts[rows])
            problem = Problem(partial(candidate.chances, batch), *tallies.swapaxes(2, 3).copy())
            best.append(maximise(problem, len(candidate.bounds)))
            chances[rows] = problem.chances(best[-1]).swapaxes(1, 2)[at]
            advance(len(batch.subjects))
    return np.concatenate(best), chances


def _described(
    candidate: Candidate, choices: Choices, right: PerRow, points: np.ndarray, fitted: PerRow
) -> Fit:
    names = np.array(list(candidate.bounds), dtype=str)
    at_bound = [", ".join(names[np.minimum(point, 1 - point) < 1e-3]) for point in points]
    bic = len(names) * np.log(choices.n_trials) - 2 * choices.log_likelihood(fitted, right)
    parameters = pd.DataFrame(candidate.settings(points), range(choices.n_subjects))
    return Fit(parameters, at_bound, bic, fitted, fitted)


def fit_each(candidate: Candidate, choices: Choices, right: PerFit) -> list[Fit]:
    """To several sets of answers on the same trials, which then share the scan."""
    points, chances = _maxima(candidate, choices, right, choices.weight[:, None] - right)
    columns = zip(right.T, points.swapaxes(0, 1), chances.T, strict=True)
    return [_described(candidate, choices, *each) for each in columns]


def fit(
    candidate: Candidate, choices: Choices, right: PerRow, folds: np.ndarray | None = None
) -> Fit:
    """Each subject is fitted once without each fold, and last with all of their rows."""
    if folds is None:
        return fit_each(candidate, choices, right[:, None])[0]
    counts = folds[:, None] != np.arange(FOLDS + 1)
    answers = (counts * each[:, None] for each in (right, choices.weight - right))
    points, chances = _maxima(candidate, choices, *answers)
    whole = _described(candidate, choices, right, points[:, -1], chances[:, -1])
    return replace(whole, held_out=chances[np.arange(len(folds)), folds])
