"""Item vectors for one run: split by its seed, and scaled using the training items alone."""

import math
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ticircuits.config import Config
from ticircuits.errors import InputError, unknown
from ticircuits.items.images import IMAGE_SUFFIXES
from ticircuits.items.projection import Projection, fit_projection, project_items, random_map
from ticircuits.items.stimuli import GAUSSIAN, Stimuli
from ticircuits.runtime import generator

HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class Items:
    """Training items first, then held-out ones. The very first are the in-weights hierarchy.

    Of a pool of hierarchies, all the top items come first, then all the second ones, and so on.
    """

    vectors: Float[Tensor, "item width"]
    n_train: int
    names: tuple[str, ...]  # empty for Gaussian items
    digest: str
    description: str
    trained_on: tuple[str, ...] = ()  # keys or names of all that any of its training has seen
    projection: Projection | None = None  # that made them from the user's features
    keys: tuple[str, ...] = ()  # of the content that each of the `names` stands for

    @property
    def train(self) -> Float[Tensor, "item width"]:
        return self.vectors[: self.n_train]

    @property
    def held_out(self) -> Float[Tensor, "item width"]:
        return self.vectors[self.n_train :]


def are_named_alike(stored: Items, items: Items) -> bool:
    """A folder from before format 4 has no keys."""
    return stored.names == items.names and stored.keys in ((), items.keys)


def _gaussian(config: Config) -> Items:
    settings = config.stimuli
    count = max(1024, 8 * settings.item_width)
    largest = max(task.n_items for task in config.training_tasks)
    for_pool = (config.layout.n_hierarchies - 1) * largest
    random = generator(config.seed, "items")
    vectors = torch.randn(count + for_pool, settings.item_width, generator=random)
    if not settings.raw_items:
        vectors = F.normalize(vectors, dim=1) * settings.item_length
    n_train = for_pool + round(count * (1 - HELD_OUT_SHARE))
    return Items(vectors, n_train, (), GAUSSIAN, "Gaussian vectors")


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


def _seen_before(stimuli: Stimuli, earlier: Items | None) -> set[int]:
    known = set(earlier.trained_on if earlier else ())
    labels = zip(stimuli.keys, stimuli.names, strict=True)
    return {item for item, (key, name) in enumerate(labels) if key in known or name in known}


def _held_out(stimuli: Stimuli, free: list[int], n_items: int) -> list[int]:
    """Whole folders where they come to about a fifth, and otherwise single items."""
    count, fewest = len(stimuli.names), n_items + 1
    wanted = max(fewest, round(HELD_OUT_SHARE * count))
    most = min(1.5 * wanted, count - 2 * n_items)
    folders: dict[int, list[int]] = {}
    for item in free:
        folders.setdefault(stimuli.groups[item], []).append(item)
    for item in set(range(count)) - set(free):
        folders.pop(stimuli.groups[item], None)
    held_out: list[int] = []
    for members in folders.values():
        if len(held_out) < wanted and len(held_out) + len(members) <= most:
            held_out += members
    if len(held_out) < max(fewest, wanted / 2):
        held_out = free[:wanted]
    if len(held_out) < fewest:
        raise InputError(
            f"Too few items: {fewest} must be held out, and the run that is being fine-tuned was "
            f"trained on all but {len(free)} of these."
        )
    return held_out


def _with_fillers(own: Items, config: Config) -> Items:
    """Gaussian vectors make up the contexts, and are all that is held out."""
    fillers = _gaussian(config)
    scale = own.vectors.norm(dim=1).mean() / fillers.vectors.norm(dim=1).mean()
    return replace(
        own,
        vectors=torch.cat([own.vectors, fillers.vectors * scale]),
        n_train=len(own.vectors) + fillers.n_train,
    )


def _too_few(count: int, n_items: int, needed: int, why: str = "") -> InputError:
    return InputError(
        f"Too few items: {count} distinct ones were given, and a task on {n_items} needs "
        f"{needed}{why}."
    )


