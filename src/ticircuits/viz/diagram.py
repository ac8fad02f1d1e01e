"""A circuit, drawn from the embedding up to the output.

A box holds heads that have the same edges. A statement is a junction, which gathers lines from its
senders and points to its receivers, so it needs no line for each of its edges.
"""

import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ticircuits.circuits import Circuit
from ticircuits.circuits.nodes import INPUTS, Graph, Head, Node, names
from ticircuits.viz.layered import Link, Spot, arrange, course
from ticircuits.viz.style import canvas, head_colour, literal, words

_ALWAYS_DRAWN, _NEGLIGIBLE = 40, 0.02  # statements, and a share of the importance
_BOX_FONT, _JUNCTION_FONT, _TITLE_FONT = 12, 10, 13
_LETTERS_A_LINE, _BORDER, _GREY = 48, 16, "#666666"
_FEW_LINES, _TANGLED = 12, 1.8  # lines to one row's boxes: in all, and for each statement
_THICKEST, _LEAST_WIDTH = 6, 400


@dataclass(eq=False)
class _Label(Spot):
    text: str = ""
    hover: str = ""
    style: dict[str, Any] = field(default_factory=dict)
    colour: str = _GREY


def _label(row: int, lines: list[str], size: int, hover: str, colour: str, **style: Any) -> _Label:
    lines = [
        part
        for line in lines
        for part in textwrap.wrap(line, _LETTERS_A_LINE, subsequent_indent="  ")
    ]
    # In font sizes, and generous: capitals and other scripts are wider than small letters.
    widths = [sum(0.56 if c.isascii() and not c.isupper() else 0.9 for c in line) for line in lines]
    width = size * max(widths, default=0) + 10
    height = 1.3 * size * len(lines) + 8
    style = {"font_size": size, "bordercolor": colour, **style}
    return _Label(
        row, width, height, text="\n".join(lines), hover=hover, style=style, colour=colour
    )


def _sharing(appearances: dict[Node, list], notes: Mapping[Any, str]) -> list[list[Node]]:
    """The parts of one depth, box by box. Those that are in the same statements share one.

    If most statements would then need lines to several boxes, the whole layer has one box.
    """
    alike: dict[tuple, list[Node]] = defaultdict(list)
    for node, own in appearances.items():
        alike[notes.get(node, ""), *own].append(node)
    ends = [end for group in alike.values() for end in appearances[group[0]]]
    is_tangled = len(ends) > max(_FEW_LINES, _TANGLED * len(set(ends)))
    return [list(appearances)] if is_tangled else list(alike.values())


def _box(row: int, group: list[Node], notes: Mapping[Any, str]) -> _Label:
    lines = [names(group)]
    for note in filter(None, dict.fromkeys(map(notes.get, group))):
        noted = [node for node in group if notes.get(node) == note]
        lines += (note if noted == group else f"{names(noted)}: {note}").splitlines()
    first, *others = group
    colour = head_colour(*first) if isinstance(first, Head) and not others else _GREY
    style = {"bgcolor": "#f4f4f4", "borderwidth": 2, "borderpad": 2}
    return _label(row, lines, _BOX_FONT, ", ".join(map(str, group)), colour, **style)


def _boxes(statements: pd.DataFrame, notes: Mapping[Any, str]) -> dict[Node, _Label]:
    """Each part's box. They take every second row, and junctions take those between."""
    appearances: dict[Node, list[tuple[str, int]]] = defaultdict(list)
    for end in ("senders", "receivers"):
        for number, group in enumerate(statements[end]):
            for node in group:
                appearances[node].append((end, number))
    n_layers = 1 + max((node.layer for node in appearances if not isinstance(node, str)), default=0)
    depth = Graph(n_layers, n_heads=0, has_mlps=True).depth
    in_order = sorted(appearances, key=lambda node: (depth(node), getattr(node, "head", 0)))
    boxes: dict[Node, _Label] = {}
    for number, (_, parts) in enumerate(groupby(in_order, depth)):
        for group in _sharing({node: appearances[node] for node in parts}, notes):
            boxes |= dict.fromkeys(group, _box(2 * number, group, notes))
    return boxes


def _junction(row: int, statements: pd.DataFrame, boxes: dict[Node, _Label]) -> _Label:
    """A line for each statement: its inputs, its roles, and its heads if they fill no box."""

    def part_of_a_box(group: tuple[Node, ...], preposition: str) -> str:
        own = {boxes[node] for node in group}
        is_whole = sum(box in own for box in boxes.values()) == len(group)
        return "" if is_whole else f"{preposition} {names(group)}"

    lines, details = [], []
    for each in statements.to_dict("records"):
        phrases = [
            *(side for side in INPUTS if side in each["inputs"]),
            part_of_a_box(each["receivers"], "of" if set(each["inputs"]) & set(INPUTS) else "to"),
            "at " + ", ".join(map(words, each["roles"])) if each["roles"] else "",
            part_of_a_box(each["senders"], "from"),
        ]
        lines.append(" ".join(filter(None, phrases)))
        details.append(f"{each['text']} ({each['weight']:.1%} of the importance)")
    if any(lines):
        lines = [line or "at every token" for line in lines]
    style = {"bgcolor": "white", "borderwidth": 1, "borderpad": 1, "align": "left"}
    return _label(row, lines, _JUNCTION_FONT, "\n".join(details), "#999999", **style)


