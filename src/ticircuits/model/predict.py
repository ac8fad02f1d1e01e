"""A model's answers to a batch, by the fastest route that gives its own outputs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ticircuits.model.fast import Logits, fast_forward
from ticircuits.model.precision import agree, require_full_precision
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, describing_batch, separate_tokens

Forward = Callable[[Transformer, AnyBatch], Logits]
_CHECKED_CONTEXTS, _CHECKED_QUERIES = 4, 3


def has_hooks(model: nn.Module) -> bool:
    """TransformerLens hooks are PyTorch hooks, so this sees both kinds."""
    return any(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        for module in model.modules()
    )


def hooked_forward(model: Transformer, batch: AnyBatch) -> Logits:
    with describing_batch(batch, model.layout, shared=False):
        return model(separate_tokens(batch, model.layout))[:, -1].unflatten(0, batch.targets.shape)


def for_model(model: Transformer, batch: AnyBatch) -> AnyBatch:
    return batch.to(model.W_U.device, model.W_U.dtype)


def _fast_with_every_hook(model: Transformer, sample: AnyBatch) -> Logits | None:
    """None unless each hook fires and edits. One that only watches is owed whole sequences."""
    if any(module._forward_pre_hooks or module._backward_hooks for module in model.modules()):
        return None
    edited: dict[nn.Module, bool] = {}
    last: list[Tensor] = []

    def before(_: nn.Module, __: Any, activation: Tensor) -> None:
        last[:] = [activation.clone()]

    def after(point: nn.Module, _: Any, activation: Tensor) -> None:
        edited[point] = not torch.equal(activation, last[0])

    with ExitStack() as handles:
        for point in model.modules():
            if any(not hasattr(hook, "only_checks") for hook in point._forward_hooks.values()):
                edited[point] = False
                handles.enter_context(point.register_forward_hook(before, prepend=True))
                handles.enter_context(point.register_forward_hook(after))
        try:
            logits = fast_forward(model, sample)
        except Exception:  # the model's own pass ran, so a part or a hook needs its layout
            return None
    return logits if all(edited.values()) else None


@torch.no_grad()
def choose_forward(model: Transformer, batch: AnyBatch) -> Forward:
    """The fast pass, if it gives the model's own outputs on a sample of this batch.

    It knows nothing of a bias, scale or module that someone has changed by hand, nor whether a
    hook depends on where the query sits.
    """
    require_full_precision(model)
    sample = for_model(model, batch[:_CHECKED_CONTEXTS].asking(slice(_CHECKED_QUERIES)))
    own, fast = hooked_forward(model, sample), _fast_with_every_hook(model, sample)
    return fast_forward if fast is not None and agree(fast, own) else hooked_forward


def predict(
    model: Transformer, batch: AnyBatch, forward: Forward | None = None
) -> Float[Tensor, "context query"]:
    """The signed number that the model says for each query."""
    forward, batch = forward or choose_forward(model, batch), for_model(model, batch)
    return batch.answers.output(forward(model, batch))
