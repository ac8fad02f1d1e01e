"""A model's answers to a batch, by the fastest route that gives its own outputs."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ticircuits.model.fast import Logits, fast_forward
from ticircuits.model.precision import agree, require_full_precision
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, separate_tokens

Forward = Callable[[Transformer, AnyBatch], Logits]
_CHECKED_CONTEXTS, _CHECKED_QUERIES = 6, 2


def has_hooks(model: nn.Module) -> bool:
    """TransformerLens hooks are PyTorch hooks, so this sees both kinds."""
    return any(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        for module in model.modules()
    )


def hooked_forward(model: Transformer, batch: AnyBatch) -> Logits:
    return model(separate_tokens(batch, model.layout))[:, -1].unflatten(0, batch.targets.shape)


def for_model(model: Transformer, batch: AnyBatch) -> AnyBatch:
    return batch.to(model.W_U.device, model.W_U.dtype)


@torch.no_grad()
def choose_forward(model: Transformer, batch: AnyBatch) -> Forward:
    """The fast pass, if it gives the model's own outputs on a sample of this batch.

    It knows nothing of hooks, nor of a bias, scale or module that someone has changed by hand.
    """
    require_full_precision(model)
    if has_hooks(model):
        return hooked_forward
    sample = for_model(model, batch[:_CHECKED_CONTEXTS].asking(slice(_CHECKED_QUERIES)))
    own = hooked_forward(model, sample)
    try:
        return fast_forward if agree(fast_forward(model, sample), own) else hooked_forward
    except (AttributeError, RuntimeError):  # a part was replaced by one of another kind or size
        return hooked_forward


def predict(
    model: Transformer, batch: AnyBatch, forward: Forward | None = None
) -> Float[Tensor, "context query"]:
    """The signed number that the model says for each query."""
    forward, batch = forward or choose_forward(model, batch), for_model(model, batch)
    return batch.answers.output(forward(model, batch))
