"""Train small transformers on transitive inference, and find the circuits that they learn."""

from ticircuits.lazy import attach

# The public names are in __init__.pyi.
__getattr__, __dir__, __all__ = attach(__name__, __file__)
