"""Finding and decoding the images in folders and zips."""

import hashlib
import io
import math
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps, ImageStat

from ticircuits.errors import InputError

# Films, data containers, and drawings that Pillow hands to another program.
_NOT_STILL_IMAGES = {"BUFR", "EPS", "FLI", "GRIB", "HDF5", "MPEG", "WMF"}
_SUFFIX_FORMATS = {
    suffix: name
    for suffix, name in Image.registered_extensions().items()
    if name in Image.OPEN and name not in _NOT_STILL_IMAGES
}
IMAGE_SUFFIXES, _FORMATS = tuple(_SUFFIX_FORMATS), sorted(set(_SUFFIX_FORMATS.values()))
_ONE_PICTURE_IN_FRAMES = ("MPO", "PSD")  # previews or layers, of which the first frame is the whole
MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
_UNREADABLE = (OSError, ValueError, SyntaxError, RuntimeError, zipfile.BadZipFile, zlib.error)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _background(image: Image.Image) -> str:
    alpha = image.getchannel("A")
    if alpha.getextrema() in ((255, 255), (0, 0)):
        return "white"
    return "black" if ImageStat.Stat(image.convert("L"), alpha).mean[0] > 230 else "white"


@dataclass(frozen=True)
class ImageFile:
    source: Path
    inside: PurePosixPath
    n_bytes: int
    read: Callable[[], bytes]
    levels: tuple[float, float] = (0, 2**16)  # black and white, for more than 8 bits

    def __str__(self) -> str:
        return str(self.source if self.source.suffix.lower() in IMAGE_SUFFIXES else self.path)

    @property
    def path(self) -> Path:
        return self.source.absolute() / self.inside

    @contextmanager
    def _decoding(self) -> Iterator[Image.Image]:
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(self.read()), formats=_FORMATS)
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
            if getattr(image, "is_animated", False) and image.format not in _ONE_PICTURE_IN_FRAMES:
                raise ValueError("it has several frames. Save the one that you mean by itself")
            yield image
        except Image.UnidentifiedImageError:
            raise InputError(f"Cannot read the image {self}: not a valid image.") from None
        except (*_UNREADABLE, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {self}: {error}.") from None

    def deep_values(self) -> list[float]:
        """The lowest and highest value, if the image has more than 8 bits."""
        with self._decoding() as image:
            if not _is_deep(image):
                return []
            values = np.asarray(image)
            if not np.isfinite(values).all():
                raise ValueError("it holds NaN or infinity")
            return [float(values.min()), float(values.max())]

    def open(self) -> Image.Image:
        """As RGB, the way a viewer shows it: upright, and on a background that it shows against."""
        with self._decoding() as stored:
            image = ImageOps.exif_transpose(stored)
            if _is_deep(image):  # Pillow would clip it, not scale it
                black, white = self.levels
                scaled = (np.asarray(image, dtype=float) - black) * 256 / (white - black)
                image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
            image = image.convert("RGBA")
            background = Image.new("RGBA", image.size, _background(image))
            return Image.alpha_composite(background, image).convert("RGB")

    def digest(self) -> str:
        """Of the pixels, so that one picture saved in two ways is one item."""
        image = self.open()
        return hashlib.sha256(str(image.size).encode() + image.tobytes()).hexdigest()


def _entries(source: Path, open_files: ExitStack) -> Iterator[ImageFile]:
    if source.is_dir():
        for path in source.rglob("*"):
            if path.is_file():
                inside = PurePosixPath(path.relative_to(source).as_posix())
                yield ImageFile(source, inside, path.stat().st_size, path.read_bytes)
    elif source.suffix.lower() in IMAGE_SUFFIXES:
        yield ImageFile(
            source, PurePosixPath(source.name), source.stat().st_size, source.read_bytes
        )
    else:
        try:
            archive = open_files.enter_context(zipfile.ZipFile(source))
        except _UNREADABLE as error:
            raise InputError(f"Cannot read {source} as a zip of images: {error}.") from None
        for entry in archive.infolist():
            if not entry.is_dir():
                inside = PurePosixPath(entry.filename.replace("\\", "/"))
                yield ImageFile(source, inside, entry.file_size, partial(archive.read, entry))


def list_images(source: Path, open_files: ExitStack) -> tuple[list[ImageFile], int]:
    """The images, sorted, and a count of the rest: hidden files, `__MACOSX` and other kinds."""
    entries = list(_entries(source, open_files))
    images = [
        entry
        for entry in entries
        if entry.inside.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in entry.inside.parts)
    ]
    if not images:
        raise InputError(f"{source} holds no images, such as PNG, JPEG or TIFF files.")
    for image in images:
        if image.n_bytes > MAX_IMAGE_BYTES:
            raise InputError(f"{image} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MB.")
    return sorted(images, key=lambda image: image.inside), len(entries) - len(images)


def with_shared_levels(images: list[ImageFile]) -> list[ImageFile]:
    """A file does not say that it holds 12 bits in 16, so white is the power of two that covers
    the whole set. One scale for all keeps a dark image darker than a light one."""
    values = [value for image in images for value in image.deep_values()]
    if not values or max(values) == min(0, *values):
        return images
    black = min(0, *values)
    white = black + 2 ** math.ceil(math.log2(max(values) - black))
    return [replace(image, levels=(black, white)) for image in images]
