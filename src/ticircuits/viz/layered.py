"""Placing a graph in rows, so that no label covers another and no line passes behind one."""

from dataclasses import dataclass

import numpy as np
from fast_sugiyama import from_edges
from sklearn.isotonic import isotonic_regression

_BETWEEN, _STRAIGHTENINGS = 10, 30  # pixels between neighbours, and passes
_LEAST_GAP, _MOST_GAP = 24, 64  # pixels between rows
_ALONG = np.linspace(0, 1, 9)
_CURVE = 3 * _ALONG**2 - 2 * _ALONG**3  # it leaves and arrives upright


@dataclass(eq=False)
class Spot:
    """Room for a label or, if it has no size, for a line to cross a row. Sizes are in pixels."""

    row: int
    width: float = 0
    height: float = 0
    x: float = 0  # of its centre
    y: float = 0
    reach: float = 0  # half of the height of its row


Link = tuple[Spot, Spot]  # from one row to the next above


def _ordered_rows(links: list[Link]) -> list[list[Spot]]:
    """Each row's spots from left to right, in an order with few crossings."""
    spots = list(dict.fromkeys(spot for link in links for spot in link))
    numbers = {spot: number for number, spot in enumerate(spots)}
    edges = [(numbers[below], numbers[above]) for below, above in links]
    rows: dict[int, list[Spot]] = {}
    for positions, *_ in from_edges(edges):  # one for each connected piece
        for number, _ in sorted(positions, key=lambda position: position[1][0]):
            spot = spots[int(number)]
            rows.setdefault(spot.row, []).append(spot)
    return [rows[row] for row in sorted(rows)]


def _move(row: list[Spot], wanted: np.ndarray) -> None:
    """As near to where they are wanted as they can be, in their order and without touching."""
    room = np.array([spot.width + _BETWEEN for spot in row])
    packed = room.cumsum() - room / 2
    for spot, x in zip(row, packed + isotonic_regression(wanted - packed), strict=True):
        spot.x = x


def arrange(links: list[Link]) -> tuple[float, float]:
    """Give each spot its place. Returns the width and height of the whole, which starts at 0, 0."""
    rows, neighbours = _ordered_rows(links), dict[Spot, list[Spot]]()
    for below, above in links:
        neighbours.setdefault(below, []).append(above)
        neighbours.setdefault(above, []).append(below)
    # The library spaces spots evenly, whatever their widths, so only its order is kept.
    for _ in range(_STRAIGHTENINGS):
        for row in rows:
            means = [sum(n.x for n in neighbours[spot]) / len(neighbours[spot]) for spot in row]
            _move(row, np.array(means))
    left = min(spot.x - spot.width / 2 for spot in neighbours)
    for spot in neighbours:
        spot.x -= left
    top = 0.0
    for number, row in enumerate(rows):
        sideways = max((abs(a.x - b.x) for a, b in links if b.row == row[0].row), default=0)
        gap = np.clip(0.25 * sideways, _LEAST_GAP, _MOST_GAP) if number else 0
        reach = max(spot.height for spot in row) / 2
        for spot in row:
            spot.y = top + gap + reach
            spot.reach = reach
        top += gap + 2 * reach
    return max(spot.x + spot.width / 2 for spot in neighbours), top


def course(link: Link) -> np.ndarray:
    """A line from centre to centre. It bends only between rows, where there are no labels."""
    below, above = link
    x = below.x + (above.x - below.x) * _CURVE
    y = np.linspace(below.y + below.reach, above.y - above.reach, len(_CURVE))
    return np.array([(below.x, below.y), *zip(x, y, strict=True), (above.x, above.y)]).round(1)
