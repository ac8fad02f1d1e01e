"""Our tables that have a plot of their own. Each drawer gives None for measures it cannot show."""

from collections.abc import Callable

import pandas as pd
import plotly.graph_objects as go

from ticircuits.viz.behaviour import accuracy_curves, loss_curve, pair_plot, pca_plot
from ticircuits.viz.generic import bars, lines, scatter
from ticircuits.viz.heads import score_curves
from ticircuits.viz.marks import Marks
from ticircuits.viz.style import canvas, title_of

Drawer = Callable[[pd.DataFrame, list[str]], go.Figure | None]


def _groups(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    """A group's name says that it was not trained, so the plot must say if it was."""
    if "trained" not in table or measures[1:]:
        return None
    trained = {name: f"{name} (trained)" for name, state in table.trained.items() if state != "no"}
    marks = Marks.of(table.rename(index=trained), measures)
    return bars(marks, list(marks.keys), title_of(measures[0]))


def _pairs(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    shown = [name for name in measures if name != "distance"]  # which orders the x axis
    is_described = {"group", "distance"} <= set(table)
    return pair_plot(table, shown[0]) if is_described and len(shown) == 1 else None


def _history(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    if measures == ["train_accuracy"] and "adjacent" in table:
        return accuracy_curves(table)
    return loss_curve(table) if measures == ["loss"] and "train_accuracy" in table else None


def _head_history(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    is_score = measures in (["induction"], ["previous_token"], ["mirror"])
    return score_curves(table, measures[0]) if is_score else None


def _components(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    notes = {"target", "signed_distance", "r", "r_inner"}  # for the colours and the hover text
    wanted = {name for name in measures if name not in notes and not name.endswith("_explained")}
    is_plane = "PC1" in wanted and wanted == {"PC1", "PC2"}.intersection(table)
    return pca_plot(table) if is_plane else None


def _with_diagonal(table: pd.DataFrame, x: str, others: list[str], y_title: str) -> go.Figure:
    figure = scatter(Marks.of(table, others), table[x], title_of(x), y_title)
    ends = [table[x].min(), table[x].max()]
    line = {"color": "#999", "dash": "dot"}
    figure.add_scatter(x=ends, y=ends, mode="lines", line=line, hoverinfo="skip", showlegend=False)
    return figure.update_layout(showlegend=len(others) > 1)


def _agreement(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    if set(measures) != {"exact", "estimate"}:
        return None
    figure = _with_diagonal(table, "exact", ["estimate"], "Estimate")
    title = f"r = {table.exact.corr(table.estimate):.3f}" if len(table) > 2 else ""
    return figure.update_layout(title=title, xaxis_title="Exact effect")


def _circuit_run(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    others: list[str] = [name for name in ("empty", "circuit") if name in measures]
    if not others or set(measures) != {"model", *others}:
        return None
    metric = " or ".join(table.metric.unique()) if "metric" in table else "margin"
    figure = _with_diagonal(table, "model", others, f"The {metric} with the other edges cut")
    figure.update_traces(marker_color="#bbb", selector={"name": "empty"})
    return figure.update_layout(xaxis_title=f"The model's {metric}", showlegend=True)


def _curve(table: pd.DataFrame, measures: list[str]) -> go.Figure:
    title = "Agreement with the model" if measures[1:] else title_of(measures[0])
    figure = lines(Marks.of(table, measures, "n_edges"), "n_edges", title)
    names = {"r2": "R²", "faithfulness": "mean kept", "random": "mean kept,\nrandom edges"}
    figure.for_each_trace(lambda trace: trace.update(name=names.get(trace.name, trace.name)))
    values = table[measures]
    if values.min(axis=None) < -1 < values.max(axis=None):  # which would flatten the rest
        figure.update_yaxes(range=[-1, max(1, values.max(axis=None)) + 0.1])
        figure.update_yaxes(title=f"{title} (cut at −1)")
    if table.index.min() > 0:
        ticks = [first * 10**power for power in range(7) for first in (1, 2, 5)]
        figure.update_xaxes(type="log", tickvals=ticks)
    return figure.update_xaxes(title="Edges")


def _contributions(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    if measures != ["value"] or "embed" not in table.index.unique("head"):
        return None
    marks = Marks.of(table, measures)
    figure = canvas("Part", "Contribution to the output")
    return figure.add_box(x=marks.keys["head"], y=marks.numbers.value, boxpoints="outliers")


def _running_answers(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    if set(measures) != {"readout", "lens"} or table.index.unique("episode").size < 3:
        return None
    by_layer, last = table[measures].unstack("layer"), table.index.unique("layer").max()
    correlations = by_layer.corrwith(by_layer["readout", last]).unstack(0)
    marks = Marks.of(correlations, measures, "layer")
    return lines(marks, "layer", f"Correlation with the readout of layer {last}")


def _by_layer(table: pd.DataFrame, measures: list[str]) -> go.Figure | None:
    return lines(Marks.of(table, measures, "layer"), "layer", "R²") if measures == ["r2"] else None


def _steering(table: pd.DataFrame, measures: list[str]) -> go.Figure:
    title = title_of(table.attrs.get("metric", "value"))
    return lines(Marks.of(table, measures, "strength"), "strength", title)


# By the kind of schema. A drawer is given only tables that have that schema's own levels.
DRAWERS: dict[str, Drawer] = {
    "by_group": _groups,
    "by_distance": _groups,
    "by_pair": _pairs,
    "history": _history,
    "head_history": _head_history,
    "pca": _components,
    "agreement": _agreement,
    "run_circuit": _circuit_run,
    "curve": _curve,
    "contributions": _contributions,
    "running_answers": _running_answers,
    "by_layer": _by_layer,
    "steer": _steering,
}
