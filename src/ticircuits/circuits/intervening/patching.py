"""Activation patching: run on one input, with a piece of the activations of another.

*Denoising* puts a clean piece into the corrupt run, and asks if the piece suffices. *Noising*
puts a corrupt piece into the clean run, and asks if it is needed. `effect` is the change in the
metric, and `normalised` is that as a share of the gap between the two runs.
"""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.intervening.patch_tables import (
    Changes,
    Patches,
    Places,
    agreement_table,
    effect_table,
)
from ticircuits.circuits.metrics import Metric, PerEpisode, margin, score
from ticircuits.circuits.nodes import NodeLike
from ticircuits.circuits.subject import Model
from ticircuits.circuits.subject.cache import HEAD_SITES, Cache, Patch
from ticircuits.errors import InputError
from ticircuits.model.precision import require_gradients
from ticircuits.tasks import Episodes


def _map(
    contrast: Contrast, site: str, places: Places, direction: str, metric: Metric, patches: Patches
) -> pd.DataFrame:
    """With a row for each layer, head and place, in that order. A site without heads is head 0."""
    graph = contrast.subject.graph
    levels = ["layer", "head"]
    table = effect_table(
        contrast,
        places,
        patches,
        direction=direction,
        metric=metric,
        sites=[site],
        levels=levels,
        n_parts=len(graph.heads) if site in HEAD_SITES else graph.n_layers,
    )
    table = table.sort_values(levels, kind="stable")
    return table if site in HEAD_SITES else table.droplevel("head")


@checked
@torch.no_grad()
def patch(
    model: Model,
    clean: Episodes,
    corrupt: Episodes,
    site: str = "z",
    by: str | None = "role",
    direction: str = "denoise",
    metric: Metric = margin,
) -> pd.DataFrame:
    """Patch each layer, head and place on its own, for a map of where a difference is carried.

    Args:
        model: Any HookedTransformer.
        clean: Both runs are scored against these episodes' targets.
        corrupt: The same episodes with one thing changed, such as from `flip_links`.
        site: As for `activations`, such as "z" for a head's output.
        by: "role", "position" within each prompt, or None for all tokens at once.
        direction: "denoise" asks what suffices, and "noise" what is needed.
        metric: `margin`, `accuracy`, `output` or your own.

    Returns:
        By layer, head and place: the mean `effect` on the metric, its `stderr`, and `normalised`,
        the effect's share of the gap between the clean and the corrupt run. All are over the `n`
        episodes that have that place.

    Examples:
        >>> table = circuits.patch(model, episodes, circuits.flip_matching_label(episodes), "v")
        >>> table.normalised.idxmax()[2]
        'matching_label'
    """
    contrast = Contrast(model, clean, corrupt)
    subject, places = contrast.subject, Places(contrast, by)

    def patches(base: Cache, source: Cache, episodes: Episodes) -> Changes:
        before = score(metric, base.outputs, episodes)
        for place, mask in places.masks(episodes).items():
            for key in subject.anatomy.sites(site):
                change = Patch(key, source[key], mask)
                if site in HEAD_SITES:
                    heads = [[head] for head in range(subject.graph.n_heads)]
                    results = list(subject.each_head_set(base, change, heads))
                else:
                    results = [subject.outputs_with(base, change)]
                for head, outputs in enumerate(results):
                    yield (key[1], head), place, score(metric, outputs, episodes) - before

    return _map(contrast, site, places, direction, metric, patches)


@checked
@torch.no_grad()
def patch_together(
    model: Model,
    clean: Episodes,
    corrupt: Episodes,
    site: str = "z",
    *,
    layers: Sequence[int] | None = None,
    heads: Iterable[NodeLike] | None = None,
    roles: Sequence[str] | None = None,
    direction: str = "denoise",
    metric: Metric = margin,
) -> pd.DataFrame:
    """Patch a set of places at once, which finds parts that only matter together.

    Args:
        model: Any HookedTransformer.
        clean: Both runs are scored against these episodes' targets.
        corrupt: The same episodes with one thing changed, such as from `flip_links`.
        site: As for `activations`, such as "z" for a head's output.
        layers: The layers to patch. By default, all.
        heads: The (layer, head)s to patch. By default, all of those layers'.
        roles: The tokens to patch. By default, all.
        direction: "denoise" asks what suffices, and "noise" what is needed.
        metric: `margin`, `accuracy`, `output` or your own.

    Returns:
        One row, with the columns of `patch`.

    Examples:
        >>> corrupt = circuits.flip_links(episodes)
        >>> circuits.patch_together(model, episodes, corrupt).normalised.round(3).item()
        1.0
    """
    if heads is not None and site not in HEAD_SITES:
        raise InputError(f"The site '{site}' has no heads. Choose from: {', '.join(HEAD_SITES)}.")
    contrast = Contrast(model, clean, corrupt)
    places = Places(contrast, roles=roles)
    subject, graph = contrast.subject, contrast.subject.graph
    chosen = None if heads is None else graph.check_heads(heads)
    layers = range(graph.n_layers) if layers is None else layers
    keys = [subject.anatomy.site(site, layer) for layer in layers]
    for head in chosen or ():
        if (site, head.layer) not in keys:
            raise InputError(f"The head {head!r} is not in one of the layers {list(layers)}.")

    def of_heads(layer: int, mask: Tensor, n_shared: int) -> Tensor:
        on = mask.new_tensor([head in (chosen or ()) for head in graph.heads_of(layer)])
        groups = on.reshape(n_shared, -1)
        if (groups.any(dim=1) != groups.all(dim=1)).any():
            raise InputError(
                f"Groups of {groups.shape[1]} heads share their '{site}' in this model. Name whole "
                "groups, or patch one head's view of it with `patch`."
            )
        return mask[..., None] & groups[:, 0]

    def patches(base: Cache, source: Cache, episodes: Episodes) -> Changes:
        mask, changes = places.masks(episodes)[()], list[Patch]()
        for key in keys:
            where = mask if chosen is None else of_heads(key[1], mask, source[key].shape[2])
            changes.append(Patch(key, source[key], where))
        outputs = subject.outputs_with(base, *changes)
        yield (site,), (), score(metric, outputs, episodes) - score(metric, base.outputs, episodes)

    return effect_table(
        contrast,
        places,
        patches,
        direction=direction,
        metric=metric,
        sites=[site],
        levels=["site"],
        n_parts=1,
    )


