"""Settings, presets and tasks. Nothing here imports torch, so mistakes are reported at once."""

from ticircuits.config.experience import Experience
from ticircuits.config.experiment import resolve
from ticircuits.config.layout import Layout
from ticircuits.config.presets import PRESETS, REPRODUCED, SHIPPED, preset
from ticircuits.config.regimes import REGIMES, Regime
from ticircuits.config.sections import ModelSettings, TaskSettings
from ticircuits.config.settings import Config
from ticircuits.config.task import GROUPS, SHOWN_GROUPS, Pair, Task

__all__ = [
    "GROUPS",
    "PRESETS",
    "REGIMES",
    "REPRODUCED",
    "SHIPPED",
    "SHOWN_GROUPS",
    "Config",
    "Experience",
    "Layout",
    "ModelSettings",
    "Pair",
    "Regime",
    "Task",
    "TaskSettings",
    "preset",
    "resolve",
]
