"""Subjects' trials, and the tables of a model's `Evaluation`, with the subject as the unit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from string import ascii_uppercase

import numpy as np
import pandas as pd

from ticircuits.boundary import checked
from ticircuits.config import GROUPS, Task
from ticircuits.errors import InputError, counted, require_choice
from ticircuits.trials import summaries
from ticircuits.trials.columns import OWN_COLUMNS, as_levels

DIVISIONS = ("group", "distance", "pair")


@dataclass(frozen=True, eq=False, repr=False)
class Trials:
    """What `read_trials` returns.

    Its tables have `accuracy`, `margin` (2 · accuracy - 1) and, if it was read, `rt`, each with a
    95% interval over subjects, and the counts of `subjects` and `trials`. Where lists differ in
    length, each table has the level `n_items`.

    Attributes:
        table: A row for each trial, in order: `subject`, `session`, the `first` and `second` item
            counted from 0 at the top, `correct` (NaN if missed), whether it is `scored`, gave
            `feedback`, `misled` by it, or had been `taught`; and then the file's own columns.
        rankings: The items from the top, by subject or list, or under "" if there is one for all.
        link: The pair that joins two lists.
        has_rt: Whether reaction times were read.
        counts: What became of the rows read: `scored`, `missed`, `outside_where` or `not_trials`.
        skipped_files: Those of a folder that hold no trials.
        notes: Other counts for `summary`, by what they count.
    """

    table: pd.DataFrame
    rankings: Mapping[str, tuple[str, ...]]
    link: str | None = None
    has_rt: bool = False
    counts: Mapping[str, int] = field(default_factory=dict)
    skipped_files: tuple[str, ...] = ()
    notes: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for n_items in self.lengths:
            self._task(n_items)  # so that a link that is no pair is refused at once

    def __repr__(self) -> str:
        return f"Trials({self.summary})"

    @cached_property
    def subjects(self) -> tuple[str, ...]:
        """The names of those with a scored trial."""
        return tuple(self.table.subject.unique())

    @cached_property
    def lengths(self) -> list[int]:
        """The different numbers of items in a list."""
        return sorted(self.table.n_items.unique().tolist())

    @cached_property
    def ranking(self) -> tuple[str, ...]:
        """The items from the top. It is empty if they differ by subject or list."""
        distinct = set(self.rankings.values())
        return distinct.pop() if len(distinct) == 1 else ()

    @cached_property
    def letters(self) -> str:
        """That name the places from the top: the items' own if they are letters, or else A to Z."""
        are_letters = all(len(item) == 1 and item.isalpha() for item in self.ranking)
        return "".join(self.ranking).upper() if self.ranking and are_letters else ascii_uppercase

    @property
    def are_summaries(self) -> bool:
        """Whether a row may stand for several trials."""
        answered = self.table.dropna(subset="correct")
        return not (answered.correct.isin((0, 1)) & (answered.weight == 1)).all()

    @property
    def task(self) -> Task:
        """The hierarchy, as a model is asked about it."""
        if len(self.lengths) > 1:
            raise InputError(
                f"These lists have {' and '.join(map(str, self.lengths))} items. Read one length "
                "at a time, with where."
            )
        return self._task(self.lengths[0])

    def _task(self, n_items: int) -> Task:
        links = tuple((item, item + 1) for item in range(n_items - 1))
        if self.link is None:
            return Task(n_items, links)
        by_name = {self._name(pair): pair for pair in links[1:-1]}
        require_choice("link", self.link.upper(), by_name)
        return Task(n_items, links, special=(by_name[self.link.upper()], "link"))

    def _name(self, pair: Sequence[int]) -> str:
        return "".join(self.letters[item] for item in pair)

    @property
    def summary(self) -> str:
        """What became of every row."""
        counts, lengths = self.counts, " or ".join(map(str, self.lengths))
        others = {
            "Missed trials": counts["missed"],
            "Trials not to be scored": counts["outside_where"],
            "Rows that are not trials": counts["not_trials"],
            "Empty cells of subject by pair": len(self.missing_cells()),
            'Trials of a pair that had been taught, in the group "shown"': (
                self._scored().group == "shown"
            ).sum(),
        }
        sentences = [
            f"{counted(counts['scored'], 'trial')} of {counted(len(self.subjects), 'subject')} "
            f"on {lengths} items, from {counted(counts['rows'], 'row')}.",
            *(f"{what}: {count:,}." for what, count in (others | {**self.notes}).items() if count),
        ]
        if self.skipped_files:
            sentences.append(f"Files without trials: {', '.join(self.skipped_files)}.")
        return " ".join(sentences)

    @cached_property
    def _described(self) -> pd.DataFrame:
        """Our own columns, with each trial's number, pair, distance and group."""
        rows = self.table[[name for name in OWN_COLUMNS if name != "rt" or self.has_rt]]
        first, second, n_items = (rows[name].to_numpy() for name in ("first", "second", "n_items"))
        high, low = np.minimum(first, second), np.maximum(first, second)
        groups = np.zeros((self.lengths[-1] + 1,) * 3, dtype=int)
        for task in map(self._task, self.lengths):
            for pair in task.pairs:
                groups[(task.n_items, *pair)] = GROUPS.index(task.group(pair))
        is_shown = rows.taught & (low - high > 1)
        group = np.where(is_shown, GROUPS.index("shown"), groups[n_items, high, low])
        return rows.assign(
            high=high,
            low=low,
            distance=low - high,
            trial=rows.groupby(["subject", "session"], sort=False).cumcount(),
            group=pd.Categorical.from_codes(group, GROUPS),
            pair=self._pair_names(high, low),
            ordered_pair=self._pair_names(first, second),
        )

    def _pair_names(self, first: np.ndarray, second: np.ndarray) -> pd.Categorical:
        """Nearest first, as in a model's tables."""
        task = self._task(self.lengths[-1])
        codes = pair_numbers(task, first, second)
        return pd.Categorical.from_codes(codes, list(map(self._name, task.pairs)))

    def _scored(self) -> pd.DataFrame:
        rows = self._described
        return rows[rows.scored & rows.correct.notna()]

    def _divided(self, rows: pd.DataFrame, by: str | None) -> tuple[pd.DataFrame, list[str]]:
        """The rows with the column `by`, and the levels that come first in every table."""
        levels = ["n_items"] if len(self.lengths) > 1 else []
        if by is None:
            return rows, levels
        column = as_levels(self.table, by)
        if (n_empty := column[rows.index[rows.scored]].isna().sum()) > 0:
            raise InputError(
                f"{by} is empty on {n_empty:,} scored trials. Leave them out with where."
            )
        return rows.join(column), [str(column.name), *levels]

    @checked
    def by_group(self, by: str | None = None) -> pd.DataFrame:
        """One row for each group of pairs. Only `inner` pairs show transitive inference.

        Args:
            by: A column of your file, whose values each get their own rows.
        """
        rows, levels = self._divided(self._scored(), by)
        return summaries.over_subjects(rows, [*levels, "group"])

    @checked
    def by_distance(self, inner_only: bool = False, by: str | None = None) -> pd.DataFrame:
        """One row for each symbolic distance.

        Args:
            inner_only: Leave out the pairs that hold a terminal item.
            by: A column of your file, whose values each get their own rows.
        """
        rows, levels = self._divided(self._scored(), by)
        if inner_only:
            rows = rows[(rows.high > 0) & (rows.low < rows.n_items - 1)]
        return summaries.over_subjects(rows, [*levels, "distance"])

    @checked
    def by_pair(self, ordered: bool = False, by: str | None = None) -> pd.DataFrame:
        """One row for each pair, with its `group`, `distance` and `items`.

        A pair's group is `shown` if it had been taught on any of its trials.

        Args:
            ordered: Keep "AB" and "BA" apart.
            by: A column of your file, whose values each get their own rows.
        """
        rows, levels = self._divided(self._scored(), by)
        levels.append("pair")
        if ordered:
            rows = rows.assign(pair=rows.ordered_pair)
        table = summaries.over_subjects(rows, levels)
        # GROUPS has `shown` before the groups that it replaces.
        codes = rows.assign(group=rows.group.cat.codes).groupby(levels, observed=True)
        about = codes[["group", "distance", "high", "low"]].min()
        table.insert(0, "group", np.array(GROUPS)[about.group])
        table.insert(1, "distance", about.distance.to_numpy())
        if self.ranking:
            pairs = zip(about.high, about.low, strict=True)
            table.insert(2, "items", [f"{self.ranking[a]} > {self.ranking[b]}" for a, b in pairs])
        return table

    @checked
    def contrast(self, by: str, over: str = "group") -> pd.DataFrame:
        """Each value of a column minus each earlier one, in accuracy and reaction time.

        If most subjects have both values, the difference is within those subjects, and `paired`
        is true. Otherwise it is between two groups.

        Args:
            by: A column of your file.
            over: "group", "distance" or "pair".
        """
        require_choice("value of over", over, DIVISIONS)
        rows, (column, *levels) = self._divided(self._scored(), by)
        if rows[column].nunique() < 2:
            raise InputError(f"{by} has only one value on the scored trials.")
        return summaries.contrasts(rows, column, [*levels, over])

    @checked
    def effects(self, by: str | None = None) -> pd.DataFrame:
        """The symbolic distance, terminal item and memorisation effects, in units of margin.

        Args:
            by: A column of your file, whose values each get their own rows.
        """
        rows, levels = self._divided(self._scored(), by)
        rows = rows[rows.group != "shown"]
        table: dict[tuple, dict[str, float]] = {}
        for key, part in rows.groupby(levels, observed=True) if levels else [((), rows)]:
            if len(part):
                task = self._task(int(part.n_items.iloc[0]))
                task = replace(task, learned=self._only_taught(part))
                table |= {(*key, name): row for name, row in summaries.effects(part, task).items()}
        columns = ["value", "low", "high", "subjects"]
        return summaries.as_table(table, [*levels, "effect"]).reindex(columns=columns)

    def _only_taught(self, untaught: pd.DataFrame) -> tuple[tuple[int, int], ...]:
        """The pairs that these subjects were taught, and on which those rows have no trial."""
        rows = self._described
        taught = rows[(rows.group == "shown") & rows.subject.isin(untaught.subject.unique())]
        return tuple(_pairs(taught) - _pairs(untaught))

    @checked
    def by_subject(self, by: str = "group", measure: str = "accuracy") -> pd.DataFrame:
        """A row for each subject.

        Args:
            by: What the columns are: "group", "distance", "pair", or a column of your file.
            measure: "accuracy", "rt", or the count of "trials".
        """
        rows, levels = self._division(self._scored(), by)
        table = summaries.per_subject(rows, levels)
        require_choice("measure", measure, table.columns)
        return table[measure].unstack(levels).sort_index(axis=1).reindex(list(self.subjects))

    def _division(self, rows: pd.DataFrame, by: str) -> tuple[pd.DataFrame, list[str]]:
        """As `_divided`, where `by` may also be one of `DIVISIONS`."""
        if by not in DIVISIONS:
            return self._divided(rows, by)
        rows, levels = self._divided(rows, None)
        return rows, [*levels, by]

    def missing_cells(self) -> pd.DataFrame:
        """Each `subject` and `pair` with no scored trial, of pairs that anyone was scored on."""
        missing = []
        for _, rows in self._scored().groupby("n_items"):
            counts = rows.groupby(["subject", "pair"], observed=True).size().unstack(fill_value=0)
            missing += [(counts.index[s], counts.columns[p]) for s, p in np.argwhere(counts == 0)]
        return pd.DataFrame(missing, columns=["subject", "pair"])

    @checked
    def learning_curve(self, by: str = "group", block: int | None = None) -> pd.DataFrame:
        """Accuracy through a session, over all trials, including those outside `where`.

        Args:
            by: "group", "distance", "pair", or a column of your file.
            block: Trials in one point. By default a tenth of the longest session.

        Returns:
            By (trial, `by`), where a trial is a block's last.
        """
        if block is not None and block < 1:
            raise InputError(f"block must be at least 1, got {block}.")
        rows, levels = self._division(self._described.dropna(subset="correct"), by)
        block = block or int(rows.trial.max()) // 10 + 1
        rows = rows.assign(trial=(rows.trial // block + 1) * block)
        table = summaries.over_subjects(rows, ["trial", *levels])
        return table.drop(columns=["margin", "margin_low", "margin_high"])


def pair_numbers(task: Task, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Places in `task.pairs`."""
    number = np.zeros((task.n_items, task.n_items), dtype=int)
    number[tuple(np.array(task.pairs).T)] = range(len(task.pairs))
    return number[first, second]


def _pairs(rows: pd.DataFrame) -> set[tuple[int, int]]:
    return set(rows[["high", "low"]].drop_duplicates().itertuples(index=False, name=None))
