"""Naming the points of a scatter plot so that no name covers a point or another name."""

import math
from collections.abc import Sequence

import numpy as np
import plotly.graph_objects as go

from ticircuits.viz.style import head_name

_AREA = np.array([340, 230])  # in pixels: the plotting area of a panel, the smallest that we draw
_LETTER, _LINE, _CROWD = 6.2, 12, 11
_LEADER = {
    "standoff": 4,
    "borderpad": 0,
    "arrowwidth": 0.6,
    "arrowcolor": "#888",
    "font_size": 10,
    "bgcolor": "rgba(255,255,255,0.75)",
}
_DIRECTIONS = [(math.cos(a), math.sin(a)) for a in np.radians([0, 90, 270, 45, 315, 180, 135, 225])]


def _crowds(points: np.ndarray, layers: Sequence[object]) -> list[list[int]]:
    """Points of one layer that lie on top of each other share a name."""
    crowds: list[list[int]] = []
    for number, point in enumerate(points):
        near = (c for c in crowds if np.hypot(*(points[c[0]] - point)) < _CROWD)
        if crowd := next((c for c in near if layers[c[0]] == layers[number]), None):
            crowd.append(number)
        else:
            crowds.append([number])
    return crowds


def _place(point: np.ndarray, half: np.ndarray, boxes: list[tuple]) -> np.ndarray:
    """The nearest centre at which a box of that half-size is inside the plot and covers none."""

    def overlaps(centre: np.ndarray) -> int:
        outside = ((centre < half) | (centre > _AREA - half)).any()
        return 10 * outside + sum((abs(centre - at) < half + size).all() for at, size in boxes)

    options = [
        point + np.array(direction) * (half + gap)
        for gap in (7, 18, 32, 48, 66)
        for direction in _DIRECTIONS
    ]
    return min(options, key=overlaps)


def name_heads(
    figure: go.Figure, heads: Sequence[tuple[object, int]], xy: np.ndarray, reach: np.ndarray
) -> None:
    """`reach` is the length of each point's error bar. The axes must have their ranges set."""
    low, high = np.array([figure.layout.xaxis.range, figure.layout.yaxis.range]).T
    points = (xy - low) / (high - low) * _AREA
    heights = np.maximum(4, reach / (high - low)[1] * _AREA[1])
    boxes = [(point, np.array([4, height])) for point, height in zip(points, heights, strict=True)]
    notes = []
    for crowd in _crowds(points, [layer for layer, _ in heads]):
        name = ",".join([head_name(heads[crowd[0]]), *(str(heads[n][1]) for n in crowd[1:])])
        point, half = points[crowd].mean(axis=0), np.array([_LETTER * len(name), _LINE]) / 2
        centre = _place(point, half, boxes)
        boxes.append((centre, half))
        (x, y), (right, up) = xy[crowd].mean(axis=0), centre - point
        notes.append({"text": name, "x": x, "y": y, "ax": right, "ay": -up, **_LEADER})
    figure.layout.annotations = notes
