"""Numbers that depend on an episode's content alone, and not on its order or its padding."""

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor


def scrambled(numbers: Int[Tensor, "*batch"]) -> Int[Tensor, "*batch"]:
    """As good as random, and the same on every device. The products wrap round."""
    for factor in (0x2545F4914F6CDD1D, 0x369DEA0F31A53F85):
        numbers = (numbers + 1) * factor
        numbers = numbers ^ (numbers >> 31)
    return numbers


def fingerprints(
    tokens: Shaped[Tensor, "batch pos *width"], real: Bool[Tensor, "#batch pos"]
) -> Int[Tensor, " batch"]:
    if tokens.is_floating_point():
        weights = scrambled(torch.arange(tokens.shape[2], device=tokens.device))
        tokens = (tokens.float().view(torch.int32) * weights).sum(dim=2)
    return (scrambled(tokens + scrambled(real.cumsum(dim=1))) * real).sum(dim=1)
