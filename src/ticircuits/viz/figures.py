"""The paper's figures, from tables. Panels keep its letters; its schematics are left out."""

import pandas as pd
import plotly.graph_objects as go

from ticircuits.viz.behaviour import accuracy_curves, loss_curve, pair_plot, pca_plot
from ticircuits.viz.heads import ablation_scatter, attention_plot, score_curves
from ticircuits.viz.style import head_name, panels


def learning_figure(history: pd.DataFrame, pairs: pd.DataFrame, pca: pd.DataFrame) -> go.Figure:
    """Figures 2 and 3."""
    plots = {
        "Training loss": loss_curve(history),
        "Accuracy through training": accuracy_curves(history),
        "Output for each pair, times its true sign": pair_plot(pairs),
        "Final residual stream at the query": pca_plot(pca),
    }
    return panels(plots, letters="BCDE")


def figure4(
    attention: pd.DataFrame,
    head_history: pd.DataFrame,
    scores: pd.DataFrame,
    ablated: pd.DataFrame,
    kept: pd.DataFrame,
) -> go.Figure:
    """The induction circuit. `ablated` is from `ablate_each`, and `kept` from `keep_each`."""
    heads = [head_name(head) for head in scores.index if head not in kept.index]
    beside = ", ".join(heads) if len(heads) < 6 else f"{len(heads)} heads"
    plots = {
        f"Attention of {head_name(attention.index[0][:2])}": attention_plot(attention),
        "Induction through training": score_curves(head_history),
        "One head ablated": ablation_scatter(ablated, scores),
        f"One head kept beside {beside}": ablation_scatter(kept, scores),
    }
    return panels(plots, height=300)


def figure5(pairs: pd.DataFrame, head_history: pd.DataFrame, pca: pd.DataFrame) -> go.Figure:
    """Transitive inference after regression, with accuracy as an extra panel."""
    plots = {
        "Output for each pair, times its true sign": pair_plot(pairs),
        "Induction through training": score_curves(head_history),
        "Final residual stream at the query": pca_plot(pca),
        "Accuracy for each pair": pair_plot(pairs, "accuracy"),
    }
    return panels(plots, letters="BCDE")
