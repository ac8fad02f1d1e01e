"""Plots of learning curves, pair tables and principal components."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from ticircuits.config import GROUPS, SHOWN_GROUPS
from ticircuits.viz.style import (
    GROUP_COLOURS,
    canvas,
    colour,
    colour_bar,
    guide_line,
    interval_bars,
    text,
    words,
)


def loss_curve(history: pd.DataFrame) -> go.Figure:
    figure = canvas("Training step", "Loss").update_yaxes(rangemode="tozero")
    line = {"color": colour(0)}
    return figure.add_scatter(
        x=history.index, y=history.loss, mode="lines", line=line, showlegend=False
    )


def accuracy_curves(history: pd.DataFrame) -> go.Figure:
    """Training accuracy, and accuracy on held-out episodes by group."""
    figure = canvas("Training step", "Accuracy").update_yaxes(range=[-0.02, 1.03])
    lines = {group: {"color": GROUP_COLOURS[group]} for group in GROUPS if group in history}
    for name, line in {**lines, "train_accuracy": {"color": "black", "dash": "dot"}}.items():
        label = "training" if name == "train_accuracy" else words(name)
        figure.add_scatter(x=history.index, y=history[name], name=label, mode="lines", line=line)
    guide_line(figure, 0.5)
    return figure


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


def pair_plot(
    table: pd.DataFrame, column: str = "margin", references: dict[str, pd.DataFrame] | None = None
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
    table = table.rename(index=text)
    figure = canvas("Query pair, by symbolic distance", words(column).capitalize())
    figure.update_xaxes(type="category", categoryarray=table.index, tickangle=-90, tickfont_size=11)
    if len(table) <= 42:
        figure.update_xaxes(dtick=1)
    grey = {"color": "#bbb", "width": 1}
    joined = _within_distance(table, column)
    figure.add_scatter(**joined, mode="lines", line=grey, showlegend=False, hoverinfo="skip")
    for group, part in table.dropna(subset=column).groupby("group", sort=False):
        figure.add_scatter(
            x=part.index,
            y=part[column],
            name=words(group) + ("<br>(trained)" if _was_trained(part) else ""),
            mode="markers",
            marker={"color": GROUP_COLOURS.get(str(group)), "size": 8},
            error_y=interval_bars(part, column),
        )
    for number, (name, reference) in enumerate((references or {}).items()):
        figure.add_scatter(
            **_within_distance(reference, column),
            name=words(name),
            mode="lines+markers",
            line={"color": colour(3 + number), "width": 1.2},
            marker={
                "size": 5,
                "symbol": "x-thin",
                "line": {"width": 1, "color": colour(3 + number)},
            },
        )
    guide_line(figure, 0.5 if column == "accuracy" else 0)
    return figure.update_yaxes(range=[-0.02, 1.05]) if column == "accuracy" else figure


def profile_plot(table: pd.DataFrame, behind: pd.DataFrame | None) -> go.Figure:
    """A small plot of accuracy by pair, whose key is given elsewhere."""
    figure = pair_plot(table, "accuracy", None if behind is None else {"macaques": behind})
    figure.update_traces(marker_size=7, selector={"mode": "markers"})
    grey = {"line_color": "#aaa", "marker_line_color": "#999", "zorder": -1}
    figure.update_traces(grey, selector={"name": "macaques"})
    small = {"title_font_size": 11, "title_standoff": 3}
    figure.update_yaxes(range=[min(0.35, table.accuracy.min() - 0.05), 1.04], **small)
    figure.update_xaxes(title_text="Pair", tickfont_size=9, ticklen=2, **small)
    return figure.update_layout(showlegend=False)


def _uncrowded(x: np.ndarray, y: np.ndarray, labels: list[str]) -> list[str]:
    """Blank each label that would cover a point or an earlier label. Hovering shows them all."""
    points = np.stack([x / (np.ptp(x) or 1) / 0.062, y / (np.ptp(y) or 1) / 0.055], axis=1)
    taken, kept = np.empty((0, 2)), []
    for point, label in zip(points, labels, strict=True):
        place = point + np.array([0, 0.85])
        clear = (np.abs(points - place).max(axis=1) > 0.62).all()
        if free := clear and (np.abs(taken - place).max(axis=1) > 1).all():
            taken = np.vstack([taken, place])
        kept.append(label if free else "")
    return kept


def _component_title(table: pd.DataFrame, number: int) -> str:
    shares = table.attrs.get("explained", ())
    share = f" ({shares[number]:.1%} of variance)" if number < len(shares) else ""
    return f"PC{number + 1}{share}" if f"PC{number + 1}" in table else ""


def pca_plot(table: pd.DataFrame) -> go.Figure:
    """Coloured by signed distance. Inner pairs, the test of inference, are diamonds."""
    figure = canvas(_component_title(table, 0), _component_title(table, 1))
    x, y = table.PC1.to_numpy(), table.PC2.to_numpy() if "PC2" in table else np.zeros(len(table))
    by = next(name for name in ("signed_distance", "target", "PC1") if name in table)
    limit, names = table[by].abs().max(), list(map(text, table.get("pair", table.index)))
    outline = {"width": 0.7, "color": "#444"}
    marker = {
        "color": table[by],
        "colorscale": "RdBu",
        "cmin": -limit,
        "cmax": limit,
        "size": 9,
        "line": outline,
        "colorbar": colour_bar(words(by).capitalize()) | {"y": 0, "yanchor": "bottom", "len": 0.8},
    }
    if "group" in table:
        marker["symbol"] = np.where(table.group == "inner", "diamond", "circle")
    figure.add_scatter(
        x=x,
        y=y,
        mode="markers+text",
        marker=marker,
        text=_uncrowded(x, y, names) if table.index.name == "pair" else None,
        textposition="top center",
        textfont_size=10,
        hovertext=names,
        showlegend=False,
        cliponaxis=False,
    )
    symbols = {"inner pair": "diamond", "other pair": "circle"} if "group" in table else {}
    for name, symbol in symbols.items():
        key = {"symbol": symbol, "size": 9, "color": "white", "line": outline}
        figure.add_scatter(x=[None], y=[None], mode="markers", name=name, marker=key)
    return figure
