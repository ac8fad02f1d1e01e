"""Files that have a row for each screen, as jsPsych and Gorilla write them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ticircuits.spreadsheets import is_nothing, says_nothing
from ticircuits.trials.cells import Cells, keys, refuse
from ticircuits.trials.conditions import selected
from ticircuits.trials.hierarchy import has_items
from ticircuits.trials.responses import chosen_items

_ENOUGH_RUNS = 30  # a subject who guesses is wrong on them all once in a billion studies


def late_answers(
    cells: Cells,
    choice: str,
    pairs: pd.DataFrame,
    sides: Sequence[object],
    subjects: pd.Series,
    is_trial: str | None,
) -> pd.Series:
    """For each unanswered trial's row, the later row without items that holds its answer."""
    shows_items = has_items(pairs)
    if shows_items.all():
        return pd.Series()
    said = chosen_items(cells[choice], pairs, sides)
    is_item = (said != "") & pairs.eq(said, axis=0).any(axis=1)  # which may be called "none"
    is_answered = (is_item | ~is_nothing(cells[choice])).to_numpy()
    trial = np.maximum.accumulate(np.where(shows_items, np.arange(len(pairs)), 0))
    owner, file = subjects.to_numpy(), cells.index.codes[0]
    follows = (
        ~shows_items
        & (keys(cells[choice]) != "").to_numpy()
        & shows_items[trial]
        & (file[trial] == file)
    )
    if is_trial is not None:
        follows = selected(cells, is_trial, pd.Series(follows, cells.index), "is_trial").to_numpy()
    later = np.flatnonzero(follows)
    later = later[owner[trial[later]] == owner[later]]
    shown = pairs.iloc[trial[later]].set_axis(cells.index[later])
    chosen = chosen_items(cells[choice].iloc[later], shown, sides)
    later = later[(shown.to_numpy() == chosen.to_numpy()[:, None]).any(axis=1)]
    is_needed = ~is_answered[trial[later]]
    # Screens that mostly follow an answered trial ask something else, such as to go on.
    if is_trial is None and is_needed.sum() < (~is_needed).sum():
        refuse(
            pd.Series(is_needed, cells.index[later]),
            lambda _: (
                f"this screen has no items, and its {choice} may or may not answer the trial "
                "before it. Say which screens belong to trials with is_trial, such as "
                '"left.notna()", or that all do with is_trial="True"'
            ),
        )
    return pd.Series(later[is_needed]).groupby(trial[later[is_needed]]).first()


def filled_from(cells: Cells, answers: pd.Series) -> Cells:
    """Each row of `late_answers` fills the empty cells of its trial's row."""
    if answers.empty:
        return cells
    trials, filled = answers.index.to_numpy(), cells.raw.copy()
    for name, column in cells.raw.items():
        is_empty = [
            pd.isna(cell) or says_nothing(str(cell).strip()) for cell in column.iloc[trials]
        ]
        source = np.arange(len(column))
        source[trials] = np.where(is_empty, answers, trials)
        filled[name] = column.iloc[source].set_axis(column.index)
    return Cells(filled)


def require_one_row_a_trial(table: pd.DataFrame) -> None:
    """Gorilla repeats a trial's items on its fixation and feedback screens, as wrong answers."""
    rows = table[table.scored & table.correct.notna()]
    shown = rows[["subject", "first", "second"]]
    for neighbour in (1, -1):
        is_at_end = (shown != shown.shift(neighbour)).any(axis=1)
        if is_at_end.sum() >= _ENOUGH_RUNS and rows.correct[is_at_end].max() == 0:
            refuse(
                is_at_end & (rows.correct.max() > 0),
                lambda _: (
                    "this may be another screen of a trial, since its items are repeated and no "
                    "such row is ever right. Say which rows are the choices with is_trial"
                ),
            )
