"""What a sampler returns: labelled examples, with many queries on each context."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.config import ModelSettings


@dataclass(frozen=True)
class _Contexts:
    """Every field is a tensor whose first axis is the context."""

    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return type(self)(*map(change, self.tensors()))

    def __len__(self) -> int:
        return len(self.tensors()[0])

    def __getitem__(self, contexts: slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[contexts])

    def to(self, device: torch.device | str) -> Self:
        return self.map(lambda tensor: tensor.to(device))


@dataclass(frozen=True)
class Batch(_Contexts):
    """Any examples and queries. Their width is that of two items."""

    examples: Float[Tensor, "context example width"]
    labels: Float[Tensor, "context example"]
    queries: Float[Tensor, "context query width"]
    targets: Float[Tensor, "context query"]


@dataclass(frozen=True)
class PairBatch(_Contexts):
    """Examples and queries that are pairs of a context's few items, given by number."""

    vectors: Float[Tensor, "context item width"]
    shown: Int[Tensor, "context example 2"]
    labels: Float[Tensor, "context example"]
    asked: Int[Tensor, "context query 2"]
    targets: Float[Tensor, "context query"]

    def _join(self, pairs: Int[Tensor, "context pair 2"]) -> Float[Tensor, "context pair width"]:
        first_item = torch.arange(len(self), device=pairs.device) * self.vectors.shape[1]
        rows = (pairs + first_item[:, None, None]).flatten()
        return self.vectors.flatten(0, 1).index_select(0, rows).reshape(*pairs.shape[:2], -1)

    @property
    def examples(self) -> Float[Tensor, "context example width"]:
        return self._join(self.shown)

    @property
    def queries(self) -> Float[Tensor, "context query width"]:
        return self._join(self.asked)


AnyBatch = Batch | PairBatch


def shared_tokens(batch: AnyBatch, layout: ModelSettings) -> Float[Tensor, "context row content"]:
    """The tokens of each context, followed by all of its queries."""
    examples, queries = batch.examples, batch.queries
    labels = batch.labels[..., None] * layout.label_scale
    if layout.layout == "joined":
        return torch.cat([torch.cat([examples, labels], dim=2), F.pad(queries, (0, 1))], dim=1)
    labels = F.pad(labels, (0, examples.shape[2] - 1))
    context = rearrange([examples, labels], "kind c example d -> c (example kind) d")
    return torch.cat([context, queries], dim=1)


def separate_tokens(batch: AnyBatch, layout: ModelSettings) -> Float[Tensor, "batch pos content"]:
    """One sequence for each query, as the hooked model reads them."""
    n_queries = batch.targets.shape[1]
    rows = shared_tokens(batch, layout)
    context = repeat(rows[:, :-n_queries], "c pos d -> (c q) pos d", q=n_queries)
    return torch.cat([context, rearrange(rows[:, -n_queries:], "c q d -> (c q) 1 d")], dim=1)
