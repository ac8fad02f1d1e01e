"""Bars, lines and maps. Each draws every number that it is given."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from ticircuits.errors import InputError
from ticircuits.viz.marks import Marks
from ticircuits.viz.style import (
    canvas,
    colour,
    colour_bar,
    hover,
    name_every_column,
    with_intervals,
)

MOST_NAMES = 2000  # along one axis
_MOST_DOTS, _MOST_PRINTED = 30, 250
_FROM_ZERO = {"colorscale": [[0, "#f7f7f7"], [0.5, "#56a0ce"], [1, "#053061"]], "zmin": 0}
_DASHES = ("solid", "dash", "dashdot", "dot")


def _series(marks: Marks, across: Sequence[str]) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """The name, colour and numbers of each line, or set of bars."""
    names = marks.names(marks.besides(across))
    have_colours = set(names) <= set(marks.colours)
    rows = marks.numbers.assign(x=marks.names(across) if across[1:] else marks.keys[across[0]])
    for number, (name, part) in enumerate(rows.groupby(names, sort=False)):
        yield str(name), marks.colours[str(name)] if have_colours else colour(number), part


def bars(marks: Marks, across: Sequence[str], y_title: str) -> go.Figure:
    """The keys `across` go along the x axis, and the others get a colour for each value."""
    figure = canvas(marks.title(across), y_title)
    for name, shade, rows in _series(marks, across):
        has_own = not name and set(rows.x) & set(marks.colours)
        figure.add_bar(
            x=rows.x,
            name=name,
            marker_color=[marks.colours.get(each, "#999") for each in rows.x] if has_own else shade,
            showlegend=bool(name),
            **with_intervals(f"{name} " + rows.x, rows),
        )
    figure.update_yaxes(zeroline=True, zerolinecolor="#333", zerolinewidth=1)
    figure.update_layout(legend_title_text=marks.title(marks.besides(across)))
    return name_every_column(figure, marks.names(across).nunique())


def _band(rows: pd.DataFrame, shade: str, opacity: float) -> go.Scatter:
    return go.Scatter(
        x=[*rows.x, *rows.x[::-1]],
        y=[*rows.high, *rows.low[::-1]],
        mode="none",
        fill="toself",
        fillcolor=f"rgba{(*hex_to_rgb(shade), opacity)}",
        hoverinfo="skip",
        showlegend=False,
    )


def lines(marks: Marks, along: str, y_title: str) -> go.Figure:
    """A line for each value of the other keys, with its interval as a band."""
    figure, series = canvas(marks.title([along]), y_title), list(_series(marks, [along]))
    bands, used = [], list[str]()
    for name, shade, rows in series:
        rows = rows.sort_values("x")
        # A point between two gaps has no line, so only a dot shows it.
        has_gaps = rows.value.iloc[1:].isna().any()
        figure.add_scatter(
            x=rows.x,
            y=rows.value,
            name=name,
            legendgroup=name,
            showlegend=bool(name),
            mode="lines+markers" if has_gaps or len(rows) <= _MOST_DOTS else "lines",
            line={"color": shade, "dash": _DASHES[used.count(shade) % len(_DASHES)]},
            **hover([f"{name} at {marks.title([along]).lower()} {x}" for x in rows.x], rows),
        )
        used.append(shade)
        if len(known := rows.dropna(subset=["low", "high"])):
            bands.append(_band(known, shade, min(0.18, 0.5 / len(series))).update(legendgroup=name))
    if marks.keys[along].dtype.kind == "i" and np.ptp(marks.keys[along]) < 8:
        figure.update_xaxes(dtick=1)
    return figure.add_traces(bands).update_layout(legend_tracegroupgap=0)


def require_no_infinity(values: np.ndarray) -> None:
    if np.isinf(values).any():
        raise InputError("An infinite number cannot be drawn. Replace it, with NaN for a gap.")


def colour_scale(values: np.ndarray, title: str) -> dict:
    """White is zero, and blue is above it."""
    require_no_infinity(values)
    limit = float(np.nanmax(np.abs(values), initial=0)) or 1
    scale: dict = {"colorscale": "RdBu", "zmin": -limit} if (values < 0).any() else _FROM_ZERO
    return {**scale, "zmax": limit, "colorbar": colour_bar(title), "hoverongaps": False}


def _printed(values: np.ndarray, largest: float) -> list[list[str]]:
    """All to the same decimal place, and none that rounds to zero."""
    places = 2 if 0.1 <= largest < 100 else max(0, 1 - math.floor(math.log10(largest)))
    style = f".{places}f" if 1e-4 <= largest < 1e6 else ".2g"
    cells = [[format(value, style) for value in row] for row in values]
    return [[cell.replace("-", "−") if float(cell) else "" for cell in row] for row in cells]


def heatmap(
    marks: Marks, across: Sequence[str], title: str, order: Sequence[str] = ()
) -> go.Figure:
    """The keys `across` go along the x axis, in any given `order`, and the others down."""
    down = marks.besides(across)
    rows, columns = marks.names(down), marks.names(across)
    y, x = list(rows.unique()), list(order or columns.unique())
    if max(len(x), len(y)) > MOST_NAMES:
        raise InputError(
            f"An axis cannot name {max(len(x), len(y)):,} things. Select some rows, or name the "
            "axes with x= and y=."
        )
    places = pd.Index(y).get_indexer(rows), pd.Index(x).get_indexer(columns)
    z, notes = np.full((len(y), len(x)), np.nan), np.full((len(y), len(x)), "", dtype=object)
    z[places] = marks.numbers.value
    figure = canvas(marks.title(across) or "Column", marks.title(down))
    figure.add_heatmap(z=z, x=x, y=y, **colour_scale(z, title))
    if marks.numbers.low.notna().any():
        notes[places] = hover(rows + ", " + columns, marks.numbers)["hovertext"]
        figure.update_traces(hovertext=notes, hoverinfo="text")
    else:
        figure.update_traces(hovertemplate="%{y}, %{x}: %{z:.4g}<extra></extra>")
    if z.size <= _MOST_PRINTED and len(x) <= 16:
        printed = _printed(np.nan_to_num(z), figure.data[0].zmax)
        figure.update_traces(text=printed, texttemplate="%{text}")
    figure.update_yaxes(type="category", dtick=1, autorange="reversed", tickfont_size=11)
    height = max(160 + 14 * len(y), min(440, 160 + 50 * len(y)))
    return name_every_column(figure, len(x)).update_layout(height=height)


def scatter(marks: Marks, x: pd.Series, x_title: str, y_title: str) -> go.Figure:
    """Each measure against `x`, which has a number for each row of the table."""
    figure, names = canvas(x_title, y_title), marks.names(list(marks.keys))
    for number, start in enumerate(range(0, len(names), len(x))):
        own = slice(start, start + len(x))
        figure.add_scatter(
            x=x,
            mode="markers",
            name=marks.keys.iloc[start, 0] if len(names) > len(x) else None,
            marker_color=colour(number),
            **with_intervals(
                [f"{name}, at {at:.4g}" for name, at in zip(names[own], x, strict=True)],
                marks.numbers[own],
            ),
        )
    return figure


def matrix_plot(matrix: np.ndarray) -> go.Figure:
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"Only a matrix of numbers can be drawn, and this is {matrix.shape} of {matrix.dtype}."
        )
    figure = canvas("Column", "Row").update_yaxes(autorange="reversed").update_layout(height=600)
    return figure.add_heatmap(z=matrix.astype(float), **colour_scale(matrix.astype(float), "Value"))
