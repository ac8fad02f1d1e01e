"""`plot`: the figure for any table that an analysis returned."""

from collections.abc import Callable

import pandas as pd
import plotly.graph_objects as go

from ticircuits.circuits import Circuit
from ticircuits.errors import InputError, require_choice
from ticircuits.viz.behaviour import accuracy_curves, loss_curve, pair_plot, pca_plot
from ticircuits.viz.generic import bars, heatmap, lines
from ticircuits.viz.heads import attention_plot, circuit_diagram, score_curves
from ticircuits.viz.style import canvas, row_names, text, words

Plotter = Callable[[pd.DataFrame, str], go.Figure]


def _bars(table: pd.DataFrame, column: str) -> go.Figure:
    return bars(table, [column], words(column).capitalize())


def _map(table: pd.DataFrame, column: str) -> go.Figure:
    prefixes = ("role", "position", "receiver", "input", "query", "key", "read", "written")
    across = [level for level in table.index.names if str(level).startswith(prefixes)]
    is_grid = 0 < len(across) < table.index.nlevels
    label = {"normalised": "Share of the gap", "effect": "Raw effect"}.get(column, words(column))
    figure = heatmap(table[column], across, label) if is_grid else bars(table, [column], label)
    if "site" in table.attrs:
        title = f"Patching {table.attrs['site']} ({table.attrs['direction']})"
        note = "" if table.attrs["has_gap"] else ": clean and corrupt outputs hardly differ"
        figure.update_layout(title=text(title + note))
    return figure


def _agreement(table: pd.DataFrame, column: str) -> go.Figure:
    figure = canvas("Exact effect", "Estimate", f"r = {table.attrs['correlation']:.3f}")
    ends = [table.min(axis=None), table.max(axis=None)]
    figure.add_scatter(x=ends, y=ends, mode="lines", line={"color": "#999", "dash": "dot"})
    figure.add_scatter(
        x=table.exact, y=table[column], mode="markers", hovertext=row_names(table.index)
    )
    return figure.update_layout(showlegend=False)


def _contributions(table: pd.DataFrame, _: str) -> go.Figure:
    long = table.melt()
    figure = canvas("Part", "Contribution to the output")
    return figure.add_box(x=long.part, y=long.value, boxpoints=False)


def _over_checkpoints(table: pd.DataFrame, column: str) -> go.Figure:
    return lines(
        table[column].unstack(list(range(1, table.index.nlevels))), words(column).capitalize()
    )


# For each analysis: how to draw it, and the column drawn by default (else its first of numbers).
_PLOTS: dict[str, tuple[Plotter, str | None]] = {
    "ablation": (_bars, None),
    "agreement": (_agreement, "estimate"),
    "attention": (lambda table, _: attention_plot(table), None),
    "attribution": (_bars, None),
    "blocks": (_map, "norm"),
    "by_distance": (_bars, "margin"),
    "by_group": (_bars, "accuracy"),
    "by_pair": (pair_plot, "margin"),
    "contributions": (_contributions, None),
    "effects": (_bars, None),
    "head_history": (score_curves, "induction"),
    "head_scores": (lambda table, _: bars(table, list(table), "Score"), None),
    "history": (lambda t, column: (loss_curve if column == "loss" else accuracy_curves)(t), "loss"),
    "over_checkpoints": (_over_checkpoints, None),
    "patching": (_map, "normalised"),
    "paths": (_map, "normalised"),
    "pca": (lambda table, _: pca_plot(table), None),
    "probe": (lambda table, _: bars(table, list(table), "Cross-validated R²"), None),
    "reference_fit": (_bars, "r2"),
    "shapley": (_bars, None),
    "steering": (lambda table, _: lines(table, words(table.attrs["metric"]).capitalize()), None),
}


def plot(result: pd.DataFrame | Circuit, column: str | None = None) -> go.Figure:
    """Draw a result. `column` picks what to show where a table has several measures."""
    if isinstance(result, Circuit):
        return circuit_diagram(result)
    if getattr(result, "attrs", {}).get("analysis") not in _PLOTS:
        raise InputError("plot needs a table as an analysis returned it, or a Circuit.")
    draw, default = _PLOTS[result.attrs["analysis"]]
    if column is not None:
        require_choice("column", column, result.columns)
    elif default in result and result[default].notna().any():
        column = default
    return draw(result, column or result.select_dtypes("number").columns[0])
