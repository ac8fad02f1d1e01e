"""The shared look, and the layout of several plots as one figure."""

import html
import math
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

import pandas as pd
import plotly.graph_objects as go

# Okabe and Ito's palette, which survives colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7B61A8", "#666666")
GROUP_COLOURS = {
    "adjacent": "#555555",
    "link": "#E69F00",
    "exception": "#E69F00",
    "shown": "#7B61A8",
    "inner": "#D55E00",
    "one_terminal": "#0072B2",
    "both_terminal": "#009E73",
    "undetermined": "#BBBBBB",
}
_AXIS = {
    "showline": True,
    "linecolor": "#333",
    "ticks": "outside",
    "showgrid": False,
    "zeroline": False,
    "automargin": True,
    "title": {"standoff": 8},
}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 13, "color": "#222"},
        "colorway": PALETTE,
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "plot_bgcolor": "white",
        "paper_bgcolor": "white",
        "margin": {"l": 70, "r": 20, "t": 50, "b": 60},
        "title": {"x": 0.02, "font": {"size": 15}},
    }
)
_WIDTH, _LEFT, _SIDE, _GAP, _ABOVE, _BELOW = 1120, 75, 140, 5, 42, 92


def text(value: object) -> str:
    """plotly reads labels as HTML and TeX; users' text must stay text."""
    return html.escape(str(value), quote=False).replace("$", "&#36;")


def words(name: object) -> str:
    return text(name).replace("_", " ")


def head_name(head: Any) -> str:
    return "L{}H{}".format(*head)


def row_names(index: pd.Index) -> list[str]:
    """Such as "L1H3 query" or "label → position", from the levels of an index."""

    def name(row: dict[Any, Any]) -> str:
        parts = (
            {"layer": f" L{value}", "head": f"H{value}"}.get(str(level).split("_")[-1])
            or f"{' →' * (level in ('key', 'written'))} {words(value)}"
            for level, value in row.items()
        )
        return "".join(parts).strip()

    return [name(row) for row in index.to_frame().to_dict("records")]


def colour(number: int) -> str:
    return PALETTE[number % len(PALETTE)]


def canvas(x_title: str, y_title: str, title: str = "") -> go.Figure:
    layout = {"xaxis_title": x_title, "yaxis_title": y_title, "title": title}
    return go.Figure().update_layout(template=TEMPLATE, width=680, height=440, **layout)


def guide_line(figure: go.Figure, y: float) -> None:
    line = {"color": "#999", "dash": "dot", "width": 1}
    figure.add_shape(type="line", xref="x domain", x0=0, x1=1, y0=y, y1=y, line=line, layer="below")


def error_bars(value: pd.Series, low: pd.Series, high: pd.Series) -> dict[str, Any]:
    return {"array": high - value, "arrayminus": value - low, "thickness": 1.2, "width": 2}


def colour_bar(title: str) -> dict[str, Any]:
    return {"title": {"text": title, "side": "right"}, "thickness": 12, "outlinewidth": 0}


def _legend_for_all(plots: Mapping[str, go.Figure]) -> str | None:
    """The title of a plot whose legend also covers every other, if there is one."""

    def entries(plot: go.Figure) -> set[tuple[str, str]]:
        named = (trace for trace in plot.data if trace.name and trace.type == "scatter")
        return {(trace.name, str([trace.marker.color, trace.line.color])) for trace in named}

    legends = {title: entries(plot) for title, plot in plots.items()}
    fullest = max(legends, key=lambda title: len(legends[title]))
    covered = all(legend and legend <= legends[fullest] for legend in legends.values())
    return fullest if covered else None


def panels(
    plots: Mapping[str, go.Figure],
    columns: int = 2,
    height: int = 280,
    letters: str = ascii_uppercase,
) -> go.Figure:
    """A lettered grid of plots by title, with their legends or colour bars, or one if all agree."""
    columns, shared = min(columns, len(plots)), _legend_for_all(plots)
    beside = _SIDE if shared is None else _GAP
    cell_width, cell_height = (_WIDTH - _SIDE + beside) / columns, _ABOVE + height + _BELOW
    total_height = cell_height * math.ceil(len(plots) / columns)
    margin = {"l": 0, "r": 0, "t": 0, "b": 0, "autoexpand": False}
    figure = go.Figure().update_layout(
        template=TEMPLATE, width=_WIDTH, height=total_height, margin=margin
    )
    for number, (title, plot) in enumerate(plots.items()):
        row, column = divmod(number, columns)
        left = (column * cell_width + _LEFT) / _WIDTH
        right = ((column + 1) * cell_width - beside) / _WIDTH
        top = 1 - (row * cell_height + _ABOVE) / total_height
        bottom = top - height / total_height
        n = str(number + 1) if number else ""
        side = {"x": right + 0.005, "y": top, "xanchor": "left", "yanchor": "top"}
        if title == shared:
            side.update(x=1.005 - _SIDE / _WIDTH, y=1 - _ABOVE / total_height)
        layout = plot.layout.to_plotly_json()
        figure.update_layout(
            {
                f"xaxis{n}": {**layout["xaxis"], "domain": [left, right], "anchor": f"y{n}"},
                f"yaxis{n}": {**layout["yaxis"], "domain": [bottom, top], "anchor": f"x{n}"},
                f"legend{n}": {**layout.get("legend", {}), **side, "font": {"size": 11}},
            }
        )
        for original in plot.data:
            trace = figure.add_trace(original).data[-1]
            trace.update(xaxis=f"x{n}", yaxis=f"y{n}", legend=f"legend{n}")
            if shared not in (None, title):
                trace.showlegend = False
            for bar in (
                getattr(owner, "colorbar", None)
                for owner in (trace, getattr(trace, "marker", None))
            ):
                if bar is not None and bar.title.text:
                    bar.update(**side, len=top - bottom, ypad=0)
        for shape in plot.layout.shapes:
            figure.add_shape(shape, xref=f"x{n} domain", yref=f"y{n}")
        letter = f"<b>{letters[number]}</b>  " if number < len(letters) else ""
        figure.add_annotation(
            text=letter + text(title),
            **{"x": left, "y": top, "xref": "paper", "yref": "paper", "xshift": -55, "yshift": 10},
            **{"xanchor": "left", "yanchor": "bottom", "showarrow": False, "font_size": 15},
        )
    return figure
