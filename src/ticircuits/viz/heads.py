"""Plots about heads: attention, scores over training, and ablations."""

import re

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ticircuits.viz.labels import name_heads
from ticircuits.viz.style import (
    canvas,
    colour,
    colour_bar,
    guide_line,
    head_name,
    interval_bars,
    text,
    words,
)

_NOTABLE_MIRROR = 0.3


def attention_plot(table: pd.DataFrame) -> go.Figure:
    """The first head of a table from `circuits.attention`."""
    n_tokens = len(table.columns)
    names = [text(re.sub(r"\.\d+$", "", str(name))) for name in table]  # read_csv numbers repeats
    ticks = {"tickvals": list(range(n_tokens)), "ticktext": names}
    figure = canvas("Token attended to", "Attending token")
    figure.update_xaxes(**ticks, tickangle=-90, tickfont_size=9, ticklen=2)
    figure.update_yaxes(**ticks, autorange="reversed", tickfont_size=9, ticklen=2)
    pattern = table.iloc[:n_tokens].to_numpy()
    scale = {"colorscale": "RdBu", "zmid": 0} if pattern.min() < 0 else {"colorscale": "Blues"}
    return figure.add_heatmap(z=pattern, colorbar=colour_bar("Attention"), **scale)


def score_curves(head_history: pd.DataFrame, score: str = "induction") -> go.Figure:
    """Each head through training. The first layer, which cannot do induction, is grey.

    Beside induction, a dotted line shows the mirror score of each head that has a notable one.
    """
    figure = canvas("Training step", f"{words(score).capitalize()} score")
    is_deep, number = head_history.index.get_level_values("layer").max() > 0, 0
    for (layer, head), rows in head_history.groupby(["layer", "head"]):
        name, steps = head_name((layer, head)), rows.index.get_level_values("step")
        if layer == 0 and is_deep and score != "previous_token":
            grey = {"name": "layer 0", "line": {"color": "#ccc", "width": 1}}
            figure.add_scatter(
                x=steps, y=rows[score], mode="lines", showlegend=bool(head == 0), **grey
            )
            continue
        line = {"color": colour(number), "dash": ("solid", "dash", "dashdot")[number // 8 % 3]}
        figure.add_scatter(x=steps, y=rows[score], mode="lines", name=name, line=line)
        if score == "induction" and "mirror" in rows and rows.mirror.max() > _NOTABLE_MIRROR:
            dotted = {"name": f"{name} mirror", "line": {**line, "dash": "dot"}}
            figure.add_scatter(x=steps, y=rows.mirror, mode="lines", **dotted)
        number += 1
    return figure.update_yaxes(range=[min(-0.1, head_history[score].min()), 1.02])


def _against_induction(table: pd.DataFrame, metric: str, x_title: str) -> go.Figure:
    """An empty plot with the lines for chance and for the intact model."""
    figure = canvas(x_title, words(metric).capitalize()).update_xaxes(range=[-0.25, 1.1])
    intact = (table[metric] - table.change).iloc[0]
    line = {"color": "#999", "width": 1, "dash": "dash"}
    figure.add_scatter(x=[-0.25, 1.1], y=[intact] * 2, mode="lines", name="intact", line=line)
    low, high = min(table[metric].min(), intact), max(table[metric].max(), intact)
    if metric == "accuracy":
        guide_line(figure, 0.5)
        return figure.update_yaxes(range=[min(0.4, low - 0.1), 1.08], tick0=0.5, dtick=0.1)
    room = 0.15 * (high - low) or 1
    return figure.update_yaxes(range=[low - room, high + room])


def _points(table: pd.DataFrame, metric: str) -> tuple[np.ndarray, np.ndarray]:
    ends = table.filter([f"{metric}_low", f"{metric}_high"])
    reach = ends.sub(table[metric], axis=0).abs().max(axis=1).fillna(0)
    return table[["induction", metric]].fillna(0).to_numpy(), reach.to_numpy()


def ablation_scatter(ablations: pd.DataFrame, scores: pd.DataFrame) -> go.Figure:
    """Accuracy against induction score. Mirror heads, which that score misses, are marked."""
    metric, table = ablations.columns[0], ablations.join(scores)
    figure = _against_induction(table, metric, "Induction score")
    is_mirror = table.mirror > table.induction.clip(lower=_NOTABLE_MIRROR)
    for (layer, mirror), part in table.groupby(["layer", is_mirror]):
        figure.add_scatter(
            x=part.induction,
            y=part[metric],
            error_y=interval_bars(part, metric),
            name=f"layer {layer}, mirror" if mirror else f"layer {layer}",
            mode="markers",
            marker={"color": colour(layer), "size": 8, "symbol": "diamond-open" if mirror else 0},
            hovertext=list(map(head_name, part.index)),
        )
    name_heads(figure, list(table.index), *_points(table, metric))
    return figure


def index_scatter(by_index: pd.DataFrame, scores: pd.DataFrame) -> go.Figure:
    """Heads of one index ablated in every layer, against the induction of the last of them."""
    last, metric = scores.index[-1][0], by_index.columns[0]
    table = by_index.join(scores.loc[last])
    figure = _against_induction(table, metric, f"Induction score of the head in layer {last}")
    figure.add_scatter(
        x=table.induction,
        y=table[metric],
        error_y=interval_bars(table, metric),
        name="all layers",
        mode="markers",
        marker={"color": colour(2), "size": 8},
    )
    heads = [("*", head) for head in table.index]
    name_heads(figure, heads, *_points(table, metric))
    return figure
