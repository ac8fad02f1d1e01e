"""Hooks to train with: `train(..., hooks=[clamp_to_previous_token(0, 0)])`."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.errors import InputError


def clamp_to_previous_token(layer: int, head: int) -> tuple[str, Callable[..., Tensor]]:
    """Make one head attend wholly to the token before, and the first token to itself."""

    def clamp(pattern: Float[Tensor, "batch head query key"], hook: Any) -> Tensor:
        if not 0 <= head < pattern.shape[1]:
            raise InputError(f"No head {head}: the model has heads 0 to {pattern.shape[1] - 1}.")
        positions = torch.arange(pattern.shape[2], device=pattern.device)
        clamped = pattern.clone()
        clamped[:, head] = ((positions[:, None] - 1).clamp(min=0) == positions).to(pattern.dtype)
        return clamped

    return f"blocks.{layer}.attn.hook_pattern", clamp
