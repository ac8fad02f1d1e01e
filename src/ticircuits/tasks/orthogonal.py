"""Random orthonormal sets: for `orthogonal_items`, and for the sides of a box."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ticircuits.errors import InputError


def orthonormalised(
    vectors: Float[Tensor, "context count width"],
) -> Float[Tensor, "context count width"]:
    """By Gram-Schmidt. From Gaussian vectors, every orthonormal set is equally likely."""
    _, count, width = vectors.shape
    if count > width:
        raise InputError(
            f"{count} orthogonal vectors do not fit in {width} dimensions. Use a larger item_width."
        )
    found = vectors.clone()
    for index in range(count):
        vector, earlier = found[:, index : index + 1], found[:, :index]
        for _ in range(2):  # the second pass removes what rounding left of the first
            vector = F.normalize(vector - vector @ earlier.mT @ earlier, dim=2)
        found[:, index : index + 1] = vector
    return found
