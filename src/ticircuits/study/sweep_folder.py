"""A sweep's folder: its cells, and the measures that are stored beside each run."""

from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.errors import RunFolderError
from ticircuits.folder import FORMAT_VERSION, Identity, RunFolder, read_versioned
from ticircuits.folder.versions import upgraded_measures, upgraded_own_measures, upgraded_sweep

MANIFEST, FAILURES = "sweep.json", "failures.json"
VERSION = version("ticircuits")


class SweptRun(RunFolder):
    """The folder of one seed of one cell."""

    @property
    def measures_path(self) -> Path:
        return self.path / "measures.json"

    @property
    def own_path(self) -> Path:
        return self.path / "own_measures.json"

    @property
    def is_done(self) -> bool:
        return self.finished or self.measures_path.exists()

    def _measures(self) -> dict[str, Any]:
        with files.reading(self.measures_path):
            return upgraded_measures(files.read_json(self.measures_path), self.path)

    @property
    def is_measured_as_another(self) -> bool:
        """Its weights were replaced after they were measured."""
        if not (self.finished and self.measures_path.exists()):
            return False
        return self._measures()["weights"] not in (None, self.weights_checksum())

    def measures(self, measured_by: str | None) -> list[dict[str, Any]]:
        """None at all, unless that version of the package took them from these weights."""
        if not self.measures_path.exists() or self.is_measured_as_another:
            return []
        stored = self._measures()
        return stored["rows"] if stored["measured_by"] == measured_by else []

    def write_measures(self, rows: list[dict[str, Any]]) -> None:
        if self.is_measured_as_another:
            self.own_path.unlink(missing_ok=True)
        stored = {"measured_by": VERSION, "weights": self.weights_checksum(), "rows": rows}
        files.write_json(self.measures_path, stored)

    def own_measures(self) -> dict[str, list[Any]]:
        """By name, a value and the number of the call that took it."""
        if not self.own_path.exists():
            return {}
        with files.reading(self.own_path):
            return upgraded_own_measures(files.read_json(self.own_path))


@dataclass(frozen=True)
class StoredCell:
    label: str
    folder: str
    preset: str
    values: dict[str, Any]  # of the grid's keys
    seeds: list[int]
    identity: Identity


@dataclass(frozen=True)
class SweepFolder:
    path: Path
    cells: dict[str, StoredCell]  # by label
    errors: dict[str, str]  # by "label/seed"
    calls: int = 0
    measured_by: str | None = VERSION

    @classmethod
    def read(cls, path: Path) -> "SweepFolder":
        if not (path / MANIFEST).exists():
            raise RunFolderError(f"{path} is not a sweep folder: it has no {MANIFEST}.")
        errors = files.read_json(path / FAILURES) if (path / FAILURES).exists() else {}
        with files.reading(path / MANIFEST):
            manifest, cells = upgraded_sweep(read_versioned(path / MANIFEST)), {}
            for cell in manifest["cells"]:
                about = (cell[key] for key in ("label", "folder", "preset", "values", "seeds"))
                identity = Identity.from_json(cell, manifest["format_version"])
                cells[cell["label"]] = StoredCell(*about, identity=identity)  # type: ignore[misc]
            return cls(path, cells, errors, manifest["calls"], manifest["measured_by"])

    def write(self) -> None:
        cells = [{**vars(cell), **cell.identity.as_json()} for cell in self.cells.values()]
        for cell in cells:
            del cell["identity"]
        about = {"format_version": FORMAT_VERSION, "calls": self.calls, "measured_by": VERSION}
        files.write_json(self.path / MANIFEST, {**about, "cells": cells})
        files.write_json(self.path / FAILURES, self.errors)

    def run(self, cell: StoredCell, seed: int) -> SweptRun:
        return SweptRun(self.path / "runs" / cell.folder / f"seed_{seed}")

    def trained(self) -> dict[str, StoredCell]:
        """The cells that have any result. If one seed finished, those that failed stay listed."""
        cells = {}
        for label, cell in self.cells.items():
            folders = (self.path / "runs" / cell.folder).glob("seed_*")
            if any(run.has_weights or run.is_done for run in map(SweptRun, folders)):
                done = [seed for seed in cell.seeds if self.run(cell, seed).is_done]
                failed = [seed for seed in cell.seeds if done and f"{label}/{seed}" in self.errors]
                cells[label] = replace(cell, seeds=[s for s in cell.seeds if s in done + failed])
        return cells
