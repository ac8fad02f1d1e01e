"""Analyses of a model on episodes. Each returns a labelled table that `viz.plot` can draw."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
