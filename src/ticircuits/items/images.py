"""Finding and decoding the images in folders and zips."""

import hashlib
import io
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from ticircuits.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg")
MAX_IMAGE_BYTES = 64 * 2**20
MAX_IMAGE_PIXELS = 64_000_000
_UNREADABLE = (OSError, ValueError, SyntaxError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class ImageFile:
    source: Path
    inside: PurePosixPath
    n_bytes: int
    read: Callable[[], bytes]

    def __str__(self) -> str:
        return str(self.source if self.source.suffix.lower() in IMAGE_SUFFIXES else self.path)

    @property
    def path(self) -> Path:
        return self.source.absolute() / self.inside

    def open(self) -> Image.Image:
        """As RGB, the way a viewer shows it: upright, and on white where it is transparent."""
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image: Image.Image = Image.open(io.BytesIO(self.read()), formats=["PNG", "JPEG"])
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(f"it has more than {MAX_IMAGE_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(image)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            white = Image.new("RGBA", image.size, "white")
            return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
        except Image.UnidentifiedImageError:
            raise InputError(f"Cannot read the image {self}: not a valid PNG or JPEG.") from None
        except (*_UNREADABLE, Image.DecompressionBombError) as error:
            raise InputError(f"Cannot read the image {self}: {error}.") from None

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


def list_images(source: Path, open_files: ExitStack) -> list[ImageFile]:
    """Sorted, without hidden files, `__MACOSX`, or files of other kinds."""
    images = [
        entry
        for entry in _entries(source, open_files)
        if entry.inside.suffix.lower() in IMAGE_SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in entry.inside.parts)
    ]
    if not images:
        raise InputError(f"{source} holds no PNG or JPEG images.")
    for image in images:
        if image.n_bytes > MAX_IMAGE_BYTES:
            raise InputError(f"{image} is larger than the limit of {MAX_IMAGE_BYTES >> 20} MB.")
    return sorted(images, key=lambda image: image.inside)
