"""From what the user names (`gaussian`, `omniglot`, paths) to distinct, named feature vectors."""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import torch
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.errors import InputError
from ticircuits.files import PathLike
from ticircuits.items import resnet
from ticircuits.items.images import ImageFile, list_images, with_shared_levels
from ticircuits.items.vectors import VECTOR_SUFFIXES, Array, read_vectors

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
    keys: tuple[str, ...]  # of each item's content
    summary: str  # of what was read, merged and skipped


# A list is named, or `checked` would stack its arrays into one.
ItemSource: TypeAlias = PathLike | Array | list | tuple | Iterable[PathLike] | Stimuli | None
_KEY_LENGTH = 16


def _download_omniglot() -> list[Path]:
    """The zips alone: they have a checksum, and a half-unpacked folder would go unnoticed."""
    from torchvision.datasets import Omniglot
    from torchvision.datasets.utils import download_url

    folder = resnet.cache_folder() / Omniglot.folder
    try:
        for name, md5 in Omniglot.zips_md5.items():
            download_url(f"{Omniglot.download_url_prefix}/{name}.zip", folder, f"{name}.zip", md5)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Could not download Omniglot: {error}. Check the network, or give the path of a copy."
        ) from None
    return [folder / f"{name}.zip" for name in Omniglot.zips_md5]


def _check_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise InputError(f"{count:,} items were given; the limit is {MAX_ITEMS:,}.")


def _stimuli(
    features: Tensor,
    names: Sequence[str],
    groups: Sequence[int],
    digests: list[str],
    description: str,
    summary: str,
) -> Stimuli:
    digest = hashlib.sha256(repr((digests, list(groups))).encode()).hexdigest()
    keys = tuple(each[:_KEY_LENGTH] for each in digests)
    return Stimuli(features, tuple(names), tuple(groups), digest, description, keys, summary)


def _from_images(paths: list[Path], progress: bool) -> Stimuli:
    with ExitStack() as open_files:
        listed, skipped = zip(*(list_images(path, open_files) for path in paths), strict=True)
        _check_count(sum(map(len, listed)))
        files = with_shared_levels([image for images in listed for image in images])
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
    summary = (
        f"Read {len(files):,} image files, merged {len(files) - len(names):,} duplicates, "
        f"and skipped {sum(skipped):,} other files."
    )
    return _stimuli(features, names, groups, list(distinct), description, summary)


def _row_digests(vectors: Tensor) -> list[str]:
    return [hashlib.sha256(row.tobytes()).hexdigest() for row in vectors.numpy()]


def _from_vectors(sources: Sequence[Path | Array]) -> Stimuli:
    read = [read_vectors(source) for source in sources]
    widths = sorted({vectors.shape[1] for _, vectors in read})
    if len(widths) > 1:
        raise InputError(f"The vector files have different widths: {widths}.")
    names = [name for each, _ in read for name in each]
    _check_count(len(names))
    vectors = torch.cat([each for _, each in read])
    # In single precision, so that a file's type does not change a run, unless that merges rows.
    digests = max(_row_digests(vectors.float()), _row_digests(vectors), key=lambda d: len(set(d)))
    first_row = dict(reversed(list(zip(digests, range(len(names)), strict=True))))
    kept = sorted(first_row)
    rows = [first_row[digest] for digest in kept]
    return _stimuli(
        vectors[rows],
        [names[row] for row in rows],
        range(len(rows)),
        kept,
        f"{len(rows):,} vectors of width {widths[0]}",
        f"Read {len(names):,} vectors, and merged {len(names) - len(rows):,} duplicates.",
    )


def _read(entries: list[PathLike | Array], progress: bool) -> Stimuli:
    words = [entry for entry in entries if isinstance(entry, str)]
    if GAUSSIAN in words:
        raise InputError("Gaussian items cannot be mixed with images or vectors.")
    vectors: list[Path | Array] = []
    images: list[Path] = []
    for entry in entries:
        if isinstance(entry, Array):
            vectors.append(entry)
        elif not isinstance(entry, str | Path):
            raise InputError(f"items takes paths or arrays, not {type(entry).__name__}.")
        elif entry != "omniglot":
            path = Path(entry).expanduser()
            if not str(entry) or not path.exists():
                raise InputError(f"The items path {entry} does not exist.")
            is_vectors = path.is_file() and path.suffix.lower() in VECTOR_SUFFIXES
            (vectors if is_vectors else images).append(path)
    if len(vectors) == len(entries):
        return _from_vectors(vectors)
    if vectors:
        raise InputError("Images and vectors cannot be mixed in one set of items.")
    return _from_images(images + (_download_omniglot() if "omniglot" in words else []), progress)


@checked
def load_stimuli(source: ItemSource, progress: bool = True) -> Stimuli | None:
    """Read images or vectors once, to pass as `items` to any number of runs.

    Args:
        source: "gaussian", "omniglot", a path or an array with a row for each item, or a list.
        progress: Show a bar for ResNet18, and say how much was read, merged and skipped.

    Returns:
        The distinct items, with `names` and `features`. None stands for Gaussian items.

    Examples:
        >>> tic.load_stimuli(np.eye(30), progress=False).description
        '30 vectors of width 30'
    """
    if source is None or isinstance(source, Stimuli):
        return source
    entries: list = [source] if isinstance(source, str | Path | Array) else list(source)
    if not entries:
        raise InputError("items is an empty list. Leave it out for Gaussian items.")
    if all(isinstance(entry, str) and entry == GAUSSIAN for entry in entries):
        return None
    stimuli = _read(entries, progress)
    if progress:
        print(stimuli.summary, file=sys.stderr)
    return stimuli
