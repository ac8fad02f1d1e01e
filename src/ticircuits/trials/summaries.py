"""From scored trials to means over subjects. Each subject counts once, whatever their trials."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from ticircuits.behaviour.effects import effect_weights
from ticircuits.config import Task
from ticircuits.intervals import (
    Interval,
    accuracy_interval,
    difference_interval,
    mean_interval,
    weighted_sum_interval,
    with_ends,
)

_NO_INTERVAL = (np.nan, np.nan, np.nan)


def per_subject(rows: pd.DataFrame, levels: list[str]) -> pd.DataFrame:
    """By (*levels, subject): `accuracy`, `trials`, and the median `rt` of the right answers."""
    keys = [rows[level] for level in (*levels, "subject")]
    parts = pd.DataFrame({"right": rows.correct * rows.weight, "trials": rows.weight})
    sums = parts.groupby(keys, observed=True).sum()
    table = pd.DataFrame({"accuracy": sums.right / sums.trials, "trials": sums.trials})
    if "rt" in rows:
        table["rt"] = rows.rt.where(rows.correct > 0).groupby(keys, observed=True).median()
    return table


def _interval(subjects: pd.DataFrame, measure: str) -> Interval:
    if measure == "accuracy":
        return accuracy_interval(subjects.accuracy.to_numpy(), subjects.trials.to_numpy())
    if not len(times := subjects.rt.dropna().to_numpy()):
        return _NO_INTERVAL
    mean, low, high = mean_interval(times)
    return mean, max(low, 0.0), high


def as_table(rows: Mapping[tuple, Mapping[str, Any]], levels: list[str]) -> pd.DataFrame:
    keys = pd.DataFrame(list(rows), columns=levels)
    return pd.DataFrame(list(rows.values()), keys.set_index(levels).index)


def over_subjects(rows: pd.DataFrame, levels: list[str]) -> pd.DataFrame:
    table = {}
    for key, subjects in per_subject(rows, levels).groupby(levels, observed=True):
        mean, low, high = accuracy = _interval(subjects, "accuracy")
        row = with_ends("accuracy", accuracy)
        row |= with_ends("margin", (2 * mean - 1, 2 * low - 1, 2 * high - 1))
        if "rt" in subjects:
            row |= with_ends("rt", _interval(subjects, "rt"))
        table[key] = row | {"subjects": len(subjects), "trials": int(subjects.trials.sum())}
    return as_table(table, levels)


def _paired(first: pd.DataFrame, second: pd.DataFrame, measure: str) -> Interval:
    if measure == "rt":
        differences = (first.rt - second.rt).dropna().to_numpy()
        return mean_interval(differences) if len(differences) else _NO_INTERVAL
    accuracies, trials = (np.column_stack([first[n], second[n]]) for n in ("accuracy", "trials"))
    return weighted_sum_interval(accuracies, trials, np.array([1.0, -1.0]))


def _unpaired(first: pd.DataFrame, second: pd.DataFrame, measure: str) -> Interval:
    return difference_interval(_interval(first, measure), _interval(second, measure))


def _difference(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, Any]:
    """If most subjects have both values, it is within those subjects."""
    subjects, shared = first.index.union(second.index), first.index.intersection(second.index)
    is_paired = 2 * len(shared) > len(subjects)
    if is_paired:
        first, second, subjects = first.loc[shared], second.loc[shared], shared
    row: dict[str, Any] = {}
    for measure in first.columns.drop("trials"):
        row |= with_ends(measure, (_paired if is_paired else _unpaired)(first, second, measure))
    trials = int(first.trials.sum() + second.trials.sum())
    return row | {"subjects": len(subjects), "trials": trials, "paired": is_paired}


def contrasts(rows: pd.DataFrame, by: str, levels: list[str]) -> pd.DataFrame:
    """Each value of `by` minus each earlier one, within each cell of `levels`."""
    cells: dict[Any, dict[tuple, pd.DataFrame]] = {}
    grouped = per_subject(rows, [by, *levels]).groupby([by, *levels], observed=True)
    for (value, *key), subjects in grouped:
        cells.setdefault(value, {})[tuple(key)] = subjects.droplevel([by, *levels])
    table = {
        (f"{later} − {earlier}", *key): _difference(cells[later][key], cells[earlier][key])
        for earlier, later in combinations(cells, 2)
        for key in cells[earlier]
        if key in cells[later]
    }
    return as_table(table, ["contrast", *levels])


def effects(rows: pd.DataFrame, task: Task) -> dict[str, dict[str, float]]:
    """Each is over the subjects who had all of its pairs, with a pair's two orders pooled."""
    cells = per_subject(rows, ["high", "low"])
    unordered = [tuple(sorted(pair)) for pair in task.pairs]
    accuracy, trials = (cells[name].unstack(["high", "low"]) for name in ("accuracy", "trials"))
    table = {}
    for name, ordered_weights in effect_weights(task).items():
        weights = pd.Series(ordered_weights, pd.MultiIndex.from_tuples(unordered))
        weights = weights[weights != 0].groupby(level=[0, 1]).sum()
        own = accuracy.reindex(columns=weights.index).dropna()
        if len(own):
            counts = trials.loc[own.index, weights.index].to_numpy()
            # A margin is 2 · accuracy - 1.
            value, low, high = weighted_sum_interval(own.to_numpy(), counts, 2 * weights.to_numpy())
            table[name] = {"value": value, "low": low, "high": high, "subjects": len(own)}
    return table
