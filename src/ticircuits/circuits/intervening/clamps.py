"""Hooks to train with: `train(..., hooks=[clamp_to_previous_token(0, 0)])`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.errors import InputError
from ticircuits.model.hook_points import Ours
from ticircuits.tasks import current_rows


@checked
def clamp_to_previous_token(layer: int, head: int) -> tuple[str, Callable[..., Tensor]]:
    """A hook that makes one head attend wholly to the token before, and the first to itself.

    Args:
        layer: The head's layer.
        head: Its number in that layer.

    Returns:
        A (name, function) pair, for the `hooks` of `train` and `load`.

    Examples:
        >>> hooks = [circuits.clamp_to_previous_token(0, 0)]
        >>> clamped = tic.train("icl", hooks=hooks, steps=2, records=1, progress=False)
        >>> clamped.head_history.previous_token[2, 0, 0].item()
        1.0
    """

    return f"blocks.{layer}.attn.hook_pattern", Ours(partial(_clamp, head))


def _clamp(head: int, pattern: Float[Tensor, "batch head query key"], hook: Any) -> Tensor:
    if not 0 <= head < pattern.shape[1]:
        raise InputError(f"No head {head}: the model has heads 0 to {pattern.shape[1] - 1}.")
    rows, keys = current_rows(pattern.transpose(1, 2)), torch.arange(pattern.shape[3])
    first = rows.real_tokens.int().argmax(dim=1, keepdim=True)
    before = torch.maximum(rows.positions - 1, first)
    clamped = pattern.clone()
    clamped[:, head] = (before[..., None] == keys).to(pattern)
    return clamped
