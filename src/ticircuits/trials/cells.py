"""A column of text, read as what it is used for: names, numbers, truth values or dates.

Each function takes a column of `Cells`. It refuses a cell only among the `used` rows.
"""

import re
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ticircuits.errors import InputError
from ticircuits.spreadsheets import (
    NO_NAME,
    as_numbers,
    as_text,
    each_value,
    is_nothing,
    may_be_thousands,
    plain_text,
    texts,
)

_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "t", "correct", "right"), 1.0),
    **dict.fromkeys(("false", "no", "n", "f", "incorrect", "wrong"), 0.0),
}
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = rf"(?:\d+[-/.]\d\d?[-/.]|\d+[-/. ]+{_MONTH}[-/., ]+|{_MONTH}[. ]+\d\d?,? )\d+"
# PsychoPy writes 2024-01-31_14h05.33.120.
_TIME = (
    r"(?P<hour>[01]?\d|2[0-3])[:h.]?(?P<minute>[0-5]\d)(?:[:.]?(?P<second>\d\d(?:\.\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?(?:[-+][\d:]+)?"
)
_TIME_STAMP = rf"(?i)^(?P<day>{_DAY})(?:[ T_,]+{_TIME})?$"
DATE = re.compile(rf"(?i){_DAY}([ T_,].*)?")
_YEAR_FIRST = re.compile(r"\d{4}\D")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A")


class Cells:
    """The `kept` rows of a table whose index is (file, row). A column is copied and made text only
    when it is used, since most never are, and some hold pages of HTML."""

    def __init__(self, raw: pd.DataFrame, kept: np.ndarray | slice = slice(None)) -> None:
        self.raw, self.kept, self.index = raw, kept, raw.index[kept]
        self._columns: dict[str, pd.Series] = {}

    def uncleaned(self, key: str) -> pd.Series:
        return pd.Series(self.raw[key].array[self.kept], self.index, name=key, copy=False)

    def __getitem__(self, key: str) -> pd.Series:
        if key not in self._columns:
            self._columns[key] = as_text(self.uncleaned(key))
        return self._columns[key]


def refuse(rows: pd.Series, describe: Callable[[int], str]) -> None:
    """If any row is marked. `describe` is given the position of the first."""
    if rows.any():
        at = int(rows.to_numpy().argmax())
        file, row = rows.index[at]
        more = f" ({rows.sum():,} rows are like that.)" if rows.sum() > 1 else ""
        raise InputError(f"In {file}, row {row}: {describe(at)}.{more}")


def refuse_cells(cells: pd.Series, rows: pd.Series, why: str) -> None:
    refuse(rows, lambda at: f"{cells.name} is {cells.iloc[at][:80]!r}, {why}")


@lru_cache(maxsize=4096)
def column_key(name: object) -> str:
    """A column's name, whatever its letter case and spacing."""
    return "_".join(plain_text(name).lower().split())


def value_key(value: object) -> str:
    """3, 03 and 3,0 are one value, as are b and B. Digits stay text: long ids may round alike."""
    text = plain_text(value)
    if number := re.fullmatch(r"(-?)0*(\d+)(?:[.,](\d+))?", text):
        sign, whole, decimals = number.groups("")
        return f"{sign}{whole}.{decimals}" if decimals.strip("0") else sign + whole
    return " ".join(text.lower().split())


def keys(cells: pd.Series) -> pd.Series:
    """Each cell's `value_key`, or "" where it holds no name. "none" and "NA" are names."""
    found = ["" if text.lower() in NO_NAME else value_key(text) for text in texts(cells)]
    return each_value(cells, found, object)


def names(cells: pd.Series) -> pd.Series:
    """As `keys`, but with each name as it was first spelled, and numbers without padding."""
    spellings = dict.fromkeys(NO_NAME, "")

    def spelled(text: str) -> str:
        key = "" if _SPREADSHEET_ERROR.fullmatch(text) else value_key(text)
        return spellings.setdefault(key, key if key.isdecimal() else text)

    return each_value(cells, list(map(spelled, texts(cells))), object)


def are_errors(cells: pd.Series) -> pd.Series:
    return each_value(cells, [bool(_SPREADSHEET_ERROR.fullmatch(text)) for text in texts(cells)])


def numbers(cells: pd.Series, used: pd.Series) -> pd.Series:
    """NaN where a cell holds nothing."""
    values = as_numbers(cells)
    if (is_unread := used & values.isna()).any():
        refuse_cells(cells, is_unread & ~is_nothing(cells), "not a number")
    refuse_cells(cells, used & may_be_thousands(cells), "so save it without a thousands separator")
    return values


def shares(cells: pd.Series) -> pd.Series:
    """1 for true, 0 for false, a number from 0 to 1 as itself, and otherwise NaN."""
    words = [_TRUTH.get(text.lower(), np.nan) for text in texts(cells)]
    values = as_numbers(cells).fillna(each_value(cells, words))
    return values.where(values.between(0, 1))


def truths(cells: pd.Series, used: pd.Series) -> pd.Series:
    """1, 0, or NaN where a cell holds nothing."""
    values = shares(cells)
    refuse_cells(cells, used & ~values.isin((0, 1)) & ~is_nothing(cells), "not true or false")
    return values


def dates(cells: pd.Series, used: pd.Series) -> pd.Series:
    """NaT where a cell holds nothing. 01/02/2024 needs another cell to say which is the day."""
    parts = pc.extract_regex(pa.array(texts(cells)), _TIME_STAMP)
    hour, minute, second = (
        pc.utf8_lpad(parts.field(name), 1, "0").cast(pa.float64()).to_numpy()
        for name in ("hour", "minute", "second")
    )
    half = pc.utf8_lower(parts.field("half")).to_numpy(zero_copy_only=False)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "pm"))
    times = np.round(1e6 * (3600 * hour + 60 * minute + second)).astype("timedelta64[us]")
    days = parts.field("day").dictionary_encode()  # which are few, and slow to parse

    def parsed(day_first: bool) -> pd.Series:
        values = [_date(each, day_first) for each in days.dictionary.to_pylist()]
        return each_value(cells, np.array(values, "datetime64[us]")[days.indices] + times)

    is_filled = used & ~is_nothing(cells)
    fewer, more = sorted((parsed(True), parsed(False)), key=lambda each: each.count())
    refuse_cells(cells, is_filled & more.isna(), "not a date like the others")
    if fewer.count() == more.count():
        why = "whose day and month could be either way round. Write dates as 2024-01-31"
        refuse_cells(cells, is_filled & (fewer != more), why)
    return more


def _date(text: str, day_first: bool) -> np.datetime64:
    first, second, *_ = (*re.split(r"[-/.]", text), "")
    is_either_way = not _YEAR_FIRST.match(text) and (first + second).isdecimal()
    if not text or (is_either_way and int(second if day_first else first) > 12):
        return np.datetime64("NaT")
    date = pd.to_datetime(text, dayfirst=day_first and is_either_way, errors="coerce")
    return date.to_datetime64()
