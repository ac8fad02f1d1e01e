"""Hooks that are part of a model: on in its training, and ever after."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from transformer_lens.hook_points import HookPoint, LensHandle

from ticircuits.errors import InputError, require_choice
from ticircuits.model.hook_points import HookFunction
from ticircuits.model.transformer import Transformer

Hook = tuple[str, HookFunction]


def _call(hook: Callable[..., Any], point: HookPoint, _: Any, activation: Tensor) -> Any:
    return hook(activation, hook=point)


def attach(model: Transformer, hooks: Sequence[Hook]) -> None:
    """As `add_perma_hook`, whose closures would keep the model from being pickled."""
    for name, hook in hooks:
        require_choice("hook", name, model.hook_dict)
        point = model.hook_dict[name]
        try:
            model.check_hooks_to_add(point, name, hook)
        except AssertionError as error:  # how TransformerLens refuses hooks that are switched off
            raise InputError(str(error)) from None
        handle = point.register_forward_hook(partial(_call, hook))
        point.fwd_hooks.append(LensHandle(handle, is_permanent=True, user_hook=hook))
