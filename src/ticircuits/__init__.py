"""Train small transformers on transitive inference, and find the circuits that they learn."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ticircuits.config import PRESETS, Config, preset
from ticircuits.errors import DivergedError, InputError, RunFolderError, TicircuitsError

if TYPE_CHECKING:
    from ticircuits import circuits, viz
    from ticircuits.behaviour import Evaluation, evaluate, reference
    from ticircuits.items import load_stimuli
    from ticircuits.language import LanguageModel, language_model
    from ticircuits.run import Run
    from ticircuits.study import Sweep, load_sweep, report, reproduce, sweep
    from ticircuits.tasks import Batch, Episodes, PairBatch, World
    from ticircuits.training import Slurm, load, train
    from ticircuits.trials import Comparison, Trials, compare, read_trials

# Imported on first use: TransformerLens takes seconds to load, and `--help` should not wait.
_HOMES = {
    "Batch": "tasks",
    "Comparison": "trials",
    "Episodes": "tasks",
    "LanguageModel": "language",
    "Trials": "trials",
    "compare": "trials",
    "language_model": "language",
    "read_trials": "trials",
    "Evaluation": "behaviour",
    "PairBatch": "tasks",
    "Run": "run",
    "Slurm": "training",
    "Sweep": "study",
    "World": "tasks",
    "evaluate": "behaviour",
    "load": "training",
    "load_stimuli": "items",
    "load_sweep": "study",
    "reference": "behaviour",
    "report": "study",
    "reproduce": "study",
    "sweep": "study",
    "train": "training",
}

__all__ = [
    "PRESETS",
    "Batch",
    "Comparison",
    "Config",
    "DivergedError",
    "Episodes",
    "Evaluation",
    "InputError",
    "LanguageModel",
    "PairBatch",
    "Run",
    "RunFolderError",
    "Slurm",
    "Sweep",
    "TicircuitsError",
    "Trials",
    "World",
    "circuits",
    "compare",
    "evaluate",
    "language_model",
    "load",
    "load_stimuli",
    "load_sweep",
    "preset",
    "read_trials",
    "reference",
    "report",
    "reproduce",
    "sweep",
    "train",
    "viz",
]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