def _require_not_orthogonal(stimuli: Stimuli | None, config: Config) -> None:
    if stimuli and config.stimuli.orthogonal_items:
        raise InputError("Give orthogonal_items or your own items, not both.")


def prepare_items(stimuli: Stimuli | None, config: Config, earlier: Items | None = None) -> Items:
    """`earlier` are the items of a run that is fine-tuned. What it saw is never held out."""
    _require_not_orthogonal(stimuli, config)
    if earlier and earlier.digest == (stimuli.digest if stimuli else GAUSSIAN):
        return earlier
    if stimuli is None:
        if config.stimuli.ranking:
            raise InputError("ranking names your own items; Gaussian items have no names.")
        return replace(_gaussian(config), trained_on=earlier.trained_on if earlier else ())
    count, n_items = len(stimuli.names), config.task.n_items
    fills_contexts = count >= 3 * n_items + 1
    if (n_hierarchies := config.layout.n_hierarchies) > 1:
        to_train = (n_hierarchies + 1) * n_items
        needed = max(to_train + n_items + 1, math.ceil(to_train / (1 - HELD_OUT_SHARE)))
        if count < needed:
            raise _too_few(count, n_items, needed, f" with n_hierarchies={n_hierarchies}")
    if not fills_contexts and config.rules.source != "weights":
        why = f" ({2 * n_items} to train, the rest held out)"
        raise _too_few(count, n_items, 3 * n_items + 1, why)
    if count < n_items:
        raise _too_few(count, n_items, n_items)

    ranked, seen = _ranked(stimuli, config), _seen_before(stimuli, earlier)
    shuffled = torch.randperm(count, generator=generator(config.seed, "items")).tolist()
    order = [item for item in shuffled if item not in ranked]
    free = [item for item in order if item not in seen]
    held_out = _held_out(stimuli, free, n_items) if fills_contexts else []
    excluded = set(held_out)
    train = ranked + [item for item in order if item not in excluded]

    names = tuple(stimuli.names[item] for item in train + held_out)
    features = stimuli.features[train + held_out]
    projection = None if config.stimuli.raw_items else fit_projection(features, len(train), config)
    vectors = project_items(features, names, projection, config)
    keys = tuple(stimuli.keys[item] for item in train + held_out)
    trained_on = tuple(sorted({*(earlier.trained_on if earlier else ()), *keys[: len(train)]}))
    description = stimuli.description + ("" if fills_contexts else ", after Gaussian contexts")
    items = Items(
        vectors, len(train), names, stimuli.digest, description, trained_on, projection, keys
    )
    return items if fills_contexts else _with_fillers(items, config)


def _as_in_training(d_in: int, trained: Items, config: Config) -> Projection | None:
    if config.stimuli.raw_items:
        return None
    if trained.digest == GAUSSIAN:  # which were only brought to one length
        return F.pad(random_map(d_in, config.stimuli.item_width, config.seed), (1, 0))
    if trained.projection is None:
        raise InputError(
            "This run was stored before 0.4.0, without the projection of its items, so others "
            "cannot be prepared as they were. Train it again."
        )
    if len(trained.projection) != d_in:
        raise InputError(
            f"These items have {d_in} features, and the run's had {len(trained.projection)}."
        )
    return trained.projection


def prepare_test_items(stimuli: Stimuli | None, trained: Items, config: Config) -> Items:
    """A run's items, with the user's in place of the held-out ones."""
    _require_not_orthogonal(stimuli, config)
    if stimuli is None:
        vectors = _gaussian(config).held_out
    elif len(stimuli.names) < config.task.n_items:
        raise _too_few(len(stimuli.names), config.task.n_items, config.task.n_items)
    else:
        projection = _as_in_training(stimuli.features.shape[1], trained, config)
        vectors = project_items(stimuli.features, stimuli.names, projection, config)
    return replace(trained, vectors=torch.cat([trained.train, vectors]))
