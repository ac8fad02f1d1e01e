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
from natsort import natsorted, ns

from ticircuits import spreadsheets
from ticircuits.errors import InputError, unknown
from ticircuits.spreadsheets import TEXT_SUFFIXES, WORKBOOK_SUFFIXES, plain_text
from ticircuits.trials.cells import column_key

Source: TypeAlias = str | Path | pd.DataFrame | Sequence[str | Path]
MAX_ROWS = 10_000_000
_ROWS_ABOVE_HEADER, _LONGEST_NAME = 50, 200
_CHARACTERS_AT_ONCE, _FILES_AT_ONCE = 2**22, 100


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


@dataclass(frozen=True)
class _Text:
    """A text file from its header on, not yet split into cells."""

    path: Path
    header: Sequence[str]
    content: str
    delimiter: str
    header_row: int  # its number in the file


def _may_hold_trials(inside: str) -> bool:
    is_hidden = re.search(r"(^|/)(\.|~\$|__MACOSX)", inside)
    return not is_hidden and inside.lower().endswith((*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES))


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
            else:
                others.append(Path(inside).name)
    return list(files.values()), others


def _matches(row: Sequence[str], wanted: set[str]) -> int:
    return len(wanted.intersection(column_key(cell) for cell in row if len(cell) < _LONGEST_NAME))


def _find_header(rows: Iterator[Sequence[str]], wanted: set[str]) -> tuple[int, Sequence[str]]:
    """The first row with all of the wanted names. Failing that, the nearest, for the message."""
    seen: list[Sequence[str]] = []
    for row in islice(rows, _ROWS_ABOVE_HEADER):
        if _matches(row, wanted) == len(wanted):
            return len(seen), row
        seen.append(row)
    return max(
        enumerate(seen),
        key=lambda each: (_matches(each[1], wanted), sum(map(bool, each[1]))),
        default=(0, []),
    )


def _lines(text: str) -> Iterator[str]:
    return (line[1] for line in re.finditer(r"([^\r\n]*)(?:\r\n?|\n|$)", text))


def _text(path: Path, wanted: set[str], encoding: str | None) -> _Text:
    """The header says what the separator is, so no cell's HTML or decimal comma can mislead."""
    text = spreadsheets.read_text(path, encoding)
    rows = (
        next(spreadsheets.split_lines(line, spreadsheets.separator(line[:2000])), [])
        for line in _lines(text)
    )
    at, header = _find_header(rows, wanted)
    *above, header_line = islice(_lines(text), at + 1)
    start = text.index(header_line, sum(map(len, above)))
    return _Text(path, header, text[start:], spreadsheets.separator(header_line[:2000]), at + 1)


def _text_blocks(texts: list[_Text], delimiter: str, width: int) -> Iterator[_Block]:
    tables = spreadsheets.parse_together([text.content for text in texts], delimiter, width)
    for at, text in enumerate(texts):
        if tables:
            table = tables[at]
        else:
            with spreadsheets.reading(text.path):
                table = spreadsheets.parse_table(text.content, delimiter, width, text.header_row)
        yield _Block(str(text.path), text.header, table[1:], text.header_row + 1)


def _parsed(files: Iterable[_Text | _Block]) -> Iterator[_Block]:
    """Text files of one shape that follow each other are parsed together, a few MB at a time."""
    waiting: list[_Text] = []
    shape = ("", 0)
    for file in files:
        own_shape = (file.delimiter, len(file.header)) if isinstance(file, _Text) else ("", 0)
        is_full = sum(len(text.content) for text in waiting) > _CHARACTERS_AT_ONCE
        if waiting and (own_shape != shape or is_full or len(waiting) == _FILES_AT_ONCE):
            yield from _text_blocks(waiting, *shape)
            waiting = []
        shape = own_shape
        if isinstance(file, _Text):
            waiting.append(file)
        else:
            yield file
    if waiting:
        yield from _text_blocks(waiting, *shape)


def _workbook_block(path: Path, wanted: set[str], sheet: str | None) -> _Block:
    grids = spreadsheets.read_workbook(path)
    if sheet is not None:
        if sheet not in grids:
            raise InputError(f"In {path}: {unknown('sheet', sheet, grids)}")
        grids = {sheet: grids[sheet]}
    blocks = {}
    for name, grid in grids.items():
        at, header = _find_header(iter(grid), wanted)
        blocks[name] = _Block(str(path), header, spreadsheets.as_table(grid[at + 1 :]), at + 2)
    found = {name: _matches(block.header, wanted) for name, block in blocks.items()}
    if len(whole := [name for name in found if found[name] == len(wanted)]) > 1:
        raise InputError(
            f"In {path}: the sheets {whole} all have those columns. Choose with sheet=."
        )
    return blocks[max(found, key=lambda name: found[name])]


def _require_columns(header: Sequence[str], wanted: Sequence[str], place: str) -> None:
    names = list(map(column_key, header))
    if not any(names):
        raise InputError(f"{place} is empty.")
    for name in wanted:
        if name not in names:
            raise InputError(f"In {place}: {unknown('column', name, filter(None, names))}")
        if names.count(name) > 1:
            raise InputError(f"In {place}: {names.count(name)} columns are called {name!r}.")


def _by_header(block: _Block, wanted: Sequence[str]) -> Iterator[_Block]:
    """Files that were joined repeat their headers, whose columns may be in another order."""
    names = list(map(column_key, block.header))
    headers = {-1: block.header}  # by their place among the rows
    for name in wanted[:2]:
        column = block.rows[names.index(name)]
        for text in column.unique().to_pylist():
            if text and len(text) < _LONGEST_NAME and column_key(text) in names:
                places = np.flatnonzero(column.to_numpy() == text)
                for at, row in zip(places, block.rows.take(places).to_pylist(), strict=True):
                    if _matches(list(row.values()), set(wanted)) == len(set(wanted)):
                        headers[int(at)] = list(row.values())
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

    def with_trials() -> Iterator[_Text | _Block]:
        for path, is_named in files:
            with spreadsheets.reading(path):
                if path.suffix.lower() in WORKBOOK_SUFFIXES:
                    file: _Text | _Block = _workbook_block(path, set(wanted), sheet)
                else:
                    file = _text(path, set(wanted), encoding)
            # A folder's other tables, such as a list of subjects, share a column at most.
            if is_named or _matches(file.header, set(wanted)) > 1:
                _require_columns(file.header, wanted, str(path))
                yield file
            else:
                skipped.append(path.name)

    blocks: list[_Block] = []
    n_rows = 0
    for block in _parsed(with_trials()):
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


def _require_encoding(name: str) -> None:
    try:
        "".encode(name)
    except LookupError:
        raise InputError(f"Unknown encoding {name!r}. Give one such as cp1251 or cp932.") from None


def gather(source: Source, wanted: Sequence[str], sheet: str | None, encoding: str | None) -> Sheet:
    """`wanted` has the keys of the columns that the user named, with that of an item first."""
    if encoding is not None:
        _require_encoding(encoding)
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
