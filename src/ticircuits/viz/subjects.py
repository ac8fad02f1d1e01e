"""Plots of subjects' trials, and of learners beside them."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ticircuits.viz.style import (
    canvas,
    colour,
    error_bars,
    estimates,
    group_colours,
    guide_line,
    hover,
    literal,
    with_intervals,
    words,
)

_Y_TITLES = {"accuracy": "Accuracy", "rt": "Reaction time"}


@literal
def curves(table: pd.DataFrame, column: str, x: str, x_title: str) -> go.Figure:
    """A column and its intervals against the level `x`, with a line for each value of the rest."""
    figure = canvas(x_title, _Y_TITLES[column])
    rows = estimates(table, column).reset_index()
    levels = [name for name in table.index.names if name != x]
    lines: list = list(rows.groupby(levels, sort=False)) if levels else [((), rows)]
    places = np.unique(rows[x])
    gap = np.diff(places).min() if len(places) > 1 else 1
    for number, (key, line) in enumerate(lines):
        # Side by side, so that no interval hides another.
        nudge = 0.4 * gap * ((number + 0.5) / len(lines) - 0.5)
        parts = zip(levels, key, strict=True)
        name = ", ".join(words(v) if n == "group" else f"{words(n)} {v}" for n, v in parts)
        figure.add_scatter(
            x=line[x] + nudge,
            **with_intervals([f"{name}\n{x} {at}".strip() for at in line[x]], line),
            name=name,
            mode="lines+markers",
            line_color=group_colours()[key[0]] if levels == ["group"] else colour(number),
            showlegend=bool(levels),
        )
    if column == "accuracy":
        guide_line(figure, 0.5)
        figure.update_yaxes(range=[-0.02, 1.04])
    return figure.update_xaxes(dtick=1) if x == "distance" else figure


@literal
def learner_plot(table: pd.DataFrame, column: str, x_title: str, marked: list[str]) -> go.Figure:
    """A row for each learner, so that a phone has room for their names. The `marked` stand out."""
    rows = estimates(table, column)
    figure = canvas(x_title, "").add_scatter(
        x=rows.value,
        y=list(rows.index),
        error_x=error_bars(rows.value, rows.low, rows.high),
        mode="markers",
        marker={"size": 9, "color": [colour(int(name in marked)) for name in rows.index]},
        showlegend=False,
        **hover(rows.index, rows),
    )
    figure.update_xaxes(zeroline=True, zerolinecolor="#bbb", zerolinewidth=1)
    figure.update_yaxes(type="category", dtick=1, range=[len(rows) - 0.5, -0.5])
    return figure.update_layout(showlegend=False, height=110 + 26 * len(rows))
