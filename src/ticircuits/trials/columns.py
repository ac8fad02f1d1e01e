"""The user's own columns, which stand beside ours in `Trials.table`."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from natsort import natsorted

from ticircuits.errors import InputError, unknown
from ticircuits.spreadsheets import NOTHING, as_text, may_be_thousands
from ticircuits.trials.cells import Cells, column_key, names
from ticircuits.trials.sources import Sheet

OWN_COLUMNS = (
    *("subject", "session", "first", "second", "n_items", "correct", "rt", "weight"),
    *("scored", "feedback", "misled", "taught"),
)
_PREFIX = "original_"  # for a column of the user's whose name is one of ours
_IN_TABLES = (
    *("group", "distance", "pair", "ordered_pair", "trial", "high", "low", "contrast", "effect"),
    *("accuracy", "margin", "value", "items", "subjects", "trials", "paired"),
)
_MAX_LEVELS = 200


def _typed(raw: pd.Series) -> pd.Series:
    """A file's column for `Trials.table`: numbers if every cell is one, and otherwise text."""
    text = pa.array(raw)
    # A longer cell is no number, and may be a page of HTML.
    if pc.max(pc.binary_length(text)).as_py() > 30:
        return text.to_pandas()
    text = pc.utf8_trim_whitespace(text)
    # Programs write None or NA for a missing number. People write none for a dose.
    is_missing = pc.and_(
        pc.is_in(pc.utf8_lower(text), pa.array(NOTHING)), pc.not_equal(text, "none")
    )
    digits = pc.if_else(is_missing, None, text)
    if pc.any(pc.match_substring(text, ",")).as_py() and not may_be_thousands(as_text(raw)).any():
        digits = pc.replace_substring(digits, ",", ".")
    # Long ids would round alike.
    has_long_id = pc.any(pc.match_substring_regex(text, r"^\d{16,}$")).as_py()
    for kind in [pa.int64()] if has_long_id else [pa.int64(), pa.float64()]:
        with suppress(pa.ArrowInvalid):
            return digits.cast(kind).to_pandas()
    return pc.if_else(pc.equal(text, ""), None, text).to_pandas()


def other_columns(
    found: Sheet, cells: Cells, rows: np.ndarray, named: dict[str, str]
) -> pd.DataFrame:
    """The file's own columns. One that has a name of ours, and another meaning, gets a prefix."""
    taken = set(OWN_COLUMNS) if "rt" in named else set(OWN_COLUMNS) - {"rt"}
    columns = {}
    for key in cells.raw:
        if key not in ("subject", "rt") or named.get(key) != key:
            column = cells.uncleaned(key).reset_index(drop=True)
            name = _PREFIX + key if key in taken else found.spellings[key]
            columns[name] = _typed(column) if found.is_text else column
    table = pd.DataFrame(columns, copy=False)
    is_whole = np.array_equal(rows, table.index)
    return table if is_whole else table.take(rows).reset_index(drop=True)


def as_levels(table: pd.DataFrame, name: str) -> pd.Series:
    """A column as categories, under a name that nothing in our tables has."""
    own = {column_key(column): column for column in table}
    key = column_key(name)
    found = own.get(_PREFIX + key) or own.get(key) or own.get(key.removeprefix(_PREFIX))
    if found is None:
        raise unknown("column", name, own)
    values = table[found]
    if not pd.api.types.is_numeric_dtype(values):
        values = names(as_text(values)).replace("", np.nan)
    if len(levels := values.dropna().unique()) > _MAX_LEVELS and found != "subject":
        raise InputError(f"{name} has {len(levels):,} values; the limit is {_MAX_LEVELS}.")
    is_taken = found.removesuffix("_low").removesuffix("_high") in (*_IN_TABLES, *OWN_COLUMNS)
    column = pd.Series(pd.Categorical(values, natsorted(levels)), values.index)
    return column.rename(_PREFIX + found if is_taken else found)
