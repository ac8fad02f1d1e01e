"""A task together with the items to pose it on: the source of all hierarchy contexts."""

import math
from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor

from ticircuits.config import Config, Pair
from ticircuits.errors import InputError, require_choice
from ticircuits.items import Items
from ticircuits.tasks.batch import PairBatch

# Where the answer to a query can be found.
SOURCES = ("context", "weights", "agree", "conflict")


class World:
    """What a sampler is given: the settings, the task, and item vectors on the device.

    `fixed` is the hierarchy that `iwl` learns, and `pool` holds the items that contexts are
    drawn from: training items while training, held-out ones in evaluation.
    """

    def __init__(
        self,
        config: Config,
        items: Items,
        device: torch.device | str = "cpu",
        held_out: bool = False,
    ) -> None:
        self.config, self.task, self.device = config, config.task.build(), torch.device(device)
        n_items = self.task.n_items
        self.fixed = items.train[:n_items].to(device)
        self.pool = (items.held_out if held_out else items.train[n_items:]).to(device)
        if len(self.pool) < n_items + held_out:
            raise InputError(f"Too few items: this run's items cannot fill a task on {n_items}.")
        numbers = range(n_items)
        answers = [[self.task.answer((first, second)) for second in numbers] for first in numbers]
        self._answers = torch.tensor(answers, dtype=torch.float32, device=device)
        self.shown = self.pair_tensor(self.task.shown)
        self.implied = self.pair_tensor(self.task.implied)
        self.link = self.pair_tensor(self.task.special[:1] if self.task.special else [])

    def pair_tensor(self, pairs: Sequence[Pair]) -> Int[Tensor, "pair 2"]:
        return torch.tensor(pairs, dtype=torch.long, device=self.device).reshape(-1, 2)

    def answers(self, pairs: Int[Tensor, "*batch 2"]) -> Float[Tensor, "*batch"]:
        """+1 where the first item wins, -1 where it loses, 0 where the task does not say."""
        return self._answers[pairs[..., 0], pairs[..., 1]]

    def uniform(self, generator: Generator, *shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=self.device)

    def normal(self, generator: Generator, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=self.device)

    def draw_items(
        self, n_contexts: int, count: int, generator: Generator
    ) -> Float[Tensor, "context count width"]:
        """Different items within each context, dealt from shuffled copies of the pool."""
        hands = len(self.pool) // count
        decks = self.uniform(generator, math.ceil(n_contexts / hands), len(self.pool))
        dealt = decks.argsort(dim=1, stable=True)[:, : hands * count].reshape(-1, count)
        return self.pool[dealt[:n_contexts]]

    def add_noise(self, labels: Tensor, generator: Generator) -> Tensor:
        noise = self.config.task.label_noise
        if not noise:
            return labels
        return torch.where(self.uniform(generator, *labels.shape) < noise, -labels, labels)

    def _same_relation(self, pairs: Tensor, others: Tensor) -> Bool[Tensor, "..."]:
        return (pairs == others).all(dim=-1) | (pairs == others.flip(-1)).all(dim=-1)

    def _hold_out(self, shown: Tensor, pair: Int[Tensor, "context 1 2"], gen: Generator) -> Tensor:
        """Another relation is repeated in its place, so the query keeps its position."""
        hidden = self._same_relation(shown, pair)
        substitute = (self.uniform(gen, *hidden.shape) - hidden.float()).argmax(dim=1)
        return torch.where(hidden[..., None], self.shown[substitute][:, None], shown)

    def _context(
        self, asked: Int[Tensor, "context query 2"], generator: Generator
    ) -> Int[Tensor, "context example 2"]:
        settings, n_contexts = self.config.task, len(asked)
        shown = self.shown.expand(n_contexts, -1, -1)
        if settings.hold_out_query:
            shown = self._hold_out(shown, asked[:, :1], generator)
        if settings.both_orders:
            shown = torch.cat([shown, shown.flip(-1)], dim=1)
        else:
            reverse = self.uniform(generator, *shown.shape[:2], 1) < 0.5
            shown = torch.where(reverse, shown.flip(-1), shown)
        keys = self.uniform(generator, *shown.shape[:2])
        if settings.paradigm == "linked_lists":  # the two lists come first, then their link
            keys = keys + self._same_relation(shown, self.link)
        return shown.take_along_dim(keys.argsort(dim=1, stable=True)[..., None], dim=1)

    def pose(
        self,
        asked: Int[Tensor, "context query 2"],
        generator: Generator,
        source: str = "context",
        spare: bool = False,
    ) -> PairBatch:
        """Draw a context for each row of `asked`.

        With the source "context" it shows new items, and they are asked about. Otherwise the
        fixed items are asked about, and the context shows unrelated items ("weights"), or the
        fixed ones in their trained order ("agree") or its reverse ("conflict", where the target
        follows the context). `spare` appends an item that appears nowhere. With `hold_out_query`
        the relation held out is that of each context's first query.
        """
        require_choice("source", source, SOURCES)
        n_contexts, n_items = len(asked), self.task.n_items
        vectors = self.draw_items(n_contexts, n_items + spare, generator)
        shown = self._context(asked, generator)
        labels, targets = self.add_noise(self.answers(shown), generator), self.answers(asked)
        if self.config.task.hold_out_query:
            is_link = self._same_relation(asked[:, :, None], self.shown).any(dim=2)
            is_implied = self._same_relation(asked[:, :, None], self.implied).any(dim=2)
            targets = targets * (is_implied | ~is_link)
        fixed = self.fixed.expand(n_contexts, -1, -1)
        if source == "weights":
            vectors, shown = torch.cat([fixed, vectors], dim=1), shown + n_items
        elif source != "context":
            vectors = torch.cat([fixed, vectors[:, n_items:]], dim=1)
        if source == "conflict":
            labels, targets = -labels, -targets
        return PairBatch(vectors, shown, labels, asked, targets)
