"""Several plots laid out as one lettered figure."""

import math
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ticircuits.boundary import checked
from ticircuits.errors import InputError
from ticircuits.viz.style import PANELS_WIDTH, TEMPLATE, text

# In pixels, around each plotting area. Its legend and colour bar are on the right.
_LEFT, _RIGHT, _ABOVE, _BELOW = 75, 140, 42, 92
_HEADING = {
    "x": 0,
    "y": 1,
    "xref": "x domain",
    "yref": "y domain",
    "xanchor": "left",
    "xshift": -55,
    "yshift": 32,
    "showarrow": False,
    "font_size": 15,
}


def _room_below(plot: go.Figure) -> int:
    """In pixels. The names of many bars are turned on end."""
    names = {str(name) for bars in plot.select_traces({"type": "bar"}) for name in bars.x}
    return max(_BELOW, 45 + 7 * min(30, max(map(len, names)))) if len(names) > 6 else _BELOW


def _add_panel(figure: go.Figure, plot: go.Figure, row: int, column: int, legend: str) -> None:
    x, y = figure.get_subplot(row, column)
    for axis, own in ((x, plot.layout.xaxis), (y, plot.layout.yaxis)):
        axis.update(own.to_plotly_json() | {"domain": axis.domain, "anchor": axis.anchor})
    bottom, top = y.domain
    beside = {"x": x.domain[1] + 0.005, "xanchor": "left"}
    figure.layout[legend] = plot.layout.legend.to_plotly_json() | beside
    figure.layout[legend].update(y=top, yanchor="top", font_size=11, visible=plot.layout.showlegend)
    for trace in plot.data:
        added = figure.add_trace(trace, row, column).data[-1].update(legend=legend)
        coloured = added.marker if "marker" in added else added
        if "colorbar" in coloured and (bar := coloured.colorbar).title.text:
            bar.update(beside, y=bottom, yanchor="bottom", len=(bar.len or 1) * (top - bottom))
    for shape in plot.layout.shapes:
        figure.add_shape(shape, row=row, col=column)
    for note in plot.layout.annotations:
        tail = {"axref": y.anchor, "ayref": x.anchor} if note.axref else {}
        figure.add_annotation(note, row=row, col=column, **tail)


@checked
def panels(
    plots: Mapping[Any, go.Figure],
    columns: int = 2,
    height: int = 280,
    letters: Sequence[str] = ascii_uppercase,
    title: str = "",
) -> go.Figure:
    """Several plots as one figure, each with its own legend.

    Args:
        plots: A dictionary of figures by title, row by row.
        columns: Plots in a row.
        height: Of one plotting area, in pixels.
        letters: To put before the titles.
        title: For the whole figure.

    Returns:
        A plotly figure.

    Examples:
        >>> curves = {name: viz.plot(run.history, name) for name in ("loss", "train_accuracy")}
        >>> viz.panels(curves).layout.width
        1120
    """
    if not plots or columns < 1:
        raise InputError("panels needs at least one plot and one column.")
    every_trace = [trace for plot in plots.values() for trace in plot.data]
    if any("xaxis" not in trace or trace.xaxis not in (None, "x") for trace in every_trace):
        raise InputError("Each panel must be one plot with an x and a y axis.")
    columns = min(columns, len(plots))
    rows = math.ceil(len(plots) / columns)
    above = 2 * _ABOVE if title else _ABOVE
    below = max(map(_room_below, plots.values()))
    inner_height = rows * height + (rows - 1) * (_ABOVE + below)
    figure = make_subplots(
        rows,
        columns,
        horizontal_spacing=min((_LEFT + _RIGHT) / (PANELS_WIDTH - _LEFT - _RIGHT), 0.8 / columns),
        vertical_spacing=(_ABOVE + below) / inner_height,
    )
    for number, (name, plot) in enumerate(plots.items()):
        row, column = divmod(number, columns)
        _add_panel(figure, plot, row + 1, column + 1, f"legend{number + 1}")
        letter = f"<b>{letters[number]}</b>  " if number < len(letters) else ""
        figure.add_annotation(_HEADING, text=letter + text(name), row=row + 1, col=column + 1)
    return figure.update_layout(
        template=TEMPLATE,
        title=text(title),
        width=PANELS_WIDTH,
        height=above + inner_height + below,
        margin={"l": _LEFT, "r": _RIGHT, "t": above, "b": below, "autoexpand": False},
    )
