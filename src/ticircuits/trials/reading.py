"""`read_trials`: a lab's file as one row for each trial."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from ticircuits.errors import InputError, unknown
from ticircuits.spreadsheets import (
    as_numbers,
    as_text,
    each_value,
    is_nothing,
    may_be_thousands,
    plain_text,
)
from ticircuits.trials.hierarchy import item_keys, item_order
from ticircuits.trials.sources import Source, gather, key
from ticircuits.trials.table import Trials

_RIGHT, _WRONG = (
    ("true", "yes", "y", "t", "correct"),
    ("false", "no", "n", "f", "incorrect", "wrong"),
)
_QUOTED = r"""("[^"]*"|'[^']*')"""


def _refuse(rows: pd.Series, describe: Callable[[tuple], str]) -> None:
    if rows.any():
        file, row = place = rows.index[rows.to_numpy().argmax()]
        more = f" ({rows.sum():,} rows are like that.)" if rows.sum() > 1 else ""
        raise InputError(f"In {file}, row {row}: {describe(place)}.{more}")


def _refuse_thousands(cells: pd.Series) -> None:
    _refuse(
        may_be_thousands(cells),
        lambda at: f"{cells.name} is {cells[at]!r}. Save it without a thousands separator",
    )


def _typed(cells: pd.Series) -> pd.Series:
    """For a condition: numbers or truth values if most cells are, and otherwise lower-case text."""
    lower, present = each_value(cells, cells.cat.categories.str.lower()), ~is_nothing(cells)
    if cells.cat.categories.str.fullmatch(r"\d{2,3}").any():  # as in 734 beside 1,250
        _refuse_thousands(cells)
    numbers = as_numbers(cells).fillna(lower.map({"true": 1.0, "false": 0.0}))
    return numbers if numbers[present].notna().mean() > 0.5 else lower


def _selected(cells: pd.DataFrame, condition: str | None, argument: str) -> pd.Series:
    """A condition in pandas' `query` language, in which letter case does not matter."""
    if condition is None:
        return pd.Series(True, cells.index)
    text = re.sub(r"`([^`]*)`", lambda name: f"`{key(name[1])}`", plain_text(condition).lower())
    text = "".join(
        part if number % 2 else re.sub(r"\b(true|false)\b", lambda word: word[1].title(), part)
        for number, part in enumerate(re.split(_QUOTED, text))
    )
    named = {quoted or word for quoted, word in re.findall(r"`([^`]*)`|(\w+)", text)}
    columns = pd.DataFrame({name: _typed(cells[name]) for name in cells if name in named})
    try:
        chosen = columns.eval(text, engine="python", local_dict={}, global_dict={})
    except pd.errors.UndefinedVariableError as error:
        name = str(error).split("'")[1]
        raise InputError(f"In {argument}: {unknown('column', name, cells.columns)}") from None
    except Exception as error:  # pandas raises many kinds for a condition that it cannot parse
        raise InputError(f"Cannot use {argument}={condition!r}: {error}.") from None
    if not isinstance(chosen, pd.Series) or chosen.dtype != bool:
        raise InputError(f"{argument} should be a condition, such as \"phase == 'test'\".")
    return chosen


def _split(cells: pd.Series) -> list[pd.Series]:
    """Two items in one cell: "1|2", "cat, dog", '["A","B"]' or "AB"."""

    def items(text: str) -> list[str]:
        parts = [part for part in re.split(r"""\s*[|/,;>:_\[\]()"'-]\s*""", text) if part]
        parts = parts if len(parts) != 1 else parts[0].split()
        parts = list(text) if len(parts) == 1 and len(text) == 2 else parts
        return parts if len(parts) == 2 else [text, ""]

    found = np.array([items(text) for text in cells.cat.categories], dtype=object)
    empty = is_nothing(cells)
    return [as_text(each_value(cells, found[:, slot]).mask(empty, "")) for slot in (0, 1)]


def _with_late_choices(pairs: pd.DataFrame, choice: pd.Series, subject: pd.Series) -> pd.Series:
    """jsPsych may put a trial's answer on the row of a later screen, which has no items."""
    has_items = (pairs != "").any(axis=1).to_numpy()
    if not ((choice != "") & ~has_items).any():
        return choice
    trial = np.maximum.accumulate(np.where(has_items, np.arange(len(pairs)), 0))
    same_subject = subject.to_numpy()[trial] == subject.to_numpy()
    names_an_item = (pairs.to_numpy()[trial] == choice.to_numpy()[:, None]).any(axis=1)
    late = np.flatnonzero(~has_items & same_subject & names_an_item & (choice != ""))[::-1]
    moved = choice.to_numpy(dtype=object, copy=True)
    unanswered = moved[trial[late]] == ""
    moved[trial[late[unanswered]]] = moved[late[unanswered]]
    return pd.Series(moved, choice.index)


def _share_right(cells: pd.Series) -> pd.Series:
    words = cells.cat.categories.str.lower()
    known = np.where(words.isin(_RIGHT), 1, np.where(words.isin(_WRONG), 0, np.nan))
    numbers = as_numbers(cells).fillna(each_value(cells, known))
    return numbers.where(numbers.between(0, 1))


def _labels(cells: pd.DataFrame, columns: list[str]) -> pd.Series:
    """Rows with the same values in those columns get the same number."""
    keys = pd.DataFrame({name: item_keys(cells[name]) for name in columns}, cells.index)
    return keys.groupby(columns, sort=False).ngroup() if columns else pd.Series(0, cells.index)


