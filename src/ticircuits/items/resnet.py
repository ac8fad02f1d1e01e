"""ResNet18 features of images, cached on disk by content."""

import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import platformdirs
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor, nn

from ticircuits.errors import InputError, RunFolderError
from ticircuits.files import read_tensors, write_tensors
from ticircuits.items.images import ImageFile
from ticircuits.runtime import progress_bar

WEIGHTS = "timm/resnet18.tv_in1k"  # torchvision's ImageNet weights, as safetensors
IMAGE_SIZE = 224
_BATCH_SIZE = 8


def cache_folder() -> Path:
    return Path(os.environ.get("TICIRCUITS_CACHE") or platformdirs.user_cache_dir("ticircuits"))


@cache
def _network() -> nn.Module:
    import huggingface_hub
    from torchvision.models import resnet18

    try:
        weights = huggingface_hub.hf_hub_download(WEIGHTS, "model.safetensors")
    except Exception as error:  # the client's errors share no base class
        raise InputError(
            f"Could not download the ResNet18 weights ({WEIGHTS} on huggingface.co): "
            f"{type(error).__name__}. Check the network; Gaussian items need none."
        ) from None
    with torch.device("meta"):  # a random initialisation would use the global generator
        network = resnet18()
    network.load_state_dict(safetensors.torch.load_file(weights), assign=True)
    network.fc = nn.Identity()
    return network.eval().to(memory_format=torch.channels_last)


@torch.no_grad()
def _encode(images: list[ImageFile]) -> Float[Tensor, "image 512"]:
    from torchvision.transforms.functional import normalize, resize, to_tensor

    # No centre crop: it would cut strokes off a character.
    pixels = torch.stack([to_tensor(resize(image.open(), [IMAGE_SIZE] * 2)) for image in images])
    pixels = normalize(pixels, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
    return _network()(pixels.contiguous(memory_format=torch.channels_last))


def image_features(images: Mapping[str, ImageFile], progress: bool) -> Float[Tensor, "image 512"]:
    """One row for each image, which are given by digest."""
    folder = cache_folder() / f"resnet18-{IMAGE_SIZE}"
    paths = {digest: folder / digest[:2] / f"{digest}.safetensors" for digest in images}
    features, missing = {}, []
    for digest, path in paths.items():
        try:
            features[digest] = read_tensors(path)["features"]
        except RunFolderError:
            missing.append(digest)
    with progress_bar(progress and bool(missing)) as bar:
        task = bar.add_task("ResNet18", total=len(missing))
        for start in range(0, len(missing), _BATCH_SIZE):
            batch = missing[start : start + _BATCH_SIZE]
            for digest, row in zip(batch, _encode([images[d] for d in batch]), strict=True):
                features[digest] = row
                write_tensors(paths[digest], {"features": row})
            bar.advance(task, len(batch))
    return torch.stack([features[digest] for digest in images])
