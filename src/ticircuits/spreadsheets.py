"""Reading a table as people save it, and writing one that a spreadsheet will not execute."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from ticircuits.errors import InputError

MAX_BYTES = 200 * 2**20
# A comma comes late, since where another separator fits it is the decimal mark.
_SEPARATORS = ("\t", ";", ",", " ")
_SAMPLE_LINES = 200


def _split(text: str, separator: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)


def _separator(text: str) -> str:
    """The first that cuts most lines into the same number of cells."""
    sample = "".join(io.StringIO(text).readlines()[:_SAMPLE_LINES])
    for separator in _SEPARATORS:
        widths = Counter(len(row) for row in _split(sample, separator) if row)
        for width, count in widths.most_common(1):
            if width > 1 and 2 * count >= widths.total():
                return separator
    return ","


def read_cells(path: Path) -> pd.DataFrame:
    """Every cell as trimmed text, indexed by row number, without empty rows or a title on top."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MB.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = list(_split(text, _separator(text)))
    except UnicodeDecodeError:
        raise InputError(f"Cannot read {path}: save it as UTF-8.") from None
    except csv.Error as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    columns = zip_longest(*rows, fillvalue="")
    cells = pd.DataFrame({n: [cell.strip() for cell in column] for n, column in enumerate(columns)})
    cells.index += 1
    filled = (cells != "").sum(axis=1)
    if not filled.any():
        raise InputError(f"{path} is empty.")
    is_title = (filled <= 1).cummin() & (filled.max() > 2)
    cells = cells[(filled > 0) & ~is_title]
    return cells.loc[:, (cells != "").any()]


def as_numbers(cells: pd.Series) -> pd.Series:
    """With a decimal point or comma. NaN where a cell is no number."""
    return pd.to_numeric(cells.str.replace(",", ".", regex=False), errors="coerce").astype(float)


def to_csv(table: pd.DataFrame) -> str:
    """A spreadsheet runs text that starts like a formula, unless a ' stands before it."""

    def inert(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    safe = table.map(inert).rename(columns=inert)
    return safe.to_csv(index=False, float_format="%.6g", lineterminator="\n")
