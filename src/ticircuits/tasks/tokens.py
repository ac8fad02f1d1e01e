"""A batch as tokens, in the form that a `Layout` gives them."""

from functools import cache

import torch
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.config.layout import Layout, class_vectors
from ticircuits.tasks.batch import AnyBatch


@cache
@torch.inference_mode(False)  # a cached tensor must also serve later calls that take gradients
def _class_table(n_classes: int, width: int, device: torch.device) -> Float[Tensor, "class width"]:
    return torch.tensor(class_vectors(n_classes, width), device=device)


def shared_content(batch: AnyBatch, layout: Layout) -> Float[Tensor, "context row content"]:
    """The content of each context's tokens, followed by that of all its queries."""
    labels = batch.labels[..., None]
    if layout.n_classes:
        table = _class_table(layout.n_classes, layout.d_content, labels.device)
        labels = table[batch.as_classes(batch.labels)]
    return layout.arrange(batch.examples, labels, batch.queries)


def shared_positions(batch: AnyBatch, layout: Layout) -> Int[Tensor, "#context row"]:
    """Every query takes the position that follows its context."""
    n_context = layout.n_tokens(batch.labels.shape[1]) - 1
    rows = torch.arange(n_context + batch.targets.shape[1], device=batch.labels.device)
    positions = rows.clamp(max=n_context)[None]
    return positions if batch.offsets is None else positions + batch.offsets[:, None]


def separate_tokens(batch: AnyBatch, layout: Layout) -> Float[Tensor, "batch pos d_token"]:
    """One sequence for each query, as the hooked model reads them."""
    n_queries, rows = batch.targets.shape[1], shared_content(batch, layout)
    if layout.random_offset:
        one_hot = layout.one_hot(shared_positions(batch, layout)).expand(len(batch), -1, -1)
        rows = torch.cat([one_hot.to(rows.dtype), rows], dim=2)
    context = repeat(rows[:, :-n_queries], "c pos d -> (c q) pos d", q=n_queries)
    return torch.cat([context, rearrange(rows[:, -n_queries:], "c q d -> (c q) 1 d")], dim=1)
