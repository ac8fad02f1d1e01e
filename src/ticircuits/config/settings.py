"""Frozen, validated settings. Keys are unique across sections, so users give them flat."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import Field, ValidationError, model_validator

from ticircuits.boundary import checked
from ticircuits.config import idle, limits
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


def changed_task(task: TaskSettings, changes: Mapping[str, Any]) -> TaskSettings:
    for key in changes:
        require_choice("task setting", key, TaskSettings.model_fields)
    changed = _validated(TaskSettings, {**task.model_dump(), **changes})
    limits.require_relation_to_hold_out(changed)
    return changed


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
    def trains_on(self) -> tuple[str, ...]:
        """As its regime, but the hierarchies of a pool can also be learned by heart."""
        has_pool = self.stimuli.n_hierarchies and self.rules.trains_on == ("context",)
        return ("context", "weights") if has_pool else self.rules.trains_on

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
            orthogonal_items=self.stimuli.orthogonal_items,
            n_hierarchies=self.stimuli.n_hierarchies or 1,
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

    def trained_distances(self, size: TaskSettings) -> set[int]:
        # Those that the regime's own sampler asks of new items, in one of its `training_tasks`.
        has_pool = self.trains_on != self.rules.trains_on
        if "context" not in self.trains_on or self.sampler.in_weights_share == 1 or has_pool:
            return set()
        return set(map(size.build().signed_distance, self.asking(vars(size)).trained_pairs))

    @property
    def guessing_loss(self) -> float:
        """Targets have variance 1. A guess at a class can at least be one that the context has."""
        n_classes = self.layout.n_classes
        return math.log(min(n_classes, max(2, self.n_examples))) if n_classes else 1.0

    def flat(self) -> dict[str, Any]:
        values = {key: getattr(getattr(self, name), key) for key, name in SECTION_OF.items()}
        return {"seed": self.seed, **values}

    @checked
    def replace(self, **changes: Any) -> "Config":
        """A copy with some keys changed.

        Args:
            changes: Settings by key. Values may be text, as typed on a command line. A change
                that would do nothing, such as `y_noise` outside regression, is refused.
        """
        changed = self.updated(changes)
        idle.require_effect(changed, changed.differences(self))
        return changed

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        # As `replace`, whether or not the changes have any effect.
        values = self.model_dump()
        for key, value in changes.items():
            if key not in KEYS:
                raise unknown("setting", key, KEYS)
            (values if key == "seed" else values[SECTION_OF[key]])[key] = value
        return Config.parse(values)

    def asking(self, changes: Mapping[str, Any]) -> "Config":
        # With another task to test on. The rules on what can be trained do not bind that.
        return self.model_copy(update={"task": changed_task(self.task, changes)})

    def differences(self, other: "Config") -> list[str]:
        theirs = other.flat()
        return [key for key, value in self.flat().items() if value != theirs[key]]

    def why_unread(self, key: str) -> str | None:
        return idle.why_unread(self, key)

    @classmethod
    def parse(cls, values: Any) -> "Config":
        return _validated(cls, values)

    @model_validator(mode="after")
    def _check(self) -> Self:
        limits.require_trainable(self)
        limits.require_fits(self)
        return self
