"""Atomic writes, folder locks, and tensor files that notice when they are damaged."""

import hashlib
import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ticircuits.errors import RunFolderError

PathLike = str | Path


def write_atomically(path: Path, content: bytes | str) -> None:
    """A reader sees the old file or the new one, even if this process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report any failure to make sense of a stored file as damage to that file."""
    try:
        yield
    except FileNotFoundError:
        raise RunFolderError(f"{path} is missing.") from None
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise RunFolderError(f"{path} is damaged: {error}") from None


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


def checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def write_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: Any) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {"notes": json.dumps({"sha256": checksum(plain), **notes})}
    write_atomically(path, safetensors.torch.save(plain, header))


def read_notes(path: Path) -> dict[str, Any]:
    with reading(path), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["notes"])


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    with reading(path):
        tensors = safetensors.torch.load(path.read_bytes())
        if checksum(tensors) != read_notes(path)["sha256"]:
            raise ValueError("its checksum does not match")
    return tensors


def visible_entries(folder: Path) -> list[Path]:
    """What a folder holds, apart from locks, half-written files and a file manager's litter."""
    litter = ("thumbs.db", "desktop.ini")
    return sorted(p for p in folder.glob("[!.]*") if p.name.lower() not in litter)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder. The system frees the lock of a killed process."""
    if folder.exists() and not folder.is_dir():
        raise RunFolderError(f"{folder} is a file, not a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The wait lets the workers of a command that was just killed notice and leave.
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=2)
    except filelock.Timeout:
        raise RunFolderError(f"{folder} is in use by another process.") from None
    with lock:
        for leftover in folder.glob(".*.partial"):
            leftover.unlink()
        yield
