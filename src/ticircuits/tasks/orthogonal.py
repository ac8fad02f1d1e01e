"""Orthogonal items: a new random set in each context, in place of those of the pool."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Generator, Tensor

from ticircuits.errors import InputError


def orthonormal_items(
    n_contexts: int, count: int, width: int, generator: Generator
) -> Float[Tensor, "context count width"]:
    """Gram-Schmidt on Gaussian vectors, which makes every orthonormal set equally likely."""
    if count > width:
        raise InputError(
            f"With orthogonal_items, {count} items need an item_width of {count} or more, and "
            f"it is {width}."
        )
    items = torch.randn(n_contexts, count, width, generator=generator, device=generator.device)
    for index in range(count):
        item, earlier = items[:, index : index + 1], items[:, :index]
        for _ in range(2):  # the second pass removes what rounding left of the first
            item = F.normalize(item - item @ earlier.mT @ earlier, dim=2)
        items[:, index : index + 1] = item
    return items
