"""`read_trials`: a lab's file as one row for each trial."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ticircuits.boundary import checked
from ticircuits.errors import InputError
from ticircuits.spreadsheets import BINARY_SUFFIXES
from ticircuits.trials import cells as read
from ticircuits.trials.cells import Cells, column_key, refuse
from ticircuits.trials.columns import OWN_COLUMNS, other_columns
from ticircuits.trials.conditions import selected
from ticircuits.trials.copies import require_no_copies
from ticircuits.trials.hierarchy import Ranking, has_items, item_pairs, rank, require_default_fits
from ticircuits.trials.order import in_order
from ticircuits.trials.responses import correctness, with_measures
from ticircuits.trials.screens import filled_from, late_answers, require_one_row_a_trial
from ticircuits.trials.sources import Sheet, Source, gather
from ticircuits.trials.table import Trials


@checked
def read_trials(
    source: Source,
    *,
    subject: str | None = None,
    first: str,
    second: str | None = None,
    choice: str | None = None,
    sides: str | Sequence[Any] | None = None,
    correct: str | None = None,
    ranking: Ranking = None,
    ranking_by: str | None = None,
    link: str | None = None,
    is_trial: str | None = None,
    where: str | None = None,
    missed: str | None = None,
    feedback: str | None = None,
    outcome: str | None = None,
    rt: str | None = None,
    order: str | Sequence[str] = (),
    session: str | Sequence[str] = (),
    count: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Trials:
    """Read people's or animals' choices between pairs of ranked items.

    Args:
        source: A text file or a workbook, a folder or a list of them, or a DataFrame.
        subject: The column that names the subject. Without it, each file is one subject.
        first: The column of the first item, or of both, as in "2/5".
        second: The column of the second item.
        choice: The column of the item that was chosen, or of its side.
        sides: The two values of `choice` that stand for the first and the second item, such as
            the keys ["f", "j"]. By default, the names of those items' columns.
        correct: In place of `choice`, the column that says if the answer was right: 1 or 0, true
            or false, or an accuracy.
        ranking: The items from the top, or a dictionary of such lists by subject. By default 1 or
            A is highest.
        ranking_by: The column whose values each have their own ranking, if it is not the subject.
        link: For linked lists, the pair that joins them, as the tables name it, such as "EF".
        is_trial: A condition for the rows that belong to trials at all. By default, those with
            items, and a later screen's if it holds the answer.
        where: A condition for the trials to score, such as "phase == 'test'". The others still
            count as training.
        missed: A condition for the trials without an answer, such as "rt.isna()". One whose
            `choice` or `correct` is empty is always missed.
        feedback: A condition for the trials on which the subject was told the answer. By default,
            all.
        outcome: Where feedback could be false, the column of what it said: true if it called the
            choice right, false if wrong, and empty if there was none.
        rt: The column of the reaction time, in any unit.
        order: Columns that put a subject's trials in order. By default the rows are in order.
        session: Columns whose change means new items, and so a fresh start for a learner.
        count: For rows that are summaries, the column with the number of trials in each.
        sheet: Of a workbook in which several sheets have those columns.
        encoding: Of text files without a byte-order mark, such as "cp1252" for Excel's CSV in
            Western languages. By default UTF-8.

    Returns:
        `Trials`, whose tables are by group, pair, distance and subject. Its `summary` says what
        became of every row.

    Examples:
        >>> rows = pd.DataFrame({"left": [1, 2, 1], "right": [2, 3, 3], "picked": [1, 3, 1]})
        >>> mine = tic.read_trials(rows, first="left", second="right", choice="picked")
        >>> mine.by_pair().accuracy.tolist()
        [1.0, 0.0, 1.0]
    """
    if (choice is None) == (correct is None):
        raise InputError("Name either the column of the choice, or that of whether it was correct.")
    roles = {"first": first, "second": second, "choice": choice, "correct": correct}
    roles |= {"subject": subject, "list": ranking_by, "outcome": outcome, "rt": rt, "count": count}
    named = {role: column_key(name) for role, name in roles.items() if name is not None}
    session_columns, order_columns = _column_keys(session), _column_keys(order)
    found = gather(source, [*named.values(), *session_columns, *order_columns], sheet, encoding)

    cells, pairs, subjects, side_values, n_late = _trial_rows(found, named, sides, is_trial)
    every_row = pd.Series(True, cells.index)
    conditions = {
        "where": where or "True",
        "missed": missed or "False",
        "feedback": feedback or "True",
    }
    holds = {name: selected(cells, text, every_row, name) for name, text in conditions.items()}
    scored = holds["where"]
    if not scored.any():
        raise InputError(f"No row is a trial{f' for which {where} holds' if where else ''}.")
    is_pair = pairs.to_numpy(bool).all(axis=1) & (pairs["first"] != pairs["second"])
    refuse(scored & ~is_pair, lambda at: f"{list(pairs.iloc[at])} are not two different items")
    refuse(
        scored & (subjects == ""), lambda _: f"the column {subject!r} is empty, or holds no name"
    )

    lists = _list_names(cells, named, subjects, ranking)
    sessions = _labels([lists, *(read.keys(cells[name]) for name in session_columns)])
    # A session with no scored trial has other items, or is an excluded subject's.
    visits = _labels([subjects, pd.Series(sessions)])
    usable = is_pair & np.isin(visits, visits[scored])
    places, rankings = rank(pairs[usable], scored[usable], lists[usable], ranking)
    table = pd.DataFrame(-1, cells.index, places.columns)
    table[usable] = places.to_numpy()
    table = table.assign(
        subject=subjects,
        session=sessions,
        scored=scored,
        feedback=holds["feedback"],
    )
    kept = (table["first"] >= 0) & (table["second"] >= 0)
    columns = {role: cells[name] for role, name in named.items()}
    used = kept & ~holds["missed"]
    table["correct"], n_unread = correctness(table, columns, pairs, side_values, used)
    if correct is not None and is_trial is None:
        require_one_row_a_trial(table)
    table = with_measures(table, columns, missed is not None)

    is_answered = scored & table.correct.notna()
    if not is_answered.any():
        raise InputError(f"The column {choice or correct!r} has no answer on any scored trial.")
    if len(cells.index.levels[0]) > 1:
        require_no_copies(table, cells)
    if missed is None:
        is_binary = cells.index.levels[0].str.lower().str.endswith(BINARY_SUFFIXES)
        refuse(
            scored & ~is_answered & is_binary[cells.index.codes[0]],
            lambda _: (
                "the answer is empty or an error such as #REF!, which look alike in this format. "
                "Save it as .xlsx, or say which trials were missed with missed"
            ),
        )
    counts = {
        "rows": found.n_rows,
        "scored": int(is_answered.sum()),
        "missed": int((scored & ~is_answered).sum()),
        "outside_where": int((~scored).sum()),
        "not_trials": found.n_rows - len(table),
    }
    notes = {
        "Answers taken from a later screen": n_late,
        "Answers in training that cannot be read, and count as missed": n_unread,
    }
    if rt is not None:
        notes["Scored trials without a reaction time"] = int(table.rt[is_answered].isna().sum())
    rows = np.flatnonzero(kept & np.isin(visits, visits[is_answered]))
    if order_columns:
        rows = rows[in_order([cells[name].iloc[rows] for name in order_columns], visits[rows])]
    table = table.iloc[rows].reset_index(drop=True)
    teaches = _teaches(table, visits[rows], is_stated=bool(feedback or outcome))
    if ranking is None:
        require_default_fits(table.assign(teaches=teaches), from_choices=choice is not None)
    table["taught"] = _was_taught(table, visits[rows], teaches)
    table = table.filter(OWN_COLUMNS).join(other_columns(found, cells, rows, named))
    return Trials(table, rankings, link, rt is not None, counts, tuple(found.skipped_files), notes)


def _column_keys(names: str | Sequence[str]) -> list[str]:
    return list(map(column_key, [names] if isinstance(names, str) else names))


def _trial_rows(
    found: Sheet, named: dict[str, str], sides: str | Sequence[Any] | None, is_trial: str | None
) -> tuple[Cells, pd.DataFrame, pd.Series, list, int]:
    """Their cells, items and subjects, the choices that stand for a side, and how many answers
    came from a later screen."""
    cells = Cells(found.raw)
    second = cells[named["second"]] if "second" in named else None
    pairs = item_pairs(cells[named["first"]], second)
    subjects = read.names(cells[named["subject"]]) if "subject" in named else _file_names(cells)
    side_values = _sides(sides, named, pairs)
    n_late = 0
    if "choice" in named:
        answers = late_answers(cells, named["choice"], pairs, side_values, subjects, is_trial)
        cells, n_late = filled_from(cells, answers), len(answers)
    rows = pd.Series(has_items(pairs), pairs.index)
    if not rows.any():
        raise InputError(f"No row is a trial: there is no item in the column {named['first']!r}.")
    if is_trial is not None:
        rows = selected(cells, is_trial, rows, "is_trial")
    trials = Cells(cells.raw, rows.to_numpy())
    pairs, subjects = (each[rows].set_axis(trials.index) for each in (pairs, subjects))
    return trials, pairs, subjects, side_values, n_late


def _file_names(cells: Cells) -> pd.Series:
    files = cells.index.levels[0]
    stems = [Path(file).stem for file in files]
    names = np.array(stems if len(set(stems)) == len(stems) else files, dtype=object)
    return pd.Series(names[cells.index.codes[0]], cells.index, dtype=object)


def _labels(columns: list[pd.Series]) -> np.ndarray:
    """Rows with the same values in those columns get the same number."""
    labels = np.zeros(len(columns[0]), dtype=int)
    for column in columns:
        codes, values = pd.factorize(column)
        labels = pd.factorize(labels * len(values) + codes)[0]
    return labels


def _sides(given: str | Sequence[Any] | None, named: dict[str, str], pairs: pd.DataFrame) -> list:
    if given is None:
        names = [named["first"], named["second"]] if "second" in named else []
        return names if set(names).isdisjoint(pairs.to_numpy().flat) else []
    sides = given.split(",") if isinstance(given, str) else list(given)
    if "choice" not in named or len(sides) != 2 or len(set(map(read.value_key, sides))) != 2:
        raise InputError("sides takes two different values of the column `choice`.")
    return sides


def _list_names(
    cells: Cells, named: dict[str, str], subjects: pd.Series, ranking: Ranking
) -> pd.Series:
    """For each row, the name of the ranking that holds there."""
    if "list" in named:
        return read.names(cells[named["list"]])
    return subjects if isinstance(ranking, Mapping) else pd.Series("", cells.index, dtype=object)


def _teaches(table: pd.DataFrame, visits: np.ndarray, is_stated: bool) -> pd.Series:
    """The trials that are known to teach their pair: those said to have feedback, or else the
    training before a session's first scored trial."""
    if is_stated:
        return table.feedback
    return table.feedback & ~table.scored.groupby(visits).cummax()


def _was_taught(table: pd.DataFrame, visits: np.ndarray, teaches: pd.Series) -> pd.Series:
    """Whether an earlier trial of the session taught the same pair."""
    high, low = (pick(table["first"], table["second"]) for pick in (np.minimum, np.maximum))
    return teaches.groupby([visits, high, low]).cumsum() > teaches
