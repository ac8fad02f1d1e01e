"""Reading a table as people save it, and writing one that a spreadsheet will not execute.

A cell is text until its column is used as a number.
"""

import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Shaped
from pyarrow import csv
from python_calamine import CalamineError, CalamineWorkbook

from ticircuits.errors import InputError

Grid = Shaped[np.ndarray, "row column"]  # of text

MAX_BYTES = 500 * 2**20
TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
BINARY_SUFFIXES = (".xlsb", ".xls")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".ods", *BINARY_SUFFIXES)
SEPARATORS = "\t;|, "
_BYTE_ORDER_MARKS = {b"\xef\xbb": "utf-8-sig", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
NO_NAME = ("", "null", "nan", "n/a", "undefined")
NOTHING = (*NO_NAME, "na", "none")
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
    except UnicodeError:
        raise InputError(
            f"Cannot read {path}: it is in another encoding, or is no text. Save it as UTF-8. For "
            "trials, you can instead name the one encoding of all the files, such as cp1252 for "
            "Excel's CSV in Western languages."
        ) from None
    except (OSError, LookupError, ValueError, zipfile.BadZipFile, CalamineError) as error:
        why = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        raise InputError(f"Cannot read {path}: {why}.") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """As its byte-order mark says, or else in `encoding`, by default UTF-8. Bytes that do not fit
    are refused by `parse`, so that they do no harm in a folder's stray file."""
    content = path.read_bytes()
    encoding = _BYTE_ORDER_MARKS.get(content[:2], encoding or "utf-8")
    text = io.TextIOWrapper(io.BytesIO(content), encoding, "surrogateescape").read()
    # A code page takes any bytes, and so would garble a file in UTF-8 beside its own.
    is_garbled = "utf" not in encoding.lower() and not content.isascii() and _is_utf8(content)
    if is_garbled or "\0" in text:
        raise UnicodeError
    return text


def _is_utf8(content: bytes) -> bool:
    return "\ufffd" not in content.decode(errors="replace")


def _read_csv(text: str, separator: str, width: int, on_ragged: Callable | None) -> pa.Table:
    names = list(map(str, range(width)))
    content = text.encode()
    return csv.read_csv(
        pa.BufferReader(content),
        csv.ReadOptions(use_threads=False, block_size=len(content), column_names=names),
        csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_ragged,
        ),
        csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())),
    )


def parse(text: str, separator: str, width: int) -> pa.Table:
    """Every row as `width` cells of text. A short row is padded, and a long one must end empty."""
    ragged: list[csv.InvalidRow] = []

    def set_aside(row: csv.InvalidRow) -> str:
        ragged.append(row)
        return "skip"

    def padded(row: csv.InvalidRow) -> str:
        extra = row.actual_columns - width
        if row.text.count('"') % 2 or not row.text.endswith(separator * extra):
            raise ValueError(
                f"row {row.number} has more cells than the header, or a stray quotation mark"
            )
        if separator == " ":  # where an empty cell leaves no trace, and could be any
            raise ValueError(f"row {row.number} has fewer cells than the header")
        return row.text.removesuffix(separator * extra) + separator * -extra + "\n"

    if separator == " ":
        text = re.sub("(?m)^ +| +$| +(?= )", "", text)  # which line up the columns
    table = _read_csv(text, separator, width, set_aside)
    if not ragged:
        return table
    mended = _read_csv("".join(map(padded, ragged)), separator, width, None)
    places = [row.number - 1 for row in ragged]
    whole = np.delete(np.arange(len(table) + len(ragged)), places)
    return pa.concat_tables([table, mended]).take(np.argsort([*whole, *places]))


def _with_errors_as_text(path: Path) -> io.BytesIO:
    """Calamine gives an empty cell for #REF!, and for a formula that was never calculated."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(copy, "w") as mended:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES >> 20} MB")
        for name in archive.namelist():
            content = archive.read(name)
            if cell := _FORMULA_WITHOUT_VALUE.search(content):
                raise ValueError(
                    f"the formula in {cell[1].decode()} has no stored value. Open the workbook in "
                    "a spreadsheet program, and save it"
                )
            content = content.replace(b' t="e"', b' t="str"')  # Excel
            content = content.replace(
                b' office:string-value="" calcext:value-type="error"', b""
            )  # LibreOffice
            mended.writestr(name, content)
    copy.seek(0)
    return copy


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
    is_xml = path.suffix.lower() not in BINARY_SUFFIXES
    with CalamineWorkbook.from_object(_with_errors_as_text(path) if is_xml else path) as book:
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
    return text.lower() in NOTHING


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
