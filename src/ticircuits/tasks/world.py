"""A task together with the items to pose it on: the source of all hierarchy contexts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor

from ticircuits.config import Config, Layout, Pair, TaskSettings
from ticircuits.errors import InputError, require_choice
from ticircuits.items import Items
from ticircuits.tasks.batch import Batch, PairBatch
from ticircuits.tasks.orthogonal import orthonormalised

# Where the answer to a query can be found.
SOURCES = ("context", "weights", "agree", "conflict")
B = TypeVar("B", Batch, PairBatch, Batch | PairBatch)


def _same_relation(pairs: Tensor, others: Tensor) -> Bool[Tensor, "..."]:
    return (pairs == others).all(dim=-1) | (pairs == others.flip(-1)).all(dim=-1)


class World:
    """A task, with item vectors on a device to pose it on.

    `fixed` is the hierarchy that `iwl` learns: the first, if `n_hierarchies` is set.
    `pool` holds the items that new contexts are drawn from: training items while training,
    held-out ones in evaluation. An irrelevant context shows the task `filler`, so that it keeps its
    length whatever is asked. With a `layout`, contexts also get the offsets and classes that it
    needs.
    """

    def __init__(
        self,
        settings: TaskSettings,
        items: Items,
        layout: Layout | None = None,
        device: torch.device | str = "cpu",
        held_out: bool = True,
        filler: TaskSettings | None = None,
    ) -> None:
        self.settings, self.task = settings, settings.build()
        self.layout, self.device = layout, torch.device(device)
        n_items = self.task.n_items
        n_hierarchies = layout.n_hierarchies if layout else 1
        n_fixed = n_hierarchies * n_items
        self._fixed_items, self._n_hierarchies = items.train[:n_fixed].to(device), n_hierarchies
        self.fixed = self._fixed_items[::n_hierarchies]
        self.pool = (items.held_out if held_out else items.train[n_fixed:]).to(device)
        if len(self.pool) < n_items:
            beside = f" beside n_hierarchies={n_hierarchies}" if n_hierarchies > 1 else ""
            raise InputError(
                f"Too few items: this run's items cannot fill a task on {n_items}{beside}."
            )
        numbers = range(n_items)
        answers = [[self.task.answer((first, second)) for second in numbers] for first in numbers]
        self._answers = torch.tensor(answers, dtype=torch.float32, device=device)
        self.shown = self.pair_tensor(self.task.shown)
        self.implied = self.pair_tensor(self.task.implied)
        self.far = self.pair_tensor(self.task.far)
        self.link = self.pair_tensor(self.task.special[:1] if self.task.special else [])
        self._filler = self
        if filler is not None and filler != settings:
            self._filler = World(filler, items, layout, device, held_out)

    def pair_tensor(self, pairs: Sequence[Pair]) -> Int[Tensor, "pair 2"]:
        return torch.tensor(pairs, dtype=torch.long, device=self.device).reshape(-1, 2)

    def answers(self, pairs: Int[Tensor, "*batch 2"]) -> Float[Tensor, "*batch"]:
        """+1 where the first item wins, -1 where it loses, 0 where the task does not say.

        Args:
            pairs: Of items, by number.
        """
        return self._answers[pairs[..., 0], pairs[..., 1]]

    def n_examples(self, source: str) -> int:
        return (self._filler if source == "weights" else self).settings.n_examples

    def uniform(self, generator: Generator, *shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=self.device)

    def normal(self, generator: Generator, *shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=self.device)

    def integers(self, generator: Generator, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=generator, device=self.device)

    def draw_items(
        self, n_contexts: int, count: int, generator: Generator
    ) -> Float[Tensor, "context count width"]:
        """Different items within each context, dealt from shuffled copies of the pool.

        Args:
            n_contexts: How many contexts.
            count: The items in each.
            generator: The source of all randomness.
        """
        if self.layout and self.layout.orthogonal_items:
            unit = orthonormalised(self.normal(generator, n_contexts, count, self.pool.shape[1]))
            return unit * self.layout.item_length
        hands = len(self.pool) // count
        if not hands:
            raise InputError(f"Too few items: {count} were asked of a pool of {len(self.pool)}.")
        decks = self.uniform(generator, math.ceil(n_contexts / hands), len(self.pool))
        dealt = decks.argsort(dim=1, stable=True)[:, : hands * count].reshape(-1, count)
        return self.pool[dealt[:n_contexts]]

    def _items_to_show(self, n_contexts: int, spare: bool, generator: Generator) -> Tensor:
        """Where the pool has no item to spare, a random vector of the same length stands in."""
        n_items = self.task.n_items
        if not spare or len(self.pool) > n_items:
            return self.draw_items(n_contexts, n_items + spare, generator)
        vectors = self.draw_items(n_contexts, n_items, generator)
        stranger = F.normalize(self.normal(generator, n_contexts, 1, vectors.shape[2]), dim=2)
        return torch.cat([vectors, stranger * vectors[:, :1].norm(dim=2, keepdim=True)], dim=1)

    def _draw_fixed(self, n_contexts: int, generator: Generator) -> Tensor:
        if self._n_hierarchies == 1:
            return self.fixed.expand(n_contexts, -1, -1)
        by_rank = self._fixed_items.unflatten(0, (-1, self._n_hierarchies))
        chosen = self.integers(generator, self._n_hierarchies, n_contexts)
        return by_rank[:, chosen].transpose(0, 1)

    def add_noise(self, labels: Tensor, generator: Generator) -> Tensor:
        noise = self.settings.label_noise
        if not noise:
            return labels
        return torch.where(self.uniform(generator, *labels.shape) < noise, -labels, labels)

    def complete(self, batch: B, generator: Generator) -> B:
        # Adds what the layout needs and a sampler may leave out: offsets, and classes for ±1.
        layout, n_contexts = self.layout, len(batch)
        if layout is None:
            return batch
        if layout.random_offset and batch.offsets is None:
            n_offsets = layout.n_offsets(batch.labels.shape[1])
            batch = replace(batch, offsets=self.integers(generator, n_offsets, n_contexts))
        if layout.n_classes and batch.classes is None and batch.labels.is_floating_point():
            keys = self.uniform(generator, n_contexts, layout.n_classes)
            batch = replace(batch, classes=keys.argsort(dim=1, stable=True)[:, :2])
        return batch

    def _hold_out(self, shown: Tensor, pair: Int[Tensor, "context 1 2"], gen: Generator) -> Tensor:
        """Another relation is repeated in its place, so the query keeps its position."""
        hidden = _same_relation(shown, pair)
        substitute = (self.uniform(gen, *hidden.shape) - hidden.float()).argmax(dim=1)
        return torch.where(hidden[..., None], self.shown[substitute][:, None], shown)

    def _context(
        self, asked: Int[Tensor, "context query 2"], generator: Generator
    ) -> Int[Tensor, "context example 2"]:
        settings, n_contexts = self.settings, len(asked)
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
            keys = keys + _same_relation(shown, self.link)
        return shown.take_along_dim(keys.argsort(dim=1, stable=True)[..., None], dim=1)

    def pose(
        self,
        asked: Int[Tensor, "context query 2"],
        generator: Generator,
        source: str = "context",
        spare: bool = False,
    ) -> PairBatch:
        """Draw a context for each row of `asked`.

        Args:
            asked: The queries. With `hold_out_query`, each context's first is the one held out.
            generator: The source of all randomness.
            source: With "context", new items are shown and asked about. Otherwise the fixed items
                are asked about, and the context shows unrelated items ("weights"), or the fixed
                ones in their trained order ("agree") or its reverse ("conflict", where the target
                follows the context). Of several fixed hierarchies, each context draws one.
            spare: Append an item that appears nowhere.
        """
        require_choice("source", source, SOURCES)
        n_contexts, n_items = len(asked), self.task.n_items
        showing = self._filler if source == "weights" else self
        vectors = showing._items_to_show(n_contexts, spare, generator)
        shown = showing._context(asked, generator)
        labels, targets = self.add_noise(showing.answers(shown), generator), self.answers(asked)
        if self.settings.hold_out_query:
            is_link = _same_relation(asked[:, :, None], self.shown).any(dim=2)
            is_implied = _same_relation(asked[:, :, None], self.implied).any(dim=2)
            targets = targets * (is_implied | ~is_link)
        if source == "weights":
            shown = shown + n_items
        if source != "context":
            others = vectors if source == "weights" else vectors[:, n_items:]
            vectors = torch.cat([self._draw_fixed(n_contexts, generator), others], dim=1)
        if source == "conflict":
            labels, targets = -labels, -targets
        return self.complete(PairBatch(vectors, shown, labels, asked, targets), generator)


class SamplerWorld(World):
    """What a sampler is given: a `World` that also has the run's settings, as `config`."""

    def __init__(
        self,
        config: Config,
        items: Items,
        device: torch.device | str = "cpu",
        held_out: bool = False,
        filler: TaskSettings | None = None,
    ) -> None:
        super().__init__(config.task, items, config.layout, device, held_out, filler)
        self.config = config
        # Set before each call of a sampler, which is asked for the contexts of many steps at once.
        self.first_step, self.step_stride = 0, 1

    def steps(self, n_contexts: int) -> Int[Tensor, " context"]:
        """The training step, from 0, at which each of the contexts now being drawn will be used.

        Those that are drawn past the end, and never used, count as the last step's.

        Args:
            n_contexts: As the sampler was given it.
        """
        turn = torch.arange(n_contexts, device=self.device) // self.config.sampler.contexts
        steps = self.first_step + turn * self.step_stride
        return steps.clamp(max=self.config.training.steps - 1)
