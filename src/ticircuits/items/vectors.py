"""Reading users' own vectors: arrays, and .npy, .npz, .safetensors and .csv files."""

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ticircuits.errors import InputError
from ticircuits.spreadsheets import (
    SEPARATORS,
    as_number,
    as_numbers,
    as_text,
    may_be_thousands,
    parse,
    plain_text,
    read_text,
    reading,
)

MAX_NUMBERS = 100_000_000
_AMBIGUOUS = (
    "its first {edge} has whole numbers, which may be {other} or data. If they are {other}, delete "
    "them or make them words. Otherwise pass the vectors as an array, or as a .npy file"
)

Array: TypeAlias = np.ndarray | Tensor | pd.DataFrame
Named = tuple[list[str], Float[Tensor, "item width"]]


def _check_size(count: int) -> None:
    if count > MAX_NUMBERS:
        raise ValueError(f"it holds more than the limit of {MAX_NUMBERS:,} numbers")


def _floats(array: np.ndarray | Tensor) -> Tensor:
    _check_size(math.prod(array.shape))
    if isinstance(array, Tensor):
        array = array.detach().cpu()
        array = (array.double() if array.is_floating_point() else array).numpy()
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected real numbers, got {array.dtype}")
    return torch.from_numpy(np.array(array, dtype=np.float64, order="C"))


def _rows(stem: str, matrix: np.ndarray | Tensor) -> Named:
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"expected the shape (items, width), got {tuple(matrix.shape)}")
    vectors = _floats(matrix)
    return [f"{stem}[{row}]" for row in range(len(matrix))], vectors


def _from_named(arrays: Mapping[str, np.ndarray | Tensor]) -> Named:
    names, shapes = sorted(arrays), {tuple(array.shape) for array in arrays.values()}
    if len(names) == 1:
        return _rows(names[0], arrays[names[0]])
    if len(shapes) != 1 or len(shapes.pop()) != 1:
        raise ValueError("expected one matrix, or one named vector of the same width for each item")
    return names, torch.stack([_floats(arrays[name]) for name in names])


def _read_npy(path: Path) -> Named:
    mapped = np.lib.format.open_memmap(path, mode="r")  # which runs no pickle
    return _rows(path.stem, mapped)


def _read_npz(path: Path) -> Named:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(entry.file_size for entry in archive.infolist()) // 8)
    with np.load(path, allow_pickle=False) as file:
        return _from_named(dict(file))


def _read_safetensors(path: Path) -> Named:
    with safe_open(path, "pt") as file:
        names = list(file.keys())
        _check_size(sum(math.prod(file.get_slice(name).get_shape()) for name in names))
        return _from_named({name: file.get_tensor(name) for name in names})


def _csv_cells(path: Path) -> pd.DataFrame:
    """By the numbers of their rows and columns, without a title, or rows and columns of nothing."""
    with reading(path):
        text = read_text(path)
        lines = [line for line in text.split("\n") if line.strip()]
        if not lines:
            raise ValueError("it is empty")
        # The first that most lines have, since a decimal comma may stand beside any of the others.
        is_common = [2 * sum(mark in line for line in lines) > len(lines) for mark in SEPARATORS]
        separator = SEPARATORS[np.argmax(is_common)]
        width = max(line.count(separator) for line in lines) + 1
        _check_size(len(lines) * width)
        grid = parse(text, separator, width).to_pandas().map(str.strip).to_numpy()
    cells = pd.DataFrame(grid, range(1, len(grid) + 1), range(1, width + 1), dtype=object)
    filled = (cells != "").sum(axis=1)
    is_title = (filled <= 1).cummin() & (filled.max() > 2)
    cells = cells[(filled > 0) & ~is_title]
    return cells.loc[:, (cells != "").any()]


def _may_be_labels(edge: np.ndarray, rest: np.ndarray) -> bool:
    """Ids, and numbers of rows or columns, look like this. So could a vector."""
    are_different_integers = (edge % 1 == 0).all() and len(set(edge)) == len(edge) > 1
    counts_up = len(edge) > 2 and (np.diff(edge) == 1).all()
    return bool(are_different_integers and (counts_up or (rest % 1 > 0).any()))


def _require_no_ids(vectors: np.ndarray) -> None:
    if _may_be_labels(vectors[:, 0], vectors[:, 1:]):
        raise ValueError(_AMBIGUOUS.format(edge="column", other="the items' ids"))


def _from_frame(frame: pd.DataFrame) -> Named:
    """`pd.read_csv` makes a column called "Unnamed: 0" of the index that `to_csv` wrote."""
    while str(next(iter(frame), "")).startswith("Unnamed: 0"):
        frame = frame.set_index(frame.columns[0])
    _, vectors = _rows("", frame.to_numpy())
    _require_no_ids(vectors.numpy())
    return list(map(str, frame.index)), vectors


def _read_csv(path: Path) -> Named:
    """A row for each item. A first row or column holds names if it is text, or if the corner is
    empty."""
    cells = _csv_cells(path)
    if cells.empty:
        raise ValueError("it is empty")
    if (spans_lines := cells.iloc[:, 0].str.contains("\n")).any():
        raise ValueError(f"row {spans_lines.idxmax()} has a stray quotation mark")
    flat = as_text(pd.Series(cells.to_numpy().ravel(), dtype=object))
    numbers = as_numbers(flat).mask(may_be_thousands(flat)).to_numpy().reshape(cells.shape)
    has_empty_corner = cells.iat[0, 0] == ""
    top = int(has_empty_corner or np.isnan(numbers[0, 1:]).all())
    left = int(has_empty_corner or np.isnan(numbers[top:, 0]).all())
    body, vectors = cells.iloc[top:, left:], numbers[top:, left:]
    if np.isnan(vectors).any():
        row, column = np.argwhere(np.isnan(vectors))[0]
        cell = body.iat[row, column]
        why = "not a number" if np.isnan(as_number(cell)) else "which may be in thousands"
        raise ValueError(f"row {body.index[row]}, column {body.columns[column]} is {cell!r}, {why}")
    names, tensor = _rows(path.stem, vectors)
    if not top and _may_be_labels(vectors[0], vectors[1:]):
        raise ValueError(_AMBIGUOUS.format(edge="row", other="a header"))
    if not left:
        _require_no_ids(vectors)
    if left and len(vectors) > 4 and np.allclose(vectors[:-1].sum(axis=0), vectors[-1], 1e-3, 0):
        raise ValueError(f"row {body.index[-1]} is the total of the others. Delete it")
    return (list(map(plain_text, cells.iloc[top:, 0])) if left else names), tensor


_READERS = {
    ".npy": _read_npy,
    ".npz": _read_npz,
    ".safetensors": _read_safetensors,
    ".csv": _read_csv,
    ".tsv": _read_csv,
}
VECTOR_SUFFIXES = tuple(_READERS)


def _read(source: Path | Array) -> Named:
    if isinstance(source, Path):
        return _READERS[source.suffix.lower()](source)
    if isinstance(source, pd.DataFrame):
        return _from_frame(source)
    return _rows("array", source)


def read_vectors(source: Path | Array) -> Named:
    where = source if isinstance(source, Path) else "the array"
    try:
        names, vectors = _read(source)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, SafetensorError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read vectors from {where}: {str(error).rstrip('.')}.") from None
    finite = vectors.isfinite().all(dim=1)
    if not finite.all():
        raise InputError(f"{names[int(finite.int().argmin())]} in {where} holds NaN or infinity.")
    return names, vectors
