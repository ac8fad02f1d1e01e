"""The paper's figures, from tables. Panels keep its letters; its schematics are left out."""

import pandas as pd
import plotly.graph_objects as go

from ticircuits.viz.behaviour import accuracy_curves, loss_curve, pair_plot, pca_plot
from ticircuits.viz.grid import panels
from ticircuits.viz.heads import ablation_scatter, attention_plot, index_scatter, score_curves
from ticircuits.viz.style import head_name


def learning_figure(history: pd.DataFrame, pairs: pd.DataFrame, pca: pd.DataFrame) -> go.Figure:
    """Figures 2 and 3: learning curves, the margin of each pair, and the final residual stream.

    Args:
        history: A run's `history`.
        pairs: From `Evaluation.by_pair(ordered=False)`.
        pca: From `circuits.pca`.

    Returns:
        A plotly figure of four panels.

    Example:
        >>> pairs, pca = tic.evaluate(run, 8).by_pair(False), circuits.pca(run.model, episodes)
        >>> figure = viz.learning_figure(run.history, pairs, pca)
    """
    plots = {
        "Training loss": loss_curve(history),
        "Accuracy through training": accuracy_curves(history),
        "Output for each pair, times its true sign": pair_plot(pairs),
        "Final residual stream at the query": pca_plot(pca),
    }
    return panels(plots, letters="BCDE")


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
        The plots by title. examples/figure4.py uses them.
    """
    heads = [head_name(head) for head in scores.index if head not in kept.index]
    beside = ", ".join(heads) if len(heads) < 4 else f"{len(heads)} heads"
    plots = {
        f"Attention of {head_name(attention.index[0][:2])}": attention_plot(attention),
        "Induction through training": score_curves(head_history),
        "One head ablated": ablation_scatter(ablated, scores),
        f"One head kept beside {beside}": ablation_scatter(kept, scores),
    }
    if by_index is not None:
        plots["One head index ablated in every layer"] = index_scatter(by_index, scores)
    return plots


def figure4(
    attention: pd.DataFrame,
    head_history: pd.DataFrame,
    scores: pd.DataFrame,
    ablated: pd.DataFrame,
    kept: pd.DataFrame,
    by_index: pd.DataFrame | None = None,
) -> go.Figure:
    """Figure 4 for one model, as one plotly figure. The arguments are those of `figure4_panels`."""
    plots = figure4_panels(attention, head_history, scores, ablated, kept, by_index)
    return panels(plots, height=300)


def figure5(pairs: pd.DataFrame, head_history: pd.DataFrame, pca: pd.DataFrame) -> go.Figure:
    """Figure 5: transitive inference after regression, with accuracy as an extra panel.

    Args:
        pairs: From `Evaluation.by_pair(ordered=False)`.
        head_history: A run's `head_history`, which also tells the title how deep the model is.
        pca: From `circuits.pca`.

    Returns:
        A plotly figure of four panels. examples/figure5.py draws it.
    """
    plots = {
        "Output for each pair, times its true sign": pair_plot(pairs),
        "Induction through training": score_curves(head_history),
        "Final residual stream at the query": pca_plot(pca),
        "Accuracy for each pair": pair_plot(pairs, "accuracy"),
    }
    n_layers, n_heads = (head_history.index.unique(level).size for level in ("layer", "head"))
    title = f"{n_layers} layers of {n_heads} heads (the paper's text has 2 layers of 8)"
    return panels(plots, letters="BCDE", title=title)
