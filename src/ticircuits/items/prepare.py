"""Item vectors for one run: split by its seed, and scaled using the training items alone."""

from dataclasses import dataclass
from pathlib import PurePosixPath

import torch
import torch.nn.functional as F
from jaxtyping import Float
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits
from torch import Tensor

from ticircuits.config import Config
from ticircuits.errors import InputError, unknown
from ticircuits.items.images import IMAGE_SUFFIXES
from ticircuits.items.stimuli import GAUSSIAN, Stimuli
from ticircuits.runtime import generator

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Items:
    """Training items first, then held-out ones. The very first are the in-weights hierarchy."""

    vectors: Float[Tensor, "item width"]
    n_train: int
    names: tuple[str, ...]  # empty for Gaussian items
    digest: str
    description: str

    @property
    def train(self) -> Float[Tensor, "item width"]:
        return self.vectors[: self.n_train]

    @property
    def held_out(self) -> Float[Tensor, "item width"]:
        return self.vectors[self.n_train :]


def _gaussian(config: Config) -> Items:
    settings = config.stimuli
    if settings.ranking:
        raise InputError("ranking names your own items; Gaussian items have no names.")
    count = max(1024, 8 * settings.item_width)
    vectors = torch.randn(count, settings.item_width, generator=generator(config.seed, "items"))
    if not settings.raw_items:
        vectors = F.normalize(vectors, dim=1) * settings.item_length
    return Items(vectors, round(count * (1 - HELD_OUT_SHARE)), (), GAUSSIAN, "Gaussian vectors")


def _ranked(stimuli: Stimuli, config: Config) -> list[int]:
    """The items that `ranking` names, by their whole name or its last parts."""
    found = []
    for wanted in config.stimuli.ranking:
        suffix = PurePosixPath(wanted).suffix
        stem = wanted.removesuffix(suffix) if suffix.lower() in IMAGE_SUFFIXES else wanted
        matches = [i for i, name in enumerate(stimuli.names) if f"/{name}".endswith(f"/{stem}")]
        if not matches:
            raise unknown("item", wanted, stimuli.names[:50])
        if len(matches) > 1:
            raise InputError(f"{len(matches)} items are called {wanted!r}. Add its folder.")
        found += matches
    if found and not len(found) == len(set(found)) == config.task.n_items:
        raise InputError(f"ranking must name {config.task.n_items} different items (n_items).")
    return found


def _split(stimuli: Stimuli, config: Config) -> tuple[list[int], list[int]]:
    """Hold out whole folders; single items only where there are too few folders for that."""
    count, n_items = len(stimuli.names), config.task.n_items
    fewest_train, fewest_held_out = 2 * n_items, n_items + 1
    if count < fewest_train + fewest_held_out:
        raise InputError(
            f"Too few items: {count} distinct ones were given, and a task on {n_items} needs "
            f"{fewest_train + fewest_held_out} ({fewest_train} to train, the rest held out)."
        )
    ranked = _ranked(stimuli, config)
    shuffled = torch.randperm(count, generator=generator(config.seed, "items")).tolist()
    order = [item for item in shuffled if item not in ranked]
    wanted = max(fewest_held_out, round(HELD_OUT_SHARE * count))

    folders: dict[int, list[int]] = {}
    for item in order:
        folders.setdefault(stimuli.groups[item], []).append(item)
    for item in ranked:
        folders.pop(stimuli.groups[item], None)
    held_out: list[int] = []
    for members in folders.values():
        if len(held_out) < wanted and len(held_out) + len(members) <= count - fewest_train:
            held_out += members
    if len(held_out) < fewest_held_out:
        held_out = order[:wanted]
    excluded = set(held_out)
    return ranked + [item for item in order if item not in excluded], held_out


def _whiten(vectors: Tensor, n_train: int, width: int) -> Tensor:
    with threadpool_limits(1):  # the same bits in a worker as in the main process
        pca = PCA(min(width, n_train - 1), svd_solver="full").fit(vectors[:n_train].numpy())
        projected = pca.transform(vectors.numpy()) / (pca.explained_variance_**0.5 + 1e-30)
    # Whitening an empty direction would only blow up rounding errors.
    return torch.from_numpy(projected[:, pca.explained_variance_ratio_ > 1e-10])


def prepare_items(stimuli: Stimuli | None, config: Config) -> Items:
    if stimuli is None:
        return _gaussian(config)
    settings = config.stimuli
    train, held_out = _split(stimuli, config)
    vectors = stimuli.features[train + held_out].double()
    too_wide = vectors.shape[1] > settings.item_width
    if settings.raw_items and too_wide:
        raise InputError(f"raw_items needs item_width={vectors.shape[1]} or more for these items.")
    if not settings.raw_items:
        vectors = vectors - vectors[: len(train)].mean(dim=0)
        if too_wide:
            vectors = _whiten(vectors, len(train), settings.item_width)
        vectors = F.normalize(vectors, dim=1) * settings.item_length
    vectors = F.pad(vectors, (0, settings.item_width - vectors.shape[1])).float().contiguous()
    names = tuple(stimuli.names[item] for item in train + held_out)
    return Items(vectors, len(train), names, stimuli.digest, stimuli.description)
