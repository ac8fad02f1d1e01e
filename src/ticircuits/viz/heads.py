"""Plots about heads: maps of layer by head, attention, scores over training, and ablations."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ticircuits.circuits.nodes import MLP, Head, Node
from ticircuits.config.claims import ROLE_SCORE
from ticircuits.errors import InputError
from ticircuits.viz.generic import colour_scale, lines
from ticircuits.viz.labels import name_points
from ticircuits.viz.marks import distinct, names_of
from ticircuits.viz.style import (
    OUTLINE,
    add_key,
    canvas,
    estimates,
    guide_line,
    head_colour,
    hover,
    literal,
    name_every_column,
    title_of,
    with_intervals,
    words,
)

_MOST_ATTENTION = 1_000_000
_FROM_TO = "%{y} → %{x}: %{z:.3g}<extra></extra>"
_SYMBOLS = ("circle", "square", "triangle-up", "cross", "star")


def is_grid_of_heads(table: pd.DataFrame) -> bool:
    """A few heads from here and there, or a ranking of them, are better drawn as bars."""
    if table.index.names[-2:] != ["layer", "head"]:
        return False
    parts = table.index.to_frame(index=False)[["layer", "head"]].drop_duplicates()
    heads = parts[parts["head"].astype(str).str.isdigit()]
    is_full = len(heads) == heads.layer.nunique() * heads["head"].nunique() > 1
    return is_full and parts.layer.is_monotonic_increasing


def contribution_boxes(table: pd.DataFrame) -> go.Figure:
    figure = canvas("Part", "Contribution to the output")
    parts = names_of(table.columns) * len(table)
    return figure.add_box(
        x=parts, y=table.to_numpy().ravel(), boxpoints="outliers", showlegend=False
    )


def is_attention(table: pd.DataFrame) -> bool:
    """A table from `circuits.attention` is known by its columns, which are its rows' tokens."""
    return table.index.names[-1] == "token" and set(table.index.unique("token")) <= set(table)


