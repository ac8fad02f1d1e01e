"""The files of one run."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ticircuits import files
from ticircuits.errors import RunFolderError
from ticircuits.folder.identity import Identity
from ticircuits.folder.versions import FORMAT_VERSION, read_versioned, upgraded_notes
from ticircuits.items import Items
from ticircuits.items.prepare import are_named_alike
from ticircuits.model import Transformer
from ticircuits.model.precision import agree

Weights = Mapping[str, Tensor]


def storable(row: Mapping[Any, Any]) -> dict[str, Any]:
    """JSON has numbers and text, and null in place of NaN and infinity."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        return value if isinstance(value, int | None) else str(value)

    return {str(name): cell(value) for name, value in row.items()}


@dataclass
class History:
    """The rows that training records, as they are stored."""

    curves: list[dict[str, Any]] = field(default_factory=list)
    heads: list[dict[str, Any]] = field(default_factory=list)
    pairs: list[dict[str, Any]] = field(default_factory=list)

    def tables(self) -> dict[str, pd.DataFrame]:
        """By their names in a `Run`."""

        def table(rows: list[dict[str, Any]], *levels: str) -> pd.DataFrame:
            if not rows:
                return pd.DataFrame()
            frame = pd.DataFrame(rows).set_index(list(levels))
            return frame.astype({name: float for name in frame if frame[name].isna().all()})

        return {
            "history": table(self.curves, "step"),
            "head_history": table(self.heads, "step", "layer", "head"),
            "pair_history": table(self.pairs, "step", "pair"),
        }

    @classmethod
    def of(cls, *tables: pd.DataFrame) -> "History":
        rows = (table.reset_index().to_dict("records") for table in tables)
        return cls(*([storable(row) for row in each] for each in rows))


class RunFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()  # the user may change directory later
        self.manifest = self.path / "config.json"
        self.model = self.path / "model.safetensors"
        self._items = self.path / "items.safetensors"
        self._history = self.path / "history.json"
        self._resume = self.path / "resume.safetensors"
        self._hooked = self.path / "hooked.safetensors"
        self._checkpoints = self.path / "checkpoints"

    @property
    def finished(self) -> bool:
        return self.model.exists()

    @cached_property
    def _stored(self) -> dict[str, Any]:
        if not self.manifest.exists():
            why = "it has no config.json" if self.path.exists() else "it does not exist"
            raise RunFolderError(f"{self.path} is not a run folder: {why}.")
        return read_versioned(self.manifest)

    @cached_property
    def _stamp(self) -> str:
        """What marks this run's files."""
        return hashlib.sha256(json.dumps(self._stored, sort_keys=True).encode()).hexdigest()[:16]

    def identity(self, **at_end: Any) -> Identity:
        with files.reading(self.manifest):
            return Identity.from_json(self._stored | at_end, self._stored["format_version"])

    def _notes(self, path: Path) -> dict[str, Any]:
        """All of a JSON file, or what a tensor file holds besides its tensors."""
        version = self._stored["format_version"]  # first, since this may be no run folder at all
        notes = files.read_json(path) if path.suffix == ".json" else files.read_notes(path)
        with files.reading(path):
            notes = upgraded_notes({**notes}, version, self._stamp)
        if notes.get("run") != self._stamp:
            raise RunFolderError(
                f"{path} does not belong with {self.manifest}: one of them is from another run, "
                "or was edited. Put the original back, or train again in a new folder."
            )
        return notes

    def read_tensors(self, path: Path) -> dict[str, Tensor]:
        self._notes(path)
        return files.read_tensors(path)

    def _write_tensors(self, path: Path, tensors: Mapping[str, Tensor], **notes: Any) -> None:
        files.write_tensors(path, tensors, run=self._stamp, **notes)

    @property
    def has_weights(self) -> bool:
        """Trained ones. Those of step 0 follow from the settings."""
        return self.finished or self._resume.exists() or any(self.checkpoints())

    def check_usable(self, identity: Identity, items: Items) -> None:
        """The folder must hold this very run, or no trained weights and nothing of the user's."""
        if not self.manifest.exists():
            files.require_empty(self.path)
            return
        stored = self.identity()
        if not self.has_weights:
            return
        differences = stored.differences(identity)
        if not differences and not are_named_alike(self.read_items(), items):
            differences = ["its items have other names"]
        way_out = "Choose another folder, or give its config.json as the recipe to go on with it."
        if stored.config.differences(identity.config) == ["steps"]:
            way_out = (
                f"To train it for more steps, choose another folder and pass start='{self.path}'."
            )
        if differences:
            raise RunFolderError(
                f"{self.path} holds a different run ({'; '.join(differences[:3])}). {way_out}"
            )

    def claim(self, identity: Identity, items: Items) -> "RunFolder":
        """Start or rejoin a run. It gives the folder as it then is."""
        folder = RunFolder(self.path)
        folder.check_usable(identity, items)
        if folder.has_weights:
            return folder
        for step in folder.checkpoints():
            self._checkpoint(step).unlink()
        files.write_json(self.manifest, {"format_version": FORMAT_VERSION, **identity.as_json()})
        folder = RunFolder(self.path)
        tensors = {name: each for name, each in vars(items).items() if isinstance(each, Tensor)}
        notes = {name: each for name, each in vars(items).items() if name not in tensors}
        folder._write_tensors(self._items, tensors, **notes)
        return folder

    def read_items(self) -> Items:
        tensors, notes = self.read_tensors(self._items), self._notes(self._items)
        with files.reading(self._items):
            return Items(
                tensors["vectors"],
                notes["n_train"],
                tuple(notes["names"]),
                notes["digest"],
                notes["description"],
                tuple(notes["trained_on"]),
                tensors.get("projection"),
                tuple(notes.get("keys", ())),
            )

    def read_history(self) -> History:
        stored = self._notes(self._history)
        with files.reading(self._history):
            return History(stored["curves"], stored["heads"], stored["pairs"])

    def final_identity(self) -> Identity:
        """With what was known only once training had ended, where the format keeps that."""
        return self.identity(**self._notes(self.model).get("at_end", {}))

    @torch.no_grad()
    def answers_as_stored(self, model: Transformer) -> bool:
        """Format 2 has no probe of its hooks, but a few of the trained model's answers."""
        if not self._hooked.exists():
            return True
        stored = self.read_tensors(self._hooked)
        return agree(model(stored["tokens"].to(model.W_U))[:, -1].cpu(), stored["outputs"], 1e-3)

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step_{step:08}.safetensors"

    def write_checkpoint(self, step: int, weights: Weights) -> None:
        self._write_tensors(self._checkpoint(step), weights)

    def checkpoints(self) -> dict[int, Callable[[], Weights]]:
        paths = sorted(self._checkpoints.glob(f"step_{'[0-9]' * 8}.safetensors"))
        return {int(path.stem[-8:]): partial(self.read_tensors, path) for path in paths}

    def write_resume(self, step: int, state: Mapping[str, Tensor], history: History) -> None:
        self._write_tensors(self._resume, state, step=step, history=vars(history))

    def read_resume(self) -> tuple[int, dict[str, Tensor], History]:
        """The steps taken, the state after them, and their history."""
        if not self._resume.exists():
            return 0, {}, History()
        try:
            tensors, notes = self.read_tensors(self._resume), self._notes(self._resume)
            with files.reading(self._resume):
                return notes["step"], tensors, History(**notes["history"])
        except RunFolderError as error:
            way_out = f"Delete {self._resume.name} to train this run again from its first step."
            raise RunFolderError(f"{str(error).rstrip('.')}. {way_out}") from None

    def lacks_record(self) -> bool:
        """Formats before 4 do not say."""
        return "record" not in self._stored.get("user_code", ["record"])

    def weights_checksum(self) -> str | None:
        return files.read_notes(self.model)["sha256"] if self.finished else None

    def steps_saved(self) -> int:
        try:
            return files.read_notes(self._resume)["step"]
        except RunFolderError:
            return 0

    def holds(self, weights: Weights, history: History) -> bool:
        same_weights = files.checksum(self.read_tensors(self.model)) == files.checksum(weights)
        return same_weights and History.of(*self.read_history().tables().values()) == history

    def finish(self, weights: Weights, history: History, identity: Identity) -> None:
        files.write_json(self._history, {**vars(history), "run": self._stamp})
        at_end = {key: identity.as_json()[key] for key in ("experience", "hook_probe")}
        self._write_tensors(self.model, weights, at_end=at_end)  # last: it means "finished"
        self._resume.unlink(missing_ok=True)
