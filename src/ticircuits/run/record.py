"""A trained model with its settings, items and history."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from torch import Tensor

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.config import Config, Experience, Task
from ticircuits.errors import InputError
from ticircuits.folder import Identity, RunFolder, Weights
from ticircuits.items import Items, ItemSource
from ticircuits.model import Transformer
from ticircuits.model.hooks import Hook
from ticircuits.run.answering import answerer
from ticircuits.run.saving import rebuilt, save
from ticircuits.run.worlds import held_out_world
from ticircuits.runtime import generator
from ticircuits.tasks import PairBatch, SamplerWorld, TaskEpisodes, draw_origin
from ticircuits.tasks.layouts import VectorLayout


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `train` and `load` return.

    Attributes:
        config: Its settings.
        model: A `HookedTransformer`.
        history: One row for each recorded step: the mean training loss and accuracy since the
            row before, and held-out accuracy by group, with 95% intervals.
        head_history: Each head's scores at those steps, on 24 episodes.
        pair_history: Each pair's held-out accuracy and margin at those steps. It is empty in
            a run stored by 0.1.0, such as the shipped `icl`.
        hooks: Those that it was trained or loaded with. They are part of the model.
        identity: How it was trained, as its folder records it.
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
    identity: Identity | None = None
    pair_history: pd.DataFrame = field(default_factory=pd.DataFrame)
    trained_weights: str | None = None  # their checksum
    usual_contexts: ClassVar[int] = 1024

    def __post_init__(self) -> None:
        learned = [item for pair in self.experience.in_weights for item in pair]
        of_first = self.items.train[:: self.config.layout.n_hierarchies]
        self.model.hierarchy = of_first[: max(learned, default=-1) + 1]
        self.model.experience = self.experience

    def __repr__(self) -> str:
        where = f", in {self.folder}" if self.folder else ""
        return f"Run({self.name}, seed {self.config.seed}, {self.items.description}{where})"

    @property
    def name(self) -> str:
        return self.sampler_name or self.config.regime

    @property
    def experience(self) -> Experience:
        """What training has asked of it, in this run and in any that it was fine-tuned from."""
        stored = self.identity.experience if self.identity else None
        return stored or Experience.of(self.config)

    @property
    def is_edited(self) -> bool:
        """Whether its weights are other than those that training ended with."""
        was_edited = self.identity is not None and self.identity.edited is not None
        return was_edited or files.checksum(self.model.weights()) != self.trained_weights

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
        names = self.items.names[:: self.config.layout.n_hierarchies][: self.task.n_items]
        return {self.task.name((item,)): name for item, name in enumerate(names)}

    def world(
        self,
        source: str | None = None,
        items: ItemSource = None,
        extrapolate: bool = False,
        **task_changes: Any,
    ) -> SamplerWorld:
        # Held-out items, on the CPU so that a seed gives the same episodes on every device.
        return held_out_world(self, source or self.source, items, extrapolate, task_changes)

    def trained(self, task: Task, source: str) -> tuple[str, ...]:
        return self.experience.trained(task, source)

    def answerer(self, sample: PairBatch) -> tuple[Callable[[PairBatch], Tensor], int]:
        return answerer(self.model, sample)

    @checked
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
    ) -> TaskEpisodes:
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

        Examples:
            >>> tic.load("icl").episodes(2, "BD").pairs
            ['BD', 'BD']
        """
        world = self.world(source, items, extrapolate, **task_changes)
        random = generator(seed, "episodes")
        layout = VectorLayout(**vars(world.layout))
        origin = draw_origin(world, layout, count, pairs, source or self.source, random)
        origin = replace(origin, hierarchy=self.model.hierarchy, extrapolate=extrapolate)
        return TaskEpisodes(origin).to(self.model.W_U.device)

    @checked
    def at_step(self, step: int) -> "Run":
        """The run as it was at a checkpoint, with its own `hooks`.

        It is refused while `model` has another hook or a patched module, which would be lost.

        Args:
            step: One of the keys of `checkpoints`.

        Returns:
            A `Run` with a model of its own, and no folder.

        Examples:
            >>> short = tic.train("iwl", steps=4, checkpoints=[0, 3], records=1, progress=False)
            >>> list(short.checkpoints), short.at_step(3).name
            ([0, 3], 'iwl')
        """
        if step not in self.checkpoints:
            raise InputError(f"No checkpoint at step {step}. There are: {list(self.checkpoints)}.")
        model = rebuilt(
            self,
            "A checkpoint's model would not have it. Put it on that one: `with circuits.ablate("
            "at.model, ...)` inside the analysis, where `at` is the run at that step.",
        )
        model.load_weights(self.checkpoints[step]())
        experience = self.experience.model_copy(update={"step": step})
        return with_experience(self, experience, model=model, folder=None)

    @checked
    def over_checkpoints(self, analysis: Callable[["Run"], Any]) -> pd.DataFrame:
        """Run any analysis at every checkpoint.

        Args:
            analysis: From a `Run` to a table, a Series, a dictionary of numbers or one number.

        Returns:
            Its results, stacked under the level `step`. One number is the column `value`.

        Examples:
            >>> short = tic.train("iwl", steps=4, checkpoints=2, records=1, progress=False)
            >>> short.over_checkpoints(lambda at: at.model.W_U.norm()).shape
            (3, 1)
        """
        if not self.checkpoints:
            raise InputError("This run has no checkpoints. Train one with checkpoints above 0.")
        results = {step: analysis(self.at_step(step)) for step in self.checkpoints}
        if all(isinstance(result, pd.DataFrame | pd.Series) for result in results.values()):
            return pd.DataFrame(pd.concat(results, names=["step"]))
        rows = {step: named_numbers(result) for step, result in results.items()}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("step")

    @checked
    def save(self, folder: files.PathLike) -> "Run":
        """Store the run as it now is, with any edits to its weights, for `load` to open.

        Args:
            folder: A new or empty one.

        Returns:
            The same run, knowing its folder.

        Examples:
            >>> run.save("runs/copy").folder.name
            'copy'
        """
        return save(self, RunFolder(folder))


def with_experience(run: Run, experience: Experience, **changes: Any) -> Run:
    identity = run.identity or Identity(run.config, run.items.digest)
    return replace(run, identity=replace(identity, experience=experience), **changes)


def named_numbers(result: Any) -> dict[str, float]:
    """What a user's measure returned, as numbers by name."""
    named = result if isinstance(result, Mapping | pd.Series) else {"value": result}
    try:
        return {
            str(name): float(value.detach() if isinstance(value, Tensor) else value)
            for name, value in named.items()
        }
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            "A measure must return one number, or a dictionary or Series of numbers; got "
            f"{type(result).__name__}."
        ) from None
