"""The hooked model, and a fast forward pass over its parameters."""

from ticircuits.model.fast import fast_forward
from ticircuits.model.hook_points import has_hooks
from ticircuits.model.predict import choose_forward, hooked_forward, predict
from ticircuits.model.transformer import Transformer

__all__ = [
    "Transformer",
    "choose_forward",
    "fast_forward",
    "has_hooks",
    "hooked_forward",
    "predict",
]