def gradients_of(
    values: PerEpisode, outputs: Tensor, wanted: list[Tensor], weights: PerEpisode
) -> Sequence[Tensor]:
    """Of the weighted sum of a metric's values."""
    if values.requires_grad:
        [to_outputs] = torch.autograd.grad(values.sum(), [outputs], retain_graph=True)
        if to_outputs.any():
            return torch.autograd.grad(values, wanted, weights, materialize_grads=True)
    raise InputError("Attribution patching needs a metric with a gradient, such as margin.")


@checked
@torch.no_grad()
def attribution_patch(
    model: Model,
    clean: Episodes,
    corrupt: Episodes,
    site: str = "z",
    by: str | None = "role",
    direction: str = "denoise",
    metric: Metric = margin,
) -> pd.DataFrame:
    """A first-order estimate of `patch`: (source - base) · gradient, from one backward pass.

    It misses whatever a saturated softmax hides. `attribution_agreement` measures by how much.

    Args:
        model: Any HookedTransformer.
        clean: Both runs are scored against these episodes' targets.
        corrupt: The same episodes with one thing changed, such as from `flip_links`.
        site: As for `activations`, such as "z" for a head's output.
        by: "role", "position" within each prompt, or None for all tokens at once.
        direction: "denoise" asks what suffices, and "noise" what is needed.
        metric: `margin`, `output` or any other that has a gradient.

    Returns:
        The table of `patch`, estimated.

    Examples:
        >>> corrupt = circuits.flip_links(episodes)
        >>> circuits.attribution_patch(model, episodes, corrupt, by=None).shape
        (16, 4)
    """
    require_gradients("Attribution patching")
    contrast = Contrast(model, clean, corrupt)
    subject, places = contrast.subject, Places(contrast, by)
    keys = subject.anatomy.sites(site)

    def patches(base: Cache, source: Cache, episodes: Episodes) -> Changes:
        with torch.enable_grad(), subject.ungrouped() if site in ("k", "v") else nullcontext():
            cache = subject.traced(base, keys)
            scores = score(metric, cache.outputs, episodes)
            wanted = [cache[key] for key in keys]
            gradients = gradients_of(scores, cache.outputs, wanted, torch.ones_like(scores))
        for key, gradient in zip(keys, gradients, strict=True):
            change = source[key] - base[key]
            change = subject.anatomy.per_head(change) if site in ("k", "v") else change
            change = (change * gradient).sum(dim=-1)
            for place, mask in places.masks(episodes).items():
                values = torch.einsum("bp,bp...->b...", mask.to(change), change)
                for head, each in enumerate(values.reshape(len(episodes), -1).T):
                    yield (key[1], head), place, each

    return _map(contrast, site, places, direction, metric, patches)


@checked
def attribution_agreement(
    model: Model, clean: Episodes, corrupt: Episodes, **options: Any
) -> pd.DataFrame:
    """How far `attribution_patch` can be trusted on this model.

    Args:
        model: Any HookedTransformer.
        clean: Both runs are scored against these episodes' targets.
        corrupt: The same episodes with one thing changed, such as from `flip_links`.
        options: Its `site`, `by`, `direction` and `metric`.

    Returns:
        The `exact` effect and its `estimate`. `attrs` has their `correlation` and `worst_error`.

    Examples:
        >>> list(circuits.attribution_agreement(model, episodes, circuits.flip_links(episodes)))
        ['exact', 'estimate']
    """
    exact, estimate = (f(model, clean, corrupt, **options) for f in (patch, attribution_patch))
    return agreement_table(exact.effect, estimate.effect)
