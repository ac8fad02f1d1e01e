"""When each trial took place."""

import re

import numpy as np
import pandas as pd
from natsort import natsorted

from ticircuits.errors import InputError
from ticircuits.spreadsheets import as_numbers, as_text, each_value, is_nothing, texts
from ticircuits.trials import cells as read

_TIME_OF_DAY = re.compile(r"(?i)([01]?\d|2[0-3]):\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?")


def _sort_key(column: pd.Series) -> np.ndarray:
    every_row = pd.Series(True, column.index)
    read.refuse(is_nothing(column), lambda _: f"{column.name} is empty, so its order is not known")
    if read.DATE.fullmatch(column.iloc[0]):
        return read.dates(column, every_row).to_numpy().astype(int)
    values = column.drop_duplicates().tolist()
    if all(map(_TIME_OF_DAY.fullmatch, values)):
        # Any one day will do.
        return read.dates(as_text("2000-01-01 " + column.astype(str)), every_row).to_numpy(int)
    if as_numbers(column).notna().all():
        return read.numbers(column, every_row).to_numpy()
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
