"""A circuit, drawn as a graph."""

import plotly.graph_objects as go

from ticircuits.circuits import Circuit
from ticircuits.viz.style import canvas, head_name, words

_ROLE_COLOURS = {"previous_token": "#9fd3f2", "induction": "#f7b98b", "mirror": "#9be0c4"}


def circuit_diagram(circuit: Circuit) -> go.Figure:
    """Heads by layer with their roles. An arrow names the inputs that it feeds."""
    places: dict[object, tuple[float, float]] = {}
    for layer, part in circuit.table.groupby("layer"):
        places |= {h: ((n + 1) / (len(part) + 1), layer) for n, h in enumerate(part.index)}
    top = max(layer for layer, _ in circuit.heads) + 1
    places["output"] = (0.5, top)
    title = f"Faithfulness {circuit.faithfulness:.2f} on fresh episodes"
    figure = canvas("", "", title).update_layout(height=160 + 130 * top)
    figure.update_xaxes(visible=False, range=[0, 1]).update_yaxes(
        visible=False, range=[-0.4, top + 0.4]
    )
    for (sender, receiver), edges in circuit.edges.groupby(["sender", "receiver"], sort=False):
        (x0, y0), (x1, y1) = places[sender], places[receiver]
        y0, y1 = y0 + 0.17, y1 - 0.17
        figure.add_annotation(
            **{"x": x1, "y": y1, "ax": x0, "ay": y0, "axref": "x", "ayref": "y"},
            arrowhead=2,
            arrowwidth=1 + 1.5 * min(1, edges.lost.max()),
            arrowcolor="#777",
        )
        if receiver != "output":
            where = {"x": 0.3 * x0 + 0.7 * x1, "y": 0.3 * y0 + 0.7 * y1}
            figure.add_annotation(
                text=", ".join(edges.input), showarrow=False, bgcolor="white", **where
            )
    for node, (x, y) in places.items():
        role = "" if node == "output" else circuit.table.role[node]
        figure.add_annotation(
            x=x,
            y=y,
            text=f"<b>{head_name(node)}</b><br>{words(role)}" if role else "<b>output</b>",
            showarrow=False,
            bgcolor=_ROLE_COLOURS.get(role, "#eee"),
            bordercolor="#555",
            borderpad=5,
        )
    return figure
