"""Reading a table as people save it, and writing one that a spreadsheet will not execute."""

import csv
import unicodedata
import zipfile
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from ticircuits.errors import InputError

MAX_BYTES = 500 * 2**20
TEXT_SUFFIXES, EXCEL_SUFFIXES = (".csv", ".tsv", ".txt"), (".xlsx", ".xlsm")
# A comma comes late, since where another separator fits it is the decimal mark.
_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLE_LINES = 500
_NOTHING = ("", "null", "nan", "na", "n/a", "none", "undefined", "#n/a")


def _shape(lines: list[str]) -> tuple[str, int]:
    """The first separator that cuts most lines alike, and the most cells in a line."""
    found = {}
    for separator in _SEPARATORS:
        rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        widths = Counter(len(row) for row in rows if row)
        width, count = max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))
        found[separator] = max(widths, default=1)
        if width > 1 and 2 * count >= widths.total():
            return separator, found[separator]
    return ",", found[","]


def _read_text(path: Path) -> pd.DataFrame:
    with path.open(encoding="utf-8-sig") as file:
        separator, width = _shape(list(islice(file, _SAMPLE_LINES)))
    return pd.read_csv(
        path,
        sep=separator,
        header=None,
        names=range(width),
        dtype="category",
        encoding="utf-8-sig",
        keep_default_na=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )


def plain_text(value: object) -> str:
    """Trimmed, and with one spelling for an accented or a full-width letter."""
    return unicodedata.normalize("NFKC", str(value)).strip()


def as_text(column: pd.Series) -> pd.Series:
    """Plain, and categorical so that work on a cell is done once for each different value."""
    codes, values = pd.factorize(column)
    text = np.array([*map(plain_text, values), ""], dtype=object)
    merged, distinct = pd.factorize(text)
    return pd.Series(pd.Categorical.from_codes(merged[codes], distinct), column.index)


def _tidy(raw: pd.DataFrame) -> pd.DataFrame:
    cells = pd.DataFrame({name: as_text(raw[name]) for name in raw}).set_axis(raw.index + 1)
    filled = cells != ""
    return cells.loc[filled.any(axis=1), filled.any()]


def read_sheets(path: Path) -> dict[str, pd.DataFrame]:
    """Every cell as text, by the row's number, without empty rows. A text file's sheet is ""."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MB")
        if path.suffix.lower() == ".xls":
            raise ValueError("save it as .xlsx or .csv")
        if path.suffix.lower() not in EXCEL_SUFFIXES:
            return {"": _tidy(_read_text(path))}
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 20} MB")
        sheets = pd.read_excel(path, None, header=None, dtype=object, keep_default_na=False)
        return {str(name): _tidy(sheet) for name, sheet in sheets.items()}
    except UnicodeDecodeError:
        raise InputError(f"Cannot read {path}: save it as UTF-8.") from None
    except (OSError, ValueError, KeyError, csv.Error, zipfile.BadZipFile) as error:
        why = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise InputError(f"Cannot read {path}: {why}.") from None


def each_value(cells: pd.Series, values: pd.Index | np.ndarray) -> pd.Series:
    """`values` has an entry for each category of `cells`."""
    return pd.Series(np.asarray(values)[cells.cat.codes], cells.index)


def is_nothing(cells: pd.Series) -> pd.Series:
    return each_value(cells, cells.cat.categories.str.lower().isin(_NOTHING))


def as_numbers(cells: pd.Series) -> pd.Series:
    """With a decimal point or comma, or a per cent sign. NaN where a cell is no number."""
    text = cells.cat.categories.str.replace(",", ".").str.replace("−", "-")
    numbers = pd.to_numeric(text.str.removesuffix("%").str.strip(), errors="coerce").astype(float)
    return each_value(cells, np.where(text.str.endswith("%"), numbers / 100, numbers))


def may_be_thousands(cells: pd.Series) -> pd.Series:
    """Where a cell such as 1,250 could be 1250 as well as 1.25, since no other cell settles it."""
    text = cells.cat.categories
    grouped = text.str.fullmatch(r"-?[1-9]\d{0,2}([.,]\d{3})+")
    has_decimals = (text.str.fullmatch(r"-?\d*[.,]\d+") & ~grouped).any()
    return each_value(cells, grouped & ~has_decimals)


def to_csv(table: pd.DataFrame) -> str:
    """A spreadsheet runs text that starts like a formula, unless a ' stands before it."""

    def inert(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    safe = table.map(inert).rename(columns=inert)
    return safe.to_csv(index=False, float_format="%.6g", lineterminator="\n")
