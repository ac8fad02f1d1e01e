"""A setting that would make no difference is refused, so that nobody believes that it made one."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ticircuits.config.regimes import REGIMES
from ticircuits.errors import InputError

if TYPE_CHECKING:
    from ticircuits.config.settings import Config


def why_unread(config: "Config", key: str) -> str | None:
    """Why this setting's value makes no difference here, if it makes none."""
    readers = [name for name, regime in REGIMES.items() if key in regime.reads]
    if readers and config.regime not in readers:
        return f"it is read by {' and '.join(readers)}, and the regime is {config.regime}"
    if key == "position_scale" and not config.model.n_positions:
        return "the model has no positions"
    uses_items = config.rules.trains_on or config.rules.copies
    if key == "item_length" and config.stimuli.raw_items and uses_items:
        return "raw_items leaves items at the length that they have"
    if key == "queries" and (config.sampler.queries or 0) > (most := _most_queries(config)):
        return f"a context has only {most} pairs to ask"
    task = config.task.build()
    if key == "max_distance" and task.max_distance > task.longest_distance:
        return f"no pair of this task is more than {task.longest_distance} apart"
    if key == "far_share" and config.far_share and not task.far:
        return "this task shows every pair that it determines"
    return None


def require_effect(config: "Config", keys: Iterable[str]) -> None:
    for key in keys:
        if reason := why_unread(config, key):
            raise InputError(f"{key}={config.flat()[key]} would do nothing: {reason}.")


def _most_queries(config: "Config") -> float:
    if not config.rules.trains_on:
        return config.n_examples if config.rules.copies else math.inf
    if config.task.hold_out_query or config.sampler.block_steps:
        return 2
    one_order = config.rules.source == "weights" and not config.task.both_orders
    n_pairs = len(
        config.trained_pairs if config.far_share in (0, "all") else config.task.build().shown
    )
    return n_pairs * (1 if one_order else 2)
