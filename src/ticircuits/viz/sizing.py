"""Laying a figure out at a size in pixels. Its text keeps its size, and its plots give way."""

import math
import textwrap

import numpy as np
import plotly.graph_objects as go

from ticircuits.errors import InputError
from ticircuits.viz.labels import AREA
from ticircuits.viz.style import SMALL

PIXELS_A_MM = SMALL / (6 / 72 * 25.4)  # at which the smallest text is 6 points high
_LETTER, _LINE = 0.56 * SMALL, 15
_ROOMY, _NARROWEST_PLOT = 600, 160
_LEFT, _RIGHT, _BELOW, _COLOUR_BAR = 52, 14, 48, 50
_A_NAME, _A_NUMBER = 8, 30  # the least room along an axis, for a name on end and a printed value


def is_diagram(figure: go.Figure) -> bool:
    """One unit of its axes is a pixel, so it cannot be laid out anew."""
    return figure.layout.margin.autoexpand is False


def names_along(figure: go.Figure, axis: str) -> set[str]:
    """Those along an axis such as "x" or "y2", if it has names and not numbers."""
    side = axis[0]
    if (ticks := figure.layout[f"{side}axis{axis[1:]}"].ticktext) is not None:
        return set(map(str, ticks))
    traces = [each for each in figure.data if (getattr(each, f"{side}axis", "") or side) == axis]
    values = (getattr(each, side, None) for each in traces)
    return {name for each in values if each is not None for name in each if isinstance(name, str)}


def _longest(names: set[str]) -> float:
    """In pixels."""
    lines = (line for name in names for line in name.rstrip("\u200b").split("<br>"))
    return 6 * min(30, max(map(len, lines), default=0))


def _room_below(figure: go.Figure, axis: str, room: float) -> float:
    """Names that do not fit side by side are turned on end."""
    names, settings = names_along(figure, axis), figure.layout[f"xaxis{axis[1:]}"]
    if settings.tickangle is None and names:
        settings.tickangle = -90 if len(names) * _longest(names) > 1.15 * room else 0
    return max(_BELOW, 36 + _longest(names)) if settings.tickangle else _BELOW


def _wrap(label: go.layout.Title | go.layout.Annotation, room: float) -> int:
    """Returns the height of its lines."""
    words = (label.text or "").replace("<br>", " ")
    lines = textwrap.wrap(words, round(room / 6.6), break_long_words=False)
    label.text = "<br>".join(lines)
    return _LINE * len(lines)


def _room_for_title(figure: go.Figure, width: int) -> float:
    height = _wrap(figure.layout.title, width * 0.85)
    figure.layout.title.pad.t = 16 if height > _LINE else 6  # plotly sets several lines higher
    return 1.3 * height


