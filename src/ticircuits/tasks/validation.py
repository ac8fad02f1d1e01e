"""What the tensors of `Episodes` must be like."""

import torch
from torch import Tensor

from ticircuits.errors import InputError
from ticircuits.tasks.answers import NO_CLASS

WHOLE_NUMBERS = (torch.int32, torch.int64)


def check_tokens(tokens: Tensor, is_label: Tensor | None) -> None:
    are_vectors = tokens.ndim == 3 and tokens.is_floating_point()
    are_ids = tokens.ndim == 2 and tokens.dtype in WHOLE_NUMBERS
    if 0 in tokens.shape or not (are_vectors or are_ids):
        raise InputError(
            "tokens should be floats of shape (batch, pos, content) or integers of shape "
            f"(batch, pos), even for one episode; got {tokens.dtype}, {tuple(tokens.shape)}."
        )
    if not tokens.sum().isfinite() or (are_ids and tokens.min() < 0):
        raise InputError("tokens hold NaN, infinity or a negative id.")
    if is_label is not None and (is_label.shape, is_label.dtype) != (tokens.shape[1:2], torch.bool):
        raise InputError(f"is_label should be a boolean mask of shape ({tokens.shape[1]},).")


def check_answers(targets: Tensor, foils: Tensor | None, count: int) -> None:
    most_axes = 1 if foils is None else 2
    for name, given in (("targets", targets), ("foils", foils)):
        if given is not None and (given.shape[:1] != (count,) or given.ndim > most_axes):
            raise InputError(f"{name} should have shape ({count},), got {tuple(given.shape)}.")
    if not targets.isfinite().all():
        raise InputError("targets hold NaN or infinity. Mark an unknown answer with 0.")
    if foils is None:
        return
    right, wrong = targets.reshape(count, -1).cpu(), foils.reshape(count, -1).cpu()
    are_classes = all(
        each.dtype in WHOLE_NUMBERS and each.min() >= NO_CLASS and each.amax(dim=1).min() >= 0
        for each in (right, wrong)
    )
    if not are_classes or ((right[:, :, None] == wrong[:, None]) & (wrong[:, None] >= 0)).any():
        raise InputError(
            "With foils, targets and foils are classes: integers from 0 that are never equal."
        )


def check_padding(tokens: Tensor, mask: Tensor | None) -> None:
    if mask is None:
        return
    if tokens.is_floating_point():
        raise InputError("attention_mask is for integer tokens. Vectors have no padding.")
    if mask.shape != tokens.shape or not mask.any(dim=1).all():
        raise InputError(
            f"attention_mask should have shape {tuple(tokens.shape)}, with a token in every row."
        )