def _links(statements: pd.DataFrame, boxes: dict[Node, _Label]) -> dict[Link, tuple[float, str]]:
    """Each link's weight and colour. Lines from one label share a lane until they turn off."""
    lanes: dict[tuple[_Label, int], Spot] = {}
    links: dict[Link, tuple[float, str]] = {}

    def join(source: _Label, target: _Label, weight: float, colour: str) -> None:
        rows = range(source.row + 1, target.row)
        way = [source, *(lanes.setdefault((source, row), Spot(row)) for row in rows), target]
        for link in pairwise(way):
            links[link] = links.get(link, (0, ""))[0] + weight, colour

    joining: dict[tuple, list[int]] = defaultdict(list)
    for number, each in enumerate(statements.to_dict("records")):
        ends = (dict.fromkeys(map(boxes.get, each[end])) for end in ("senders", "receivers"))
        joining[*map(tuple, ends), each["inputs"]].append(number)
    for (senders, receivers, _), numbers in joining.items():
        own = statements.iloc[numbers]
        junction = _junction(min(box.row for box in receivers) - 1, own, boxes)
        for box in senders:
            join(box, junction, own.weight.sum() / len(senders), box.colour)
        for box in receivers:
            join(junction, box, own.weight.sum() / len(receivers), _GREY)
    return links


def _add_lines(figure: go.Figure, links: dict[Link, tuple[float, str]]) -> None:
    """Thicker with weight. Lines that look alike share a trace, and the thin ones lie beneath."""
    heaviest = max(weight for weight, _ in links.values()) or 1
    alike: dict[tuple[int, str], list] = defaultdict(list)
    for link, (weight, colour) in links.items():
        width = max(1, round(_THICKEST * math.sqrt(weight / heaviest)))
        alike[width, colour] += [*course(link), (np.nan, np.nan)]
    for (width, colour), points in sorted(alike.items()):
        x, y = np.array(points).T
        line = {"color": colour, "width": width, "simplify": False}
        figure.add_scatter(x=x, y=y, mode="lines", line=line, hoverinfo="skip")


def _add_labels(figure: go.Figure, links: list[Link], boxes: set[_Label]) -> None:
    spots = dict.fromkeys(spot for link in links for spot in link)
    labels = [spot for spot in spots if isinstance(spot, _Label)]
    figure.layout.annotations = [
        {
            "x": at.x,
            "y": at.y,
            "text": at.text,
            "hovertext": at.hover,
            "showarrow": False,
            **at.style,
        }
        for at in labels
        if at.text
    ]
    dots = [at for at in labels if not at.text]
    figure.add_scatter(
        x=[at.x for at in dots],
        y=[at.y for at in dots],
        mode="markers",
        marker={"color": _GREY, "size": 8},
        hovertext=[at.hover for at in dots],
        hoverinfo="text",
    )
    fed = list(dict.fromkeys(above for _, above in links if above in boxes))
    tips = {"x": [at.x for at in fed], "y": [at.y - at.height / 2 - 3 for at in fed]}
    arrow = {"symbol": "triangle-up", "color": _GREY, "size": 13}
    figure.add_scatter(**tips, mode="markers", marker=arrow, hoverinfo="skip")


def _that_matter(statements: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """A large circuit is drawn without its lightest statements, and a sentence says so."""
    ranked = statements.fillna({"weight": 0}).sort_values("weight", ascending=False, kind="stable")
    is_left_out = ranked.weight[::-1].cumsum()[::-1] < _NEGLIGIBLE * ranked.weight.sum()
    is_left_out.iloc[:_ALWAYS_DRAWN] = False
    if not is_left_out.any():
        return ranked, ""
    n_edges, share = ranked.n_edges[is_left_out].sum(), ranked.weight[is_left_out].sum()
    remark = f"Its lightest edges ({n_edges:,}, with {share:.1%} of the importance) are not drawn."
    return ranked[~is_left_out], remark


@literal
def statements_diagram(
    statements: pd.DataFrame, notes: Mapping[Any, str], summary: str = ""
) -> go.Figure:
    """`notes` go under the names of heads. One unit of each axis is a pixel."""
    statements, remark = _that_matter(statements)
    figure = canvas("", "")
    width = height = 0.0
    if len(statements):
        boxes = _boxes(statements, notes)
        links = _links(statements, boxes)
        width, height = arrange(list(links))
        _add_lines(figure, links)
        _add_labels(figure, list(links), set(boxes.values()))
    whole = max(_LEAST_WIDTH, math.ceil(width) + 2 * _BORDER)
    title = textwrap.wrap(f"{summary} {remark}".strip(), round(whole / (0.55 * _TITLE_FONT)))
    above = 18 * len(title) + 8
    figure.update_xaxes(visible=False, range=[(width - whole) / 2, (width + whole) / 2])
    figure.update_yaxes(visible=False, range=[-_BORDER, math.ceil(height) + _BORDER])
    return figure.update_layout(
        title={
            "text": "\n".join(title),
            "font_size": _TITLE_FONT,
            "y": 1,
            "yanchor": "top",
            "pad_t": 18,
        },
        width=whole,
        height=math.ceil(height) + 2 * _BORDER + above,
        margin={"l": 0, "r": 0, "t": above, "b": 0, "autoexpand": False},
        showlegend=False,
    )


def not_drawn(statements: pd.DataFrame) -> str:
    """A sentence on what the diagram leaves out, if anything."""
    return _that_matter(statements)[1]


def circuit_diagram(circuit: Circuit) -> go.Figure:
    notes = {}
    for head, row in circuit.table.iterrows():
        lines = [] if row.role == "other" else [words(row.role)]
        if spare := row.get("stand_ins"):
            lines.append(f"(or {names(Head(*each) for each in spare)})")
        notes[head] = "\n".join(lines)
    return statements_diagram(circuit.statements, notes, circuit.summary)
