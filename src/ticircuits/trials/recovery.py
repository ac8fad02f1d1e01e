"""What a design can tell apart: each learner plays the subjects, and all are fitted to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from ticircuits.intervals import mean_interval
from ticircuits.runtime import counting
from ticircuits.trials.fitting import Candidate, Choices, Fit, fit, fit_each

_STUDIES_AT_ONCE, _CHANCES_AT_ONCE = 24, 2**24  # which bound the memory


@dataclass(frozen=True, eq=False, repr=False)
class Recovery:
    """What `Comparison.recovery` returns. Learners are judged by BIC.

    Attributes:
        told_apart: For each `simulated` learner, the share of simulated studies in which it clearly
            beat each other learner, by the 95% interval of the paired difference over subjects.
        confusion: For each `simulated` learner, the share of its subjects that each fitted best.
        parameters: By (learner, parameter): the rank `correlation` of the fitted values with the
            true ones, the `true` and the `fitted` median, and the median absolute `error`.
        values: By (learner, parameter, study, subject): the `true` and the `fitted` value.
    """

    told_apart: pd.DataFrame
    confusion: pd.DataFrame
    parameters: pd.DataFrame
    values: pd.DataFrame

    def __repr__(self) -> str:
        tables = {"Told apart": self.told_apart, "Parameters": self.parameters}
        return "\n\n".join(f"{name}\n{each.round(2).to_string()}" for name, each in tables.items())


def _agreement(values: pd.DataFrame) -> pd.Series:
    varies = (values.nunique() > 1).all()
    return pd.Series(
        {
            "correlation": values.true.corr(values.fitted, "spearman") if varies else np.nan,
            "true": values.true.median(),
            "fitted": values.fitted.median(),
            "error": (values.fitted - values.true).abs().median(),
        }
    )


def _played(
    choices: Choices, candidates: list[Candidate], truths: list[Fit], studies: int, seed: int
) -> Iterator[tuple[tuple[int, int], tuple[Fit, ...]]]:
    """For each learner that plays, by number, and each study: every learner's fit to it."""
    random, trials = np.random.default_rng(seed), choices.weight.astype(int)
    every = list(product(range(len(truths)), range(studies)))
    size = max(1, min(_STUDIES_AT_ONCE, _CHANCES_AT_ONCE // (len(trials) * len(candidates))))
    with counting("Simulating", len(every)) as advance:
        for first in range(0, len(every), size):
            some = every[first : first + size]
            right = np.stack([random.binomial(trials, truths[row].fitted) for row, _ in some], 1)
            fits = [fit_each(candidate, choices, right) for candidate in candidates]
            yield from zip(some, zip(*fits, strict=True), strict=True)
            advance(len(some))


def recover(
    choices: Choices, candidates: Mapping[str, Candidate], studies: int, seed: int
) -> Recovery:
    names = list(candidates)
    subjects = pd.Index(choices.trials.subjects, name="subject")
    told_apart, confusion = (np.zeros((len(names), len(names))) for _ in range(2))
    values = {}
    truths = [fit(candidates[name], choices, choices.right) for name in names]
    for (row, study), fits in _played(choices, list(candidates.values()), truths, studies, seed):
        bics = np.array([each.bic for each in fits])
        told_apart[row] += [mean_interval(bic - bics[row])[1] > 0.01 for bic in bics]
        is_best = bics < bics.min(axis=0) + 0.01  # learners that fit alike share a subject
        confusion[row] += (is_best / is_best.sum(axis=0)).mean(axis=1)
        for name, true in truths[row].parameters.items():
            both = pd.DataFrame({"true": true, "fitted": fits[row].parameters[name]})
            values[names[row], name, study] = both.set_axis(subjects)
    np.fill_diagonal(told_apart, np.nan)
    axes = pd.Index(names, name="simulated"), pd.Index(names, name="learner")
    table = pd.concat(values, names=["learner", "parameter", "study"]).sort_index()
    return Recovery(
        pd.DataFrame(told_apart / studies, *axes),
        pd.DataFrame(confusion / studies, *axes),
        table.groupby(["learner", "parameter"], sort=False).apply(_agreement),
        table,
    )
