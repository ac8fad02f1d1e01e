"""Any model as a learner: a model, some items, and a way to write a context as tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from ticircuits.behaviour.evaluation import Predictor
from ticircuits.boundary import checked
from ticircuits.circuits.counterfactuals import unused_items
from ticircuits.circuits.subject import Model, subject_for
from ticircuits.config import Task, TaskSettings
from ticircuits.config.settings import changed_task
from ticircuits.errors import InputError, require_choice
from ticircuits.items import Items
from ticircuits.runtime import generator
from ticircuits.tasks import Origin, PairBatch, TaskEpisodes, World, draw_origin
from ticircuits.tasks.layouts import AnyLayout, Encode, OwnLayout

_TOKENS_A_PASS = 4096


class Learner:
    """What `learner` returns. It stands in for a run in `evaluate`, `report` and `compare`.

    Attributes:
        model: The `HookedTransformer`.
        name: For pages and tables.
    """

    source = "context"
    usual_contexts = 256
    _contexts_at_once = 32
    _settings = TaskSettings()

    def __init__(
        self,
        model: Model,
        layout: AnyLayout,
        items: Float[Tensor, "item width"],
        settings: TaskSettings,
    ) -> None:
        self.model, self.layout = model, layout
        self._items, self._settings = items, settings
        self.name = "own model" if model.cfg.model_name == "custom" else model.cfg.model_name

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    @property
    def task(self) -> Task:
        return self._settings.build()

    def _n_fixed(self, source: str, settings: TaskSettings) -> int:
        """How many of the first items have an order that the model knows."""
        if source != "context":
            raise InputError(f"source='{source}' needs trained items, and this model has none.")
        return 0

    def world(
        self,
        source: str | None = None,
        items: Any = None,
        extrapolate: bool = False,
        **changes: Any,
    ) -> World:
        if items is not None:
            raise InputError("This model's items are the `items` or `words` that it was made with.")
        settings = changed_task(self._settings, changes)
        n_fixed = self._n_fixed(source or self.source, settings)
        return World(settings, Items(self._items, n_fixed, (), "", ""))

    def trained(self, task: Task, source: str) -> tuple[str, ...]:
        return ()

    @checked
    def episodes(
        self,
        count: int = 256,
        pairs: str | Sequence[str] = "all",
        *,
        seed: int = 0,
        source: str | None = None,
        **task_changes: Any,
    ) -> TaskEpisodes:
        """Draw episodes, as `Run.episodes` does. A query of several tokens has "query_items".

        Args:
            count: How many. They go round the chosen pairs in turn.
            pairs: "all", groups such as "inner", or ordered pairs such as "BD".
            seed: Another seed gives other contexts.
            source: Only "context" applies.
            task_changes: Task settings, such as `n_items=5`.
        """
        world, random = self.world(source, **task_changes), generator(seed, "episodes")
        origin = draw_origin(world, self.layout, count, pairs, source or self.source, random)
        if len(world.pool) == world.task.n_items:  # a stranger cannot be made up for this model
            vectors = origin.batch.vectors
            vectors[:, -1:] = unused_items(vectors[:, :-1], self._items, torch.arange(count))
            origin = replace(origin, pool=self._items)
        return TaskEpisodes(origin).to(self.model.W_U.device)

    def _each_query(self, batch: PairBatch) -> TaskEpisodes:
        """They keep their context's number, and so share a resampled donor."""
        copies = batch[torch.arange(len(batch)).repeat_interleave(batch.targets.shape[1])]
        copies = replace(
            copies, asked=batch.asked.reshape(-1, 1, 2), targets=batch.targets.reshape(-1, 1)
        )
        origin = Origin(copies, self.task, self.layout, self.source, self._items, 0)
        return TaskEpisodes(origin).to(self.model.W_U.device)

    def answerer(self, sample: PairBatch) -> tuple[Predictor, int]:
        first = self._each_query(sample[:1])
        subject = subject_for(self.model, first)
        size = max(1, _TOKENS_A_PASS // first.tokens.shape[1])

        def answer(batch: PairBatch) -> Float[Tensor, "context query"]:
            chunks = self._each_query(batch).chunks(size)
            said = [chunk.answers.output(subject.run(chunk).outputs) for chunk in chunks]
            return torch.cat(said).view(batch.targets.shape)

        return answer, self._contexts_at_once


@checked
def learner(
    model: Model,
    encode: Encode,
    *,
    items: Shaped[Tensor, "item *width"],
    parts: Sequence[str] = ("pair", "label"),
    answers: tuple[int, int] | None = None,
    prefix: int = 0,
    **task_changes: Any,
) -> Learner:
    """Pose our tasks to a model of your own, in its own tokens.

    Args:
        model: Any HookedTransformer.
        encode: From `examples` (episode, example, 2 * width), `labels` (episode, example) of +1 and
            -1, and `queries` (episode, 2 * width), all on the CPU and of the items' type, to the
            model's tokens. It must treat each episode alone, and draw nothing at random.
        items: A row for each item, used as given. Token ids have a width of 1.
        parts: What each token of an example holds: "pair", "label" or "other". The query is an
            example's tokens up to its label. ("label",) is one token for a pair with its label.
        answers: The classes for "the first wins" and "the second wins". Without them the model
            has one signed output.
        prefix: How many tokens stand before the first example, such as 1 for a BOS token.
        task_changes: The task that it gets unless another is asked for, such as `n_items=5`.

    Returns:
        A `Learner`, for `evaluate`, `compare` and `report`, with `.episodes` and `.model`.

    Examples:
        >>> def encode(examples, labels, queries):
        ...     marks = torch.nn.functional.pad(3 * labels[..., None], (0, 63))
        ...     context = torch.stack([examples, marks], dim=2).flatten(1, 2)
        ...     return torch.cat([context, queries[:, None]], dim=1)
        >>> mine = tic.learner(model, encode, items=run.items.held_out)
        >>> tic.evaluate(mine, 8).by_group().accuracy["adjacent"].item() > 0.9
        True
    """
    for part in parts:
        require_choice("part", part, ("pair", "label", "other"))
    if "label" not in parts or "pair" in parts[parts.index("label") :]:
        raise InputError(f"parts needs a 'label', with every 'pair' before it; got {parts}.")
    items = items[:, None] if items.ndim == 1 else items
    if items.ndim != 2 or len(items.unique(dim=0)) < max(3, len(items)):
        raise InputError(
            f"items needs 3 or more different rows, one for each item; got {tuple(items.shape)}."
        )
    n_outputs = model.W_U.shape[1]
    are_classes = answers is not None and len({*answers} & {*range(n_outputs)}) == 2
    if not are_classes and (answers or n_outputs > 1):
        raise InputError(f"Give answers: two different ones of the model's {n_outputs} outputs.")
    dtype = items.dtype if items.is_floating_point() else torch.long
    layout = OwnLayout(encode, tuple(parts), answers, prefix, dtype)
    settings = changed_task(TaskSettings(), task_changes)
    made = Learner(model, layout, items.detach().cpu().double(), settings)
    # A mistake should show now. Whether the model has room depends on the task that is asked later.
    fewer: dict[str, Any] = {"n_items": len(items)} if len(items) < settings.n_items else {}
    layout.require_parts(made.episodes(2, **fewer).origin.batch)
    return made
