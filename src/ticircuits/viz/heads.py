"""Plots about heads: attention, scores over training, ablations and the circuit diagram."""

import pandas as pd
import plotly.graph_objects as go

from ticircuits.circuits import Circuit
from ticircuits.viz.style import canvas, colour, colour_bar, guide_line, head_name, text, words

_ROLE_COLOURS = {"previous_token": "#9fd3f2", "induction": "#f7b98b", "mirror": "#9be0c4"}


def attention_plot(table: pd.DataFrame) -> go.Figure:
    """The first head of a table from `circuits.attention`."""
    n_tokens = len(table.columns)
    ticks = {"tickvals": list(range(n_tokens)), "ticktext": list(map(text, table.columns))}
    figure = canvas("Token attended to", "Attending token")
    figure.update_xaxes(**ticks, tickangle=-90, tickfont_size=9, ticklen=2)
    figure.update_yaxes(**ticks, autorange="reversed", tickfont_size=9, ticklen=2)
    pattern = table.iloc[:n_tokens].to_numpy()
    scale = {"colorscale": "RdBu", "zmid": 0} if pattern.min() < 0 else {"colorscale": "Blues"}
    return figure.add_heatmap(z=pattern, colorbar=colour_bar("Attention"), **scale)


def score_curves(head_history: pd.DataFrame, score: str = "induction") -> go.Figure:
    """Each head through training. The first layer, which cannot do induction, is grey."""
    figure = canvas("Training step", f"{words(score).capitalize()} score")
    last = head_history.index.get_level_values("layer").max()
    for (layer, head), values in head_history[score].groupby(["layer", "head"]):
        muted = layer == 0 and last > 0 and score != "previous_token"
        line = {"color": colour(head), "dash": ("solid", "dot", "dash")[(last - layer) % 3]}
        figure.add_scatter(
            x=values.index.get_level_values("step"),
            y=values,
            mode="lines",
            name="layer 0" if muted else head_name((layer, head)),
            line={"color": "#ccc", "width": 1} if muted else line,
            showlegend=not muted or head == 0,
        )
    return figure.update_yaxes(range=[min(-0.1, head_history[score].min()), 1.02])


def ablation_scatter(ablations: pd.DataFrame, scores: pd.DataFrame) -> go.Figure:
    """Accuracy against induction score. Mirror heads, which that score misses, are marked."""
    metric = ablations.attrs["metric"]
    figure = canvas("Induction score", words(metric).capitalize()).update_xaxes(range=[-0.15, 1.1])
    table = ablations.join(scores)
    table["kind"] = [
        f"layer {layer}" + ", mirror" * (mirror > max(induction, 0.3))
        for (layer, _), mirror, induction in zip(
            table.index, table.mirror, table.induction, strict=True
        )
    ]
    damaging = table.change < -0.1
    for kind, part in table.groupby("kind"):
        alone = [((table[metric] - value).abs() < 0.03).sum() == 1 for value in part[metric]]
        names = list(map(head_name, part.index))
        figure.add_scatter(
            x=part.induction,
            y=part[metric],
            name=kind,
            mode="markers+text",
            marker={
                "color": colour(part.index[0][0]),
                "size": 9 if part.index[0][0] else 15,  # first-layer heads show behind the others
                "opacity": 0.8,
                "symbol": "diamond-open" if "mirror" in str(kind) else "circle",
                "line_width": 1.5 * ("mirror" in str(kind)),
            },
            hovertext=names,
            text=[
                n * bool(a and d)
                for n, a, d in zip(names, alone, damaging[part.index], strict=True)
            ],
            textposition="middle right",
            textfont_size=11,
            showlegend=True,
        )
    if metric == "accuracy":
        guide_line(figure, 0.5)
        figure.update_yaxes(range=[min(0.4, table[metric].min() - 0.05), 1.04])
    return figure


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
