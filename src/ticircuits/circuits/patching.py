"""Activation patching: run on one input, with a piece of the activations of another.

*Denoising* puts a clean piece into the corrupt run, and asks if the piece suffices. *Noising*
puts a corrupt piece into the clean run, and asks if it is needed. `effect` is the change in the
metric, and `normalised` is that as a share of the gap between the two runs.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.effects import effect_table
from ticircuits.circuits.replay import Replay
from ticircuits.circuits.running import (
    HEAD_SITES,
    Head,
    Metric,
    check_heads,
    check_layer,
    forward,
    hook_name,
    labelled,
    margin,
    position_first,
    score,
)
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import Episodes

Changes = Iterator[tuple[tuple[Any, ...], Tensor]]


class _Places:
    """How a map divides the tokens, and the names of its levels."""

    def __init__(self, episodes: Episodes, site: str, by: str | None) -> None:
        if by is not None:
            require_choice("value of by", by, ("role", "position"))
        self._by, self._roles = by, [name for name, mask in episodes.roles.items() if mask.any()]
        self.levels = ["layer", *["head"] * (site in HEAD_SITES), *([by] if by else [])]

    def masks(self, episodes: Episodes) -> dict[tuple[Any, ...], Bool[Tensor, "batch pos"]]:
        everywhere = torch.ones_like(episodes.roles["query"])
        if self._by == "role":
            return {(role,): episodes.roles[role] for role in self._roles}
        positions = torch.arange(everywhere.shape[1], device=everywhere.device)
        if self._by == "position":
            return {(at,): everywhere & (positions == at) for at in range(len(positions))}
        return {(): everywhere}


def _mix(site: str, where: Tensor, source: Tensor, base: Tensor) -> Tensor:
    """`where` is over (batch, pos), or over (batch, pos, head)."""
    source, base = position_first(site, source), position_first(site, base)
    where = where.reshape(where.shape + (1,) * (base.ndim - where.ndim))
    return position_first(site, torch.where(where, source, base))


def _by_head_first(table: pd.DataFrame) -> pd.DataFrame:
    order = [level for level in ("layer", "head") if level in table.index.names]
    return table.sort_values(order, kind="stable")


@torch.no_grad()
def patch(
    model: HookedTransformer,
    clean: Episodes,
    corrupt: Episodes,
    site: str = "z",
    by: str | None = "role",
    direction: str = "denoise",
    metric: Metric = margin,
) -> pd.DataFrame:
    """Patch each layer, head and place on its own.

    Args:
        site: "z" (a head's output), "q", "k", "v", "pattern", or, without a head level,
            "resid_pre", "attn_out" or "resid_post".
        by: "role", "position", or None for all tokens at once. Contexts are shuffled, so a
            position means something different in each episode, and a role does not.
    """
    places = _Places(clean, site, by)

    def patches(base: Replay, source: Replay, episodes: Episodes) -> Changes:
        before = score(metric, base.outputs, episodes)
        for place, mask in places.masks(episodes).items():
            for layer in range(model.cfg.n_layers):
                value = _mix(site, mask, source[site, layer], base[site, layer])
                if site in HEAD_SITES:
                    for head, outputs in enumerate(base.each_head(site, layer, value)):
                        yield (layer, head, *place), score(metric, outputs, episodes) - before
                else:
                    outputs = base.replacing(site, layer, value)
                    yield (layer, *place), score(metric, outputs, episodes) - before

    pair = (clean, corrupt)
    return _by_head_first(
        effect_table(model, pair, direction, metric, [site], places.levels, patches)
    )


@torch.no_grad()
def patch_together(
    model: HookedTransformer,
    clean: Episodes,
    corrupt: Episodes,
    site: str = "z",
    *,
    layers: Sequence[int] | None = None,
    heads: Sequence[Head] | None = None,
    roles: Sequence[str] | None = None,
    direction: str = "denoise",
    metric: Metric = margin,
) -> pd.DataFrame:
    """Patch a set of places at once, for a table of one row. None means all of them."""
    if heads is not None and site not in HEAD_SITES:
        raise InputError(f"The site '{site}' has no heads. Choose from: {', '.join(HEAD_SITES)}.")
    chosen = None if heads is None else check_heads(model, heads)
    patched = [
        check_layer(model, n) for n in (range(model.cfg.n_layers) if layers is None else layers)
    ]
    for role in roles or ():
        require_choice("role", role, clean.roles)

    def patches(base: Replay, source: Replay, episodes: Episodes) -> Changes:
        mask = torch.zeros_like(episodes.roles["query"])
        for role in episodes.roles if roles is None else roles:
            mask = mask | episodes.roles[role]
        edits = []
        for layer in patched:
            where = mask
            if chosen is not None:
                on = [(layer, head) in chosen for head in range(model.cfg.n_heads)]
                where = mask[..., None] & mask.new_tensor(on)
            edit = partial(_mix, site, where, source[site, layer])
            edits.append((hook_name(model, site, layer), edit))
        outputs = forward(model, base.tokens, edits)[0]
        yield (site,), score(metric, outputs, episodes) - score(metric, base.outputs, episodes)

    return effect_table(model, (clean, corrupt), direction, metric, [site], ["site"], patches)


@torch.no_grad()
def attribution_patch(
    model: HookedTransformer,
    clean: Episodes,
    corrupt: Episodes,
    site: str = "z",
    by: str | None = "role",
    direction: str = "denoise",
    metric: Metric = margin,
) -> pd.DataFrame:
    """A first-order estimate of `patch`: (source - base) · gradient, from one backward pass.

    It misses whatever a saturated softmax hides. `attribution_agreement` measures by how much.
    """
    places = _Places(clean, site, by)
    names = [hook_name(model, site, layer) for layer in range(model.cfg.n_layers)]

    def patches(base: Replay, source: Replay, episodes: Episodes) -> Changes:
        with torch.enable_grad():
            outputs, cache = forward(model, base.tokens.clone().requires_grad_(), keep=names)
            total = score(metric, outputs, episodes).sum()
            wanted = [outputs, *(cache[name] for name in names)]
            gradients = torch.autograd.grad(total, wanted) if total.requires_grad else None
        if gradients is None or not gradients[0].any():
            raise InputError("Attribution patching needs a metric with a gradient, such as margin.")
        for layer, gradient in enumerate(gradients[1:]):
            change = (source[site, layer] - base[site, layer]) * gradient
            change = position_first(site, change).sum(dim=-1)
            for place, mask in places.masks(episodes).items():
                if site in HEAD_SITES:
                    for head, values in enumerate((change * mask[..., None]).sum(dim=1).T):
                        yield (layer, head, *place), values
                else:
                    yield (layer, *place), (change * mask).sum(dim=1)

    pair = (clean, corrupt)
    return _by_head_first(
        effect_table(model, pair, direction, metric, [site], places.levels, patches)
    )


def attribution_agreement(
    model: HookedTransformer, clean: Episodes, corrupt: Episodes, **options: Any
) -> pd.DataFrame:
    """Exact and estimated effects side by side. `attrs` has their correlation and worst error."""
    methods = {"exact": patch, "estimate": attribution_patch}
    table = pd.DataFrame(
        {n: m(model, clean, corrupt, **options).effect for n, m in methods.items()}
    )
    worst = float((table.exact - table.estimate).abs().max())
    return labelled(
        table, "agreement", correlation=table.exact.corr(table.estimate), worst_error=worst
    )
