"""Our tables that have a plot of their own."""

import pandas as pd
import plotly.graph_objects as go

from ticircuits.intervals import mean_interval
from ticircuits.viz.behaviour import accuracy_curves, loss_curve
from ticircuits.viz.generic import bars, lines
from ticircuits.viz.marks import names_of
from ticircuits.viz.style import canvas, colour, guide_line, title_of


def group_bars(table: pd.DataFrame, column: str) -> go.Figure:
    """A group's name says that it was not trained, so the plot must say if it was."""
    states = table.get("trained", pd.Series())
    trained = {name: f"{name} (trained)" for name, state in states.items() if state != "no"}
    return bars(table.rename(index=trained), [column], table.index.names, title_of(column))


def history(table: pd.DataFrame, column: str) -> go.Figure:
    if column == "train_accuracy":
        return accuracy_curves(table)
    if column == "loss":
        return loss_curve(table)
    return lines(table, [column], "step", title_of(column))


def _against(table: pd.DataFrame, x: str, shades: dict[str, str], figure: go.Figure) -> go.Figure:
    """Each column of `shades` against `x`, with the line on which they would equal it."""
    names = names_of(table.index)
    for name, shade in shades.items():
        figure.add_scatter(
            x=table[x],
            y=table[name],
            name=name,
            hovertext=names,
            mode="markers",
            marker_color=shade,
        )
    ends = [table[x].min(), table[x].max()]
    line = {"color": "#999", "dash": "dot"}
    figure.add_scatter(x=ends, y=ends, mode="lines", line=line, hoverinfo="skip", showlegend=False)
    return figure.update_layout(showlegend=len(shades) > 1)


def agreement(table: pd.DataFrame) -> go.Figure:
    title = f"r = {table.exact.corr(table.estimate):.3f}" if len(table) > 2 else ""
    figure = canvas("Exact effect", "Estimate", title)
    return _against(table, "exact", {"estimate": colour(0)}, figure)


def circuit_run(table: pd.DataFrame) -> go.Figure:
    metric = " or ".join(table.metric.unique()) if "metric" in table else "margin"
    figure = canvas(f"The model's {metric}", f"The {metric} with the other edges cut")
    return _against(table, "model", {"empty": "#bbb", "circuit": colour(1)}, figure)


def curve(table: pd.DataFrame) -> go.Figure:
    names = {"r2": "R²", "faithfulness": "mean kept", "random": "mean kept,\nrandom edges"}
    title = "Agreement with the model"
    figure = lines(table, list(names), "n_edges", title)
    figure.for_each_trace(lambda trace: trace.update(name=names.get(trace.name)))
    values = table[list(names)]
    if values.min(axis=None) < -1 < values.max(axis=None):  # which would flatten the rest
        figure.update_yaxes(range=[-1, max(1, values.max(axis=None)) + 0.1])
        figure.update_yaxes(title=f"{title} (cut at −1)")
    if table.index.min() > 0:
        ticks = [first * 10**power for power in range(7) for first in (1, 2, 5)]
        figure.update_xaxes(type="log", tickvals=ticks)
    return figure


def running_answers(table: pd.DataFrame) -> go.Figure:
    """Each layer's mean margin, under the token that most often leads there, and how often."""
    column = "margin" if table.margin.notna().any() else "readout"
    layers = table.dropna(subset=column).groupby("layer")
    means = pd.DataFrame(
        [mean_interval(rows[column].to_numpy()) for _, rows in layers],
        layers.size().index,
        [column, f"{column}_low", f"{column}_high"],
    )
    figure = lines(means, [column], "layer", f"Mean {column} after each layer")
    guide_line(figure, 0)
    if "top" in table:
        shares = (rows.top.str[0].map(repr).value_counts(normalize=True) for _, rows in layers)
        names = [f"{each.index[0]} {each.iloc[0]:.0%}" for each in shares]
        label = {"mode": "text", "textposition": "top center", "cliponaxis": False}
        figure.add_scatter(x=means.index, y=means[column], text=names, showlegend=False, **label)
    return figure
