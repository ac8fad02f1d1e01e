"""From what the user names (`gaussian`, `omniglot`, paths) to distinct, named feature vectors."""

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from ticircuits.errors import InputError
from ticircuits.files import PathLike
from ticircuits.items import resnet
from ticircuits.items.images import ImageFile, list_images
from ticircuits.items.vectors import VECTOR_SUFFIXES, read_vectors

MAX_ITEMS = 100_000
GAUSSIAN = "gaussian"


@dataclass(frozen=True)
class Stimuli:
    """Distinct items, ordered by content so that file names and order do not change a run."""

    features: Float[Tensor, "item feature"]
    names: tuple[str, ...]
    groups: tuple[int, ...]  # items of one folder, such as the drawings of one character
    digest: str
    description: str


ItemSource = PathLike | Sequence[PathLike] | Stimuli | None


def _download_omniglot() -> list[Path]:
    from torchvision.datasets import Omniglot

    root = resnet.cache_folder()
    try:
        splits = [Omniglot(root, background, download=True) for background in (True, False)]
    except (OSError, RuntimeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"Could not download Omniglot: {error}. Check the network, or give the path of a copy."
        ) from None
    # The zips have a checksum; a folder that was half unpacked would go unnoticed.
    return [Path(f"{split.target_folder}.zip") for split in splits]


def _check_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise InputError(f"{count:,} items were given; the limit is {MAX_ITEMS:,}.")


def _digest(digests: Sequence[str], groups: Sequence[int]) -> str:
    return hashlib.sha256(repr((list(digests), list(groups))).encode()).hexdigest()


def _from_images(paths: list[Path], progress: bool) -> Stimuli:
    with ExitStack() as open_files:
        files = [image for path in paths for image in list_images(path, open_files)]
        _check_count(len(files))
        distinct: dict[str, ImageFile] = {}
        folders = DisjointSet(file.path.parent for file in files)
        for file in files:
            # Folders that share an image show the same character.
            folders.merge(distinct.setdefault(file.digest(), file).path.parent, file.path.parent)
        distinct = dict(sorted(distinct.items()))
        features = resnet.image_features(distinct, progress)
    numbers: dict[Path, int] = {}
    groups = [numbers.setdefault(folders[f.path.parent], len(numbers)) for f in distinct.values()]
    names = tuple(str(file.inside.with_suffix("")) for file in distinct.values())
    description = f"{len(names):,} images in {len(numbers):,} folders, through ResNet18"
    return Stimuli(features, names, tuple(groups), _digest(list(distinct), groups), description)


def _from_vectors(paths: list[Path]) -> Stimuli:
    files = [read_vectors(path) for path in paths]
    widths = sorted({vectors.shape[1] for _, vectors in files})
    if len(widths) > 1:
        raise InputError(f"The vector files have different widths: {widths}.")
    _check_count(sum(len(names) for names, _ in files))
    distinct: dict[str, tuple[str, Tensor]] = {}
    for names, vectors in files:
        for name, vector in zip(names, vectors, strict=True):
            distinct.setdefault(
                hashlib.sha256(vector.numpy().tobytes()).hexdigest(), (name, vector)
            )
    digests = sorted(distinct)
    kept_names, rows = zip(*(distinct[digest] for digest in digests), strict=True)
    groups = tuple(range(len(rows)))
    description = f"{len(rows):,} vectors of width {widths[0]}"
    return Stimuli(torch.stack(rows), kept_names, groups, _digest(digests, groups), description)


def load_stimuli(source: ItemSource, progress: bool = True) -> Stimuli | None:
    """Read images or vectors once, for any number of runs. None stands for Gaussian items."""
    if source is None or isinstance(source, Stimuli):
        return source
    names = [source] if isinstance(source, str | Path) else list(source)
    if all(name == GAUSSIAN for name in names):
        return None
    if GAUSSIAN in names:
        raise InputError("Gaussian items cannot be mixed with images or vectors.")
    paths = [Path(name).expanduser() for name in names if name != "omniglot"]
    for path in paths:
        if not path.exists():
            raise InputError(f"The items path {path} does not exist.")
    are_vectors = [path.is_file() and path.suffix.lower() in VECTOR_SUFFIXES for path in paths]
    if sum(are_vectors) == len(names):
        return _from_vectors(paths)
    if any(are_vectors):
        raise InputError("Images and vectors cannot be mixed in one set of items.")
    return _from_images(paths + (_download_omniglot() if "omniglot" in names else []), progress)
