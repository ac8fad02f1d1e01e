"""Naming the points of a scatter plot so that no name covers a point or another name."""

import math
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float

from ticircuits.circuits.nodes import Head, Node, names

AREA = np.array([290, 210])  # in pixels: the least that a plot with such names is given
_LETTER, _LINE, _CROWD, _DOT = 6.6, 12, 11, 4
_LEADER = {
    "standoff": 4,
    "borderpad": 0,
    "arrowwidth": 0.6,
    "arrowcolor": "#888",
    "font_size": 10,
    "bgcolor": "white",
}
_ANGLES = np.radians([0, 90, 270, 45, 315, 180, 135, 225])
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_GAPS = (7, 18, 32, 48, 66)


def _crowds(points: np.ndarray, named: Sequence[Node]) -> list[list[int]]:
    """Heads of one layer that lie on top of each other share a name."""
    kinds = [node.layer if isinstance(node, Head) else node for node in named]
    crowds: list[list[int]] = []
    places = points.tolist()
    for number, place in enumerate(places):
        near = (c for c in crowds if math.dist(places[c[0]], place) < _CROWD)
        if crowd := next((c for c in near if kinds[c[0]] == kinds[number]), None):
            crowd.append(number)
        else:
            crowds.append([number])
    return crowds


def _place(point: np.ndarray, half: np.ndarray, boxes: np.ndarray, gaps: Sequence[int]) -> tuple:
    """The nearest centre where a box of that half-size covers least, and how much it covers."""
    options = np.concatenate([point + _DIRECTIONS * (half + gap) for gap in gaps])
    is_outside = ((options < half) | (options > AREA - half)).any(axis=1)
    covers = (abs(options[:, None] - boxes[:, 0]) < half + boxes[:, 1]).all(axis=2)
    leaders = (options + point)[:, None] / 2  # their middles, which must not hide under a name
    hides = (abs(leaders - boxes[:, 0]) < boxes[:, 1]).all(axis=2) & (boxes[:, 1, 0] > _DOT)
    cost = 10 * is_outside + (covers | hides).sum(axis=1)
    return options[cost.argmin()], cost.min()


def name_points(
    figure: go.Figure,
    named: Sequence[Node],
    xy: Float[np.ndarray, "point 2"],
    reach: Float[np.ndarray, " point"] | float = 0,
) -> None:
    """Every part is named. Other points are, where there is room close by: hovering names them all.

    `reach` is the length of each point's error bar. The axes must have their ranges set.
    """
    low, high = np.array([figure.layout.xaxis.range, figure.layout.yaxis.range]).T
    points = (xy - low) / (high - low) * AREA
    halves = np.full_like(points, _DOT)
    halves[:, 1] = np.maximum(_DOT, reach / (high - low)[1] * AREA[1])
    boxes, notes = np.stack([points, halves], axis=1), []
    for crowd in _crowds(points, named):
        name, is_part = names(named[n] for n in crowd), not isinstance(named[crowd[0]], str)
        point, half = points[crowd].mean(axis=0), np.array([_LETTER * len(name), _LINE]) / 2
        centre, covered = _place(point, half, boxes, _GAPS if is_part else _GAPS[:2])
        if is_part or not covered:
            boxes = np.concatenate([boxes, [[centre, half], [(centre + point) / 2, (0, 0)]]])
            (x, y), (right, up) = xy[crowd].mean(axis=0), centre - point
            notes.append({"text": name, "x": x, "y": y, "ax": right, "ay": -up, **_LEADER})
    figure.layout.annotations = notes
