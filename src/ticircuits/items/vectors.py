"""Reading users' own vectors from .npy and .safetensors files."""

import math
from pathlib import Path

import numpy as np
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ticircuits.errors import InputError

VECTOR_SUFFIXES = (".npy", ".safetensors")
MAX_NUMBERS = 100_000_000

Named = tuple[list[str], Float[Tensor, "item width"]]


def _check_size(shapes: list[tuple[int, ...]]) -> None:
    if sum(map(math.prod, shapes)) > MAX_NUMBERS:
        raise ValueError(f"it holds more than the limit of {MAX_NUMBERS:,} numbers")


def _rows(stem: str, matrix: Tensor) -> Named:
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"expected the shape (items, width), got {tuple(matrix.shape)}")
    return [f"{stem}[{row}]" for row in range(len(matrix))], matrix


def _read_npy(path: Path) -> Named:
    array = np.lib.format.open_memmap(path, mode="r")  # reads only the header, and no pickles
    _check_size([array.shape])
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected real numbers, got {array.dtype}")
    return _rows(path.stem, torch.from_numpy(np.array(array, dtype=np.float32, order="C")))


def _read_safetensors(path: Path) -> Named:
    with safe_open(path, "pt") as file:
        names = sorted(file.keys())
        shapes = [tuple(file.get_slice(name).get_shape()) for name in names]
        _check_size(shapes)
        tensors = [file.get_tensor(name).float() for name in names]
    if len(names) == 1:
        return _rows(names[0], tensors[0])
    if len(set(shapes)) != 1 or len(shapes[0]) != 1:
        raise ValueError("expected one matrix, or one named vector of the same width for each item")
    return names, torch.stack(tensors)


def read_vectors(path: Path) -> Named:
    try:
        names, vectors = (_read_npy if path.suffix.lower() == ".npy" else _read_safetensors)(path)
    except (OSError, ValueError, EOFError, SafetensorError) as error:
        raise InputError(f"Cannot read vectors from {path}: {str(error).rstrip('.')}.") from None
    finite = vectors.isfinite().all(dim=1)
    if not finite.all():
        raise InputError(f"{names[int(finite.int().argmin())]} in {path} holds NaN or infinity.")
    return names, vectors
