"""People's and animals' trials, in the same tables as a model's answers, and beside them."""

from ticircuits.lazy import attach

# Reading trials needs no torch, which `compare` takes seconds to import.
__getattr__, __dir__, __all__ = attach(__name__, __file__)
