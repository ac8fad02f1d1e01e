"""Earlier formats are upgraded here as they are read, so no other code knows of them."""

from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.config import Config, Experience
from ticircuits.errors import RunFolderError

FORMAT_VERSION = 4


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
    if version < 4:
        experience = stored["experience"]
        # After reversal learning it had a pair in both orders, of which the later one counts.
        later = [asked for asked, _ in experience.get("first_asked", ())]
        pairs = [pair for pair in experience["in_weights"] if pair[::-1] not in later]
        experience = experience | {"in_weights": pairs, "is_complete": not stored["sampler"]}
        added = {"hook_probe": [], "frozen": [], "user_code": ["sampler"] * bool(stored["sampler"])}
        stored = added | stored | {"experience": experience}
    return stored


def upgraded_notes(notes: dict[str, Any], version: int, stamp: str) -> dict[str, Any]:
    """A run's history.json, or the notes in one of its tensor files."""
    if version < 2:
        trained_on = notes.get("names", [])[: notes.get("n_train")]
        notes = {"run": stamp, "pairs": [], "trained_on": trained_on, **notes}
    return notes


def upgraded_sweep(manifest: dict[str, Any]) -> dict[str, Any]:
    """Before format 4, all the cells had the same seeds."""
    cells = [{"seeds": manifest.get("seeds"), **cell} for cell in manifest["cells"]]
    return {"calls": 0, "measured_by": None, **manifest, "cells": cells}


def upgraded_measures(stored: Any, run: Path) -> dict[str, Any]:
    """A measures.json. Before format 4 it had rows alone, and in format 1 no final loss."""
    if isinstance(stored, dict):
        return stored
    history = run / "history.json"
    can_add_loss = all(row["name"] != "final_loss" for row in stored) and history.exists()
    # The loss under a user's sampler has no known scale.
    if can_add_loss and not read_versioned(run / "config.json")["sampler"]:
        about = {"model": "transformer", "measure": "learning", "name": "final_loss"}
        stored = [*stored, {**about, "value": files.read_json(history)["curves"][-1]["loss"]}]
    return {"measured_by": None, "weights": None, "rows": stored}


def upgraded_own_measures(stored: dict[str, Any]) -> dict[str, list[Any]]:
    """By name, a value and the number of the call that took it. Format 2 has the value alone."""
    return {name: each if isinstance(each, list) else [each, 0] for name, each in stored.items()}
