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
from ticircuits.spreadsheets import as_numbers, as_text, read_sheets

MAX_NUMBERS = 100_000_000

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
    return _rows(
        path.stem, np.lib.format.open_memmap(path, mode="r")
    )  # it maps, and runs no pickle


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


def _counts_up(numbers: pd.Series) -> bool:
    """0, 1, 2, ... or 1, 2, 3, ...: what a program writes where rows or columns have no names."""
    return len(numbers) > 2 and numbers.iloc[0] in (0, 1) and (numbers.diff().iloc[1:] == 1).all()


def _read_csv(path: Path) -> Named:
    """A row for each item, with or without a header, and names in the first column or not."""
    cells = read_sheets(path)[""]
    if cells.empty:
        raise ValueError("it is empty")
    filled = (cells != "").sum(axis=1)
    cells = cells[~((filled == 1).cummin() & (filled.max() > 2))]  # a title
    cells = cells.loc[:, (cells != "").any()]
    top = as_text(cells.iloc[0, 1:])
    if (as_numbers(top).isna() & (top != "")).all() or _counts_up(as_numbers(top)):
        cells = cells.iloc[1:]
    numbers = pd.DataFrame({column: as_numbers(cells[column]) for column in cells})
    names = [f"{path.stem}[{row}]" for row in range(len(cells))]
    if numbers.iloc[:, 0].isna().all() or _counts_up(numbers.iloc[:, 0]):
        names, numbers = list(cells.iloc[:, 0]), numbers.iloc[:, 1:]
    for row, column in np.argwhere(numbers.isna().to_numpy())[:1]:
        line, place = numbers.index[row], numbers.columns[column]
        raise ValueError(
            f"row {line}, column {place + 1} is {cells.at[line, place]!r}, not a number"
        )
    return names, _rows(path.stem, numbers.to_numpy())[1]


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
        return list(map(str, source.index)), _rows("", source.to_numpy())[1]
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
