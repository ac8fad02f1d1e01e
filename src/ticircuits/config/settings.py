"""Frozen, validated settings. Keys are unique across sections, so users give them flat."""

from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ticircuits.config.task import Task, custom_task, paradigm_task
from ticircuits.errors import InputError, unknown

MAX_PARAMETERS = 100_000_000
MAX_STEP_FLOATS = 500_000_000


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part] if isinstance(value, str) else value


def _read_none(value: Any) -> Any:
    return None if str(value).lower() == "none" else value


Names = Annotated[tuple[str, ...], BeforeValidator(_split_commas)]
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]
OptionalCount = Annotated[Count | None, BeforeValidator(_read_none)]
OptionalPositive = Annotated[Positive | None, BeforeValidator(_read_none)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class StimulusSettings(Section):
    item_width: Annotated[int, Field(ge=2, le=2048)] = 32
    item_length: Positive = 3.0
    raw_items: bool = False
    ranking: Names = ()


class TaskSettings(Section):
    paradigm: Literal["line", "ring", "two_lists", "linked_lists", "exception"] = "line"
    n_items: Annotated[int, Field(ge=3, le=26)] = 7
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


class SamplerSettings(Section):
    regime: Literal["iwl", "icl", "mixture", "regression", "nonlinear"] = "icl"
    contexts: Count = 32
    queries: OptionalCount = None
    link_only: bool = False
    in_weights_share: Share = 0.5
    y_noise: Annotated[float, Field(ge=0)] = 0.1


class ModelSettings(Section):
    n_layers: Annotated[int, Field(ge=1, le=24)] = 2
    n_heads: Annotated[int, Field(ge=1, le=64)] = 8
    d_head: OptionalCount = None
    n_positions: Annotated[int, Field(ge=0, le=2048)] = 64
    position_scale: Positive = 3.0
    label_scale: Positive = 3.0
    attention: Literal["softmax", "linear"] = "softmax"
    layout: Literal["alternating", "joined"] = "alternating"
    mask: Literal["causal", "context"] = "causal"
    mlp: bool = False
    layer_norm: bool = False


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
    checkpoints: Annotated[int, Field(ge=0, le=1000)] = 10


SECTIONS: dict[str, type[Section]] = {
    "stimuli": StimulusSettings,
    "task": TaskSettings,
    "sampler": SamplerSettings,
    "model": ModelSettings,
    "training": TrainingSettings,
}
SECTION_OF = {key: name for name, section in SECTIONS.items() for key in section.model_fields}
KEYS = ("seed", *SECTION_OF)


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
    def n_examples(self) -> int:
        """Labelled pairs in one context."""
        return len(self.task.build().shown) * (2 if self.task.both_orders else 1)

    @property
    def n_tokens(self) -> int:
        return self.n_examples * (1 if self.model.layout == "joined" else 2) + 1

    @property
    def d_content(self) -> int:
        return 2 * self.stimuli.item_width + (self.model.layout == "joined")

    @property
    def d_model(self) -> int:
        return self.model.n_positions + self.d_content

    @property
    def d_head(self) -> int:
        return self.model.d_head or max(1, self.d_model // self.model.n_heads)

    def flat(self) -> dict[str, Any]:
        values = {key: getattr(getattr(self, name), key) for key, name in SECTION_OF.items()}
        return {"seed": self.seed, **values}

    def replace(self, **changes: Any) -> "Config":
        """A copy with some keys changed. Values may be text, as typed on a command line."""
        values = self.model_dump()
        for key, value in changes.items():
            if key not in KEYS:
                raise unknown("setting", key, KEYS)
            (values if key == "seed" else values[SECTION_OF[key]])[key] = value
        return Config.parse(values)

    @classmethod
    def parse(cls, values: Any) -> "Config":
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            key = ".".join(map(str, first["loc"][1:] or first["loc"]))
            raise InputError(f"{key}={first['input']}: {message}." if key else message) from None

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        task = self.task.build()
        if self.task.hold_out_query and self.regime in ("iwl", "mixture"):
            raise InputError("hold_out_query needs a regime that reads the answer in context.")
        if self.task.hold_out_query and self.regime == "icl" and not task.implied:
            raise InputError(
                "With hold_out_query no training pair follows from the rest of the context. "
                "Set max_distance to 2 or more."
            )
        if self.task.hold_out_query and len(task.shown) < 2:
            raise InputError("hold_out_query needs a task that shows two relations or more.")
        if self.sampler.link_only and (self.task.paradigm, self.regime) != ("linked_lists", "iwl"):
            raise InputError("link_only needs paradigm=linked_lists and regime=iwl.")
        return self

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        model = self.model
        needs_positions = model.n_positions > 0 or model.layout == "alternating"
        if needs_positions and self.n_tokens > model.n_positions:
            raise InputError(
                f"This task needs {self.n_tokens} tokens, but the model has {model.n_positions} "
                f"positions. Use fewer items, or train with n_positions={self.n_tokens} or more."
            )
        width = model.n_heads * self.d_head
        parameters = model.n_layers * self.d_model * (4 * width + 8 * self.d_model * model.mlp)
        if parameters > MAX_PARAMETERS:
            raise InputError(
                f"The model would have {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}."
            )
        rows = self.n_tokens + (self.sampler.queries or 2 * self.n_examples)
        floats_per_row = 4 * width + 2 * self.d_model + 2 * model.n_heads * rows
        floats = self.sampler.contexts * rows * floats_per_row * model.n_layers
        if floats > MAX_STEP_FLOATS:
            raise InputError(
                f"One step would hold {floats:,} activations; the limit is {MAX_STEP_FLOATS:,}. "
                "Use fewer contexts, queries or items, or a smaller model."
            )
        return self
