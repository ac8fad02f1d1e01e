"""Hooks that are part of a model: on in its training, and ever after."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ticircuits.errors import InputError, require_choice
from ticircuits.model.precision import agree
from ticircuits.model.transformer import Transformer

Hook = tuple[str, Callable[..., Any]]


def attach(model: Transformer, hooks: Sequence[Hook]) -> None:
    for name, hook in hooks:
        require_choice("hook", name, model.hook_dict)
        try:
            model.add_perma_hook(name, hook)
        except AssertionError as error:  # how TransformerLens refuses hooks that are switched off
            raise InputError(str(error)) from None


@torch.no_grad()
def repeatable_outputs(model: Transformer, tokens: Tensor) -> Tensor | None:
    """What tells a model with its hooks from any other. None if a hook is random, like dropout."""
    first, second = (model(tokens.to(model.W_U))[:, -1].float().cpu() for _ in range(2))
    return first if agree(first, second) else None
