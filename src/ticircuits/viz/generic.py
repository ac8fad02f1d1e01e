"""Bars, lines and maps of a table's columns. Each draws every number that it is given."""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.colors import hex_to_rgb

from ticircuits.errors import InputError
from ticircuits.viz.marks import marks, title_of_levels
from ticircuits.viz.style import (
    canvas,
    colour,
    colour_bar,
    group_colours,
    head_colour,
    hover,
    name_every_column,
    title_of,
    with_intervals,
)

_MOST_NAMES = 2000  # along one axis
_MOST_DOTS, _MOST_PRINTED = 30, 250
_FROM_ZERO = {"colorscale": [[0, "#f7f7f7"], [0.5, "#56a0ce"], [1, "#053061"]], "zmin": 0}
_AXES = {"step": "Training step", "n_edges": "Edges"}
# The effects are drawn beside the groups of pairs, so they take the palette's other colours.
_EFFECT_COLOURS = {"distance": 3, "terminal": 4, "memorisation": 5, "above the trend": 6}
_DASHES = ("solid", "dash", "dashdot", "dot")


def _shade(name: str, number: int) -> str:
    """A head or a group of pairs has one colour in every plot."""
    if head := re.fullmatch(r"L(\d+)H(\d+)", name):
        return head_colour(*map(int, head.groups()))
    return group_colours().get(name.replace(" ", "_"), colour(_EFFECT_COLOURS.get(name, number)))


def bars(table: pd.DataFrame, columns: list[str], across: Sequence[str], title: str) -> go.Figure:
    """The levels `across` go along the x axis, and the others get a colour for each value."""
    figure, numbers = canvas(title_of_levels(across), title), marks(table, columns, across)
    for number, (name, rows) in enumerate(numbers.groupby("series", sort=False)):
        figure.add_bar(
            x=rows.x,
            name=name,
            marker_color=colour(number) if name else [_shade(x, 0) for x in rows.x],
            showlegend=bool(name),
            **with_intervals(f"{name} " + rows.x, rows),
        )
    figure.update_yaxes(zeroline=True, zerolinecolor="#333", zerolinewidth=1)
    return name_every_column(figure, numbers.x.nunique())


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


def lines(table: pd.DataFrame, columns: list[str], along: str, title: str) -> go.Figure:
    """A line for each column and each value of the other levels, with its interval as a band."""
    figure, numbers = (
        canvas(_AXES.get(along, title_of(along)), title),
        marks(table, columns, [along]),
    )
    numbers["x"] = numbers.index.get_level_values(along)
    series = numbers.groupby("series", sort=False)
    bands, used = [], list[str]()
    for name, rows in series:
        rows = rows.sort_values("x")
        shade = _shade(str(name), len(used))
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
            **hover([f"{name} at {along} {x}" for x in rows.x], rows),
        )
        used.append(shade)
        if len(known := rows.dropna(subset=["low", "high"])):
            bands.append(_band(known, shade, min(0.18, 0.5 / len(series))).update(legendgroup=name))
    if along == "layer":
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
    table: pd.DataFrame, columns: list[str], across: Sequence[str], title: str
) -> go.Figure:
    """The levels `across` go along the x axis, and the others down."""
    numbers = marks(table, columns, across)
    x, y = numbers.x.unique(), numbers.series.unique()
    if max(len(x), len(y)) > _MOST_NAMES:
        raise InputError(f"An axis cannot name over {_MOST_NAMES:,} things. Select some rows.")
    numbers["note"] = hover(numbers.series + ", " + numbers.x, numbers)["hovertext"]
    cells = numbers.pivot(index="series", columns="x")
    z = cells["value"].loc[y, x].to_numpy()
    down = [level for level in table.index.names if level not in across]
    figure = canvas(title_of_levels(across), title_of_levels(down))
    figure.add_heatmap(z=z, x=list(x), y=list(y), **colour_scale(z, title))
    figure.update_traces(hovertext=cells["note"].loc[y, x].to_numpy(), hoverinfo="text")
    if z.size <= _MOST_PRINTED and len(x) <= 16:
        printed = _printed(np.nan_to_num(z), figure.data[0].zmax)
        figure.update_traces(text=printed, texttemplate="%{text}")
    figure.update_yaxes(type="category", dtick=1, autorange="reversed")
    height = max(160 + 14 * len(y), min(440, 160 + 50 * len(y)))
    return name_every_column(figure, len(x)).update_layout(height=height)
