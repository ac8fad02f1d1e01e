"""The shared look of all plots."""

import html
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from PIL.ImageColor import getrgb

from ticircuits.boundary import checked
from ticircuits.errors import InputError

SMALL = 10  # pixels: no text is smaller
# A grey, or a place in the palette.
_GROUP_COLOURS: dict[str, str | int] = {
    "adjacent": "#555555",
    "link": 4,
    "exception": 4,
    "shown": 6,
    "inner": 1,
    "one_terminal": 0,
    "both_terminal": 2,
    "between_inner": 3,
    "between_terminal": 5,
    "undetermined": "#BBBBBB",
}
# Okabe and Ito's palette, which survives colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#7B61A8", "#882255")
FONT = "Helvetica, Arial, sans-serif"
_AXIS = {
    "showline": True,
    "linecolor": "#333",
    "ticks": "outside",
    "showgrid": False,
    "zeroline": False,
    "automargin": True,
    "title": {"standoff": 5, "font": {"size": 12}},
    "tickfont": {"size": SMALL},
    "ticklen": 3,
}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": FONT, "size": 12, "color": "#222"},
        "colorway": PALETTE,
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "plot_bgcolor": "white",
        "paper_bgcolor": "white",
        "margin": {"l": 70, "r": 20, "t": 50, "b": 60},
        "title": {"x": 0.005, "y": 1, "yanchor": "top", "pad": {"t": 6}, "font": {"size": 14}},
    },
    data={"bar": [{"error_y": {"color": "#111"}, "marker": {"opacity": 0.8}}]},
)
SHEET = {"template": TEMPLATE, "width": 680, "height": 440}
OUTLINE = {"width": 0.7, "color": "#444"}


Arguments = ParamSpec("Arguments")
_is_drawing = ContextVar("is_drawing", default=False)


def text(value: object) -> str:
    """Plain text as plotly must be given it, since it reads labels as HTML and TeX."""
    return html.escape(str(value), quote=False).replace("$", "&#36;").replace("\n", "<br>")


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: v if k.endswith("template") else _escaped(v) for k, v in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_escaped(each) for each in value]
    return text(value) if isinstance(value, str) else value


def literal(draw: Callable[Arguments, go.Figure]) -> Callable[Arguments, go.Figure]:
    """For a function that draws one plot in plain text. Every string in it is escaped, once.

    Only templates keep their markup, so they must hold no user's text.
    """

    @wraps(draw)
    def drawn(*args: Arguments.args, **kwargs: Arguments.kwargs) -> go.Figure:
        if _is_drawing.get():
            return draw(*args, **kwargs)
        token = _is_drawing.set(True)
        try:
            figure = draw(*args, **kwargs)
        finally:
            _is_drawing.reset(token)
        traces = [_escaped(trace.to_plotly_json()) for trace in figure.data]
        return go.Figure(traces, _escaped(figure.layout.to_plotly_json()))

    return drawn


def words(name: object) -> str:
    return str(name).replace("_", " ").replace("\n", "↵")


def title_of(name: object) -> str:
    return words(name)[:1].upper() + words(name)[1:]


@checked
def set_style(palette: Sequence[str] = PALETTE, font: str = FONT) -> None:
    """Choose the colours and the font of every plot that is drawn from now on.

    Args:
        palette: At least 8 colours, for heads, groups of pairs and series. Maps stay red and blue.
        font: A font family, as in CSS.

    Returns:
        Nothing. With no arguments it restores our own style.

    Examples:
        >>> viz.set_style(font="Times New Roman")
        >>> viz.set_style()
    """
    try:
        colours = ["#" + bytes(getrgb(each)[:3]).hex() for each in palette]
    except ValueError as error:
        raise InputError(f"The palette must be a list of CSS colours: {error}.") from None
    if len(set(colours)) < len(PALETTE):
        raise InputError(f"The palette needs {len(PALETTE)} different colours, one for each head.")
    TEMPLATE.layout.update(colorway=colours, font_family=font)


def colour(number: int) -> str:
    palette = TEMPLATE.layout.colorway
    return palette[number % len(palette)]


