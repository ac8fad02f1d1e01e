"""Trials that two files both hold: a second download, another format, or a merged file."""

from itertools import combinations

import pandas as pd

from ticircuits.errors import InputError
from ticircuits.spreadsheets import as_number, plain_text
from ticircuits.trials.cells import Cells, value_key

_OPENING = 10  # trials, on which every column is compared


def require_no_copies(table: pd.DataFrame, cells: Cells) -> None:
    """Two sessions may have the same answers, but then differ in a time, a day or a subject."""
    answers = table[["first", "second", "correct"]].fillna(-1).to_numpy()
    runs = table.groupby([table.index.codes[0], table.subject], sort=False).indices.values()
    alike: dict[bytes, list] = {}
    for rows in sorted(runs, key=len):
        alike.setdefault(answers[rows[:_OPENING]].tobytes(), []).append(rows)
    for group in filter(lambda group: len(group) > 1, alike.values()):
        openings = [_opening(cells.raw.loc[table.index[rows[:_OPENING]]]) for rows in group]
        for (short, one), (long, other) in combinations(zip(group, openings, strict=True), 2):
            is_alike = all(one[name] == other[name] for name in one.keys() & other.keys())
            if is_alike and (answers[short] == answers[long[: len(short)]]).all():
                raise InputError(
                    f"{table.index[short[0]][0]} and {table.index[long[0]][0]} hold the same "
                    "trials. Remove one, or list the files to read. If they are different "
                    "sessions, give them a column that says so."
                )


def _opening(raw: pd.DataFrame) -> dict[str, list]:
    """The columns that a run fills, in a form that saving it again does not change."""
    return {
        name: [_rounded(plain_text(cell)) for cell in column]
        for name, column in zip(raw, raw.to_numpy().T, strict=True)
        if any(column)
    }


def _rounded(text: str) -> object:
    number = as_number(text)
    return round(number, 3) if abs(number) < 1e15 else value_key(text)  # longer ids round alike
