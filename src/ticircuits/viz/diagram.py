"""A circuit, drawn as a graph."""

import textwrap
from typing import Any

import plotly.graph_objects as go

from ticircuits.circuits import Circuit
from ticircuits.viz.style import canvas, head_name, words

_ROLE_COLOURS = {"previous_token": "#9fd3f2", "induction": "#f7b98b", "mirror": "#9be0c4"}
_MOST_EDGES = 30
_ROW, _HALF_BOX = 95, 21  # pixels


def _boxes(circuit: Circuit) -> dict[Any, tuple[str, str]]:
    """Each head's label and role. The heads of a group share one box."""
    boxes, heads, groups = {}, circuit.heads, circuit.groups
    for head, role in zip(heads, circuit.table.role, strict=True):
        group = next((group for group in groups if head in group), (head,))
        names = [head_name(each) for each in group if each in heads]
        spare = [head_name(each) for each in group if each not in heads]
        label = ", ".join(names) + (f" (or {', '.join(spare)})" if spare else "")
        boxes[head] = label if role == "other" else f"{label}\n{words(role)}", role
    return boxes


def _depth(node: Any) -> float:
    if isinstance(node, str):
        return -1 if node == "embed" else float("inf")
    return node[0] if isinstance(node, tuple) else node.layer + 0.5


def description(circuit: Circuit) -> str:
    if len(circuit.edges) <= _MOST_EDGES:
        return circuit.summary
    return f"{circuit.summary} Its {_MOST_EDGES} heaviest edges are drawn."


def circuit_diagram(circuit: Circuit) -> go.Figure:
    """From the embedding up to the output. An arrow names the inputs that it feeds."""
    weights = circuit.edges.lost.fillna(circuit.edges.estimate).abs()
    edges = circuit.edges.assign(weight=weights).nlargest(_MOST_EDGES, "weight")
    boxes, rows = _boxes(circuit), dict[float, list[str]]()
    for node in sorted({*edges.sender, *edges.receiver}, key=lambda n: (_depth(n), str(n))):
        label = boxes.setdefault(node, (str(node), "other"))[0]
        rows[_depth(node)] = list(dict.fromkeys([*rows.get(_depth(node), ()), label]))
    # Rows lean by turns, so that an arrow past a row does not run through its boxes.
    places = {
        label: (
            (n + 1) / (len(row) + 1) + (0, -0.22, 0.22)[y % 3] / len(row) * (0 < y < len(rows) - 1),
            y,
        )
        for y, row in enumerate(rows.values())
        for n, label in enumerate(row)
    }
    title = "\n".join(textwrap.wrap(description(circuit), 95))
    figure = canvas("", "", title).update_layout(
        height=110 + _ROW * len(rows),
        title_font_size=13,
        margin={"l": 10, "r": 10, "t": 80, "b": 30},
    )
    figure.update_xaxes(visible=False, range=[0, 1])
    figure.update_yaxes(visible=False, range=[-0.5, len(rows) - 0.5])
    notes: list[dict] = []

    def note(**properties: Any) -> None:
        notes.append(properties)

    ends = [edges[end].map(lambda node: boxes[node][0]) for end in ("sender", "receiver")]
    for (sender, receiver), part in edges.groupby(ends, sort=False):
        (x0, below), (x1, above) = places[sender], places[receiver]
        y0, y1 = below + _HALF_BOX / _ROW, above - _HALF_BOX / _ROW
        note(
            **{"x": x1, "y": y1, "ax": x0, "ay": y0, "axref": "x", "ayref": "y"},
            text="",
            arrowhead=2,
            arrowwidth=0.8 + 1.4 * min(1, part.weight.max()),
            arrowcolor="#888",
        )
        if inputs := [side for side in "qkv" if side in set(part.input)]:
            near = 0.3 / (y1 - y0)
            where = {"x": x1 + near * (x0 - x1), "y": y1 + near * (y0 - y1)}
            note(text=",".join(inputs), showarrow=False, bgcolor="white", **where)
    roles = dict(boxes.values())
    for label, (x, y) in places.items():
        note(
            x=x,
            y=y,
            text=label,
            showarrow=False,
            bgcolor=_ROLE_COLOURS.get(roles[label], "#eee"),
            bordercolor="#555",
            borderpad=4,
            font_size=12,
        )
    figure.layout.annotations = notes
    return figure
