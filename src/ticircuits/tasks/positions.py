"""Naming tokens. A position counts within each prompt, whatever its padding."""

from collections.abc import Mapping

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.errors import InputError
from ticircuits.tasks.validation import WHOLE_NUMBERS

Mask = Bool[Tensor, "batch pos"]
Where = Mask | Int[Tensor, " batch"] | int


def at_position(real: Mask, position: int | Int[Tensor, "batch 1"]) -> Mask:
    """From each prompt's first real token, or if negative from its end. A short one has none."""
    from_start = real.cumsum(dim=1) - 1
    from_end = from_start - real.sum(dim=1, keepdim=True)
    return real & ((from_start == position) | (from_end == position))


def _as_mask(name: str, where: Where, real: Mask) -> Mask:
    given, shape = torch.as_tensor(where, device=real.device), real.shape
    if given.dtype == torch.bool and given.shape in (shape, shape[1:]):
        mask = given.expand(shape)
    elif given.dtype in WHOLE_NUMBERS and given.shape in ((), shape[:1]):
        mask = at_position(real, given.reshape(-1, 1))
        if given.ndim:  # an index into the tokens as they are padded, unless it is negative
            is_index = torch.arange(shape[1], device=real.device) == given[:, None]
            mask = torch.where(given[:, None] < 0, mask, is_index)
        if not mask.any(dim=1).all():
            raise InputError(f"The role '{name}' is at a position that a prompt does not reach.")
    else:
        raise InputError(
            f"The role '{name}' should be a boolean mask of shape {tuple(shape)}, an index for "
            f"each episode, or one position; got {given.dtype} of shape {tuple(given.shape)}."
        )
    if (mask & ~real).any():
        raise InputError(f"'{name}' points at padding. A mask or an index counts padding too.")
    return mask


def query_positions(where: Where, real: Mask) -> Int[Tensor, " batch"]:
    query = _as_mask("answer_at", where, real)
    if (query.sum(dim=1) != 1).any():
        raise InputError("answer_at should give one position for each episode.")
    return query.int().argmax(dim=1)


def role_masks(
    roles: Mapping[str, Where], real: Mask, queries: Int[Tensor, " batch"]
) -> dict[str, Mask]:
    """Without "query" and "other", which follow from the rest, and may be given only as they do."""
    masks = {name: _as_mask(name, where, real) for name, where in roles.items()}
    query = torch.arange(real.shape[1], device=real.device) == queries[:, None]
    if not torch.equal(masks.pop("query", query), query):
        raise InputError("The role 'query' is where the model answers. Set it with answer_at.")
    other = masks.pop("other", None)
    left = real & ~torch.stack([query, *masks.values()]).any(dim=0)
    if other is not None and not torch.equal(other, left):
        raise InputError("The role 'other' is the tokens that are left. Choose another name.")
    return masks