def _side_by_side(patterns: dict[tuple[int, int], np.ndarray], tokens: list[str]) -> go.Figure:
    """Each head's pattern is a tile, in a map of layer by head."""
    layers, heads = (sorted(set(numbers)) for numbers in zip(*patterns, strict=True))
    side = len(tokens) + 1  # with a gap
    z = np.full((len(layers), side, len(heads), side), np.nan)
    for (layer, head), pattern in patterns.items():
        z[layers.index(layer), :-1, heads.index(head), :-1] = pattern
    figure, names = canvas("Head, and token attended to", "Layer, and attending token"), {}
    for axis, tiles in (("x", [f"H{n}" for n in heads]), ("y", [f"L{n}" for n in layers])):
        names[axis] = distinct(f"{tile} {token}" for tile in tiles for token in [*tokens, ""])
        ticks = {"tickvals": names[axis][side // 2 :: side], "ticktext": tiles}
        figure.layout[f"{axis}axis"].update(type="category", **ticks)
    figure.add_heatmap(z=z.reshape(len(layers) * side, -1), **names, **colour_scale(z, "Attention"))
    return figure.update_layout(width=220 + 110 * len(heads), height=130 + 110 * len(layers))


def attention_map(table: pd.DataFrame) -> go.Figure:
    """Every row of a table from `circuits.attention`."""
    if table.size > _MOST_ATTENTION:
        raise InputError("That is too much attention for one plot. Select some heads' rows.")
    rows = list(map(str, table.index.get_level_values("token")))
    tokens = list(map(str, table.columns))
    if table.index.names == ["layer", "head", "token"]:
        patterns = {head: part.to_numpy() for head, part in table.groupby(level=["layer", "head"])}
        if len(patterns) > 1 and rows == tokens * len(patterns):
            figure = _side_by_side(patterns, list(map(words, tokens)))
            return figure.update_traces(hovertemplate=_FROM_TO).update_yaxes(autorange="reversed")
    owners = set(names_of(table.index, table.index.names[:-1]))
    names = names_of(table.index, ["token"] if len(owners) == 1 else None)
    figure, z = canvas("Token attended to", "Attending token"), table.to_numpy(float)
    places = {"x": distinct(map(words, tokens)), "y": distinct(names)}
    figure.add_heatmap(z=z, hovertemplate=_FROM_TO, **places, **colour_scale(z, "Attention"))
    figure.update_yaxes(type="category", tickvals=places["y"], ticktext=names, autorange="reversed")
    figure.update_layout(height=max(440, 150 + 10 * len(names)))
    return name_every_column(figure, len(tokens)).update_xaxes(tickangle=-90)


@literal
def attention_plot(table: pd.DataFrame) -> go.Figure:
    """The first head of a table from `circuits.attention`."""
    if not is_attention(table):
        raise InputError("This plot needs a table from `circuits.attention`.")
    return attention_map(table.iloc[: len(table.columns)])


@literal
def score_curves(head_history: pd.DataFrame, score: str = "induction") -> go.Figure:
    """Each head through training. The first layer, which cannot do induction, has one legend entry.

    Beside induction, a dotted line shows the mirror score of each mirror head.
    """
    figure = lines(head_history, [score], "step", f"{title_of(score)} score")
    is_deep = head_history.index.get_level_values("layer").max() > 0
    for number, (head, rows) in enumerate(head_history.groupby(["layer", "head"])):
        name = str(Head(*head))
        if head[0] == 0 and is_deep and score != "previous_token":
            quiet = {"name": "L0 heads", "legendgroup": "L0 heads", "showlegend": number == 0}
            figure.update_traces(quiet, line={"width": 1, "color": "#bbb"}, selector={"name": name})
        elif score == "induction" and "mirror" in rows and rows.mirror.max() >= ROLE_SCORE:
            steps = rows.index.get_level_values("step")
            line = {"color": head_colour(*head), "dash": "dot"}
            name = f"{name} mirror"
            texts = hover([f"{name} at step {step}" for step in steps], estimates(rows, "mirror"))
            figure.add_scatter(x=steps, y=rows.mirror, mode="lines", name=name, line=line, **texts)
    scores = head_history[score]
    return figure.update_yaxes(range=[min(-0.1, scores.min()), max(1.02, scores.max())])


def _against_induction(table: pd.DataFrame, metric: str, x_title: str) -> go.Figure:
    """An empty plot with the lines for chance and for the intact model."""
    across = [min(0, table.induction.min()) - 0.25, max(1, table.induction.max()) + 0.1]
    figure = canvas(x_title, title_of(metric)).update_xaxes(range=across)
    intact = (table[metric] - table.change).iloc[0]
    line = {"color": "#999", "width": 1, "dash": "dash"}
    figure.add_scatter(x=across, y=[intact] * 2, mode="lines", name="intact", line=line)
    figure.update_traces(hovertemplate="intact: %{y:.4g}<extra></extra>")
    values = estimates(table, metric)
    low, high = min(values.min(axis=None), intact), max(values.max(axis=None), intact)
    if metric == "accuracy":
        guide_line(figure, 0.5)
        return figure.update_yaxes(range=[min(0.4, low - 0.05), 1.08], tick0=0.5, dtick=0.1)
    room = 0.15 * (high - low) or 1
    return figure.update_yaxes(range=[low - room, high + room])


@literal
def ablation_scatter(ablations: pd.DataFrame, scores: pd.DataFrame) -> go.Figure:
    """Accuracy against induction score. Mirror heads, which that score misses, are marked.

    Rows without a layer are of one head index in every layer, and get the last layer's score.
    """
    metric, last = ablations.columns[0], scores.index[-1][0]
    is_by_index = "layer" not in ablations.index.names
    if is_by_index:
        ablations = pd.concat({last: ablations}, names=["layer"])
    table = ablations.join(scores)
    x_title = f"Induction score in layer {last}" if is_by_index else "Induction score"
    figure = _against_induction(table, metric, x_title)
    places: list[tuple] = [("*", at) for _, at in table.index] if is_by_index else list(table.index)
    parts: list[Node] = [MLP(n) if at == "mlp" else Head(n, at) for n, at in places]
    table["node"] = parts
    is_mirror = table.mirror >= table.induction.clip(lower=ROLE_SCORE)
    for (layer, mirror), part in table.groupby(["layer", is_mirror]):
        symbol = "diamond" if mirror else _SYMBOLS[layer % len(_SYMBOLS)]
        shades = ["#999" if head == "mlp" else head_colour(layer, head) for _, head in part.index]
        figure.add_scatter(
            x=part.induction,
            mode="markers",
            marker={"color": shades, "symbol": symbol, "size": 8, "line": OUTLINE},
            showlegend=False,
            **with_intervals(part.node, estimates(part, metric)),
        )
        figure.data[-1].error_y.color = "#999"
        add_key(figure, f"layer {layer}, mirror" if mirror else f"layer {layer}", symbol)
    values = estimates(table, metric)
    reach = values.sub(values.value, axis=0).abs().max(axis=1).fillna(0).to_numpy()
    name_points(figure, parts, table[["induction", metric]].fillna(0).to_numpy(), reach)
    return figure
