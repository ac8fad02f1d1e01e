"""The run folder on disk. docs/run-format.md describes it."""

from ticircuits.folder.disk import History, RunFolder, Weights
from ticircuits.folder.identity import Identity, hook_probe
from ticircuits.folder.versions import FORMAT_VERSION, read_versioned

__all__ = [
    "FORMAT_VERSION",
    "History",
    "Identity",
    "RunFolder",
    "Weights",
    "hook_probe",
    "read_versioned",
]
