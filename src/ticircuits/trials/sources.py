"""From files, folders or a DataFrame to one table of text, under the header that was named."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from natsort import natsorted, ns

from ticircuits import spreadsheets
from ticircuits.errors import InputError, unknown
from ticircuits.spreadsheets import SEPARATORS, TEXT_SUFFIXES, WORKBOOK_SUFFIXES, plain_text
from ticircuits.trials.cells import column_key

Source: TypeAlias = str | Path | pd.DataFrame | Sequence[str | Path]
MAX_ROWS = 10_000_000
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX)")
_ROWS_ABOVE_HEADER, _LONGEST_NAME = 50, 200


@dataclass(frozen=True)
class Sheet:
    raw: pd.DataFrame  # by (file, row), under each column's key
    n_rows: int  # that are not empty
    spellings: dict[str, str]  # of the columns' names, by key
    skipped_files: list[str]
    is_text: bool = True  # a DataFrame's columns have their own types


@dataclass(frozen=True)
class _Block:
    """The rows under one header."""

    file: str
    header: Sequence[str]
    rows: pa.Table  # of text
    first_row: int  # its number in the file


def _may_hold_trials(inside: str) -> bool:
    return not _HIDDEN.search(inside) and inside.lower().endswith(
        (*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)
    )


def _files(source: str | Path | Sequence[str | Path]) -> tuple[list[tuple[Path, bool]], list[str]]:
    """Each file once, with whether it was named outright; and the names of a folder's others."""
    files, others = {}, []
    for given in [source] if isinstance(source, str | Path) else source:
        path = Path(given).expanduser()
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        real = path.resolve()
        if not path.is_dir():
            files[real] = path, True
            continue
        found = (each.relative_to(path).as_posix() for each in path.rglob("*") if each.is_file())
        for inside in natsorted(found, alg=ns.IGNORECASE):  # day 2 comes before day 10
            if _may_hold_trials(inside):
                files[real / inside] = path / inside, False
            elif not _HIDDEN.search(inside):
                others.append(Path(inside).name)
    return list(files.values()), others


def _matches(row: Iterable[str], wanted: Sequence[str]) -> int:
    return len({column_key(cell) for cell in row if len(cell) < _LONGEST_NAME} & {*wanted})


def _find_header(rows: Iterable[Iterable[str]], wanted: Sequence[str]) -> int:
    """The first row with all of the wanted names. Failing that, the nearest, for the message."""
    found = []
    for row in rows:
        found.append(_matches(row, wanted))
        if found[-1] == len(wanted):
            break
    return int(np.argmax(found))


def _width(line: str, separator: str) -> int:
    return len(re.sub('"[^"]*"', "cell", line).split(separator.strip(" ") or None))


def _text_block(path: Path, wanted: Sequence[str], encoding: str | None) -> _Block:
    """The separator is what stands between the wanted names, so no cell can mislead."""
    text = spreadsheets.read_text(path, encoding)
    splits = (line[0].replace('"', "").split(mark) for line in _lines(text) for mark in SEPARATORS)
    at, mark = divmod(_find_header(splits, wanted), len(SEPARATORS))
    separator = SEPARATORS[mark]
    line, *below = islice(_lines(text), at, at + 2)
    if _matches(line[0].replace('"', "").split(separator), wanted) < 2:  # perhaps no table at all
        if not "".join(wanted).isascii():
            text.encode()  # which refuses another encoding, in which those names would not be found
        return _Block(str(path), re.split("[\t;|,]", line[0]), pa.table({}), 0)
    width = _width(line[0], separator)
    # R writes no cell above its row names.
    has_row_names = any(
        _width(each[0].rstrip(separator), separator) == width + 1 and each[0].count('"') % 2 == 0
        for each in below
    )
    corner = f'""{separator}' if has_row_names else ""
    # Empty lines in a title's place keep the rows' numbers.
    content = "\n" * at + corner + text[line.start() :]
    table = spreadsheets.parse(content, separator, width + has_row_names)
    block = _Block(str(path), _row(table, at), table[at + 1 :], at + 2)
    if has_row_names:
        row_names, last = (block.rows[end].to_numpy() for end in (0, -1))
        if not len(set(row_names) - {""}) == np.count_nonzero(row_names) == np.count_nonzero(last):
            raise ValueError(f"row {at + 2} has more cells than the header")
    if len(table) < text.count("\n", 0, -1) + 1:
        _require_no_swallowed_rows(block, wanted[0], separator)
    return block


def _lines(text: str) -> Iterator[re.Match]:
    return islice(re.finditer("(?m)^.*", text), _ROWS_ABOVE_HEADER)


def _row(table: pa.Table, at: int) -> list[str]:
    return [column[at].as_py().strip(' "') for column in table.columns]


def _require_no_swallowed_rows(block: _Block, item: str, separator: str) -> None:
    """A stray quotation mark makes one cell of the rows below it, up to the next."""
    for place in np.flatnonzero([column_key(name) == item for name in block.header]).tolist():
        items = "|".join(re.escape(text) for text in block.rows[place].unique().to_pylist() if text)
        cell = f"([^{separator}\n]*[{separator}])"
        for own, column in enumerate(block.rows.columns):
            # The item is later in the same line, or else in the next.
            if own < place:
                trial = f"^{cell}{{{place - own}}} *({items}) *([{separator}].*)?\n"
            else:
                trial = f"\n{cell}{{{place}}} *({items}) *[{separator}\n]"
            if (at := pc.index(pc.match_substring_regex(column, trial), True).as_py()) >= 0:
                raise ValueError(f"row {block.first_row + at} has a stray quotation mark")


