"""Subjects' trials as an `Evaluation`, whose unit is the subject."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ticircuits.behaviour import Evaluation
from ticircuits.config import Task, TaskSettings
from ticircuits.errors import InputError, require_choice
from ticircuits.intervals import Interval, mean_interval

Cells = Float[np.ndarray, "subject pair"]
_DIVISIONS = ("group", "distance", "pair")


def pair_numbers(task: Task, first: pd.Series, second: pd.Series) -> np.ndarray:
    """Places in `task.pairs`."""
    number = np.zeros((task.n_items, task.n_items), dtype=int)
    number[tuple(np.array(task.pairs).T)] = range(len(task.pairs))
    return number[first, second]


@dataclass(frozen=True, eq=False, repr=False)
class Trials(Evaluation):
    """What `read_trials` returns. Intervals are over subjects, and a margin is 2 · accuracy - 1.

    Attributes:
        table: A row for each trial, in the order read: `subject`, `session`, the `first` and
            `second` item counted from 0 at the top, `correct` (NaN if missed), and if it is
            `scored`.
        subjects: Their names.
        ranking: The items, from A down.
        counts: What became of the rows read: `scored`, `missed`, `outside_where` or `not_trials`.
        skipped_files: Those of a folder that hold no trials.
    """

    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    subjects: tuple[str, ...] = ()
    ranking: tuple[str, ...] = ()
    counts: Mapping[str, int] = field(default_factory=dict)
    skipped_files: tuple[str, ...] = ()
    n_trials: Cells = field(default_factory=lambda: np.empty(0))

    @classmethod
    def from_table(
        cls,
        table: pd.DataFrame,
        ranking: Sequence[str],
        counts: Mapping[str, int],
        skipped_files: Sequence[str] = (),
    ) -> "Trials":
        task = TaskSettings(n_items=len(ranking)).build()
        subjects = tuple(table.subject[table.scored].unique())
        rows = table[table.scored & table.correct.notna()]
        cell = pd.Index(subjects).get_indexer(rows.subject) * len(task.pairs)
        cell += pair_numbers(task, rows["first"], rows["second"])
        n_trials, n_right = (
            np.bincount(cell, weights, len(subjects) * len(task.pairs)).reshape(len(subjects), -1)
            for weights in (rows.weight, rows.weight * rows.correct)
        )
        answers = np.array([task.answer(pair) for pair in task.pairs])
        outputs = (2 * n_right / np.where(n_trials > 0, n_trials, np.nan) - 1) * answers
        tallies = {name: int(count) for name, count in counts.items()}
        about = (subjects, tuple(ranking), tallies, tuple(skipped_files), n_trials)
        return cls(task, outputs, answers, (), table, *about)

    @property
    def summary(self) -> str:
        counts = self.counts
        text = (
            f"{counts['scored']:,} trials of {len(self.subjects):,} subjects on "
            f"{len(self.ranking)} items. Of {counts['rows']:,} rows, {counts['missed']:,} were "
            f"missed trials, {counts['outside_where']:,} were outside `where` and "
            f"{counts['not_trials']:,} were not trials. {len(self.missing_cells()):,} cells of "
            "subject by pair are empty."
        )
        skipped = f" Files without trials: {', '.join(self.skipped_files)}."
        return text + skipped if self.skipped_files else text

    def __repr__(self) -> str:
        return f"Trials({self.summary})"

    def _unit_means(self, chosen: Bool[np.ndarray, " pair"]) -> tuple[np.ndarray, np.ndarray]:
        """Each trial counts once. Subjects who had none of those pairs are left out."""
        weights = self.n_trials[:, chosen]
        totals = np.nansum(self.margins[:, chosen] * weights, axis=1)
        margins = totals[weights.any(axis=1)] / weights.sum(axis=1)[weights.any(axis=1)]
        return (margins + 1) / 2, margins

    def _share_interval(self, values: np.ndarray) -> Interval:
        mean, low, high = np.clip(mean_interval(values), 0, 1)
        return float(mean), float(low), float(high)

    def pooled(self) -> tuple[Cells, Cells]:
        """Each cell's sum of margins and its number of trials, with both orders of a pair pooled,
        since files seldom record which item stood where."""
        mirror = [self.task.pairs.index(pair[::-1]) for pair in self.task.pairs]
        totals, counts = np.nan_to_num(self.margins) * self.n_trials, self.n_trials
        return totals + totals[:, mirror], counts + counts[:, mirror]

    def _pair_margins(self) -> Cells:
        totals, counts = self.pooled()
        return totals / np.where(counts > 0, counts, np.nan)

    def by_pair(self, ordered: bool = False) -> pd.DataFrame:
        """Accuracy and margin for each pair. Its two orders are pooled unless `ordered`."""
        return super().by_pair(ordered)

    def by_subject(self, by: str = "group") -> pd.DataFrame:
        """Each subject's accuracy, with a column for each "group", "distance" or "pair"."""
        require_choice("value of by", by, _DIVISIONS)
        rows = self._described()
        return _accuracy(rows[rows.scored], ["subject", by]).unstack().reindex(list(self.subjects))

    def missing_cells(self) -> pd.DataFrame:
        """Each `subject` and `pair` with no scored trial, of pairs that anyone was scored on."""
        empty = np.isnan(self._pair_margins())
        empty &= ~empty.all(axis=0) & (self.answers > 0)
        rows = [
            (self.subjects[s], self.task.name(self.task.pairs[p])) for s, p in np.argwhere(empty)
        ]
        return pd.DataFrame(rows, columns=["subject", "pair"])

    def _described(self) -> pd.DataFrame:
        task, rows = self.task, self.table
        at = pair_numbers(task, rows["first"], rows["second"])
        return rows.assign(
            trial=rows.groupby(["subject", "session"], sort=False).cumcount(),
            group=pd.Categorical(list(map(task.group, task.pairs)))[at],
            pair=pd.Categorical([task.name(sorted(pair)) for pair in task.pairs])[at],
            distance=np.array([abs(task.signed_distance(pair)) for pair in task.pairs])[at],
        )

    def learning_curve(self, by: str = "group", block: int | None = None) -> pd.DataFrame:
        """Accuracy through a session, over all trials, including those outside `where`.

        Args:
            by: "group", "distance" or "pair".
            block: Trials in one point. By default a tenth of the longest session.

        Returns:
            By (trial, `by`), where a trial is a block's last: `accuracy`, with its interval.
        """
        require_choice("value of by", by, _DIVISIONS)
        if block is not None and block < 1:
            raise InputError(f"block must be at least 1, got {block}.")
        rows = self._described()
        block = block or int(rows.trial.max()) // 10 + 1
        rows["trial"] = (rows.trial // block + 1) * block
        cells = _accuracy(rows, ["trial", by, "subject"]).groupby(["trial", by], observed=True)
        points = {place: self._share_interval(values.to_numpy()) for place, values in cells}
        index = pd.MultiIndex.from_tuples(points, names=["trial", by])
        return pd.DataFrame(points.values(), index, ["accuracy", "accuracy_low", "accuracy_high"])


def _accuracy(rows: pd.DataFrame, levels: list[str]) -> pd.Series:
    rows = rows[rows.correct.notna()]
    sums = rows.assign(right=rows.correct * rows.weight).groupby(levels, observed=True)
    return sums.right.sum() / sums.weight.sum()
