"""A model's answers to a batch, by the fastest route that gives its own outputs."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.model.fast import Logits, fast_forward
from ticircuits.model.precision import agree, require_full_precision
from ticircuits.model.shortcuts import SHARED_CONTEXT, allows
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, describing_batch, separate_tokens

Forward = Callable[[Transformer, AnyBatch], Logits]


def hooked_forward(model: Transformer, batch: AnyBatch) -> Logits:
    with describing_batch(batch, model.layout, shared=False):
        return model(separate_tokens(batch, model.layout))[:, -1].unflatten(0, batch.targets.shape)


def for_model(model: Transformer, batch: AnyBatch) -> AnyBatch:
    return batch.to(model.W_U.device, model.W_U.dtype)


@torch.no_grad()
def choose_forward(model: Transformer, batch: AnyBatch) -> Forward:
    """It holds until someone changes the model, or its hooks."""
    require_full_precision(model)

    def agrees() -> bool:
        sample = for_model(model, batch[:4].asking(slice(3)))
        return agree(fast_forward(model, sample), hooked_forward(model, sample))

    return fast_forward if allows(model, SHARED_CONTEXT, agrees) else hooked_forward


def predict(
    model: Transformer, batch: AnyBatch, forward: Forward | None = None
) -> Float[Tensor, "context query"]:
    """The signed number that the model says for each query."""
    forward, batch = forward or choose_forward(model, batch), for_model(model, batch)
    return batch.answers.output(forward(model, batch))
