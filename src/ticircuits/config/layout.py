"""Where each example, label and query sits among the tokens, and within a token.

Settings are checked against these sizes before torch has loaded, so tensors are handled here
through their own methods alone.
"""

from __future__ import annotations

import math
import random
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import TYPE_CHECKING

from ticircuits.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Int
    from torch import Tensor


@cache
def class_vectors(n_classes: int, width: int) -> tuple[tuple[float, ...], ...]:
    """A random unit vector for each class, the same in every run.

    Python keeps this stream the same in all its versions, so run folders need not store them.
    """
    stream, normal = random.Random(0), NormalDist()
    rows = [[normal.inv_cdf(stream.random()) for _ in range(width)] for _ in range(n_classes)]
    return tuple(tuple(value / math.hypot(*row) for value in row) for row in rows)


@dataclass(frozen=True)
class Layout:
    """A sequence is its examples, then a query. The model sees each token as [position | content].

    An example is two tokens, a pair of items and then its label, or one if they are `joined`.
    A label is one number, or with `n_classes` a vector over the whole content.
    """

    item_width: int
    n_positions: int
    joined: bool = False
    n_classes: int | None = None
    random_offset: bool = False
    position_scale: float = 1.0
    label_scale: float = 1.0
    item_length: float = 1.0
    orthogonal_items: bool = False
    n_hierarchies: int = 1  # that a model can hold in its weights

    @property
    def tokens_an_example(self) -> int:
        return 1 if self.joined else 2

    def n_tokens(self, n_examples: int) -> int:
        return n_examples * self.tokens_an_example + 1

    @property
    def d_pair(self) -> int:
        return 2 * self.item_width

    @property
    def d_content(self) -> int:
        return self.d_pair + 1 if self.joined else self.d_pair

    @property
    def d_model(self) -> int:
        return self.n_positions + self.d_content

    @property
    def d_token(self) -> int:
        """A token that may start at any offset has to carry its own one-hot position."""
        return self.d_model if self.random_offset else self.d_content

    @property
    def d_output(self) -> int:
        return self.n_classes or 1

    @property
    def label_start(self) -> int:
        """Within the content. A label with a token of its own reuses the items' coordinates."""
        return self.d_pair if self.joined else 0

    @property
    def blocks(self) -> dict[str, slice]:
        """The coordinates of the residual stream, by what the embedding writes there."""
        start, label = self.n_positions, self.n_positions + self.label_start
        blocks = {
            "position": slice(0, start),
            "first_item": slice(start, start + self.item_width),
            "second_item": slice(start + self.item_width, start + self.d_pair),
            "label": slice(label, label + (self.d_content if self.n_classes else 1)),
        }
        return {name: block for name, block in blocks.items() if block.stop > block.start}

    def require_room(self, n_examples: int) -> None:
        """Joined tokens can do without positions, since no label has to find its pair."""
        n_tokens = self.n_tokens(n_examples)
        if n_tokens > self.n_positions and (self.n_positions or not self.joined):
            raise InputError(
                f"This task needs {n_tokens} tokens, but the model has {self.n_positions} "
                f"positions. Use fewer items, or train with n_positions={n_tokens} or more."
            )

    def n_offsets(self, n_examples: int) -> int:
        return self.n_positions - self.n_tokens(n_examples) + 1

    def slots(self, n_examples: int) -> dict[str, slice]:
        """The tokens that hold the examples' pairs, and those that hold their labels."""
        step = self.tokens_an_example
        end = n_examples * step
        return {"pair": slice(0, end, step), "label": slice(step - 1, end, step)}

    def arrange(
        self,
        examples: Float[Tensor, "context example width"],
        labels: Float[Tensor, "context example label"],
        queries: Float[Tensor, "context query width"],
    ) -> Float[Tensor, "context row content"]:
        """The content of each context's tokens, followed by that of all its queries."""
        n_contexts, n_examples, width = examples.shape
        n_context = self.n_tokens(n_examples) - 1
        label_end = self.label_start + labels.shape[2]
        rows = examples.new_zeros(n_contexts, n_context + queries.shape[1], self.d_content)
        slots = self.slots(n_examples)
        rows[:, slots["pair"], :width] = examples
        rows[:, slots["label"], self.label_start : label_end] = labels * self.label_scale
        rows[:, n_context:, :width] = queries
        return rows

    def one_hot(self, positions: Int[Tensor, "*batch"]) -> Int[Tensor, "*batch n_positions"]:
        empty = positions.new_zeros(*positions.shape, self.n_positions)
        return empty.scatter_(-1, positions[..., None], 1) if self.n_positions else empty

    def mask(
        self, chosen: Bool[Tensor, "batch example"], parts: tuple[str, ...] = ("pair", "label")
    ) -> Bool[Tensor, "batch pos"]:
        """The tokens that hold those parts of the chosen examples."""
        n_batch, n_examples = chosen.shape
        mask = chosen.new_zeros(n_batch, self.n_tokens(n_examples))
        for part in parts:
            mask[:, self.slots(n_examples)[part]] = chosen
        return mask

    @property
    def separate_parts(self) -> tuple[str, ...]:
        """The parts of an example that have a token to themselves, and so a role."""
        return ("label",) if self.joined else ("pair", "label")
