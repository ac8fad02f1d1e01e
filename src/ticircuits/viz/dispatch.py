"""`plot`: the figure for a table, chosen by its own index and columns."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from ticircuits.circuits import Circuit
from ticircuits.config import GROUPS
from ticircuits.errors import InputError, require_choice
from ticircuits.viz.behaviour import accuracy_curves, loss_curve, pair_plot, pca_plot
from ticircuits.viz.diagram import circuit_diagram
from ticircuits.viz.generic import bars, heatmap, lines, matrix_plot
from ticircuits.viz.heads import attention_plot, score_curves
from ticircuits.viz.style import canvas, row_names, text, words

_SCORES = ("induction", "previous_token", "mirror")
_ALONG = (
    "step",
    "trial",
    "strength",
    "n_edges",
)  # levels that are quantities, and so drawn as lines
_ACROSS = ("other", "role", "position", "receiver", "input", "query", "key", "read", "written")
_LEVELS = (
    *("layer", "head", "sender", "token", "episode", "part", "site", "model"),
    *("item", "subspace", "learner", "group", "pair", "distance", "effect", *_ALONG, *_ACROSS),
)
_FIRST_CHOICES = (
    "normalised",
    "when_changed",
    "log_likelihood",
    "effect",
    "accuracy",
    "r2",
    "norm",
)
_LABELS = {"normalised": "Share of the gap", "effect": "Raw effect", "r2": "R²"}
_BESIDE = {"Score": _SCORES, "Cross-validated R²": ("r2", "shuffled_r2", "untrained_r2")}


def _is_level(name: object) -> bool:
    return str(name).split("_")[0] in _LEVELS or name in _LEVELS


def _with_index(table: pd.DataFrame) -> pd.DataFrame:
    """After `reset_index` or a CSV file, the levels are the first columns."""
    if table.index.names != [None] or not pd.api.types.is_integer_dtype(table.index):
        return table
    table = table.drop(columns="Unnamed: 0", errors="ignore")
    levels: list = []
    for name in table.columns[:-1]:
        is_text = not pd.api.types.is_numeric_dtype(table[name])
        if not (_is_level(name) or is_text) or (levels and not table.duplicated(levels).any()):
            break
        levels.append(name)
    return table.set_index(levels) if levels else table


def _tidy(result: pd.DataFrame | pd.Series) -> pd.DataFrame:
    """With flat columns, and an index that tells the rows apart, as after a concat it may not."""
    table = result.to_frame(result.name or "value") if isinstance(result, pd.Series) else result
    if table.columns.nlevels > 1:
        table = table.stack(list(range(table.columns.nlevels - 1)), future_stack=True)
        table = table.rename_axis([name or "table" for name in table.index.names])
    table = _with_index(table)
    if "token" in table.index.names:
        return table
    table = table.rename(columns=str)
    if table.columns.has_duplicates:
        repeats = pd.Series(table.columns).groupby(table.columns).cumcount()
        names = (f"{name}_{n + 1}" if n else name for name, n in zip(table, repeats, strict=True))
        table = table.set_axis(list(names), axis=1)
    if table.index.has_duplicates:
        copy = table.groupby(level=list(range(table.index.nlevels))).cumcount() + 1
        table = table.set_index(pd.Index(copy, name="table"), append=True)
    return table


def _default_column(table: pd.DataFrame, numbers: list[str]) -> str:
    by_distance = {"pair", "distance"} & set(table.index.names)
    for name in (*(["margin"] if by_distance else []), *_FIRST_CHOICES, "loss", "induction"):
        if name in numbers and table[name].notna().any():
            return name
    return next((name for name in numbers if name != "distance"), numbers[0])


def _label(column: str) -> str:
    return _LABELS.get(column, words(column).capitalize())


def _agreement(table: pd.DataFrame) -> go.Figure:
    figure = canvas("Exact effect", "Estimate", f"r = {table.exact.corr(table.estimate):.3f}")
    both = table[["exact", "estimate"]]
    ends = [both.min(axis=None), both.max(axis=None)]
    figure.add_scatter(x=ends, y=ends, mode="lines", line={"color": "#999", "dash": "dot"})
    figure.add_scatter(
        x=table.exact, y=table.estimate, mode="markers", hovertext=row_names(table.index)
    )
    return figure.update_layout(showlegend=False)


def _spread(table: pd.DataFrame) -> go.Figure:
    long = table.melt(var_name="part", value_name="amount")
    figure = canvas("Part", "Contribution to the output")
    return figure.add_box(x=long.part.map(text), y=long.amount, boxpoints=False)


def _against_the_last(answers: pd.DataFrame) -> go.Figure:
    by_layer = answers.unstack("layer")
    final = by_layer[answers.columns[0]].iloc[:, -1]
    return lines(by_layer.corrwith(final).unstack(0), "Correlation with the output")


def _along(table: pd.DataFrame, level: str, column: str, numbers: list[str]) -> go.Figure:
    """`numbers` are the columns that may be drawn side by side."""
    others = [n for n, name in enumerate(table.index.names) if name != level]
    if table.index.names == ["step", "layer", "head"] and column in _SCORES:
        return score_curves(table, column)
    if others:
        return lines(table[column].unstack(others, sort=False), _label(column))
    if level == "n_edges":
        ticks = [first * 10**power for power in range(7) for first in (1, 2, 5)]
        figure = lines(table[numbers], "Faithfulness")
        return figure.update_xaxes(type="log", title="Edges", tickvals=ticks)
    if column == "loss":
        return loss_curve(table)
    if "train_accuracy" in table and column in ("train_accuracy", *GROUPS):
        return accuracy_curves(table)
    shown = [name for name in numbers if not name.endswith(("_low", "_high"))]
    return lines(table[shown], _label(table.attrs.get("metric", "value" if shown[1:] else column)))


def _draw(table: pd.DataFrame, chosen: str | None) -> go.Figure:
    levels, numbers = list(table.index.names), list(table.select_dtypes("number"))
    if "token" in levels:
        return attention_plot(table)
    if not numbers or table.empty:
        raise InputError("This table has no numbers to draw.")
    if chosen is not None:
        require_choice("column of numbers", chosen, numbers)
    column = chosen or _default_column(table, numbers)
    for level in _ALONG:
        if level in levels:
            return _along(table, level, column, [chosen] if chosen else numbers)
    if levels == ["pair"] and {"group", "distance"} <= set(table) and "PC1" not in table:
        return pair_plot(table, column)
    if chosen is None:
        if "PC1" in table:
            return pca_plot(table)
        if {"exact", "estimate"} <= set(table):
            return _agreement(table)
        if levels == ["episode"]:
            return _spread(table[numbers])
        if levels == ["episode", "layer"]:
            return _against_the_last(table[numbers])
        if levels == ["layer", "learner"]:
            return lines(table[column].unstack(sort=False), _label(column))
        for title, names in _BESIDE.items():
            if len(numbers) > 1 and set(numbers) <= set(names):
                return bars(table, numbers, title)
    across = [level for level in levels if str(level).startswith(_ACROSS)]
    if 0 < len(across) < len(levels):
        return heatmap(table[column], across, _label(column))
    return bars(table, [column], _label(column))


def plot(
    result: pd.DataFrame | pd.Series | Tensor | np.ndarray | Circuit, column: str | None = None
) -> go.Figure:
    """Draw a result, going by its index and columns: bars, lines, a map or a scatter.

    A table that was joined, concatenated, cut to one column or read back from CSV is drawn too.

    Args:
        result: A table of ours or yours, a matrix such as a QK circuit, or a `Circuit`.
        column: What to show, where a table has several measures.

    Returns:
        A plotly figure.

    Examples:
        >>> viz.plot(tic.load("icl").history, "loss").layout.yaxis.title.text
        'Loss'
    """
    if isinstance(result, Circuit | Tensor | np.ndarray) and column is not None:
        raise InputError("Only a table has columns to choose from.")
    if isinstance(result, Circuit):
        return circuit_diagram(result)
    if isinstance(result, Tensor | np.ndarray):
        return matrix_plot(result.detach().cpu().numpy() if isinstance(result, Tensor) else result)
    if not isinstance(result, pd.DataFrame | pd.Series):
        raise InputError(f"plot needs a table, a matrix or a Circuit, not {type(result).__name__}.")
    figure, notes = _draw(_tidy(result), column), result.attrs
    if {"site", "direction", "has_gap"} <= set(notes):
        remark = "" if notes["has_gap"] else ": clean and corrupt outputs hardly differ"
        figure.update_layout(title=text(f"Patching {notes['site']} ({notes['direction']}){remark}"))
    return figure