def _legend_below(figure: go.Figure, width: int) -> int:
    """Returns the height that it takes. plotly gives each entry the width of the widest."""
    names = [each.name for each in figure.data if each.name and each.showlegend is not False]
    if not names or figure.layout.showlegend is False:
        return 0
    place = {"yref": "container", "y": 0, "yanchor": "bottom", "x": 0.5, "xanchor": "center"}
    figure.layout.legend.update(place, orientation="h", traceorder="normal", font_size=SMALL)
    in_a_row = max(1, (width - _LEFT) // (45 + _LETTER * max(map(len, names))))
    return 8 + 19 * math.ceil(len(names) / in_a_row)


def _leave_out_what_overprints(figure: go.Figure, axis: str, room: float) -> None:
    count = len(names_along(figure, axis))
    if count * _A_NAME > room:
        figure.layout[f"xaxis{axis[1:]}"].ticklabelstep = math.ceil(count * _A_NAME / room)
    for trace in figure.select_traces({"type": "heatmap"}):
        if (trace.xaxis or "x") == axis:
            trace.textfont.size = SMALL
            if count * _A_NUMBER > room:
                trace.texttemplate = None


def _colour_bars(figure: go.Figure, row: int) -> list:
    coloured = (getattr(each, "marker", each) for each in figure.select_traces(row=row))
    return [each.colorbar for each in coloured if "colorbar" in each and each.colorbar.title.text]


def _arrange_panels(figure: go.Figure, width: int, height: int | None) -> int:
    """Returns the height of the whole. Each panel's heading is an annotation with a name."""
    headings = [note for note in figure.layout.annotations if note.name]
    plan, count = figure.layout.meta, len(headings)
    numbers = ["", *range(2, count + 1)]  # as plotly names its axes
    bars = [_colour_bars(figure, row + 1) for row in range(count)]
    lefts = [max(_LEFT, 36 + _longest(names_along(figure, f"y{n}"))) for n in numbers]
    beside = [
        left + _RIGHT + _COLOUR_BAR * bool(own) for left, own in zip(lefts, bars, strict=True)
    ]
    with_names = {note.xref for note in figure.layout.annotations if note.standoff}
    least = [AREA[0] if f"x{n}" in with_names else _NARROWEST_PLOT for n in numbers]
    columns = max(1, min(plan["columns"], int(width // np.add(beside, least).max())))
    rows, cell = math.ceil(count / columns), width / columns
    each_below = [_room_below(figure, f"x{n}", cell - beside[at]) for at, n in enumerate(numbers)]
    below = [max(each_below[at : at + columns]) for at in range(0, count, columns)]
    above = 8 + max(_wrap(heading, cell) for heading in headings)
    top, bottom = _room_for_title(figure, width) + 6, _legend_below(figure, width)
    inside = height - top - bottom if height else rows * (above + plan["height"]) + sum(below)
    plot_height = (inside - sum(below)) / rows - above
    if min(plot_height, cell - max(beside)) < 40:
        raise InputError("That size leaves no room for these panels. Give a larger one.")
    for number, heading in enumerate(headings):
        row, column = divmod(number, columns)
        start = column * cell + lefts[number]
        end = start + cell - beside[number]
        foot = ((rows - row - 1) * (above + plot_height) + sum(below[row:])) / inside
        x, y = figure.get_subplot(number + 1, 1)
        x.domain = start / width, end / width
        y.domain = foot, foot + plot_height / inside
        heading.update(xshift=4 - lefts[number])
        for bar in bars[number]:
            bar.update(x=end / width, xpad=6, y=foot, yanchor="bottom", len=plot_height / inside)
        _leave_out_what_overprints(figure, y.anchor, end - start)
    figure.layout.margin = {"l": 0, "r": 0, "t": top, "b": 0}  # plotly adds room for the legend
    return round(top + inside + bottom)


def laid_out(figure: go.Figure, width: int, height: int | None = None) -> go.Figure:
    """A copy. With no height, one plot keeps its shape, and panels keep their heights."""
    figure = go.Figure(figure)
    own_width, own_height = figure.layout.width or 700, figure.layout.height or 500
    if is_diagram(figure):
        height = height or own_height
        if width < own_width or height < own_height:
            raise InputError(
                f"This diagram needs {math.ceil(own_width / PIXELS_A_MM)} by "
                f"{math.ceil(own_height / PIXELS_A_MM)} mm for its text to be read."
            )
        figure.layout.margin.update(l=(width - own_width) / 2, r=(width - own_width) / 2)
        figure.layout.margin.b = height - own_height
    elif figure.layout.meta and "columns" in figure.layout.meta:
        height = _arrange_panels(figure, width, height)
    else:
        figure.layout.margin = {"l": _LEFT, "r": _RIGHT, "b": 40}
        figure.layout.margin.t = 14 + _room_for_title(figure, width)
        legend = _legend_below(figure, width) if width < _ROOMY else 0
        shrinks = width / own_width if len(names_along(figure, "y")) < 10 else 1
        height = height or round(own_height * shrinks + legend)
        _leave_out_what_overprints(figure, "x", width - _LEFT - _RIGHT - _COLOUR_BAR / 2)
    return figure.update_layout(width=width, height=height)
