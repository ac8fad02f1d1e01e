"""A trained model with its settings, items and history."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from ticircuits.config import Config, Task
from ticircuits.config.settings import TaskSettings
from ticircuits.errors import InputError, require_choice
from ticircuits.items import Items
from ticircuits.model import Transformer
from ticircuits.runtime import generator
from ticircuits.tasks import Episodes, World, draw_episodes

Hook = tuple[str, Callable[..., Any]]
Weights = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `train` and `load` return.

    Attributes:
        history: One row for each recorded step: the mean training loss and accuracy since the
            row before, and held-out accuracy by group.
        head_history: Each head's scores at those steps.
    """

    config: Config
    model: Transformer
    items: Items
    history: pd.DataFrame = field(default_factory=pd.DataFrame)
    head_history: pd.DataFrame = field(default_factory=pd.DataFrame)
    folder: Path | None = None
    sampler_name: str | None = None
    checkpoints: Mapping[int, Callable[[], Weights]] = field(default_factory=dict)

    def __repr__(self) -> str:
        where = f", in {self.folder}" if self.folder else ""
        return f"Run({self.name}, seed {self.config.seed}, {self.items.description}{where})"

    @property
    def name(self) -> str:
        return self.sampler_name or self.config.regime

    @property
    def task(self) -> Task:
        return self.config.task.build()

    @property
    def source(self) -> str:
        """Where this model was trained to find its answers."""
        return "weights" if self.config.regime == "iwl" else "context"

    @property
    def item_names(self) -> dict[str, str]:
        """The user's names for the items of the in-weights hierarchy, by letter."""
        names = self.items.names[: self.task.n_items]
        return {self.task.name((item,)): name for item, name in enumerate(names)}

    def world(self, source: str | None = None, **task_changes: Any) -> World:
        """Held-out items, on the CPU so that a seed gives the same episodes on every device."""
        for key in task_changes:
            require_choice("task setting", key, TaskSettings.model_fields)
        # The rules on what can be trained do not bind what can be asked.
        asking = {"regime": "regression", "link_only": False, "contexts": 1}
        config = self.config.replace(**task_changes, **asking)
        if (source or self.source) != "context" and config.task.n_items > self.task.n_items:
            raise InputError(f"This model holds only {self.task.n_items} items in its weights.")
        return World(config, self.items, held_out=True)

    def episodes(
        self,
        count: int = 256,
        pairs: str | Sequence[str] = "all",
        *,
        seed: int = 0,
        source: str | None = None,
        **task_changes: Any,
    ) -> Episodes:
        """Draw episodes on held-out items.

        Args:
            pairs: "all", groups such as "inner", or ordered pairs such as "BD".
            source: "context", "weights", "agree" or "conflict"; see `World.pose`.
            task_changes: Task settings to differ from training, such as `n_items=5`.
        """
        world = self.world(source, **task_changes)
        asked = world.task.select(*([pairs] if isinstance(pairs, str) else pairs))
        random = generator(seed, "episodes")
        episodes = draw_episodes(world, count, asked, source or self.source, random)
        return episodes.to(self.model.W_U.device)

    def at_step(self, step: int) -> "Run":
        """The run as it was at a checkpoint. This run's model is left as it is."""
        if step not in self.checkpoints:
            raise InputError(f"No checkpoint at step {step}. There are: {list(self.checkpoints)}.")
        model = copy.deepcopy(self.model)
        model.load_weights(self.checkpoints[step]())
        return replace(self, model=model)

    def over_checkpoints(self, analysis: Callable[["Run"], pd.DataFrame]) -> pd.DataFrame:
        """Run any analysis at every checkpoint, and stack its tables under a `step` level."""
        if not self.checkpoints:
            raise InputError("This run has no checkpoints. Train one with checkpoints above 0.")
        tables = {step: analysis(self.at_step(step)) for step in self.checkpoints}
        stacked = pd.concat(tables, names=["step"])
        stacked.attrs = {"analysis": "over_checkpoints"}
        return stacked
