"""What the arithmetic must be like for a number to be trusted."""

import torch
from torch import Tensor, nn

from ticircuits.errors import InputError, NotFiniteError


def agree(first: Tensor, second: Tensor, tolerance: float = 1e-4) -> bool:
    """Equal but for rounding, which is relative to the largest value. NaN agrees with nothing."""
    if first.shape != second.shape:
        return False
    return bool((first - second).abs().max() <= tolerance * second.abs().max() + 1e-7)


def require_full_precision(model: nn.Module) -> None:
    """Effects are small differences of outputs, which 16-bit floats round away."""
    weights = dict(model.named_parameters())
    first = next(iter(weights.values()))
    if first.dtype not in (torch.float32, torch.float64):
        raise InputError(
            f"This model is in {first.dtype}, which is too coarse to measure effects in. "
            "Use model.to(torch.float32)."
        )
    if torch.is_autocast_enabled(first.device.type):
        raise InputError("autocast is too coarse to measure effects in. Call this outside it.")
    # TransformerLens turns NaN attention into zeros, so the outputs need not show it.
    sums = torch.stack([weight.detach().sum() for weight in weights.values()])
    if not sums.isfinite().all():
        name = list(weights)[int(sums.isfinite().int().argmin())]
        raise NotFiniteError(f"This model's {name} holds NaN or infinity.")


def require_gradients(work: str) -> None:
    if torch.is_inference_mode_enabled():
        raise InputError(f"{work} needs gradients, so it cannot run in torch.inference_mode().")
