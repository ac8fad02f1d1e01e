"""Settings that do not go together, and sizes that would not fit in memory."""

from typing import TYPE_CHECKING

from ticircuits.config.sections import TaskSettings
from ticircuits.errors import InputError

if TYPE_CHECKING:
    from ticircuits.config.settings import Config

MAX_PARAMETERS = 100_000_000
MAX_STEP_FLOATS = 500_000_000
MAX_POOL_FLOATS = 50_000_000


def require_relation_to_hold_out(task: TaskSettings) -> None:
    if len(task.build().shown) < 2 and task.hold_out_query:
        raise InputError("hold_out_query needs a task that shows two relations or more.")


def require_trainable(config: "Config") -> None:
    trains_on, hold_out = config.trains_on, config.task.hold_out_query
    if hold_out and "weights" in trains_on:
        raise InputError("hold_out_query needs new items, whose answer is read in context.")
    if hold_out and config.far_share:
        raise InputError("Give hold_out_query or far_share, not both.")
    if trains_on and config.task.relations and config.sampler.train_sizes:
        raise InputError("train_sizes needs a paradigm: your own relations have one size.")
    if hold_out and trains_on and not all(t.build().implied for t in config.training_tasks):
        raise InputError(
            "With hold_out_query no training pair follows from the rest of the context. "
            "Set max_distance to 2 or more."
        )
    require_relation_to_hold_out(config.task)
    if config.stimuli.orthogonal_items and ("weights" in trains_on or config.stimuli.raw_items):
        raise InputError(
            "orthogonal_items draws new items in each context, so it goes with neither raw_items "
            "nor fixed items, such as those of iwl or n_hierarchies."
        )
    if config.stimuli.ranking and config.layout.n_hierarchies > 1:
        raise InputError("ranking names one hierarchy, so it does not go with n_hierarchies.")
    if config.sampler.link_only and config.sampler.block_steps:
        raise InputError("Give link_only or block_steps, not both.")
    chosen = config.training.checkpoints
    if isinstance(chosen, tuple) and max(chosen, default=0) > config.training.steps:
        raise InputError(f"checkpoints has a step past the last, {config.training.steps}.")
    can_link = config.task.paradigm == "linked_lists" and "link_only" in config.rules.reads
    if config.sampler.link_only and not can_link:
        raise InputError("link_only needs paradigm=linked_lists and regime=iwl.")


def require_fits(config: "Config") -> None:
    model, layout = config.model, config.layout
    if layout.n_classes and layout.joined:
        raise InputError("A class's label fills a token, so it needs layout=alternating.")
    longest = max(config.training_tasks, key=lambda task: task.n_examples)
    n_tokens = layout.n_tokens(longest.n_examples)
    layout.require_room(longest.n_examples)
    if layout.random_offset and layout.n_offsets(config.n_examples) < 2:
        raise InputError(f"random_offset needs n_positions above {config.n_tokens}.")
    if (pool := layout.n_hierarchies * longest.n_items * layout.item_width) > MAX_POOL_FLOATS:
        raise InputError(
            f"n_hierarchies asks for {pool:,} numbers; the limit is {MAX_POOL_FLOATS:,}."
        )
    width = model.n_heads * config.d_head
    parameters = model.n_layers * config.d_model * (4 * width + 8 * config.d_model * model.mlp)
    if parameters > MAX_PARAMETERS:
        raise InputError(
            f"The model would have {parameters:,} parameters; the limit is {MAX_PARAMETERS:,}."
        )
    asked = len(longest.build().pairs) if config.far_share == "all" else 2 * longest.n_examples
    rows = n_tokens + (config.sampler.queries or asked)
    floats_per_row = 4 * width + 2 * config.d_model + 2 * model.n_heads * rows
    floats = config.sampler.contexts * rows * floats_per_row * model.n_layers
    if floats > MAX_STEP_FLOATS:
        raise InputError(
            f"One step would hold {floats:,} activations; the limit is {MAX_STEP_FLOATS:,}. "
            "Use fewer contexts, queries or items, or a smaller model."
        )
