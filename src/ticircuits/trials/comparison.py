"""`compare`: which learner's answers are most like the subjects'?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from ticircuits.boundary import checked
from ticircuits.errors import InputError, listed, require_choice
from ticircuits.intervals import mean_interval, with_ends
from ticircuits.trials.entrants import DEFAULT_LEARNERS, NULLS, Entrant, about, candidate, enter
from ticircuits.trials.fitting import Candidate, Choices, Fit, fit, fixed_margins
from ticircuits.trials.recovery import Recovery, recover
from ticircuits.trials.table import Trials

CEILING, UPPER_CEILING = "other subjects", "all subjects"
_CEILINGS = {
    CEILING: "The noise ceiling: the other subjects' mean accuracy on each pair.",
    UPPER_CEILING: "The noise ceiling with the subject in the mean, which flatters it.",
}
_EFFECTS = ("distance", "terminal", "memorisation_residual")
_NEGLIGIBLE = 1e-4  # in the log-likelihood of one choice; fits are not exact beyond it


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. Intervals are 95%, and differences are paired over subjects.

    Attributes:
        trials: Those that were compared.
        scores: By learner, best first: the cross-validated `log_likelihood` of one choice (guessing
            gives -0.693), that minus the ceiling's as `vs_ceiling` and minus the best learner's as
            `vs_best`, the mean `bic`, and whether it is `tied_with_best` and `beats_nulls`. The
            noise ceiling is the row "other subjects", whose mean profile goes through the same
            choice rule. "all subjects" includes the subject, and so flatters it.
        by_subject: By (learner, subject): the log-likelihood, the BIC, the fitted parameters, and
            in `at_bound` those that are at an end of their range.
        effects: By (learner, effect), with "data" first: the distance, terminal and memorisation
            effects in the choices that each learner predicts.
        profile: By pair, the accuracy of the "data" and that which each learner predicts.
        left_out: Default learners that do not apply to these trials, and why.
        about: A line on what each learner is.
    """

    trials: Trials
    scores: pd.DataFrame
    by_subject: pd.DataFrame
    effects: pd.DataFrame
    profile: pd.DataFrame
    left_out: dict[str, str]
    about: dict[str, str]
    _entrants: dict[str, Entrant]

    def __repr__(self) -> str:
        return f"{self.scores.round(3).to_string()}\n{self.verdict}\n{self.feedback}"

    @property
    def feedback(self) -> str:
        """Which trials were taken to give feedback, in words."""
        answered = self.trials.table.dropna(subset="correct")
        scored, others = answered.feedback[answered.scored], answered.feedback[~answered.scored]
        return (
            f"Taken to give feedback: {scored.sum():,} of the {len(scored):,} scored trials, and "
            f"{others.sum():,} of the {len(others):,} others. Learners that learn trial by trial "
            "learn from these. They are all answered trials, unless feedback or outcome says which."
        )

    @property
    def best(self) -> list[str]:
        """The learner with the highest score, and those that cannot be told from it."""
        return list(self.scores.index[self.scores.tied_with_best])

    @property
    def winner(self) -> str | None:
        """The learner that clearly beats every other, `chance` among them, or else None."""
        return self.best[0] if len(self.best) == 1 and self.best != ["chance"] else None

    @property
    def verdict(self) -> str:
        """`best`, `winner` and `beats_nulls`, in words."""
        if len(self.trials.subjects) < 2:
            return "With one subject there are no intervals, so no learner is named the best."
        above_chance = self.versus("chance").difference_low.drop(list(_CEILINGS), errors="ignore")
        if not (above_chance > _NEGLIGIBLE).any():
            return "No learner is clearly better than guessing at these choices."
        if self.winner:
            first = f"{self.winner} predicts these choices best."
        else:
            highest, *tied = self.best
            first = (
                f"No learner wins: {highest} scores highest, but {listed(tied)} cannot be told "
                "from it."
            )
        above = list(self.scores.index[self.scores.beats_nulls])
        if not above:
            return f"{first} No learner clearly beats all three null learners."
        return f"{first} Clearly better than all three null learners: {listed(above)}."

    @checked
    def versus(self, learner: str) -> pd.DataFrame:
        """Each learner's log-likelihood of a choice minus this one's, as `difference`.

        Args:
            learner: A row of `scores`, such as "distance".
        """
        require_choice("learner", learner, self.scores.index)
        per_choice = self.by_subject.log_likelihood.unstack("learner")[self.scores.index]
        return _versus(per_choice, learner, "difference")

    @checked
    def recovery(self, studies: int = 3, seed: int = 0) -> Recovery:
        """Which learners and parameters your design can tell apart.

        Each learner takes every subject's place, with the parameters fitted to that subject, on
        the same trials and feedback. Then every learner is fitted to its choices.

        Args:
            studies: How many times each learner plays the whole study.
            seed: Draws the simulated choices.

        Returns:
            A `Recovery`, with the tables `told_apart`, `confusion` and `parameters`.
        """
        if studies < 1 or seed < 0:
            raise InputError("recovery needs at least 1 study, and a seed of 0 or more.")
        choices = Choices(self.trials)
        candidates = {name: candidate(each, choices) for name, each in self._entrants.items()}
        return recover(choices, candidates, studies, seed)


