"""A trained model with its settings, items and history."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from ticircuits.config import Config, Experience, Task
from ticircuits.errors import InputError, require_choice
from ticircuits.items import Items, ItemSource, load_stimuli, prepare_test_items
from ticircuits.model import Transformer
from ticircuits.model.hooks import Hook, attach
from ticircuits.runtime import generator
from ticircuits.tasks import SOURCES, Episodes, World, draw_origin

Weights = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `train` and `load` return.

    Attributes:
        history: One row for each recorded step: the mean training loss and accuracy since the
            row before, and held-out accuracy by group.
        head_history: Each head's scores at those steps.
        hooks: Those that it was trained with. They are part of the model.
        past: What training has asked of it, if that is more than `config` tells.
    """

    config: Config
    model: Transformer
    items: Items
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    head_history: pd.DataFrame = field(default_factory=pd.DataFrame)
    folder: Path | None = None
    sampler_name: str | None = None
    checkpoints: Mapping[int, Callable[[], Weights]] = field(default_factory=dict)
    hooks: tuple[Hook, ...] = ()
    past: Experience | None = None
    fine_tuned: bool = False

    def __post_init__(self) -> None:
        learned = [item for pair in self.experience.in_weights for item in pair]
        self.model.hierarchy = self.items.train[: max(learned, default=-1) + 1]
        self.model.experience = self.experience

    def __repr__(self) -> str:
        where = f", in {self.folder}" if self.folder else ""
        return f"Run({self.name}, seed {self.config.seed}, {self.items.description}{where})"

    @property
    def name(self) -> str:
        return self.sampler_name or self.config.regime

    @property
    def experience(self) -> Experience:
        return self.past or Experience.of(self.config)

    @property
    def task(self) -> Task:
        return self.config.task.build()

    @property
    def source(self) -> str:
        """Where this model was trained to find its answers."""
        return self.config.rules.source

    @property
    def item_names(self) -> dict[str, str]:
        """The user's names for the items of the in-weights hierarchy, by letter."""
        names = self.items.names[: self.task.n_items]
        return {self.task.name((item,)): name for item, name in enumerate(names)}

    def training_worlds(self) -> list[World]:
        """One for each size that it trains on, with the training items, on the model's device."""
        device, filler = self.model.W_U.device, self.experience.filler
        configs = (self.config.asking(vars(task)) for task in self.config.training_tasks)
        return [World(config, self.items, device, filler=filler) for config in configs]

    def world(
        self,
        source: str | None = None,
        items: ItemSource = None,
        extrapolate: bool = False,
        **task_changes: Any,
    ) -> World:
        """Held-out items, on the CPU so that a seed gives the same episodes on every device."""
        source, config = source or self.source, self.config.asking(task_changes)
        require_choice("source", source, SOURCES)
        self._check_source(source, config, items)
        pool = self.items
        if items is not None:
            pool = prepare_test_items(load_stimuli(items, progress=False), self.items, config)
        filler = self.experience.filler.model_copy(update={"hold_out_query": False})
        world = World(config, pool, held_out=True, filler=filler if source == "weights" else None)
        if source != "context":
            world.task = replace(world.task, learned=self.experience.in_weights)
        config.layout.require_room(world.n_examples(source))
        if not extrapolate:
            self.experience.require_length(world.n_examples(source))
        return world

    def _check_source(self, source: str, config: Config, items: ItemSource) -> None:
        held = max(self.task.n_items, len(self.model.hierarchy))
        if source != "context" and config.task.n_items > held:
            raise InputError(f"This model holds only {held} items in its weights.")
        if source != "context" and items is not None:
            raise InputError(
                f"With source='{source}' the queries are about the items that the model learned, "
                "so it cannot be tested on others. Train it on yours, or pass source='context'."
            )
        if source == "weights" and config.task.hold_out_query:
            raise InputError("hold_out_query needs a source that shows the answer in context.")

    def episodes(
        self,
        count: int = 256,
        pairs: str | Sequence[str] = "all",
        *,
        seed: int = 0,
        source: str | None = None,
        items: ItemSource = None,
        extrapolate: bool = False,
        **task_changes: Any,
    ) -> Episodes:
        """Draw episodes on held-out items, each a context and one query.

        Args:
            count: How many. They go round the chosen pairs in turn.
            pairs: "all", groups such as "inner", or ordered pairs such as "BD".
            seed: Another seed gives other contexts.
            source: "context", "weights", "agree" or "conflict"; see `World.pose`.
            items: Your own images or vectors to test on, in place of the held-out items.
            extrapolate: Allow a context of a length that the model was never trained on.
            task_changes: Task settings to differ from training, such as `n_items=5`.

        Returns:
            `Episodes` on the model's device, whose tokens have roles.

        Example:
            >>> tic.load("icl").episodes(2, "BD").pairs
            ['BD', 'BD']
        """
        world = self.world(source, items, extrapolate, **task_changes)
        asked = world.task.select(*([pairs] if isinstance(pairs, str) else pairs))
        random = generator(seed, "episodes")
        origin = draw_origin(world, count, asked, source or self.source, random)
        origin = replace(origin, hierarchy=self.model.hierarchy, extrapolate=extrapolate)
        return Episodes.from_origin(origin).to(self.model.W_U.device)

    def at_step(self, step: int) -> "Run":
        """The run as it was at a checkpoint, with its training hooks and no others."""
        if step not in self.checkpoints:
            raise InputError(f"No checkpoint at step {step}. There are: {list(self.checkpoints)}.")
        model = Transformer(self.config, self.model.W_U.device)
        model.load_weights(self.checkpoints[step]())
        attach(model, self.hooks)
        return replace(self, model=model)

    def over_checkpoints(self, analysis: Callable[["Run"], pd.DataFrame]) -> pd.DataFrame:
        """Run any analysis at every checkpoint, and stack its tables under a `step` level."""
        if not self.checkpoints:
            raise InputError("This run has no checkpoints. Train one with checkpoints above 0.")
        tables = {step: analysis(self.at_step(step)) for step in self.checkpoints}
        stacked = pd.concat(tables, names=["step"])
        stacked.attrs = {"analysis": "over_checkpoints"}
        return stacked
