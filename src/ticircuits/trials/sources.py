"""From files, folders or a DataFrame to one table of text, under the header that was meant."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from ticircuits.errors import InputError, unknown
from ticircuits.files import PathLike
from ticircuits.spreadsheets import EXCEL_SUFFIXES, TEXT_SUFFIXES, as_text, plain_text, read_sheets

Source: TypeAlias = PathLike | Sequence[PathLike] | pd.DataFrame
MAX_ROWS = 10_000_000
_ROWS_ABOVE_HEADER = 50


def key(name: object) -> str:
    """A column's name, whatever its letter case and spacing."""
    return "_".join(plain_text(name).lower().split())


def _paths(source: PathLike | Sequence[PathLike]) -> tuple[dict[Path, bool], list[str]]:
    """Each file with whether it was named outright, and the names of a folder's other files."""
    paths, strays = {}, []
    for given in [source] if isinstance(source, str | Path) else source:
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        for entry in sorted(path.rglob("*")) if path.is_dir() else ():
            is_hidden = any(
                p.startswith((".", "~$", "__MACOSX")) for p in entry.relative_to(path).parts
            )
            if (
                entry.is_file()
                and not is_hidden
                and entry.suffix.lower() in (*TEXT_SUFFIXES, *EXCEL_SUFFIXES, ".xls")
            ):
                paths[entry] = False
            elif entry.is_file():
                strays.append(entry.name)
        if not path.is_dir():
            paths[path] = True
    return paths, strays


def _header(cells: pd.DataFrame, wanted: Sequence[str]) -> tuple[int, list[str]]:
    """The row near the top that has the most of the wanted names, and then the most cells."""
    rows = [list(map(key, row)) for row in cells.head(_ROWS_ABOVE_HEADER).to_numpy()]
    fits = [(len(set(wanted) & set(row)), sum(map(bool, row))) for row in rows]
    best = fits.index(max(fits)) if rows else 0
    return best, rows[best] if rows else []


def _named(
    cells: pd.DataFrame, names: list[str], wanted: Sequence[str], where: object
) -> pd.DataFrame:
    for name in wanted:
        if name not in names:
            raise InputError(f"In {where}: {unknown('column', name, filter(None, names))}")
        if names.count(name) > 1:
            raise InputError(f"In {where}: {names.count(name)} columns are called {name!r}.")
    return cells.set_axis(names, axis=1)[
        [name for name in names if name and names.count(name) == 1]
    ]


def _mentions(path: Path, wanted: Sequence[str]) -> bool:
    """A folder's .txt file is more often a note than a table."""
    with path.open("rb") as file:
        start = file.read(2**16).lower().replace(b"\0", b"").replace(b" ", b"_")
    return all(name.encode() in start for name in wanted)


def _read_file(
    path: Path, wanted: Sequence[str], sheet: str | None, required: bool
) -> pd.DataFrame | None:
    if not required and path.suffix.lower() == ".txt" and not _mentions(path, wanted):
        return None
    sheets = read_sheets(path)
    if sheet is not None:
        if sheet not in sheets:
            raise InputError(f"In {path}: {unknown('sheet', sheet, sheets)}")
        sheets = {sheet: sheets[sheet]}
    headers = {name: _header(cells, wanted) for name, cells in sheets.items()}
    found = {name: len(set(wanted) & set(names)) for name, (_, names) in headers.items()}
    whole = [name for name in found if found[name] == len(set(wanted))]
    if len(whole) > 1:
        raise InputError(
            f"In {path}: the sheets {whole} all have those columns. Choose with sheet=."
        )
    best = max(found, key=lambda name: found[name])
    # A folder may hold other tables, such as a list of subjects, which share a column at most.
    if found[best] <= 1 and not required:
        return None
    if sheets[best].empty:
        raise InputError(f"{path} is empty.")
    row, names = headers[best]
    return _named(sheets[best].iloc[row + 1 :], names, wanted, path)


def gather(
    source: Source, wanted: Sequence[str], sheet: str | None
) -> tuple[pd.DataFrame, list[str]]:
    """The cells by (file, row), and the names of the files in a folder that hold no trials."""
    parts, strays = {}, list[str]()
    if isinstance(source, pd.DataFrame):
        flat = source.reset_index(drop=source.index.names == [None])
        cells = pd.DataFrame({n: as_text(flat.iloc[:, n]) for n in range(flat.shape[1])})
        parts["the table"] = _named(cells, list(map(key, flat.columns)), wanted, "the table")
    else:
        paths, strays = _paths(source)
        for path, required in {path.resolve(): (path, r) for path, r in paths.items()}.values():
            if (part := _read_file(path, wanted, sheet, required)) is None:
                strays.append(path.name)
            else:
                parts[str(path)] = part
            if sum(map(len, parts.values())) > MAX_ROWS:
                raise InputError(f"These files have more than the limit of {MAX_ROWS:,} rows.")
    if not parts:
        raise InputError(f"No CSV, TSV or Excel file there has the columns {', '.join(wanted)}.")
    table = pd.concat(parts, names=["file", "row"])
    return pd.DataFrame({name: as_text(table[name]) for name in table}), strays
