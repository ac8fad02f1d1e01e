"""The paper's figures, from tables. Panels keep its letters; its schematics are left out."""

from collections.abc import Mapping

import pandas as pd
import plotly.graph_objects as go

from ticircuits.boundary import checked
from ticircuits.circuits.nodes import Head, names
from ticircuits.viz.behaviour import accuracy_curves, loss_curve, pair_plot, pca_plot
from ticircuits.viz.generic import lines
from ticircuits.viz.grid import panels
from ticircuits.viz.heads import ablation_scatter, attention_plot, score_curves
from ticircuits.viz.style import guide_line

Panels = dict[str, go.Figure]
_MARGINS = "Output for each pair, times its true sign"
_COMPONENTS = "Final residual stream at the query"
_EFFECTS = {
    "distance_inner": "distance",
    "terminal": "terminal",
    "memorisation": "memorisation",
    "memorisation_residual": "above the trend",
}


def learning_panels(history: pd.DataFrame, pairs: pd.DataFrame, pca: pd.DataFrame) -> Panels:
    curves = {"Training loss": loss_curve, "Accuracy through training": accuracy_curves}
    return {title: draw(history) for title, draw in curves.items() if len(history)} | {
        _MARGINS: pair_plot(pairs),
        _COMPONENTS: pca_plot(pca),
    }


def effect_panels(history: pd.DataFrame) -> Panels:
    """The effects through training. Empty if the history has none."""
    ends = ("", "_low", "_high")
    columns = {f"{name}_effect{end}": said + end for name, said in _EFFECTS.items() for end in ends}
    table = history.filter(list(columns)).rename(columns=columns)
    if not (recorded := list(table.filter(_EFFECTS.values()))):
        return {}
    figure = lines(table, recorded, "step", "Effect on the margin")
    guide_line(figure, 0)
    return {"Effects through training": figure}


def _induction_panel(head_history: pd.DataFrame) -> Panels:
    return {"Induction through training": score_curves(head_history)} if len(head_history) else {}


@checked
def learning_figure(history: pd.DataFrame, pairs: pd.DataFrame, pca: pd.DataFrame) -> go.Figure:
    """Figures 2 and 3: learning curves, the margin of each pair, and the final residual stream.

    Args:
        history: A run's `history`.
        pairs: From `Evaluation.by_pair(ordered=False)`.
        pca: From `circuits.pca`.

    Returns:
        A plotly figure of four panels.

    Examples:
        >>> pairs, pca = tic.evaluate(run, 8).by_pair(False), circuits.pca(run.model, episodes)
        >>> figure = viz.learning_figure(run.history, pairs, pca)
    """
    return panels(learning_panels(history, pairs, pca), letters="BCDE")


@checked
def figure4_panels(
    attention: pd.DataFrame,
    head_history: pd.DataFrame,
    scores: pd.DataFrame,
    ablated: pd.DataFrame,
    kept: pd.DataFrame,
    by_index: pd.DataFrame | None = None,
) -> dict[str, go.Figure]:
    """The panels of Figure 4, the induction circuit, to arrange with `panels`.

    Args:
        attention: From `circuits.attention`. Its first head is drawn.
        head_history: A run's `head_history`.
        scores: From `circuits.head_scores`.
        ablated: From `circuits.ablate_each`.
        kept: From `circuits.keep_each`.
        by_index: From `circuits.ablate_each_index`, for a fifth panel.

    Returns:
        The plots by title.

    Examples:
        >>> scores = circuits.head_scores(model, episodes)
        >>> heads = circuits.attention(model, episodes), run.head_history, scores
        >>> ablated = circuits.ablate_each(model, episodes)
        >>> len(viz.figure4_panels(*heads, ablated, circuits.keep_each(model, episodes, [])))
        4
    """
    plots = {
        f"Attention of {Head(*attention.index[0][:2])}": attention_plot(attention),
        **_induction_panel(head_history),
    }
    heads = [Head(*head) for head in scores.index if head not in kept.index]
    tables = {
        "One head ablated": ablated,
        f"One head kept beside {names(heads)}" if heads else "One head kept": kept,
        "One head index ablated in every layer": by_index,
    }
    drawn = {title: table for title, table in tables.items() if table is not None}
    return plots | {title: ablation_scatter(table, scores) for title, table in drawn.items()}


@checked
def figure4(
    attention: pd.DataFrame,
    head_history: pd.DataFrame,
    scores: pd.DataFrame,
    ablated: pd.DataFrame,
    kept: pd.DataFrame,
    by_index: pd.DataFrame | None = None,
) -> go.Figure:
    """Figure 4 for one model.

    Args:
        attention: From `circuits.attention`. Its first head is drawn.
        head_history: A run's `head_history`.
        scores: From `circuits.head_scores`.
        ablated: From `circuits.ablate_each`.
        kept: From `circuits.keep_each`.
        by_index: From `circuits.ablate_each_index`, for a fifth panel.

    Returns:
        A plotly figure of four panels, or five with `by_index`.

    Examples:
        >>> viz.figure4(attention, run.head_history, scores, ablated, kept)  # doctest: +SKIP
    """
    return panels(figure4_panels(attention, head_history, scores, ablated, kept, by_index))


@checked
def figure5_panels(
    pairs: pd.DataFrame,
    head_history: pd.DataFrame,
    pca: pd.DataFrame,
    references: Mapping[str, pd.DataFrame] | None = None,
) -> dict[str, go.Figure]:
    """The panels of Figure 5, transitive inference after regression, to arrange with `panels`.

    Args:
        pairs: From `Evaluation.by_pair(ordered=False)`.
        head_history: A run's `head_history`.
        pca: From `circuits.pca`.
        references: More tables like `pairs` by name, to draw beside it.

    Returns:
        The plots by title.

    Examples:
        >>> pairs, pca = tic.evaluate(run, 8).by_pair(False), circuits.pca(run.model, episodes)
        >>> len(viz.figure5_panels(pairs, run.head_history, pca))
        3
    """
    return {
        _MARGINS: pair_plot(pairs, references=references),
        **_induction_panel(head_history),
        _COMPONENTS: pca_plot(pca),
    }


@checked
def figure5(pairs: pd.DataFrame, head_history: pd.DataFrame, pca: pd.DataFrame) -> go.Figure:
    """Figure 5 for one model.

    Args:
        pairs: From `Evaluation.by_pair(ordered=False)`.
        head_history: A run's `head_history`.
        pca: From `circuits.pca`.

    Returns:
        A plotly figure of three panels.

    Examples:
        >>> pairs, pca = tic.evaluate(run, 8).by_pair(False), circuits.pca(run.model, episodes)
        >>> figure = viz.figure5(pairs, run.head_history, pca)
    """
    return panels(figure5_panels(pairs, head_history, pca), letters="BCD")
