"""Settings, presets and tasks. Nothing here imports torch, so mistakes are reported at once."""

from ticircuits.config.experiment import resolve
from ticircuits.config.presets import PRESETS, REGIMES, preset
from ticircuits.config.settings import Config, ModelSettings
from ticircuits.config.task import GROUPS, SHOWN_GROUPS, Pair, Task

__all__ = [
    "GROUPS",
    "PRESETS",
    "REGIMES",
    "SHOWN_GROUPS",
    "Config",
    "ModelSettings",
    "Pair",
    "Task",
    "preset",
    "resolve",
]
