"""plotly figures, circuitsvis views and pages. They draw tables, and never run a model."""

from ticircuits.viz.behaviour import pair_plot
from ticircuits.viz.dispatch import plot
from ticircuits.viz.export import save
from ticircuits.viz.figures import figure4, figure4_panels, figure5, figure5_panels, learning_figure
from ticircuits.viz.grid import panels
from ticircuits.viz.pages import AttentionView, attention_view
from ticircuits.viz.style import set_style
from ticircuits.viz.sweeps import cell_pairs, figure6, grid_figure, group_plot

__all__ = [
    "AttentionView",
    "attention_view",
    "cell_pairs",
    "figure4",
    "figure4_panels",
    "figure5",
    "figure5_panels",
    "figure6",
    "grid_figure",
    "group_plot",
    "learning_figure",
    "pair_plot",
    "panels",
    "plot",
    "save",
    "set_style",
]
