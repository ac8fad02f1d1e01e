"""Frozen, validated settings. Keys are unique across sections, so users give them flat."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, ValidationError, model_validator

from ticircuits.config.layout import Layout
from ticircuits.config.regimes import REGIMES, Regime
from ticircuits.config.sections import (
    KEYS,
    SECTION_OF,
    ModelSettings,
    SamplerSettings,
    Section,
    StimulusSettings,
    TaskSettings,
    TrainingSettings,
)
from ticircuits.config.task import Pair
from ticircuits.errors import InputError, require_choice, unknown

MAX_PARAMETERS = 100_000_000
MAX_STEP_FLOATS = 500_000_000
T = TypeVar("T", bound=Section)


def _validated(kind: type[T], values: Any) -> T:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        message = first["msg"].removeprefix("Value error, ")
        names = [str(part) for part in first["loc"]]
        key = next((name for name in reversed(names) if name in KEYS), ".".join(names))
        given = f"{key}={first['input']}: {message.rstrip('.')}."
        raise InputError(given if key else message) from None


class Config(Section):
    """Everything that decides a run, apart from its items. See docs/settings.md."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    stimuli: StimulusSettings = StimulusSettings()
    task: TaskSettings = TaskSettings()
    sampler: SamplerSettings = SamplerSettings()
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()

    @property
    def regime(self) -> str:
        return self.sampler.regime

    @property
    def rules(self) -> Regime:
        return REGIMES[self.regime]

    @property
    def layout(self) -> Layout:
        return Layout(
            item_width=self.stimuli.item_width,
            n_positions=self.model.n_positions,
            joined=self.model.layout == "joined",
            n_classes=self.sampler.n_classes if self.rules.has_classes else None,
            random_offset=self.model.random_offset,
            position_scale=self.model.position_scale,
            label_scale=self.model.label_scale,
            item_length=self.stimuli.item_length,
        )

    @property
    def n_examples(self) -> int:
        """Labelled pairs in one context."""
        return self.task.n_examples

    @property
    def n_tokens(self) -> int:
        return self.layout.n_tokens(self.n_examples)

    @property
    def d_content(self) -> int:
        return self.layout.d_content

    @property
    def d_model(self) -> int:
        return self.layout.d_model

    @property
    def d_head(self) -> int:
        return self.model.d_head or max(1, self.d_model // self.model.n_heads)

    @property
    def far_share(self) -> float | str:
        return self.sampler.far_share if "far_share" in self.rules.reads else 0.0

    @property
    def training_tasks(self) -> tuple[TaskSettings, ...]:
        """The task, and then its other sizes. Steps go round them in turn.

        A regime that trains on no hierarchy takes only a length from each size: that of a line.
        """
        base = self.task if self.rules.trains_on else TaskSettings()
        sizes = self.sampler.train_sizes if "train_sizes" in self.rules.reads else ()
        others = (base.model_copy(update={"n_items": size}) for size in sizes)
        return self.task, *(task for task in others if task.n_examples != self.n_examples)

    @property
    def trained_pairs(self) -> tuple[Pair, ...]:
        """The (winner, loser) pairs of the task that the regime's own sampler asks about."""
        task = self.task.build()
        if not self.rules.trains_on:
            return ()
        if self.sampler.link_only and task.special:
            return task.special[:1]
        if self.task.hold_out_query:
            return task.implied
        near = () if self.far_share == 1 else task.shown
        return near + (task.far if self.far_share else ())

    @property
    def guessing_loss(self) -> float:
        """Targets have variance 1. A guess at a class can at least be one that the context has."""
        n_classes = self.layout.n_classes
        return math.log(min(n_classes, max(2, self.n_examples))) if n_classes else 1.0

    def flat(self) -> dict[str, Any]:
        values = {key: getattr(getattr(self, name), key) for key, name in SECTION_OF.items()}
        return {"seed": self.seed, **values}

    def replace(self, **changes: Any) -> "Config":
        """A copy with some keys changed. Values may be text, as typed on a command line.

        A change that would do nothing, such as `y_noise` outside regression, is refused.
        """
        changed = self.updated(changes)
        changed.require_effect(changed.differences(self))
        return changed

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        """As `replace`, whether or not the changes have any effect."""
        values = self.model_dump()
        for key, value in changes.items():
            if key not in KEYS:
                raise unknown("setting", key, KEYS)
            (values if key == "seed" else values[SECTION_OF[key]])[key] = value
        return Config.parse(values)

    def asking(self, changes: Mapping[str, Any]) -> "Config":
        """With another task to test on. The rules on what can be trained do not bind that."""
        for key in changes:
            require_choice("task setting", key, TaskSettings.model_fields)
        task = _validated(TaskSettings, {**self.task.model_dump(), **changes})
        _check_hold_out(task)
        return self.model_copy(update={"task": task})

    def differences(self, other: "Config") -> list[str]:
        theirs = other.flat()
        return [key for key, value in self.flat().items() if value != theirs[key]]

    def why_unread(self, key: str) -> str | None:
        """Why this setting's value makes no difference here, if it makes none."""
        readers = [name for name, regime in REGIMES.items() if key in regime.reads]
        if readers and self.regime not in readers:
            return f"it is read by {' and '.join(readers)}, and the regime is {self.regime}"
        if key == "position_scale" and not self.model.n_positions:
            return "the model has no positions"
        uses_items = self.rules.trains_on or self.rules.copies
        if key == "item_length" and self.stimuli.raw_items and uses_items:
            return "raw_items leaves items at the length that they have"
        if key == "queries" and (self.sampler.queries or 0) > (most := self._most_queries()):
            return f"a context has only {most} pairs to ask"
        task = self.task.build()
        if key == "max_distance" and task.max_distance > task.longest_distance:
            return f"no pair of this task is more than {task.longest_distance} apart"
        if key == "far_share" and self.far_share and not task.far:
            return "this task shows every pair that it determines"
        return None

    def require_effect(self, keys: Iterable[str]) -> None:
        for key in keys:
            if reason := self.why_unread(key):
                raise InputError(f"{key}={self.flat()[key]} would do nothing: {reason}.")

    def _most_queries(self) -> float:
        if not self.rules.trains_on:
            return self.n_examples if self.rules.copies else math.inf
        if self.task.hold_out_query or self.sampler.block_steps:
            return 2
        one_order = self.rules.source == "weights" and not self.task.both_orders
        n_pairs = len(
            self.trained_pairs if self.far_share in (0, "all") else self.task.build().shown
        )
        return n_pairs * (1 if one_order else 2)

    @classmethod
    def parse(cls, values: Any) -> "Config":
        return _validated(cls, values)

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        trains_on, hold_out = self.rules.trains_on, self.task.hold_out_query
        if hold_out and "weights" in trains_on:
            raise InputError("hold_out_query needs a regime that reads the answer in context.")
        if hold_out and self.far_share:
            raise InputError("Give hold_out_query or far_share, not both.")
        if trains_on and self.task.relations and self.sampler.train_sizes:
            raise InputError("train_sizes needs a paradigm: your own relations have one size.")
        if hold_out and trains_on and not all(t.build().implied for t in self.training_tasks):
            raise InputError(
                "With hold_out_query no training pair follows from the rest of the context. "
                "Set max_distance to 2 or more."
            )
        _check_hold_out(self.task)
        if self.sampler.link_only and self.sampler.block_steps:
            raise InputError("Give link_only or block_steps, not both.")
        chosen = self.training.checkpoints
        if isinstance(chosen, tuple) and max(chosen, default=0) > self.training.steps:
            raise InputError(f"checkpoints has a step past the last, {self.training.steps}.")
        can_link = self.task.paradigm == "linked_lists" and "link_only" in self.rules.reads
        if self.sampler.link_only and not can_link:
            raise InputError("link_only needs paradigm=linked_lists and regime=iwl.")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        model, layout = self.model, self.layout
        if layout.n_classes and layout.joined:
            raise InputError("A class's label fills a token, so it needs layout=alternating.")
        longest = max(self.training_tasks, key=lambda task: task.n_examples)
        n_tokens = layout.n_tokens(longest.n_examples)
        layout.require_room(longest.n_examples)
        if layout.random_offset and layout.n_offsets(self.n_examples) < 2:
            raise InputError(f"random_offset needs n_positions above {self.n_tokens}.")
        width = model.n_heads * self.d_head
        parameters = model.n_layers * self.d_model * (4 * width + 8 * self.d_model * model.mlp)
        if parameters > MAX_PARAMETERS:
            raise InputError(
                f"The model would have {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}."
            )
        asked = len(longest.build().pairs) if self.far_share == "all" else 2 * longest.n_examples
        rows = n_tokens + (self.sampler.queries or asked)
        floats_per_row = 4 * width + 2 * self.d_model + 2 * model.n_heads * rows
        floats = self.sampler.contexts * rows * floats_per_row * model.n_layers
        if floats > MAX_STEP_FLOATS:
            raise InputError(
                f"One step would hold {floats:,} activations; the limit is {MAX_STEP_FLOATS:,}. "
                "Use fewer contexts, queries or items, or a smaller model."
            )
        return self


def _check_hold_out(task: TaskSettings) -> None:
    if len(task.build().shown) < 2 and task.hold_out_query:
        raise InputError("hold_out_query needs a task that shows two relations or more.")
