"""The worlds that a run is tested in, and which questions it cannot be asked."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ticircuits.config import Config
from ticircuits.errors import InputError, require_choice
from ticircuits.items import ItemSource, load_stimuli, prepare_test_items
from ticircuits.tasks import SOURCES, SamplerWorld

if TYPE_CHECKING:
    from ticircuits.run.record import Run


def _check_source(run: "Run", source: str, config: Config, items: ItemSource) -> None:
    require_choice("source", source, SOURCES)
    if source != "context" and run.source != "weights" and not run.experience.in_weights:
        raise InputError(
            f"source='{source}' asks about the items that a model was trained on, and this one has "
            "none that are known. Use source='context', with `items` for any of your own."
        )
    held = max(run.task.n_items, len(run.model.hierarchy))
    if source != "context" and config.task.n_items > held:
        raise InputError(f"This model holds only {held} items in its weights.")
    if source != "context" and items is not None:
        raise InputError(
            f"With source='{source}' the queries are about the items that the model learned, "
            "so it cannot be tested on others. Train it on yours, or pass source='context'."
        )
    if source == "weights" and config.task.hold_out_query:
        raise InputError("hold_out_query needs a source that shows the answer in context.")


def held_out_world(
    run: "Run", source: str, items: ItemSource, extrapolate: bool, task_changes: Mapping[str, Any]
) -> SamplerWorld:
    config = run.config.asking(task_changes)
    _check_source(run, source, config, items)
    pool = run.items
    if items is not None:
        pool = prepare_test_items(load_stimuli(items, progress=False), run.items, config)
    filler = run.experience.filler.model_copy(update={"hold_out_query": False})
    world = SamplerWorld(
        config, pool, held_out=True, filler=filler if source == "weights" else None
    )
    if source != "context":
        world.task = replace(world.task, learned=run.experience.in_weights)
    if source == "weights":  # the context shows nothing, so only training can have shown a pair
        shown_up_to = min(world.task.max_distance, run.task.max_distance)
        world.task = replace(world.task, max_distance=shown_up_to)
    config.layout.require_room(world.n_examples(source))
    if not extrapolate:
        run.experience.require_length(world.n_examples(source))
    return world
