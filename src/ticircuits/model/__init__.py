"""The hooked model, and a fast forward pass over its parameters."""

import transformer_lens

if not hasattr(transformer_lens, "HookedTransformer"):
    raise ImportError(
        "ticircuits needs HookedTransformer, which TransformerLens 4 removed. "
        'Run: pip install "transformer-lens>=3.9,<4"'
    )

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
