"""Tables that are not ours, and matrices, drawn by plotly.express."""

import numpy as np
import pandas as pd
import plotly.express as px
import plotly.graph_objects as go

from ticircuits.errors import InputError, require_choice
from ticircuits.viz.generic import colour_scale
from ticircuits.viz.marks import distinct, names_of, title_of_levels
from ticircuits.viz.style import SHEET, estimates, with_intervals


def points(table: pd.DataFrame, x: str, columns: list[str]) -> go.Figure:
    """A point for each row and column. Bars would add up the rows that share an x."""
    require_choice("column or level for x", x, [*filter(None, table.index.names), *table])
    across = table[x] if x in table else table.index.get_level_values(x)
    figure = px.scatter(table[columns].reset_index(drop=True), y=columns, **SHEET)
    for trace, name in zip(figure.data, columns, strict=True):
        heights = with_intervals(names_of(table.index), estimates(table, name))
        # Its template would hold the columns' names as markup.
        trace.update(heights, x=across, hovertemplate=None, hoverinfo="x+text")
    y_title = "Value" if columns[1:] else columns[0]
    return figure.update_layout(xaxis_title=x, yaxis_title=y_title, showlegend=len(columns) > 1)


def matrix_plot(matrix: np.ndarray) -> go.Figure:
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"Only a matrix of numbers can be drawn, and this is {matrix.shape} of {matrix.dtype}."
        )
    values = matrix.astype(float)
    figure = px.imshow(values, aspect="auto", labels={"x": "Column", "y": "Row"}, **SHEET)
    return figure.update_traces(colour_scale(values, "Value"), coloraxis=None)


def labelled_matrix(table: pd.DataFrame) -> go.Figure:
    figure = matrix_plot(table.to_numpy())
    for axis, index in (("x", table.columns), ("y", table.index)):
        figure.data[0][axis] = distinct(names_of(index))
        figure.layout[f"{axis}axis"].update(type="category", title=title_of_levels(index.names))
    return figure
