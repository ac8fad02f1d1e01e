"""Reading a table as people save it, and writing one that a spreadsheet will not execute.

A cell is text until its column is used as a number.
"""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import charset_normalizer
import clevercsv
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Shaped
from pyarrow import csv as arrow_csv
from python_calamine import CalamineError, CalamineWorkbook

from ticircuits.errors import InputError

Grid = Shaped[np.ndarray, "row column"]  # of text

MAX_BYTES = 500 * 2**20
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_WIDE_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_WESTERN = "cp1252"
# Bytes do not say which code page they are in. These are signs that it is not the Western one.
_NOT_WESTERN = re.compile(
    r"""
    [À-ÿ][^\0-\x7f\xa0]{2} | [^\0-\x7f\xa0]{2}[À-ÿ] | \b[À-ÿ]{2}\b  # another alphabet
    | [a-z][À-ÖØ-ÞŠŽŒ] | [ðýþƒˆ˜Ÿ]                                  # another letter
    | [A-Za-z][‚„†‡‰¡¢¤¥¦¨¬¯¸¼¾¿] | [a-z]{3}[³¹] | [£¥³¹¯¼¾][a-z]{2}  # a symbol in a word
    """,
    re.VERBOSE,
)
NOTHING = ("", "null", "nan", "na", "n/a", "none", "undefined", "#n/a")
_END = "\x03"  # a last line, which a quotation that is never closed would swallow
_HUNDREDS = re.compile(r"-?\d{2,3}")
_FORMULA_WITHOUT_VALUE = re.compile(
    rb'<c r="(\w+)"(?![^>]*t="str")[^>]*><f(?:[^>]*/>|[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever stops the file from being read is refused under its name."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MB")
        yield
    except InputError:
        raise
    except (OSError, ValueError, csv.Error, zipfile.BadZipFile, CalamineError) as error:
        why = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise InputError(f"Cannot read {path}: {why}.") from None


def _looks_western(text: str) -> bool:
    beyond_ascii = re.finditer(r"[^\0-\x7f]+", text)
    in_context = {text[max(each.start() - 3, 0) : each.end() + 2] for each in beyond_ascii}
    return not any(map(_NOT_WESTERN.search, in_context))


def read_text(path: Path, encoding: str | None = None) -> str:
    """A file in Unicode shows that it is. Any other is in `encoding`, by default Western."""
    content = path.read_bytes()
    is_wide = b"\0" in content[:200]
    matches = charset_normalizer.from_bytes(
        content,
        steps=1,
        chunk_size=64,
        threshold=np.inf,
        cp_isolation=_WIDE_ENCODINGS if is_wide else ["utf_8"],
        preemptive_behaviour=False,
    )
    if matches:
        return str(matches.best())
    text = content.decode(encoding or _WESTERN, errors="replace")
    if "\ufffd" in text or (encoding is None and not _looks_western(text)):
        raise ValueError(
            f"it is neither Unicode nor plainly in {encoding or 'the Western encoding'}. Save it "
            "as UTF-8. For trials, you can name its encoding instead, such as cp1251 or cp932"
        )
    return text


@lru_cache(maxsize=256)
def separator(sample: str) -> str:
    dialect = clevercsv.Detector().detect(sample, delimiters=list(",;\t| "))
    return (dialect and dialect.delimiter) or ","


def split_lines(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)


def as_table(grid: Grid) -> pa.Table:
    columns = [pa.array(column, pa.large_string()) for column in grid.T]
    return pa.table(columns, list(map(str, range(len(columns)))))


def _parse(content: bytes, delimiter: str, width: int) -> tuple[pa.Table, dict[int, str]]:
    """The rows that have `width` cells, and the text of the others by their place."""
    ragged: dict[int, str] = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    names = list(map(str, range(width)))
    table = arrow_csv.read_csv(
        pa.BufferReader(content),
        arrow_csv.ReadOptions(use_threads=False, block_size=len(content), column_names=names),
        arrow_csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
        ),
    )
    return table, ragged


def parse_together(texts: Sequence[str], delimiter: str, width: int) -> list[pa.Table] | None:
    """Each text's rows, in half the time that small files take one by one. None if any text has a
    row of another width or an open quotation, which are for `parse_table`."""
    if any(_END in text for text in texts):
        return None
    end = f"{_END}{delimiter * (width - 1)}\n".encode()
    parts = []
    for text in texts:
        parts += [text.encode(), b"" if text.endswith("\n") else b"\n", end]
    table, ragged = _parse(b"".join(parts), delimiter, width)
    ends = np.flatnonzero(pc.equal(table[0], _END))
    if ragged or len(ends) < len(texts):
        return None
    return [table[before + 1 : last] for before, last in pairwise([-1, *ends])]


