"""Several plots laid out as one lettered figure."""

import math
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any

import plotly.graph_objects as go

from ticircuits.boundary import checked
from ticircuits.errors import InputError
from ticircuits.viz.style import PANELS_WIDTH, TEMPLATE, text

# In pixels: around a plotting area, above the whole, and for one entry of a legend.
_LEFT, _SIDE, _GAP, _ABOVE, _BELOW, _HEADING, _ENTRY = 75, 140, 5, 42, 92, 34, 28


def _legend_for_all(plots: Mapping[str, go.Figure]) -> str | None:
    """The title of a plot whose legend also covers every other, if there is one."""

    def entries(plot: go.Figure) -> set[tuple[str, str]]:
        named = (trace for trace in plot.data if trace.name and trace.type == "scatter")
        return {(trace.name, str([trace.marker.color, trace.line.color])) for trace in named}

    legends = {title: entries(plot) for title, plot in plots.items()}
    fullest = max(legends, key=lambda title: len(legends[title]))
    covered = all(legend and legend <= legends[fullest] for legend in legends.values())
    return fullest if covered else None


def _traces(plot: go.Figure, n: str, side: dict[str, Any], height: float, pixel: float) -> list:
    """A plot's traces on the axes numbered `n`, with any colour bar under the legend."""
    traces = [trace.to_plotly_json() for trace in plot.data]
    entries = sum(bool(t.get("name")) and t.get("showlegend", True) for t in traces)
    below = min(entries * _ENTRY * pixel, height / 2)
    for trace in traces:
        trace.update(xaxis=f"x{n}", yaxis=f"y{n}", legend=f"legend{n}")
        for owner in (trace, trace.get("marker", {})):
            if "colorbar" in owner:
                owner["colorbar"].update(side, y=side["y"] - below, len=height - below, ypad=0)
    return traces


def _room_for_names(plot: go.Figure) -> int:
    """In pixels. The names of many bars are turned on end."""
    bars = [trace for trace in plot.data if trace.type == "bar" and trace.x is not None]
    names = {str(name) for trace in bars for name in trace.x}
    return 45 + 7 * min(30, max(map(len, names))) if len(names) > 6 else 0


def _heading(words: str, x: float, y: float, size: int) -> dict[str, Any]:
    place = {"x": x, "y": y, "xref": "paper", "yref": "paper", "xshift": -55, "yshift": 10}
    anchors = {"xanchor": "left", "yanchor": "bottom"}
    return {"text": words, "showarrow": False, "font": {"size": size}, **place, **anchors}


@checked
def panels(
    plots: Mapping[Any, go.Figure],
    columns: int = 2,
    height: int = 280,
    letters: Sequence[str] = ascii_uppercase,
    title: str = "",
) -> go.Figure:
    """Several plots as one figure, each with its legend, or with one legend if all agree.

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
    columns, shared = min(columns, len(plots)), _legend_for_all(plots)
    beside, heading = _SIDE if shared is None else _GAP, _HEADING if title else 0
    below = max(_BELOW, *map(_room_for_names, plots.values()))
    cell_width, cell_height = (PANELS_WIDTH - _SIDE + beside) / columns, _ABOVE + height + below
    total_height = heading + cell_height * math.ceil(len(plots) / columns)
    pixel = 1 / total_height
    margin = {"l": 0, "r": 0, "t": 0, "b": 0, "autoexpand": False}
    layout: dict[str, Any] = {"width": PANELS_WIDTH, "height": total_height, "margin": margin}
    traces, shapes, notes = [], [], []
    if title:
        notes.append(
            _heading(f"<b>{text(title)}</b>", _LEFT / PANELS_WIDTH, 1 - heading * pixel, 16)
        )
    for number, (name, plot) in enumerate(plots.items()):
        row, column = divmod(number, columns)
        left = (column * cell_width + _LEFT) / PANELS_WIDTH
        right = ((column + 1) * cell_width - beside) / PANELS_WIDTH
        top = 1 - (heading + row * cell_height + _ABOVE) * pixel
        n = str(number + 1) if number else ""
        side = {"x": right + 0.005, "y": top, "xanchor": "left", "yanchor": "top"}
        if name == shared:
            side.update(x=1.005 - _SIDE / PANELS_WIDTH, y=1 - (heading + _ABOVE) * pixel)
        own = plot.layout.to_plotly_json()
        layout[f"xaxis{n}"] = {**own.get("xaxis", {}), "domain": [left, right], "anchor": f"y{n}"}
        domain = [top - height * pixel, top]
        layout[f"yaxis{n}"] = {**own.get("yaxis", {}), "domain": domain, "anchor": f"x{n}"}
        layout[f"legend{n}"] = {**own.get("legend", {}), **side, "font": {"size": 11}}
        hidden = {} if shared in (None, name) else {"showlegend": False}
        traces += [trace | hidden for trace in _traces(plot, n, side, height * pixel, pixel)]
        shapes += [s | {"xref": f"x{n} domain", "yref": f"y{n}"} for s in own.get("shapes", ())]
        for note in own.get("annotations", ()):
            axes = {"xref": f"x{n}", "yref": f"y{n}"}
            tails = {f"a{key}": axis for key, axis in axes.items() if f"a{key}" in note}
            notes.append(note | axes | tails)
        letter = f"<b>{letters[number]}</b>  " if number < len(letters) else ""
        notes.append(_heading(letter + text(name), left, top, 15))
    return go.Figure(
        traces, {**layout, "template": TEMPLATE, "shapes": shapes, "annotations": notes}
    )
