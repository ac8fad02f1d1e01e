"""The run folder on disk. docs/run-format.md describes it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from ticircuits import files
from ticircuits.config import Config
from ticircuits.errors import RunFolderError
from ticircuits.items import Items
from ticircuits.run import Weights

FORMAT_VERSION = 1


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
    curves: list[dict[str, Any]] = field(default_factory=list)
    heads: list[dict[str, Any]] = field(default_factory=list)

    def tables(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        curves = pd.DataFrame(self.curves).set_index("step").astype(float)
        heads = pd.DataFrame(self.heads).set_index(["step", "layer", "head"]).astype(float)
        curves.attrs["analysis"], heads.attrs["analysis"] = "history", "head_history"
        return curves, heads


@dataclass(frozen=True)
class Identity:
    """Two runs are the same run if all of this agrees."""

    config: Config
    items: str  # a digest of their content
    start: str | None = None  # a digest of the weights that were fine-tuned
    sampler: str | None = None
    hooks: tuple[str, ...] = ()
    probe: tuple[float, ...] = ()  # stands for users' code: its first targets and outputs

    def differences(self, other: "Identity") -> list[str]:
        ours, theirs = self.config.flat(), other.config.flat()
        found = [
            f"{key} is {ours[key]}, not {theirs[key]}" for key in ours if ours[key] != theirs[key]
        ]
        for name in ("items", "start", "sampler", "hooks"):
            if getattr(self, name) != getattr(other, name):
                found.append(f"not the same {name}")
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
            names = {key: stored[key] for key in ("items", "start", "sampler")}
            config = Config.parse(stored["config"])
            return Identity(
                config, **names, hooks=tuple(stored["hooks"]), probe=tuple(stored["probe"])
            )

    def check_usable(self, identity: Identity) -> None:
        """The folder must be empty, or hold this very run."""
        if self.manifest.exists():
            if differences := self.identity().differences(identity):
                raise RunFolderError(
                    f"{self.path} holds a different run ({'; '.join(differences[:3])}). "
                    "Choose another folder."
                )
        elif files.visible_entries(self.path):
            raise RunFolderError(f"{self.path} holds other files. Choose a new or empty folder.")

    def claim(self, identity: Identity, items: Items) -> Items:
        """Start or rejoin a run. A resumed run goes on with the very vectors it began with."""
        self.check_usable(identity)
        if not self.manifest.exists():
            fields = {**vars(identity), "config": identity.config.model_dump()}
            files.write_json(self.manifest, {"format_version": FORMAT_VERSION, **fields})
        if not self._items.exists():
            notes = {key: value for key, value in vars(items).items() if key != "vectors"}
            files.write_tensors(self._items, {"vectors": items.vectors}, **notes)
        return self.read_items()

    def read_items(self) -> Items:
        tensors, notes = files.read_tensors(self._items), files.read_notes(self._items)
        with files.reading(self._items):
            names, rest = tuple(notes["names"]), (notes["digest"], notes["description"])
            return Items(tensors["vectors"], notes["n_train"], names, *rest)

    def read_history(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        with files.reading(self._history):
            return History(**files.read_json(self._history)).tables()

    def write_checkpoint(self, step: int, weights: Weights) -> None:
        files.write_tensors(self._checkpoints / f"step_{step:08}.safetensors", weights)

    def checkpoints(self) -> dict[int, Callable[[], Weights]]:
        paths = sorted(self._checkpoints.absolute().glob(f"step_{'[0-9]' * 8}.safetensors"))
        return {int(path.stem[-8:]): partial(files.read_tensors, path) for path in paths}

    def write_resume(self, step: int, state: Mapping[str, Tensor], history: History) -> None:
        files.write_tensors(self._resume, state, step=step, history=vars(history))

    def read_resume(self, state: Mapping[str, Tensor]) -> tuple[int, History]:
        """Restore `state` in place, if there is anything to resume from."""
        if not self._resume.exists():
            return 0, History()
        tensors, notes = files.read_tensors(self._resume), files.read_notes(self._resume)
        with files.reading(self._resume):
            for name, tensor in state.items():
                tensor.detach().copy_(tensors[name])
            return notes["step"], History(**notes["history"])

    def steps_saved(self) -> int:
        try:
            return files.read_notes(self._resume)["step"]
        except RunFolderError:
            return 0

    def finish(self, weights: Weights, history: History) -> None:
        files.write_json(self._history, vars(history))
        files.write_tensors(self.model, weights)  # last: its presence means "finished"
        self._resume.unlink(missing_ok=True)
