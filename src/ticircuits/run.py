"""A trained model with its settings, items and history."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd
from torch import Tensor

from ticircuits import files
from ticircuits.config import Config, Experience, Pair, Task
from ticircuits.errors import InputError, require_choice
from ticircuits.folder import History, Identity, RunFolder, Weights
from ticircuits.items import Items, ItemSource, load_stimuli, prepare_test_items
from ticircuits.model import Transformer, choose_forward, fast_forward, predict
from ticircuits.model.hooks import Hook, attach, repeatable_outputs
from ticircuits.model.precision import agree, require_full_precision
from ticircuits.runtime import generator
from ticircuits.tasks import SOURCES, Episodes, PairBatch, World, draw_origin

_ROWS_A_PASS = 4096


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `train` and `load` return.

    Attributes:
        config: Its settings.
        model: A `HookedTransformer`.
        history: One row for each recorded step: the mean training loss and accuracy since the
            row before, and held-out accuracy by group.
        head_history: Each head's scores at those steps.
        pair_history: Each pair's held-out accuracy and margin at those steps. It is empty in
            a run stored by 0.1.0, such as the shipped `icl`.
        hooks: Those that it was trained with. They are part of the model.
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

    def trained(self, task: Task, source: str) -> tuple[str, ...]:
        """For each pair, whether training asked it: "yes", "on other items" or "no"."""

        def state(pair: Pair) -> str:
            if pair in task.learned or pair[::-1] in task.learned:
                return "yes"
            asked = abs(task.signed_distance(pair)) in distances
            return "on other items" if asked and source != "weights" else "no"

        distances = self.experience.distances
        return tuple(map(state, task.pairs))

    def answerer(self, sample: PairBatch) -> tuple[Callable[[PairBatch], Tensor], int]:
        forward, n_queries = choose_forward(self.model, sample), sample.targets.shape[1]
        n_tokens = self.config.layout.n_tokens(sample.labels.shape[1])
        rows = n_tokens + n_queries if forward is fast_forward else n_tokens * n_queries
        return partial(predict, self.model, forward=forward), max(1, _ROWS_A_PASS // rows)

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

        Examples:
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
        """The run as it was at a checkpoint, with its training hooks and no others.

        Examples:
            >>> short = tic.train("iwl", steps=4, checkpoints=[0, 3], records=1, progress=False)
            >>> list(short.checkpoints), short.at_step(3).name
            ([0, 3], 'iwl')
        """
        if step not in self.checkpoints:
            raise InputError(f"No checkpoint at step {step}. There are: {list(self.checkpoints)}.")
        return replace(self, model=self._built(self.checkpoints[step]()))

    def _built(self, weights: Weights) -> Transformer:
        model = Transformer(self.config, self.model.W_U.device)
        model.load_weights(weights)
        attach(model, self.hooks)
        return model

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

    def require_storable(self) -> None:
        """Only weights and training hooks can be carried over, so they must be the whole model."""
        require_full_precision(self.model)
        tokens, rebuilt = self.episodes(4).tokens, self._built(self.model.weights())
        ours, theirs = (repeatable_outputs(each, tokens) for each in (rebuilt, self.model))
        if ours is not None and (theirs is None or not agree(ours, theirs, 1e-3)):
            raise InputError(
                "This model has a hook or an edit that its weights do not hold, such as an "
                "ablation. Remove it, or pass it to train as hooks=[...]."
            )

    def hooked_tokens(self) -> Tensor | None:
        return self.episodes(4).tokens if self.hooks else None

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
        self.require_storable()
        target, weights = RunFolder(folder), self.model.weights()
        names = tuple(name for name, _ in self.hooks)
        identity = self.identity or Identity(self.config, self.items.digest, hooks=names)
        if self.is_edited:
            identity = replace(identity, edited=files.checksum(weights))
        tables = (self.history, self.head_history, self.pair_history)
        target.check_usable(identity)
        with files.locked(target.path):
            target.claim(identity, self.items)
            for step, read in self.checkpoints.items():
                target.write_checkpoint(step, read())
            if not target.finished:
                target.finish(self.model, History(*map(History.rows, tables)), self.hooked_tokens())
        return replace(
            self, folder=target.path, identity=identity, checkpoints=target.checkpoints()
        )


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
