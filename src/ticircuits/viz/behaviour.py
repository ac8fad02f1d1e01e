"""Plots of learning curves, pair tables and principal components."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ticircuits.boundary import checked
from ticircuits.config import GROUPS, SHOWN_GROUPS
from ticircuits.errors import InputError
from ticircuits.viz.generic import lines
from ticircuits.viz.labels import name_points
from ticircuits.viz.style import (
    OUTLINE,
    add_key,
    canvas,
    colour,
    colour_bar,
    estimates,
    fit_axes,
    group_colours,
    guide_line,
    literal,
    name_every_column,
    title_of,
    with_intervals,
    words,
)


@literal
def loss_curve(history: pd.DataFrame) -> go.Figure:
    figure = lines(history, ["loss"], "step", "Loss").update_yaxes(rangemode="tozero")
    return figure.update_traces(line_color="black", selector={"name": ""})


@literal
def accuracy_curves(history: pd.DataFrame) -> go.Figure:
    """Training accuracy, and accuracy on held-out episodes by group."""
    table = history.rename(columns={"train_accuracy": "training"})
    figure = lines(table, [*table.filter(GROUPS), "training"], "step", "Accuracy")
    figure.update_traces(line_color="black", line_dash="dot", selector={"name": "training"})
    guide_line(figure, 0.5)
    return figure.update_yaxes(range=[-0.02, 1.03])


def _within_distance(table: pd.DataFrame, column: str) -> dict[str, list[object]]:
    """Lines that join pairs of one distance, and break between distances."""
    runs = [part for _, part in table.groupby("distance", sort=False, dropna=False)]
    return {
        "x": [x for part in runs for x in (*part.index, None)],
        "y": [y for part in runs for y in (*part[column], None)],
    }


def _was_trained(part: pd.DataFrame) -> bool:
    """Of a group whose name says that it was not."""
    is_unshown = part.group.iloc[0] not in SHOWN_GROUPS
    return is_unshown and "trained" in part and (part.trained != "no").any()


@checked
@literal
def pair_plot(
    table: pd.DataFrame,
    column: str = "margin",
    references: Mapping[str, pd.DataFrame] | None = None,
) -> go.Figure:
    """One measure for each pair, nearest first.

    Args:
        table: From `Evaluation.by_pair`.
        column: "margin" or "accuracy".
        references: More such tables by name, to draw as thin lines.

    Returns:
        A plotly figure.

    Examples:
        >>> ridge = tic.evaluate(run, 8, predictor=tic.reference.ridge()).by_pair()
        >>> figure = viz.pair_plot(tic.evaluate(run, 8).by_pair(), references={"ridge": ridge})
    """
    references = references or {}
    for each in (table, *references.values()):
        has_numbers = {"distance", column} <= set(each.select_dtypes("number"))
        if not has_numbers or "group" not in table or each.index.nlevels > 1:
            raise InputError(f"pair_plot needs tables from `by_pair` with numbers in {column!r}.")
    is_in_order = table.distance.dropna().is_monotonic_increasing
    x_title = "Query pair, by symbolic distance" if is_in_order else "Query pair"
    figure = name_every_column(canvas(x_title, title_of(column)), len(table))
    figure.update_xaxes(categoryarray=table.index, range=[-0.7, len(table) - 0.3], tickangle=-90)
    grey = {"color": "#bbb", "width": 1}
    joined = _within_distance(table, column)
    figure.add_scatter(**joined, mode="lines", line=grey, showlegend=False, hoverinfo="skip")
    for group, part in table.dropna(subset=column).groupby("group", sort=False, dropna=False):
        figure.add_scatter(
            x=part.index,
            name=words(group) + ("\n(trained)" if _was_trained(part) else ""),
            mode="markers",
            marker={"color": group_colours().get(str(group)), "size": 7},
            **with_intervals(part.index, estimates(part, column)),
        )
    for number, (name, reference) in enumerate(references.items()):
        shade = colour(-1 - number)  # the groups take the palette's first colours
        figure.add_scatter(
            **_within_distance(reference, column),
            name=words(name),
            mode="lines+markers",
            line={"color": shade, "width": 1},
            marker={
                "size": 5,
                "symbol": "x-thin",
                "line": {"width": 1, "color": shade},
            },
        )
    guide_line(figure, 0.5 if column == "accuracy" else 0)
    is_share = column == "accuracy" and table.accuracy.dropna().between(0, 1).all()
    return figure.update_yaxes(range=[-0.02, 1.05]) if is_share else figure


@literal
def profile_plot(table: pd.DataFrame, behind: pd.DataFrame | None) -> go.Figure:
    """A small plot of accuracy by pair, whose key is given elsewhere."""
    figure = pair_plot(table, "accuracy", None if behind is None else {"macaques": behind})
    grey = {"line_color": "#aaa", "marker_line_color": "#999"}
    figure.update_traces(grey, selector={"name": "macaques"})
    figure.data = sorted(figure.data, key=lambda trace: trace.name != "macaques")
    lowest = estimates(table, "accuracy").min(axis=None)
    figure.update_yaxes(range=[min(0.35, lowest - 0.05), 1.04])
    return figure.update_layout(showlegend=False, xaxis_title="Pair")


def _component_title(table: pd.DataFrame, name: str) -> str:
    shares = table.get(f"{name}_explained", pd.Series()).unique()
    return f"{name} ({shares[0]:.1%} of variance)" if len(shares) == 1 else name


@literal
def pca_plot(table: pd.DataFrame) -> go.Figure:
    """Coloured by signed distance. Inner pairs, the test of inference, are diamonds."""
    y_title = _component_title(table, "PC2") if "PC2" in table else ""
    figure = canvas(_component_title(table, "PC1"), y_title)
    xy = table.reindex(columns=["PC1", "PC2"], fill_value=0).to_numpy()
    by = next(name for name in ("signed_distance", "target", "PC1") if name in table)
    limit, names = table[by].abs().max(), list(map(str, table.get("pair", table.index)))
    details = [
        "\n".join([name, *(f"{words(column)}: {value:.3g}" for column, value in row.items())])
        for name, row in zip(names, table.select_dtypes("number").to_dict("records"), strict=True)
    ]
    marker = {
        "color": table[by],
        "colorscale": "RdBu",
        "cmin": -limit,
        "cmax": limit,
        "size": 9,
        "line": OUTLINE,
        "colorbar": colour_bar(title_of(by)) | {"y": 0, "yanchor": "bottom", "len": 0.8},
    }
    if "group" in table:
        marker["symbol"] = np.where(table.group == "inner", "diamond", "circle")
    figure.add_scatter(x=xy[:, 0], y=xy[:, 1], mode="markers", marker=marker, showlegend=False)
    figure.update_traces(hovertext=details, hoverinfo="text")
    if table.index.name == "pair":
        name_points(fit_axes(figure, xy), names, xy)
    if "inner" in set(table.get("group", ())):
        add_key(figure, "inner pair", "diamond")
        add_key(figure, "other pair", "circle")
    return figure
