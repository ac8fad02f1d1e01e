"""Earlier formats are upgraded here as they are read, so no other code knows of them."""

from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.config import Config, Experience
from ticircuits.errors import RunFolderError

FORMAT_VERSION = 3
_SAMPLER_PROBE = 16  # formats 1 and 2 went on with the model's outputs


def read_versioned(path: Path) -> dict[str, Any]:
    stored = files.read_json(path)
    with files.reading(path):
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise RunFolderError(
                f"{path.parent} has format version {version}, newer than the {FORMAT_VERSION} "
                "that this ticircuits reads. Upgrade ticircuits."
            )
    return stored


def upgraded_identity(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """A run's config.json, or a cell of a sweep.json."""
    if version < 2:
        experience = Experience.of(Config.parse(stored["config"]))
        stored = {"experience": experience.model_dump(), "edited": None, **stored}
    if version < 3:
        probe = stored["probe"][:_SAMPLER_PROBE] if stored["sampler"] else []
        stored = {"hook_probe": [], **stored, "probe": probe}
    return stored


def upgraded_notes(notes: dict[str, Any], version: int, stamp: str) -> dict[str, Any]:
    """A run's history.json, or the notes in one of its tensor files."""
    if version < 2:
        trained_on = notes.get("names", [])[: notes.get("n_train")]
        notes = {"run": stamp, "pairs": [], "trained_on": trained_on, **notes}
    return notes


def upgraded_measures(rows: list[dict[str, Any]], run: Path) -> list[dict[str, Any]]:
    """A sweep's measures.json. In format 1 the final loss is in the run's history alone."""
    if any(row["name"] == "final_loss" for row in rows) or not (run / "history.json").exists():
        return rows
    if read_versioned(run / "config.json")["sampler"]:  # its loss has no known scale
        return rows
    loss = files.read_json(run / "history.json")["curves"][-1]["loss"]
    about = {"model": "transformer", "measure": "learning", "name": "final_loss"}
    return [*rows, {**about, "value": loss}]


def upgraded_own_measures(stored: dict[str, Any]) -> dict[str, list[Any]]:
    """By name, a value and the number of the call that took it. Format 2 has the value alone."""
    return {name: each if isinstance(each, list) else [each, 0] for name, each in stored.items()}
