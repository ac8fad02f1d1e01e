"""What the subject answered on each trial, how fast, and what they were told."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ticircuits.spreadsheets import is_nothing
from ticircuits.trials import cells as read
from ticircuits.trials.cells import refuse_cells


def chosen_items(choice: pd.Series, pairs: pd.DataFrame, sides: Sequence[object]) -> pd.Series:
    """The key of the item that each cell names, by itself or by its side."""
    said = read.keys(choice)
    chosen = said
    for side, slot in zip(sides, pairs, strict=False):
        chosen = chosen.mask(said == read.value_key(side), pairs[slot])
    return chosen


def correctness(
    table: pd.DataFrame,
    columns: dict[str, pd.Series],
    pairs: pd.DataFrame,
    sides: list,
    used: pd.Series,
) -> tuple[pd.Series, int]:
    """Whether the higher item was chosen, or NaN; and how many in training cannot be read."""
    if "choice" in columns:
        answers = columns["choice"]
        chosen = chosen_items(answers, pairs, sides)
        took_first = chosen == pairs["first"]
        correct = (took_first == (table["first"] < table["second"])).astype(float)
        correct = correct.where(took_first | (chosen == pairs["second"]))
        expected = "one of its two items. For a side or a key, give sides"
    else:
        answers = columns["correct"]
        correct = read.shares(answers)
        expected = "true, false or a number from 0 to 1"
    is_unreadable = used & correct.isna() & ~is_nothing(answers)
    why = f"not {expected}. For a code that means no answer, give missed"
    refuse_cells(answers, is_unreadable & table.scored, why)
    return correct.where(used), int(is_unreadable.sum())


def with_measures(
    table: pd.DataFrame, columns: dict[str, pd.Series], has_missed: bool
) -> pd.DataFrame:
    """Each answered trial's weight, its reaction time, and what its feedback said."""
    answered = table.correct.notna()
    table = table.assign(weight=1.0, misled=False, outcome_known=False)
    table["feedback"] &= answered
    if (counts := columns.get("count")) is not None:
        table["weight"] = read.numbers(counts, answered)
        is_count = (table.weight > 0) & (table.weight % 1 == 0)
        refuse_cells(counts, answered & ~is_count, "not a whole number above 0")
    if (times := columns.get("rt")) is not None:
        numbers = read.numbers(times, answered & table.scored)
        table["rt"] = numbers.where(answered & (numbers > 0) & np.isfinite(numbers))
        if not has_missed:
            why = (
                "on a trial that counts as an error, so it may be a time-out. Say which trials are "
                'with missed, such as "rt.isna()", or that none is with missed="False"'
            )
            refuse_cells(times, table.scored & (table.correct == 0) & table.rt.isna(), why)
    if (outcomes := columns.get("outcome")) is not None:
        called_right = read.truths(outcomes, table.feedback)
        table["feedback"] &= called_right.notna()
        table["outcome_known"] = table.feedback
        table["misled"] = table.feedback & (called_right != table.correct)
    return table
