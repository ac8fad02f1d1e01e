"""The run folder on disk. docs/run-format.md describes it."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from ticircuits import files
from ticircuits.config import Config, Experience
from ticircuits.errors import RunFolderError
from ticircuits.items import Items
from ticircuits.model import Transformer
from ticircuits.model.hooks import repeatable_outputs
from ticircuits.model.precision import agree

FORMAT_VERSION = 2
Weights = Mapping[str, Tensor]


def read_versioned(path: Path) -> dict[str, Any]:
    stored = files.read_json(path)
    with files.reading(path):
        if (version := stored["format_version"]) > FORMAT_VERSION:
            raise RunFolderError(
                f"{path.parent} has format version {version}, newer than the {FORMAT_VERSION} "
                "that this ticircuits reads. Upgrade ticircuits."
            )
    return stored


@dataclass
class History:
    """The rows that training records, as they are stored."""

    curves: list[dict[str, Any]] = field(default_factory=list)
    heads: list[dict[str, Any]] = field(default_factory=list)
    pairs: list[dict[str, Any]] = field(default_factory=list)

    def tables(self) -> dict[str, pd.DataFrame]:
        """By their names in a `Run`."""

        def table(rows: list[dict[str, Any]], *levels: str) -> pd.DataFrame:
            return (
                pd.DataFrame(rows).set_index(list(levels)).astype(float) if rows else pd.DataFrame()
            )

        return {
            "history": table(self.curves, "step"),
            "head_history": table(self.heads, "step", "layer", "head"),
            "pair_history": table(self.pairs, "step", "pair"),
        }

    @staticmethod
    def rows(table: pd.DataFrame) -> list[dict[str, Any]]:
        return json.loads(table.reset_index().to_json(orient="records", double_precision=15))


@dataclass(frozen=True)
class Identity:
    """Two runs are the same run if all of this agrees."""

    config: Config
    items: str  # a digest of their content
    start: str | None = None  # a digest of the weights that were fine-tuned
    sampler: str | None = None
    hooks: tuple[str, ...] = ()
    probe: tuple[float, ...] = ()  # stands for users' code: its first targets and outputs
    experience: Experience | None = None  # follows from the rest; None in format version 1
    edited: str | None = None  # a digest of weights that were changed after training

    def as_json(self) -> dict[str, Any]:
        experience = self.experience and self.experience.model_dump()
        return {**vars(self), "config": self.config.model_dump(), "experience": experience}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Identity":
        experience = stored.get("experience")
        return cls(
            Config.parse(stored["config"]),
            stored["items"],
            stored["start"],
            stored["sampler"],
            tuple(stored["hooks"]),
            tuple(stored["probe"]),
            experience and Experience.model_validate(experience),
            stored.get("edited"),
        )

    def differences(self, other: "Identity") -> list[str]:
        ours, theirs = self.config.flat(), other.config.flat()
        keys = self.config.differences(other.config)
        found = [f"{key} is {ours[key]}, not {theirs[key]}" for key in keys]
        for name in ("items", "start", "sampler", "hooks"):
            if getattr(self, name) != getattr(other, name):
                found.append(f"not the same {name}")
        if self.edited != other.edited:
            found.append("its weights were edited")
        pairs = zip(self.probe, other.probe, strict=False)
        if not found and any(abs(a - b) > 1e-5 * (1 + abs(a)) for a, b in pairs):
            found.append("its sampler or hooks behave differently")
        return found


class RunFolder:
    def __init__(self, path: files.PathLike) -> None:
        self.path = Path(path).expanduser()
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

    def identity(self) -> Identity:
        if not self.manifest.exists():
            why = "it has no config.json" if self.path.exists() else "it does not exist"
            raise RunFolderError(f"{self.path} is not a run folder: {why}.")
        stored = read_versioned(self.manifest)
        with files.reading(self.manifest):
            return Identity.from_json(stored)

    @cached_property
    def _stamps(self) -> tuple[str | None, ...]:
        """What marks this run's files: a digest of config.json, or in version 1 nothing."""
        stored = read_versioned(self.manifest)
        digest = hashlib.sha256(json.dumps(stored, sort_keys=True).encode()).hexdigest()[:16]
        return (digest, None) if stored["format_version"] == 1 else (digest,)

    def _check_stamp(self, path: Path, notes: Mapping[str, Any]) -> None:
        if notes.get("run") not in self._stamps:
            raise RunFolderError(
                f"{path} does not belong with {self.manifest}: one of them is from another run, "
                "or was edited. Put the original back, or train again in a new folder."
            )

    def read_tensors(self, path: Path) -> dict[str, Tensor]:
        tensors = files.read_tensors(path)
        self._check_stamp(path, files.read_notes(path))
        return tensors

    def _write_tensors(self, path: Path, tensors: Mapping[str, Tensor], **notes: Any) -> None:
        files.write_tensors(path, tensors, run=self._stamps[0], **notes)

    def check_usable(self, identity: Identity) -> None:
        """The folder must be empty, or hold this very run."""
        if self.manifest.exists():
            if differences := self.identity().differences(identity):
                raise RunFolderError(
                    f"{self.path} holds a different run ({'; '.join(differences[:3])}). "
                    "Choose another folder, or give its config.json as the recipe to go on with it."
                )
        elif files.visible_entries(self.path):
            raise RunFolderError(f"{self.path} holds other files. Choose a new or empty folder.")

    def claim(self, identity: Identity, items: Items) -> Items:
        """Start or rejoin a run. A resumed run goes on with the very vectors it began with."""
        self.check_usable(identity)
        if not self.manifest.exists():
            files.write_json(
                self.manifest, {"format_version": FORMAT_VERSION, **identity.as_json()}
            )
        if not self._items.exists():
            notes = {key: value for key, value in vars(items).items() if key != "vectors"}
            self._write_tensors(self._items, {"vectors": items.vectors}, **notes)
        return self.read_items()

    def read_items(self) -> Items:
        tensors, notes = self.read_tensors(self._items), files.read_notes(self._items)
        with files.reading(self._items):
            return Items(
                tensors["vectors"],
                notes["n_train"],
                tuple(notes["names"]),
                notes["digest"],
                notes["description"],
                tuple(notes.get("trained_on", ())),
            )

    def read_history(self) -> dict[str, pd.DataFrame]:
        stored = files.read_json(self._history)
        with files.reading(self._history):
            tables = History(stored["curves"], stored["heads"], stored.get("pairs", [])).tables()
        self._check_stamp(self._history, stored)
        return tables

    def check_hooks(self, model: Transformer) -> None:
        """A hook is known by what it does: the model must answer as it did when it was saved."""
        if not self._hooked.exists():
            return
        stored = self.read_tensors(self._hooked)
        outputs = repeatable_outputs(model, stored["tokens"])
        if outputs is None or not agree(outputs, stored["outputs"], 1e-3):
            raise RunFolderError(
                f"{self.path} was trained with other hooks: with these, the model does not give "
                "the answers that it gave then."
            )

    def write_checkpoint(self, step: int, weights: Weights) -> None:
        self._write_tensors(self._checkpoints / f"step_{step:08}.safetensors", weights)

    def checkpoints(self) -> dict[int, Callable[[], Weights]]:
        anywhere = RunFolder(self.path.absolute())  # the user may change directory before reading
        paths = sorted(anywhere._checkpoints.glob(f"step_{'[0-9]' * 8}.safetensors"))
        return {int(path.stem[-8:]): partial(anywhere.read_tensors, path) for path in paths}

    def write_resume(self, step: int, state: Mapping[str, Tensor], history: History) -> None:
        self._write_tensors(self._resume, state, step=step, history=vars(history))

    def read_resume(self, state: Mapping[str, Tensor]) -> tuple[int, History]:
        """Restore `state` in place, if there is anything to resume from."""
        if not self._resume.exists():
            return 0, History()
        try:
            tensors, notes = self.read_tensors(self._resume), files.read_notes(self._resume)
            with files.reading(self._resume):
                for name, tensor in state.items():
                    tensor.detach().copy_(tensors[name])
                return notes["step"], History(**notes["history"])
        except RunFolderError as error:
            way_out = f"Delete {self._resume.name} to train this run again from its first step."
            raise RunFolderError(f"{str(error).rstrip('.')}. {way_out}") from None

    def steps_saved(self) -> int:
        try:
            return files.read_notes(self._resume)["step"]
        except RunFolderError:
            return 0

    def finish(self, model: Transformer, history: History, tokens: Tensor | None) -> None:
        """`tokens` are for a model with hooks, whose answers to them are kept."""
        files.write_json(self._history, {**vars(history), "run": self._stamps[0]})
        if tokens is not None and (outputs := repeatable_outputs(model, tokens)) is not None:
            self._write_tensors(self._hooked, {"tokens": tokens, "outputs": outputs})
        self._write_tensors(self.model, model.weights())  # last: it means "finished"
        self._resume.unlink(missing_ok=True)
