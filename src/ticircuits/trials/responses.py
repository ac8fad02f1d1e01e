"""What the subject answered on each trial, and when the trial took place."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from natsort import natsorted

from ticircuits.errors import InputError
from ticircuits.spreadsheets import as_numbers, each_value, is_nothing, says_nothing, texts
from ticircuits.trials import cells as read
from ticircuits.trials.hierarchy import has_items


def chosen_items(choice: pd.Series, pairs: pd.DataFrame, sides: Sequence[object]) -> pd.Series:
    """The key of the item that each cell names, by itself or by its side."""
    said = read.keys(choice)
    chosen = said
    for side, slot in zip(sides, pairs, strict=False):
        chosen = chosen.mask(said == read.value_key(side), pairs[slot])
    return chosen


def with_late_answers(
    cells: read.Cells,
    choice: str,
    pairs: pd.DataFrame,
    sides: Sequence[object],
    subjects: pd.Series,
) -> read.Cells:
    """jsPsych may put an answer on the row of a later screen, which has no items. That row then
    fills the empty cells of the unanswered trial before it."""
    shows_items = has_items(pairs)
    is_answered = ~is_nothing(cells[choice]).to_numpy()
    trial = np.maximum.accumulate(np.where(shows_items, np.arange(len(pairs)), 0))
    owner, file = subjects.to_numpy(), cells.index.codes[0]
    is_late = ~shows_items & is_answered & shows_items[trial] & ~is_answered[trial]
    late = np.flatnonzero(is_late & (file[trial] == file))
    late = late[owner[trial[late]] == owner[late]]
    shown = pairs.iloc[trial[late]].set_axis(cells.index[late])
    chosen = chosen_items(cells[choice].iloc[late], shown, sides)
    late = late[(shown.to_numpy() == chosen.to_numpy()[:, None]).any(axis=1)]
    if not len(late):
        return cells
    trials, first_answers = np.unique(trial[late], return_index=True)
    answers, filled = late[first_answers], cells.raw.copy()
    for name, column in cells.raw.items():
        is_empty = [
            pd.isna(cell) or says_nothing(str(cell).strip()) for cell in column.iloc[trials]
        ]
        source = np.arange(len(column))
        source[trials] = np.where(is_empty, answers, trials)
        filled[name] = column.iloc[source].set_axis(column.index)
    return read.Cells(filled)


def _sort_key(column: pd.Series) -> np.ndarray:
    every_row = pd.Series(True, column.index)
    read.refuse(is_nothing(column), lambda _: f"{column.name} is empty, so its order is not known")
    values = list(column.unique())
    if as_numbers(column).notna().all():
        return read.numbers(column, every_row).to_numpy()
    if read.DATE.fullmatch(values[0]):
        return read.dates(column, every_row).to_numpy().astype(int)
    if len({re.sub(r"\d+", "", value).lower() for value in values}) > 1:
        raise InputError(
            f"{column.name} has no order of its own: it holds {', '.join(values[:5])}. order takes "
            "numbers, dates, or names that differ by a number, such as day2 and day10."
        )
    places = {value: at for at, value in enumerate(natsorted(values, key=str.lower))}
    return each_value(column, [places.get(text, -1) for text in texts(column)]).to_numpy()


def in_order(columns: list[pd.Series], sessions: np.ndarray) -> np.ndarray:
    """The rows' positions, by session and then by those columns. Ties keep the file's order."""
    keys = [sessions, *map(_sort_key, columns)]
    order = np.lexsort(keys[::-1])
    is_tied = np.all([np.diff(key[order]) == 0 for key in keys], axis=0)
    place_in_session = pd.Series(sessions).groupby(sessions).cumcount().to_numpy()
    # Ties that lie apart come from a count that starts again, and sorting would shuffle its runs.
    is_apart = is_tied & (np.diff(place_in_session[order]) > 1)
    read.refuse(
        pd.Series(is_apart, columns[0].index[order[1:]]),
        lambda _: (
            "an earlier trial of this subject has the same place in the order. Name the column of "
            "the block or the day too, as in order=['block', 'trial']"
        ),
    )
    return order
