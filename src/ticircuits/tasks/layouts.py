"""Ways to write a context as tokens: what episodes ask of any, a run's, and a user's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Protocol

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from ticircuits.config import Layout
from ticircuits.errors import InputError
from ticircuits.tasks.batch import PairBatch
from ticircuits.tasks.positions import Mask
from ticircuits.tasks.tokens import separate_tokens
from ticircuits.tasks.validation import check_tokens

Chosen = Bool[Tensor, "batch example"]
# The tokens, and any classes that stand for "the first item wins" and for "it loses".
Encoded = tuple[Shaped[Tensor, "batch pos *width"], Int[Tensor, "batch 2"] | None]
Encode = Callable[[Tensor, Tensor, Tensor], Tensor]


class AnyLayout(Protocol):
    @property
    def tokenizer(self) -> Any: ...

    @property
    def separate_parts(self) -> tuple[str, ...]:
        """Those of "pair" and "label" that have tokens to themselves."""

    def n_tokens(self, n_examples: int) -> int: ...

    def encode(self, batch: PairBatch) -> Encoded:
        """Of contexts with one query each."""

    def mask(self, chosen: Chosen, parts: tuple[str, ...] = ...) -> Mask:
        """The tokens that hold those parts of the chosen examples."""

    def query_items(self, n_examples: int) -> Bool[Tensor, " pos"] | None:
        """The tokens before the last that hold the query's items, if there are any."""

    def token_names(self, examples: list[tuple[str, str]], query: str) -> list[str]:
        """From the names of each example's pair and label, and that of the query's pair."""


class VectorLayout(Layout):
    """A run's."""

    tokenizer = None

    def encode(self, batch: PairBatch) -> Encoded:
        return separate_tokens(batch, self), batch.classes

    def query_items(self, n_examples: int) -> None:
        return None

    def token_names(self, examples: list[tuple[str, str]], query: str) -> list[str]:
        names = map(" ".join, examples) if self.joined else chain(*examples)
        return [*names, f"{query}?"]


@dataclass(frozen=True, eq=False)
class OwnLayout:
    """The arguments of `learner`, which documents them."""

    write: Encode
    parts: tuple[str, ...]
    answers: tuple[int, int] | None
    prefix: int
    dtype: torch.dtype  # of the items as they were given
    tokenizer = None

    @property
    def separate_parts(self) -> tuple[str, ...]:
        return ("pair", "label") if "pair" in self.parts else ("label",)

    @property
    def _query_parts(self) -> tuple[str, ...]:
        return self.parts[: self.parts.index("label")] or ("label",)

    def n_tokens(self, n_examples: int) -> int:
        return self.prefix + n_examples * len(self.parts) + len(self._query_parts)

    def encode(self, batch: PairBatch) -> Encoded:
        given = [
            each.to(self.dtype) for each in (batch.examples, batch.labels, batch.queries[:, 0])
        ]
        tokens = torch.as_tensor(self.write(*(each.clone() for each in given))).detach().cpu()
        check_tokens(tokens, None)
        wanted = len(batch), self.n_tokens(batch.labels.shape[1])
        if tokens.shape[:2] != wanted:
            raise InputError(
                f"encode gave {tuple(tokens.shape[:2])} episodes and tokens, where {wanted} follow "
                f"from prefix={self.prefix} and parts={self.parts}: the prefix, each example's "
                "tokens, and then the query's up to its label."
            )
        backwards = torch.as_tensor(self.write(*(each.flip(0) for each in given))).cpu()
        if not torch.allclose(backwards.flip(0), tokens, atol=1e-6):
            raise InputError(
                "encode is random, or goes by an episode's place in the batch, so a counterfactual "
                "would change more than was asked. Fix its offsets and classes."
            )
        return tokens, self.answers and torch.tensor([self.answers] * len(batch))

    def mask(self, chosen: Chosen, parts: tuple[str, ...] = ("pair", "label")) -> Mask:
        is_wanted = torch.tensor([part in parts for part in self.parts])
        context = (chosen[:, :, None] & is_wanted).flatten(1)
        return torch.nn.functional.pad(context, (self.prefix, len(self._query_parts)))

    def query_items(self, n_examples: int) -> Bool[Tensor, " pos"] | None:
        is_item = [part == "pair" for part in self._query_parts[:-1]]
        before = [False] * (self.prefix + n_examples * len(self.parts))
        return torch.tensor([*before, *is_item, False]) if any(is_item) else None

    def token_names(self, examples: list[tuple[str, str]], query: str) -> list[str]:
        def of_parts(pair: str, label: str, parts: tuple[str, ...]) -> list[str]:
            names = {"pair": pair, "label": label if "pair" in parts else f"{pair} {label}".strip()}
            return [names.get(part, "·") for part in parts]

        context = chain(*(of_parts(*example, self.parts) for example in examples))
        *before, last = of_parts(query, "", self._query_parts)
        return [*"·" * self.prefix, *context, *before, f"{last.strip('·')}?"]

    def require_parts(self, batch: PairBatch) -> None:
        """Roles are read from `parts`, so refuse any that a change of input proves wrong."""
        tokens, every = self.encode(batch)[0], torch.ones_like(batch.labels, dtype=torch.bool)
        probes = {
            "label": (replace(batch, labels=-batch.labels), ("label",)),
            "pair": (replace(batch, shown=batch.shown.flip(2)), ("pair", "label")),
        }
        for part, (other, allowed) in probes.items():
            moved = (self.encode(other)[0] != tokens).reshape(*tokens.shape[:2], -1).any(dim=2)
            if len(wrong := (moved & ~self.mask(every, allowed)).nonzero()):
                raise InputError(
                    f"Token {wrong[0, 1]} changes with the {part}s, but it holds none by "
                    f"prefix={self.prefix} and parts={self.parts}."
                )