def _subjects(cells: pd.DataFrame, column: str | None) -> pd.Series:
    if column is not None:
        keys = item_keys(cells[column])
        spellings = cells[column].groupby(keys.to_numpy(), observed=True).first()
        return keys.map({k: k if k[:1].isdigit() or not k else s for k, s in spellings.items()})
    files = cells.index.levels[0]
    stems = [Path(file).stem for file in files]
    names = np.array(stems if len(set(stems)) == len(stems) else files, dtype=object)
    return pd.Series(names[cells.index.codes[0]], cells.index)


def read_trials(
    source: Source,
    *,
    subject: str | None = None,
    first: str,
    second: str | None = None,
    choice: str | None = None,
    correct: str | None = None,
    ranking: Sequence | str | None = None,
    where: str | None = None,
    session: str | Sequence[str] = (),
    feedback: str | None = None,
    count: str | None = None,
    sheet: str | None = None,
) -> Trials:
    """Read people's or animals' choices between pairs of ranked items.

    Args:
        source: A CSV, TSV or Excel file, a folder or list of them, or a DataFrame.
        subject: The column that names the subject. Without it, each file is one subject.
        first, second: The columns of the two items. Give `first` alone if it holds both.
        choice: The column of the item that was chosen.
        correct: Or the column that says if it was right: 1 or 0, true or false, or an accuracy.
        ranking: The items from the top. By default 1 or A is highest.
        where: The trials to score, such as "phase == 'test'". The others still count as training
            in learning curves and in models that learn trial by trial.
        session: Columns whose change means new items, and so a fresh start for such models.
        feedback: The trials on which the subject was told the answer. By default, all.
        count: For rows that are summaries, the column with the number of trials in each.
        sheet: Of an Excel file in which several have those columns.

    Returns:
        `Trials`, with `by_group`, `by_pair`, `by_distance`, `effects` and `learning_curve`. Its
        `counts` say what became of every row.

    Examples:
        >>> rows = pd.DataFrame({"left": [1, 2, 1], "right": [2, 3, 3], "picked": [1, 3, 1]})
        >>> mine = tic.read_trials(rows, first="left", second="right", choice="picked")
        >>> mine.by_pair().accuracy.tolist()
        [1.0, 0.0, 1.0]
    """
    if (choice is None) == (correct is None):
        raise InputError("Name either the column of the choice, or that of whether it was correct.")
    subject, second, count = (name and key(name) for name in (subject, second, count))
    first, answer = key(first), key(choice or correct)
    sessions = list(map(key, [session] if isinstance(session, str) else session))
    wanted = [name for name in (subject, first, second, answer, count, *sessions) if name]
    cells, strays = gather(source, wanted, sheet)

    slots = [cells[first], cells[second]] if second else _split(cells[first])
    pairs = pd.DataFrame({"first": item_keys(slots[0]), "second": item_keys(slots[1])})
    is_header = each_value(cells[answer], cells[answer].cat.categories.map(key) == answer)
    is_trial = (pairs != "").any(axis=1) & ~is_header
    scored, subjects = is_trial & _selected(cells, where, "where"), _subjects(cells, subject)
    if not scored.any():
        raise InputError(f"No row is a trial{f' for which {where} holds' if where else ''}.")
    is_pair = (pairs != "").all(axis=1) & (pairs["first"] != pairs["second"])
    _refuse(scored & ~is_pair, lambda at: f"{list(pairs.loc[at])} are not two different items")
    _refuse(scored & (subjects == ""), lambda _: f"the column {subject!r} is empty")
    order = item_order(pairs[is_trial & is_pair], scored[is_trial & is_pair], ranking)
    ranks = pairs.apply(lambda column: pd.Index(order).get_indexer(column))
    is_known = is_trial & is_pair & (ranks >= 0).all(axis=1) & (subjects != "")
    _refuse(scored & ~is_known, lambda at: f"{list(pairs.loc[at])} are not both in the ranking")

    if choice is not None:
        chosen = _with_late_choices(pairs, item_keys(cells[answer]), subjects)
        missed, picked = chosen == "", pd.Index(order).get_indexer(chosen)
        right = (
            (picked == ranks.min(axis=1)).astype(float).where(ranks.eq(picked, axis=0).any(axis=1))
        )
        expected = "one of its two items"
    else:
        missed, right = is_nothing(cells[answer]), _share_right(cells[answer])
        expected = "true, false or a number from 0 to 1"
    _refuse(
        is_known & ~missed & right.isna(),
        lambda at: f"{answer} is {cells[answer][at]!r}, not {expected}",
    )
    weight = pd.Series(1.0, cells.index)
    if count:
        _refuse_thousands(cells[count])
        weight = as_numbers(cells[count])
        is_count = (weight > 0) & (weight % 1 == 0)
        _refuse(is_known & ~missed & ~is_count, lambda _: f"{count} is not a whole number above 0")
    if not (scored & ~missed).any():
        raise InputError(f"The column {answer!r} is empty on every trial.")

    table = ranks.assign(
        subject=subjects,
        session=_labels(cells, sessions),
        correct=right.mask(missed),
        weight=weight,
        scored=scored,
        feedback=_selected(cells, feedback, "feedback"),
    )
    counts = {
        "rows": len(cells),
        "scored": (scored & ~missed).sum(),
        "missed": (scored & missed).sum(),
        "outside_where": (is_trial & ~scored).sum(),
        "not_trials": (~is_trial).sum(),
    }
    return Trials.from_table(table[is_known].reset_index(drop=True), order, counts, strays)
