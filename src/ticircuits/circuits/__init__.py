"""Analyses of a model on episodes. Each returns a labelled table that `viz.plot` can draw."""

from ticircuits.lazy import attach

__getattr__, __dir__, __all__ = attach(__name__, __file__)
