"""Writing that loses nothing, folder locks, and tensor files that notice when they are damaged."""

import errno
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import filelock
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ticircuits.errors import KeptFileError, RunFolderError

PathLike = str | Path
PACKAGE = Path(__file__).resolve().parent
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)
_RECORD = ".ticircuits"  # a folder beside the files that we wrote, with the digest of each


def _replace(new: Path, path: Path) -> None:
    """Windows refuses for as long as a reader has the old file open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            new.replace(path)
            return
        time.sleep(pause)
    new.replace(path)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    if path.resolve().is_relative_to(PACKAGE):
        raise RunFolderError(f"{path} is inside the installed package. Choose another place.")
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        way_out = "Free some space" if is_full else "Make it writable or choose another place"
        raise RunFolderError(
            f"Cannot write {path}: {error.strerror}. {way_out}, and run the same command again."
        ) from None


def write_atomically(path: Path, content: bytes | str) -> None:
    """A reader sees the old file or the new one, even if this process is killed."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _record_of(path: Path) -> Path:
    return path.parent / _RECORD / f"{path.name}.sha256"


def require_writable(path: Path) -> None:
    """Refuse now, before the work, a place where nothing can be written."""
    with _writing(path):
        place = next(folder for folder in path.absolute().parents if folder.exists())
        if not place.is_dir():
            raise RunFolderError(f"{place} is a file, not a folder.")
        if path.is_dir():
            raise RunFolderError(f"{path} is a folder, not a file.")
        if not os.access(place, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def write(path: Path, content: bytes | str, overwrite: bool = False) -> None:
    """Write a page, figure or table. It changes only what we wrote there, as we wrote it."""
    require_writable(path)
    content = content.encode() if isinstance(content, str) else content
    record, digests = _record_of(path), [_digest(content)]
    if path.exists() and not overwrite:
        with _writing(path):
            present = _digest(path.read_bytes())
            is_ours = record.exists() and present.encode() in record.read_bytes()
        if not is_ours and present not in digests:
            raise KeptFileError(
                f"{path} is kept, since ticircuits has no record of writing it as it now is. Move "
                "or delete it, or write elsewhere."
            )
        digests.append(present)  # it stays ours if we are killed before it is replaced
    write_atomically(record.with_name(".gitignore"), "*\n")
    write_atomically(record, "\n".join(digests))
    write_atomically(path, content)


def write_beside_any_other(path: Path, content: str) -> None:
    """A file that `write` would keep gets a free name, such as results.earlier-1.csv."""
    try:
        write(path, content)
    except KeptFileError:
        names = (path.with_stem(f"{path.stem}.earlier-{number}") for number in count(1))
        path.rename(next(name for name in names if not name.exists()))
        write(path, content)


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


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path):
        tensors = safetensors.torch.load(path.read_bytes())
        if checksum(tensors) != read_notes(path)["sha256"]:
            raise ValueError("its checksum does not match")
    return tensors


def require_empty(folder: Path) -> None:
    """Apart from locks, half-written files and a file manager's litter."""
    if {path.name.lower() for path in folder.glob("[!.]*")} - {"thumbs.db", "desktop.ini"}:
        raise RunFolderError(f"{folder} holds other files. Choose a new or empty folder.")


def _acquire(folder: Path) -> filelock.AcquireReturnProxy:
    try:
        # The wait lets the workers of a command that was just killed notice and leave.
        return filelock.FileLock(folder / ".lock").acquire(timeout=2)
    except filelock.Timeout:
        raise RunFolderError(
            f"{folder} is in use by another process. Wait for it to end, or stop it."
        ) from None
    except (OSError, NotImplementedError) as error:
        if getattr(error, "errno", errno.ENOLCK) not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
    marker = folder / ".in-use"  # this file system has no locks, so a file has to stand for one
    try:
        return filelock.SoftFileLock(marker).acquire(timeout=2)
    except filelock.Timeout:
        raise RunFolderError(
            f"{folder} is in use by another process. If none is running, delete {marker}."
        ) from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder. The system frees the lock of a killed process."""
    if folder.exists() and not folder.is_dir():
        raise RunFolderError(f"{folder} is a file, not a folder.")
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = _acquire(folder)
    with lock:
        for leftover in folder.glob(f".*.{'[0-9a-f]' * 8}.partial"):
            leftover.unlink()
        yield
