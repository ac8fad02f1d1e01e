"""What a sampler returns: labelled examples, with many queries on each context."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from ticircuits.tasks.answers import Answers


@dataclass(frozen=True)
class _Contexts:
    """Every field is a tensor whose first axis is the context.

    Attributes:
        offsets: The position of each context's first token, under `random_offset`.
        classes: For a model with classes, those that stand for the labels +1 and -1.
        numbers: Tell the contexts of an evaluation apart, however they are batched.
    """

    offsets: Int[Tensor, " context"] | None = field(default=None, kw_only=True)
    classes: Int[Tensor, "context 2"] | None = field(default=None, kw_only=True)
    numbers: Int[Tensor, " context"] | None = field(default=None, kw_only=True)

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in vars(self).items() if tensor is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors().items()})

    def __len__(self) -> int:
        return len(self.tensors()["targets"])

    def __getitem__(self, contexts: slice | Tensor) -> Self:
        return self.map(lambda tensor: tensor[contexts])

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Self:
        """`dtype` applies to the floats alone."""
        return self.map(lambda t: t.to(device, dtype if t.is_floating_point() else None))

    def as_classes(self, labels: Shaped[Tensor, "context n"]) -> Int[Tensor, "context n"]:
        """Labels of ±1 become the classes that stand for them. Others are classes already."""
        if self.classes is None:
            return labels
        return torch.where(labels > 0, self.classes[:, :1], self.classes[:, 1:])

    @property
    def answers(self) -> Answers:
        targets = self.tensors()["targets"]
        classes = None if self.classes is None else self.classes[:, None].expand(*targets.shape, 2)
        return Answers(targets.sign(), classes)


@dataclass(frozen=True)
class Batch(_Contexts):
    """Any examples and queries. Their width is that of two items.

    Labels and targets are floats, or in the regime `classification` the integers of classes.
    """

    examples: Float[Tensor, "context example width"]
    labels: Shaped[Tensor, "context example"]
    queries: Float[Tensor, "context query width"]
    targets: Shaped[Tensor, "context query"]

    def asking(self, which: slice) -> Self:
        return replace(self, queries=self.queries[:, which], targets=self.targets[:, which])


@dataclass(frozen=True)
class PairBatch(_Contexts):
    """Examples and queries that are pairs of a context's few items, given by number."""

    vectors: Float[Tensor, "context item width"]
    shown: Int[Tensor, "context example 2"]
    labels: Float[Tensor, "context example"]
    asked: Int[Tensor, "context query 2"]
    targets: Float[Tensor, "context query"]

    def asking(self, which: slice) -> Self:
        return replace(self, asked=self.asked[:, which], targets=self.targets[:, which])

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