def parse_table(text: str, delimiter: str, width: int, first_row: int) -> pa.Table:
    """Every row as `width` cells of text. A short row is padded, and a long one must end empty."""
    table, ragged = _parse(f"{text}\n{_END}".encode(), delimiter, width)
    if not ragged or ragged.popitem()[1] != _END:
        raise ValueError("a quotation mark is never closed")
    if not ragged:
        return table
    grid = np.full((len(ragged), width), "", dtype=object)
    for cells, (number, line) in zip(grid, ragged.items(), strict=True):
        found = next(split_lines(line, delimiter), [])
        if any(map(str.strip, found[width:])):
            raise ValueError(f"row {first_row + number} has more cells than the header")
        cells[: len(found)] = found[:width]
    whole = np.delete(np.arange(len(table) + len(ragged)), list(ragged))
    return pa.concat_tables([table, as_table(grid)]).take(np.argsort([*whole, *ragged]))


def _require_stored_values(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 20} MB")
        for name in archive.namelist():
            if "worksheets/" in name and (
                cell := _FORMULA_WITHOUT_VALUE.search(archive.read(name))
            ):
                raise ValueError(
                    f"the formula in {cell[1].decode()} has no stored value. Open the workbook in "
                    "a spreadsheet program, and save it"
                )


def _grid(book: CalamineWorkbook, name: str, knows_merges: bool) -> Grid:
    def text(cell: object) -> str:
        return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)

    sheet = book.get_sheet_by_name(name, load_merged_cells=knows_merges)
    rows = [list(map(text, row)) for row in sheet.to_python(skip_empty_area=False)]
    grid = np.array(rows, dtype=object, ndmin=2)
    # A cell that is merged down a column holds for each of its rows.
    for (top, left), (bottom, _) in (knows_merges and sheet.merged_cell_ranges) or ():
        grid[top : bottom + 1, left : left + 1] = grid[top : top + 1, left : left + 1]
    return grid


def read_workbook(path: Path) -> dict[str, Grid]:
    if zipfile.is_zipfile(path):
        _require_stored_values(path)
    with CalamineWorkbook.from_path(str(path)) as book:
        knows_merges = path.suffix.lower() != ".ods"
        return {name: _grid(book, name, knows_merges) for name in book.sheet_names}


def plain_text(value: object) -> str:
    """Trimmed, and with one spelling for an accented or a full-width letter."""
    return unicodedata.normalize("NFKC", str(value)).strip().lstrip("\ufeff")


def as_text(column: pd.Series) -> pd.Series:
    """Plain, and categorical so that work on a cell is done once for each different value."""
    codes, values = pd.factorize(column)
    # A space after the separator leaves a cell's quotation marks in place.
    plain = [plain_text(value).strip('"') for value in values.to_numpy(object)]
    merged, distinct = pd.factorize(np.array([*plain, ""], dtype=object))
    cells = pd.Categorical.from_codes(merged[codes], pd.Index(distinct, dtype=object))
    return pd.Series(cells, column.index, name=column.name)


def texts(cells: pd.Series) -> list[str]:
    """The different values of a column from `as_text`."""
    return cells.array.categories.tolist()


def each_value(cells: pd.Series, values: np.ndarray | list, kind: type | None = None) -> pd.Series:
    """`values` has an entry for each of `texts(cells)`."""
    return pd.Series(np.asarray(values, kind)[cells.array.codes], cells.index, kind, cells.name)


def says_nothing(text: str) -> bool:
    return len(text) < 10 and text.lower() in NOTHING


def is_nothing(cells: pd.Series) -> pd.Series:
    return each_value(cells, list(map(says_nothing, texts(cells))))


def as_number(text: str) -> float:
    """With a decimal point or comma, or a per cent sign. NaN if it is no number."""
    try:
        return np.nan if "_" in text else float(text)
    except ValueError:
        if text.endswith("%"):
            return as_number(text.rstrip("%")) / 100
        usual = text.replace(",", ".").replace("−", "-")
        return np.nan if usual == text else as_number(usual)


def as_numbers(cells: pd.Series) -> pd.Series:
    return each_value(cells, list(map(as_number, texts(cells))))


def may_be_thousands(cells: pd.Series) -> pd.Series:
    """Where 1,250 could be 1250 as well as 1.25, since no cell such as 0,75 settles it.

    Programs write 1.250 for a decimal, so a point is in doubt only beside a cell such as 734.
    """
    values, in_doubt = texts(cells), set[str]()
    candidates = [text for text in values if text[-4:-3] in (",", ".")]
    for mark in {text[-4] for text in candidates}:
        grouped = set(
            filter(re.compile(rf"-?[1-9]\d{{0,2}}([{mark}]\d{{3}})+").fullmatch, candidates)
        )
        decimals = filter(re.compile(rf"-?\d*[{mark}]\d+").fullmatch, values)
        is_settled = any(text not in grouped for text in decimals)
        if not is_settled and (mark == "," or any(map(_HUNDREDS.fullmatch, values))):
            in_doubt |= grouped
    return each_value(cells, [text in in_doubt for text in values])


def to_csv(table: pd.DataFrame) -> str:
    """A spreadsheet runs text that starts like a formula, unless a ' stands before it."""

    def inert(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    safe = table.map(inert).rename(columns=inert)
    return safe.to_csv(index=False, float_format="%.6g", lineterminator="\n")