def _workbook_block(path: Path, wanted: Sequence[str], sheet: str | None) -> _Block:
    grids = spreadsheets.read_workbook(path)
    if sheet is not None:
        if sheet not in grids:
            raise InputError(f"In {path}: {unknown('sheet', sheet, grids)}")
        grids = {sheet: grids[sheet]}
    blocks = {}
    for name, grid in grids.items():
        at = _find_header(grid[:_ROWS_ABOVE_HEADER], wanted)
        rows = pa.table(
            {str(n): pa.array(cells, pa.large_string()) for n, cells in enumerate(grid.T)}
        )
        blocks[name] = _Block(str(path), grid[at], rows[at + 1 :], at + 2)
    found = {name: _matches(block.header, wanted) for name, block in blocks.items()}
    if len(whole := [name for name in found if found[name] == len(wanted)]) > 1:
        raise InputError(
            f"In {path}: the sheets {whole} all have those columns. Choose with sheet=."
        )
    return blocks[max(found, key=lambda name: found[name])]


def _require_columns(header: Sequence[str], wanted: Sequence[str], place: str) -> None:
    names = list(map(column_key, header))
    if not any(names):
        raise InputError(f"{place} is empty, or has no header with {', '.join(wanted)}.")
    for name in wanted:
        if name not in names:
            raise InputError(f"In {place}: {unknown('column', name, filter(None, names))}")
        if names.count(name) > 1:
            raise InputError(f"In {place}: {names.count(name)} columns are called {name!r}.")


def _by_header(block: _Block, wanted: Sequence[str]) -> Iterator[_Block]:
    """Files that were joined repeat their headers, whose columns may be in another order."""
    names = list(map(column_key, block.header))
    headers = {-1: block.header}  # by their place among the rows
    items = block.rows[names.index(wanted[0])]
    for text in items.unique().to_pylist():
        if text and _matches([text], names):
            for at in np.flatnonzero(items.to_numpy() == text).tolist():
                if _matches(row := _row(block.rows, at), wanted) == len(wanted):
                    headers[at] = row
    for start, end in pairwise([*sorted(headers), len(block.rows)]):
        rows = block.rows[start + 1 : end]
        yield _Block(block.file, headers[start], rows, block.first_row + start + 1)


def _read_files(
    source: str | Path | Sequence[str | Path],
    wanted: Sequence[str],
    sheet: str | None,
    encoding: str | None,
) -> tuple[list[_Block], list[str]]:
    files, skipped = _files(source)
    blocks: list[_Block] = []
    n_rows = 0
    for path, is_named in files:
        with spreadsheets.reading(path):
            if path.suffix.lower() in WORKBOOK_SUFFIXES:
                block = _workbook_block(path, wanted, sheet)
            else:
                block = _text_block(path, wanted, encoding)
        # A folder's other tables, such as a list of subjects, share a column at most.
        if not is_named and _matches(block.header, wanted) < 2:
            skipped.append(path.name)
            continue
        _require_columns(block.header, wanted, str(path))
        blocks += _by_header(block, wanted)
        if (n_rows := n_rows + len(block.rows)) > MAX_ROWS:
            raise InputError(f"These files have more than the limit of {MAX_ROWS:,} rows.")
    if not blocks:
        raise InputError(f"No text file or workbook there has the columns {', '.join(wanted)}.")
    return blocks, skipped


def _named_once(header: Sequence[object]) -> dict[str, int]:
    """Each column's place, by key. One without a name of its own cannot be asked for."""
    names = list(map(column_key, header))
    return {name: at for at, name in enumerate(names) if name and names.count(name) == 1}


def _joined(blocks: list[_Block], skipped: list[str]) -> Sheet:
    tables, spellings = [], dict[str, str]()
    for block in blocks:
        places = _named_once(block.header)
        tables.append(block.rows.select(list(places.values())).rename_columns(list(places)))
        spellings = {name: plain_text(block.header[at]) for name, at in places.items()} | spellings
    joined = pa.concat_tables(tables, promote_options="default")
    lengths = list(map(len, tables))
    file_codes, files = pd.factorize(np.array([block.file for block in blocks], dtype=object))
    rows = np.concatenate([block.first_row + np.arange(len(block.rows)) for block in blocks])
    index = pd.MultiIndex(
        [files, range(rows.max(initial=0) + 1)], [np.repeat(file_codes, lengths), rows]
    )
    raw = joined.to_pandas(types_mapper=pd.ArrowDtype).set_axis(index).fillna("")
    is_filled = (raw != "").any(axis=1).to_numpy(bool)
    return Sheet(raw, int(is_filled.sum()), spellings, skipped)


def gather(source: Source, wanted: Sequence[str], sheet: str | None, encoding: str | None) -> Sheet:
    """`wanted` has the keys of the columns that the user named, with that of an item first."""
    wanted = list(dict.fromkeys(wanted))
    if not isinstance(source, pd.DataFrame):
        return _joined(*_read_files(source, wanted, sheet, encoding))
    named_levels = [name for name in source.index.names if name is not None and name not in source]
    flat = source.reset_index(named_levels) if named_levels else source
    _require_columns(list(flat.columns), wanted, "the table")
    places = _named_once(list(flat.columns))
    index = pd.MultiIndex.from_product([["the table"], range(len(flat))])
    raw = flat.iloc[:, list(places.values())].set_axis(list(places), axis=1).set_axis(index)
    return Sheet(
        raw,
        len(raw),
        {name: str(flat.columns[at]) for name, at in places.items()},
        [],
        is_text=False,
    )