def _means(values: pd.DataFrame, name: str) -> pd.DataFrame:
    """From a row for each subject, and a column for each learner."""
    rows = [with_ends(name, mean_interval(each.to_numpy())) for _, each in values.items()]
    return pd.DataFrame(rows, values.columns.rename("learner"))


def _versus(per_choice: pd.DataFrame, learner: str, name: str) -> pd.DataFrame:
    return _means(per_choice.sub(per_choice[learner], axis=0), name)


def _scores(by_subject: pd.DataFrame) -> pd.DataFrame:
    per_choice = by_subject.log_likelihood.unstack("learner")
    per_choice = per_choice[per_choice.mean().sort_values(ascending=False, kind="stable").index]
    is_learner = ~per_choice.columns.isin(list(_CEILINGS))
    parts = [
        _means(per_choice, "log_likelihood").clip(upper=0),
        _versus(per_choice, CEILING if CEILING in per_choice else UPPER_CEILING, "vs_ceiling"),
        _versus(per_choice, per_choice.columns[is_learner][0], "vs_best"),
    ]
    scores = pd.concat(parts, axis=1).assign(bic=by_subject.bic.groupby("learner").mean())
    above = [_versus(per_choice, null, "lead").lead_low > _NEGLIGIBLE for null in NULLS]
    return scores.assign(
        tied_with_best=is_learner & ~(scores.vs_best_high < -_NEGLIGIBLE),
        beats_nulls=is_learner & np.all(above, axis=0),
    )


def _ceilings(choices: Choices) -> dict[str, Candidate]:
    """Group profiles as learners. Half a trial is added each way, so that none is certain."""
    right, count = np.zeros((2, choices.n_subjects, len(choices.trials.task.pairs)))
    np.add.at(right, (choices.subject, choices.pair), choices.right)
    np.add.at(count, (choices.subject, choices.pair), choices.weight)
    profiles = {UPPER_CEILING: (right.sum(axis=0)[None], count.sum(axis=0)[None])}
    if choices.n_subjects > 1:
        profiles[CEILING] = (right.sum(axis=0) - right, count.sum(axis=0) - count)
    return {
        name: fixed_margins(choices, logit((wins + 0.5) / (total + 1)))
        for name, (wins, total) in profiles.items()
    }


def _by_subject(result: Fit, choices: Choices) -> pd.DataFrame:
    per_choice = choices.log_likelihood(result.held_out, choices.right) / choices.n_trials
    table = pd.DataFrame({"log_likelihood": per_choice, "bic": result.bic}).join(result.parameters)
    return table.assign(at_bound=result.at_bound).set_axis(list(choices.trials.subjects))


