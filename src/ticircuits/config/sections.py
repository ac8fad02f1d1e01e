"""The settings, by section, each with its type, range and default."""

import re
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ticircuits.config.regimes import REGIMES
from ticircuits.config.task import Task, custom_task, paradigm_task
from ticircuits.errors import InputError, require_choice


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part] if isinstance(value, str) else value


def _read_none(value: Any) -> Any:
    return None if str(value).lower() == "none" else value


def _read_sizes(value: Any) -> Any:
    """From a list, one number, or text such as "4-10" or "5+7+9"."""
    if _read_none(value) is None:
        return ()
    if not isinstance(value, str | int):
        return value
    sizes: list[int] = []
    for part in re.split("[,+]", str(value)):
        if not (span := re.fullmatch(r"\s*(\d\d?)(?:\s*-\s*(\d\d?))?\s*", part)):
            raise InputError("Expected sizes such as 4-10 or 5+7+9")
        low, high = sorted([int(span[1]), int(span[2] or span[1])])
        sizes += range(low, high + 1)
    return sizes


def _known_regime(name: str) -> str:
    require_choice("regime", name, REGIMES)
    return name


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(ge=3, le=26)]
Sizes = Annotated[
    tuple[Size, ...],
    BeforeValidator(_read_sizes),
    AfterValidator(lambda sizes: tuple(sorted(set(sizes)))),
]
Steps = Annotated[
    tuple[Annotated[int, Field(ge=0)], ...],
    BeforeValidator(lambda value: re.split("[,+]", value) if isinstance(value, str) else value),
    Field(max_length=1000),
]
OptionalCount = Annotated[Count | None, BeforeValidator(_read_none)]
OptionalPositive = Annotated[Positive | None, BeforeValidator(_read_none)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StimulusSettings(Section):
    item_width: Annotated[int, Field(ge=2, le=2048)] = 32
    item_length: Positive = 3.0
    raw_items: bool = False
    orthogonal_items: bool = False
    ranking: Names = ()
    n_hierarchies: OptionalCount = None


class TaskSettings(Section):
    paradigm: Literal["line", "ring", "two_lists", "linked_lists", "exception"] = "line"
    n_items: Size = 7
    relations: Names = ()
    max_distance: Count = 1
    both_orders: bool = True
    hold_out_query: bool = False
    label_noise: Annotated[float, Field(ge=0, le=0.5)] = 0.0

    @cache  # noqa: B019 (settings are small, and equal ones share an entry)
    def build(self) -> Task:
        if not self.relations:
            return paradigm_task(self.paradigm, self.n_items, self.max_distance)
        if self.paradigm != "line":
            raise InputError("Give either a paradigm or relations, not both.")
        return custom_task(self.relations, self.n_items, self.max_distance)

    @property
    def n_examples(self) -> int:
        """Labelled pairs in one context."""
        return len(self.build().shown) * (2 if self.both_orders else 1)


class SamplerSettings(Section):
    regime: Annotated[str, AfterValidator(_known_regime)] = "icl"
    contexts: Count = 32
    queries: OptionalCount = None
    train_sizes: Sizes = ()
    far_share: Share | Literal["all"] = 0.0
    link_only: bool = False
    block_steps: Annotated[int, Field(ge=0)] = 0
    in_weights_share: Share = 0.5
    n_classes: Annotated[int, Field(ge=2, le=1024)] = 32
    x_rank: Annotated[Annotated[int, Field(ge=1, le=256)] | None, BeforeValidator(_read_none)] = (
        None
    )
    x_distribution: Literal["normal", "bounded"] = "normal"
    y_noise: Annotated[float, Field(ge=0)] = 0.1


class ModelSettings(Section):
    n_layers: Annotated[int, Field(ge=1, le=24)] = 2
    n_heads: Annotated[int, Field(ge=1, le=64)] = 8
    d_head: OptionalCount = None
    n_positions: Annotated[int, Field(ge=0, le=2048)] = 64
    random_offset: bool = False
    position_scale: Positive = 3.0
    label_scale: Positive = 3.0
    attention: Literal["softmax", "linear"] = "softmax"
    layout: Literal["alternating", "joined"] = "alternating"
    mask: Literal["causal", "context"] = "causal"
    query_sees_itself: Annotated[bool | None, BeforeValidator(_read_none)] = None
    mlp: bool = False
    layer_norm: bool = False

    @property
    def query_is_a_key(self) -> bool:
        by_default = self.attention == "softmax"
        return by_default if self.query_sees_itself is None else self.query_sees_itself


class TrainingSettings(Section):
    steps: Annotated[int, Field(ge=1, le=10_000_000)] = 2000
    init: Literal["uniform", "normal"] = "uniform"
    init_scale: Positive = 1.0
    optimizer: Literal["adam", "muon"] = "adam"
    lr: Annotated[float, Field(gt=0, le=1e30)] = 1e-3
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    decay_share: Share = 1 / 3
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.999
    weight_decay: Annotated[float, Field(ge=0)] = 1e-7
    clip: OptionalPositive = 1.0
    records: Annotated[int, Field(ge=1, le=1000)] = 50
    checkpoints: Annotated[int, Field(ge=0, le=1000)] | Steps = 10


SECTIONS: dict[str, type[Section]] = {
    "stimuli": StimulusSettings,
    "task": TaskSettings,
    "sampler": SamplerSettings,
    "model": ModelSettings,
    "training": TrainingSettings,
}
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}
KEYS = ("seed", *SECTION_OF)
