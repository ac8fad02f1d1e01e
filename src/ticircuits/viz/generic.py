"""Bars, lines and heatmaps of labelled tables."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ticircuits.errors import InputError
from ticircuits.viz.style import (
    GROUP_COLOURS,
    canvas,
    colour,
    colour_bar,
    interval_bars,
    row_names,
    words,
)


def _axis_title(index: pd.Index) -> str:
    return ", ".join(words(name) for name in index.names if isinstance(name, str))


def bars(table: pd.DataFrame, columns: list[str], y_title: str) -> go.Figure:
    figure = canvas(_axis_title(table.index), y_title).update_xaxes(type="category")
    names = row_names(table.index)
    if "trained" in table:
        states = zip(names, table.trained, strict=True)
        names = [name if state == "no" else f"{name} (trained)" for name, state in states]
    for number, column in enumerate(columns):
        figure.add_bar(
            x=names,
            y=table[column],
            name=words(column),
            error_y=interval_bars(table, column),
            marker_color=colour(number),
            showlegend=len(columns) > 1,
        )
    return figure.update_yaxes(zeroline=True, zerolinecolor="#333", zerolinewidth=1)


def lines(table: pd.DataFrame, y_title: str) -> go.Figure:
    """One line for each column."""
    figure = canvas(_axis_title(table.index), y_title)
    are_groups = set(table.columns) <= set(GROUP_COLOURS)
    for number, name in enumerate(row_names(table.columns)):
        shade = GROUP_COLOURS.get(name.replace(" ", "_")) if are_groups else colour(number)
        figure.add_scatter(
            x=table.index,
            y=table.iloc[:, number],
            name=name,
            mode="lines+markers",
            line={"color": shade, "dash": ("solid", "dot", "dash")[number // 8 % 3]},
        )
    return figure


def heatmap(values: pd.Series, across: list[str], title: str) -> go.Figure:
    """The levels `across` go along the x axis, and the others down the y axis."""
    keys = values.index.to_frame(index=False)
    down = [level for level in keys if level not in across]
    rows, columns = (row_names(keys.set_index(levels).index) for levels in (down, across))
    grid = pd.Series(values.to_numpy(), [rows, columns]).unstack()
    grid = grid.loc[list(dict.fromkeys(rows)), list(dict.fromkeys(columns))]
    limit = float(np.nanmax(np.abs(grid.to_numpy()), initial=1e-9))
    figure = canvas(*(_axis_title(keys.set_index(levels).index) for levels in (across, down)))
    figure.add_heatmap(
        z=grid.to_numpy(),
        x=grid.columns,
        y=grid.index,
        colorscale="RdBu",
        zmin=-limit,
        zmax=limit,
        colorbar=colour_bar(title),
    )
    figure.update_xaxes(type="category", tickfont_size=11)
    figure.update_yaxes(type="category", autorange="reversed", tickfont_size=11)
    return figure.update_layout(
        width=max(680, 200 + 16 * len(grid.columns)), height=max(440, 160 + 16 * len(grid))
    )


def matrix_plot(matrix: np.ndarray) -> go.Figure:
    if matrix.ndim != 2 or not matrix.size:
        raise InputError(f"Only a matrix can be drawn, and this has the shape {matrix.shape}.")
    figure = canvas("Column", "Row").update_yaxes(autorange="reversed")
    scale = {"colorscale": "RdBu", "zmid": 0, "colorbar": colour_bar("Value")}
    return figure.add_heatmap(z=matrix, **scale).update_layout(height=600)
