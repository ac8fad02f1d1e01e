"""`plot`: our own tables as their schemas say, and any other by the columns that are named."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits import Circuit
from ticircuits.errors import InputError, require_choice
from ticircuits.viz.diagram import circuit_diagram
from ticircuits.viz.express import labelled_matrix, matrix_plot, points
from ticircuits.viz.generic import bars, heatmap, lines, require_no_infinity
from ticircuits.viz.heads import (
    attention_map,
    contribution_boxes,
    is_attention,
    is_grid_of_heads,
)
from ticircuits.viz.schemas import Schema, labelled_sweep, schema_of
from ticircuits.viz.style import PALETTE, literal, title_of

# The levels that go along the x axis of a map.
_ACROSS = {
    *("receiver_layer", "receiver_head", "input", "other_model", "other_layer"),
    *("query", "key", "read", "written", "role", "position"),
}
_MOST_LINES = 48


def _by_levels(table: pd.DataFrame, columns: list[str], title: str, along: str | None) -> go.Figure:
    """Lines along a quantity, a map of heads or of two kinds of label, or else bars."""
    levels = table.index.names
    if along is not None:
        if len(table) / len(table.index.unique(along)) > _MOST_LINES:
            return heatmap(table, columns, [along], title)
        return lines(table, columns, along, title)
    if across := [level for level in levels if level in _ACROSS]:
        draw = heatmap if len(across) < len(levels) else bars
        return draw(table, columns, across, title)
    if is_grid_of_heads(table):
        return heatmap(table, columns, ["head"], title)
    across = levels[-2:] if levels[-2:] == ["layer", "head"] else levels[-1:]
    if len(across) < len(levels) and table.index.droplevel(across).nunique() > len(PALETTE):
        return heatmap(table, columns, levels[:1], title)
    return bars(table, columns, across, title)


def _ours(table: pd.DataFrame, schema: Schema, chosen: list[str]) -> go.Figure:
    if table.index.has_duplicates or table.index.names.count("step") > 1:
        raise InputError("Rows or steps are repeated. Give `pd.concat` keys, or give x= and y=.")
    columns = chosen or schema.shown
    if measure := schema.stderr_of:
        reach = 1.96 * table.stderr
        table[f"{measure}_low"] = table[measure] - reach
        table[f"{measure}_high"] = table[measure] + reach
        if not chosen and table[columns].isna().all(axis=None):  # a patch with no gap to share
            columns = [measure]
    if tokens := table.attrs.get("tokens"):
        names = {at: f"{at} {token!r}" for at, token in tokens.items()}
        table = table.rename(index=names, level="position")
    if not schema.levels or table.index.names == schema.levels:
        if schema.draw and not chosen:
            return schema.draw(table)
        if schema.draw_column and len(columns) == 1:
            return schema.draw_column(table, columns[0])
    title = "Value" if columns[1:] else title_of(columns[0])
    if schema.title and columns == schema.shown:
        title = schema.title
    figure = _by_levels(
        table, columns, title, "step" if "step" in table.index.names else schema.along
    )
    if "has_gap" in (notes := table.attrs):
        remark = "" if notes["has_gap"] else ": clean and corrupt outputs hardly differ"
        figure.update_layout(title=f"Patching {notes['site']} ({notes['direction']}){remark}")
    return figure


def _table_plot(table: pd.DataFrame, x: str | None, chosen: list[str]) -> go.Figure:
    if table.empty:
        raise InputError("This table is empty, so there is nothing to draw.")
    if x is None and not chosen:
        if is_attention(table):
            return attention_map(table)
        if table.index.names == ["episode"] and table.columns.names == ["layer", "head"]:
            return contribution_boxes(table)
        if all(table.columns.names):
            return labelled_matrix(table)
    table = table.set_axis(list(map(str, table.columns)), axis="columns")
    if table.columns.has_duplicates:
        raise InputError("Some columns have the same name. Rename them, and give x= and y=.")
    schema = None
    if x is None:
        table = labelled_sweep(table)
        schema = schema_of(table)
    for name in schema.shown if schema and not chosen else chosen:
        require_choice("column of numbers", name, table.select_dtypes("number").columns)
        require_no_infinity(table[name].to_numpy(float))
    if schema:
        return _ours(table, schema, chosen)
    if x is None or not chosen:
        names = [*filter(None, table.index.names), *table][:12]
        raise InputError(f"Say what to draw with x= and y=. This table has {names}.")
    return points(table, x, chosen)


@checked
@literal
def plot(
    result: pd.DataFrame | pd.Series | Tensor | np.ndarray | Circuit,
    column: str | int | None = None,
    *,
    x: str | int | None = None,
    y: str | int | Sequence[str | int] | None = None,
) -> go.Figure:
    """Draw a result as bars, lines, a map or a scatter.

    One of our tables shows its main measure, also with rows selected or an outer level added. A
    matrix is a map, and so is a table whose columns are a named level, as after `unstack`. Any
    other table needs `x` and `y`, and is drawn as points. Columns such as `accuracy_low` and
    `accuracy_high` are drawn as the interval of `accuracy`, if they hold it in every row.

    Args:
        result: A table of ours or yours, a matrix such as a QK circuit, or a `Circuit`.
        column: The one column to show. It is the same as `y`.
        x: The column, or level of the index, to put along the x axis. It needs `y`.
        y: The column of numbers to show, or a list of them.

    Returns:
        A plotly figure.

    Examples:
        >>> viz.plot(tic.load("icl").history, "loss").layout.yaxis.title.text
        'Loss'
        >>> scores = circuits.head_scores(model, episodes)
        >>> viz.plot(scores, x="previous_token", y="induction").layout.xaxis.title.text
        'previous_token'
    """
    if column is not None and y is not None:
        raise InputError("Give `column` or `y`, not both.")
    y = column if y is None else y
    if isinstance(result, pd.DataFrame | pd.Series):
        chosen = [] if y is None else list(map(str, np.atleast_1d(y)))
        table = result.to_frame() if isinstance(result, pd.Series) else result
        return _table_plot(table, None if x is None else str(x), chosen)
    if (x, y) != (None, None):
        raise InputError("Only a table has columns to choose from.")
    if isinstance(result, Circuit):
        return circuit_diagram(result)
    if isinstance(result, Tensor):  # NumPy has no bfloat16
        result = result.detach().cpu().double().numpy()
    return matrix_plot(result)