def group_colours() -> dict[str, str]:
    return {name: colour(at) if isinstance(at, int) else at for name, at in _GROUP_COLOURS.items()}


def head_colour(layer: int, head: int) -> str:
    """The same in every plot. Its hue tells the head, and its shade the layer."""
    own = np.array(getrgb(colour(head)))
    shades = (0.6 * own + 0.4 * 255, own, own * 0.55)
    return "#" + bytes(shades[layer % 3].astype(np.uint8)).hex()


def canvas(x_title: str, y_title: str, title: str = "") -> go.Figure:
    titles = {"xaxis": {"title": x_title}, "yaxis": {"title": y_title}, "title": title}
    return go.Figure(layout=SHEET | titles)


def name_every_column(figure: go.Figure, count: int) -> go.Figure:
    """By itself, plotly skips names along the x axis when they come close."""
    figure.update_xaxes(type="category", dtick=1)
    return figure.update_layout(width=max(680, 220 + 11 * count))


def fit_axes(figure: go.Figure, xy: np.ndarray) -> go.Figure:
    """Ranges that hold these points, with room for their names."""
    low, high = np.nanmin(xy, axis=0), np.nanmax(xy, axis=0)
    room = np.where(high > low, 0.12 * (high - low), 1)
    x_range, y_range = zip(low - room, high + room, strict=True)
    return figure.update_layout(xaxis_range=x_range, yaxis_range=y_range)


def add_key(figure: go.Figure, name: str, symbol: str) -> None:
    """A legend's entry for a symbol that is drawn in many colours."""
    marker = {"symbol": symbol, "size": 9, "color": "white", "line": OUTLINE}
    figure.add_scatter(x=[None], y=[None], mode="markers", name=name, marker=marker)


def guide_line(figure: go.Figure, y: float) -> None:
    line = {"color": "#999", "dash": "dot", "width": 1}
    figure.add_shape(type="line", xref="x domain", x0=0, x1=1, y0=y, y1=y, line=line, layer="below")


def interval_columns(table: pd.DataFrame, column: str) -> list[str]:
    """The two ends of a column's interval, if the table has them."""
    spellings = [[f"{column}_low", f"{column}_high"]]
    if column == "value":
        spellings.append(["low", "high"])
    return next((ends for ends in spellings if set(ends) <= set(table)), [])


def estimates(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """A column as `value`, with a `low` and `high` that are NaN if it has no interval.

    Ends that miss their value in any row, as in the difference of two tables, are no interval.
    """
    value = table[column].astype(float)
    found = value.to_frame("value").assign(low=np.nan, high=np.nan)
    if ends := interval_columns(table, column):
        low, high = table[ends].to_numpy(float).T
        rounding = 1e-6 * value.abs().max()
        if not ((low > value + rounding) | (high < value - rounding)).any():
            return found.assign(low=np.minimum(low, value), high=np.maximum(high, value))
    return found


def error_bars(value: pd.Series, low: pd.Series, high: pd.Series) -> dict[str, Any] | None:
    if low.isna().all() and high.isna().all():
        return None
    return {"array": high - value, "arrayminus": value - low, "thickness": 1.2, "width": 2}


def hover(names: Any, rows: pd.DataFrame) -> dict[str, Any]:
    """Each point's name, value and interval, from `estimates`."""
    lines = [
        f"{name}: {value:.4g}" + ("" if pd.isna(low) else f" ({low:.4g} to {high:.4g})")
        for name, value, low, high in zip(names, rows.value, rows.low, rows.high, strict=True)
    ]
    return {"hovertext": lines, "hoverinfo": "text"}


def with_intervals(names: Any, rows: pd.DataFrame) -> dict[str, Any]:
    """The heights, error bars and hover text of a trace, from `estimates`."""
    bars = error_bars(rows.value, rows.low, rows.high)
    return {"y": rows.value, "error_y": bars, **hover(names, rows)}


def colour_bar(title: str) -> dict[str, Any]:
    words = {"title": {"text": title, "side": "right"}, "tickfont": {"size": SMALL}}
    return {**words, "thickness": 8, "outlinewidth": 0, "ypad": 0}
