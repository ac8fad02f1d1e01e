"""Several plots as one lettered figure."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ticircuits.boundary import checked
from ticircuits.errors import InputError
from ticircuits.viz.sizing import PIXELS_A_MM, laid_out
from ticircuits.viz.style import TEMPLATE, text

_HEADING = {
    "name": "heading",
    "x": 0,
    "y": 1,
    "xref": "x domain",
    "yref": "y domain",
    "xanchor": "left",
    "yanchor": "bottom",
    "align": "left",
    "yshift": 3,
    "showarrow": False,
}


def _add_panel(figure: go.Figure, plot: go.Figure, row: int) -> None:
    x, y = figure.get_subplot(row, 1)
    for axis, own in ((x, plot.layout.xaxis), (y, plot.layout.yaxis)):
        axis.update(own.to_plotly_json() | {"anchor": axis.anchor})
    for trace in plot.data:
        added = figure.add_trace(trace, row, 1).data[-1]
        if plot.layout.showlegend is False or not trace.name:
            added.showlegend = False
    for shape in plot.layout.shapes:
        figure.add_shape(shape, row=row, col=1)
    for note in plot.layout.annotations:
        tail = {"axref": y.anchor, "ayref": x.anchor} if note.axref else {}
        figure.add_annotation(note, row=row, col=1, **tail)


def _share_legend(figure: go.Figure, letters: Sequence[str]) -> None:
    """An entry stands once. If a colour has two meanings, each entry names its panels."""
    entries = defaultdict(list)
    for trace in figure.select_traces(lambda trace: trace.showlegend is not False):
        own = trace.to_plotly_json()
        marks = own.get("marker", {}) | own.get("line", {})
        look = str(marks.get("color", id(trace))).lower(), marks.get("dash", "solid")
        entries[trace.name, look].append(trace)
    looks = [look for _, look in entries if look[0] != "white"]  # white keys are symbols
    for (name, _), traces in entries.items():
        for trace in traces:
            trace.update(showlegend=trace is traces[0], legendgroup=trace.legendgroup or name)
        if len(set(looks)) < len(looks):
            where = dict.fromkeys(letters[int(trace.xaxis[1:] or 1) - 1] for trace in traces)
            traces[0].name = f"{name} ({', '.join(where)})"


@checked
def panels(
    plots: Mapping[Any, go.Figure],
    columns: int = 2,
    height: int = 215,
    letters: Sequence[str] = ascii_uppercase,
    title: str = "",
) -> go.Figure:
    """Several plots as one figure, with one legend. `save` lays it out anew at any width.

    Args:
        plots: A dictionary of figures by title, row by row.
        columns: Plots in a row, where the width has room for them.
        height: Of one plotting area, in pixels.
        letters: To put before the titles.
        title: For the whole figure.

    Returns:
        A plotly figure.

    Examples:
        >>> curves = {name: viz.plot(run.history, name) for name in ("loss", "train_accuracy")}
        >>> viz.panels(curves).layout.annotations[0].text
        '<b>A</b>  loss'
    """
    if not plots or columns < 1:
        raise InputError("panels needs at least one plot and one column.")
    every_trace = [trace for plot in plots.values() for trace in plot.data]
    if any("xaxis" not in trace or trace.xaxis not in (None, "x") for trace in every_trace):
        raise InputError("Each panel must be one plot with an x and a y axis.")
    figure = make_subplots(len(plots), vertical_spacing=0)  # `laid_out` gives each its place
    for number, (name, plot) in enumerate(plots.items()):
        _add_panel(figure, plot, number + 1)
        letter = f"<b>{letters[number]}</b>  " if number < len(letters) else ""
        figure.add_annotation(_HEADING, text=letter + text(name), row=number + 1, col=1)
    _share_legend(figure, [*letters, *map(text, list(plots)[len(letters) :])])
    plan = {"columns": min(columns, len(plots)), "height": height}
    figure.update_layout(template=TEMPLATE, title=text(title), meta=plan)
    return laid_out(figure, int(183 * PIXELS_A_MM))