def _named(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        named = dict(given)
    else:
        learners: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        names = [
            each if isinstance(each, str) else getattr(each, "name", None) for each in learners
        ]
        named = dict(zip(names, learners, strict=True))
        if len(named) < len(learners) or None in named:
            raise InputError("These learners need names of their own: pass a dictionary.")
    if not named:
        raise InputError("Give at least one learner.")
    for name, learner in named.items():
        is_that_null = name in NULLS and isinstance(learner, str) and learner == name
        if not isinstance(name, str) or (name in ("data", *_CEILINGS, *NULLS) and not is_that_null):
            raise InputError(f"A learner of your own cannot be called {name!r}.")
    return named


@checked
def compare(trials: Trials, learners: Any = None, seed: int = 0) -> Comparison:
    """Fit each learner to each subject, and score it on choices that the fit did not see.

    A learner's margin on a pair becomes a choice by a logistic function with a temperature, and
    on a share `lapse` of trials it guesses. Each subject's trials are dealt into five folds. The
    null learners "chance", "constant" and "distance" are always among the learners.

    Args:
        trials: What `read_trials` returned.
        learners: A list, or a dictionary by name, of runs, language models, predictors,
            `Evaluation`s, and names. The names are those of the shipped models; "gd_2", "ridge" and
            "kernel"; and the trial-by-trial models "rl_elo", "value_transfer", "asymmetric_q" and
            "bradley_terry". By default, all the names that apply to these trials.
        seed: Deals the folds. The fits themselves do not depend on it.

    Returns:
        A `Comparison`, with `scores`, `verdict`, `effects` and `profile`. `report` writes its page.

    Examples:
        >>> "distance" in tic.compare(trials, ["ridge", "rl_elo"]).scores.index
        True
    """
    if seed < 0:
        raise InputError(f"A seed cannot be negative, got {seed}.")
    if learners is None:
        return compare_all(trials, {}, DEFAULT_LEARNERS, seed)
    return compare_all(trials, _named(learners), (), seed)


def compare_all(
    trials: Trials, required: Mapping[str, Any], optional: Sequence[str], seed: int = 0
) -> Comparison:
    """An optional learner that does not apply to these trials is left out, with the reason."""
    choices = Choices(trials)
    folds = choices.folds(seed)
    learners = {**{name: name for name in optional}, **required, **{name: name for name in NULLS}}
    entrants, candidates, left_out = {}, {}, {}
    for name, learner in learners.items():
        try:
            entrant = enter(learner, choices)
            candidates[name] = candidate(entrant, choices)
            entrants[name] = entrant
        except InputError as error:
            if name in required:
                raise InputError(f"Cannot compare {name}. {error}") from None
            left_out[name] = str(error)
    candidates |= _ceilings(choices)
    fits = {name: fit(each, choices, choices.right, folds) for name, each in candidates.items()}

    tables = {name: _by_subject(each, choices) for name, each in fits.items()}
    by_subject = pd.concat(tables, names=["learner", "subject"])
    by_subject["at_bound"] = by_subject.pop("at_bound")  # after every learner's parameters
    predicted = {"data": trials}
    for name in entrants:
        rows = choices.rows.assign(correct=fits[name].fitted)
        predicted[name] = replace(trials, table=rows, has_rt=False)
    effects = {name: each.effects().filter(_EFFECTS, axis=0) for name, each in predicted.items()}
    return Comparison(
        trials,
        _scores(by_subject),
        by_subject,
        pd.concat(effects, names=["learner", "effect"]),
        pd.DataFrame({name: each.by_pair().accuracy for name, each in predicted.items()}),
        left_out,
        {name: _CEILINGS.get(name) or about(learners[name]) for name in fits},
        entrants,
    )
