"""Hooks to train with: `train(..., hooks=[clamp_to_previous_token(0, 0)])`."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.errors import InputError
from ticircuits.tasks import current_rows


def clamp_to_previous_token(layer: int, head: int) -> tuple[str, Callable[..., Tensor]]:
    """A hook that makes one head attend wholly to the token before, and the first to itself.

    Args:
        layer, head: Which head.

    Returns:
        A (name, function) pair, for the `hooks` of `train` and `load`.

    Examples:
        >>> hooks = [circuits.clamp_to_previous_token(0, 0)]
        >>> clamped = tic.train("icl", hooks=hooks, steps=2, records=1, progress=False)
        >>> clamped.head_history.previous_token[2, 0, 0].item()
        1.0
    """

    def clamp(pattern: Float[Tensor, "batch head query key"], hook: Any) -> Tensor:
        if not 0 <= head < pattern.shape[1]:
            raise InputError(f"No head {head}: the model has heads 0 to {pattern.shape[1] - 1}.")
        before = (current_rows(pattern.transpose(1, 2)).positions - 1).clamp(min=0)
        clamped = pattern.clone()
        clamped[:, head] = (before[:, None] == torch.arange(pattern.shape[3])).to(pattern)
        return clamped

    return f"blocks.{layer}.attn.hook_pattern", clamp
