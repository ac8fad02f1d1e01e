"""From patched outputs to a table of effects, shared by every kind of patching."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.metrics import Metric, PerEpisode, metric_name, score
from ticircuits.circuits.subject.cache import Cache
from ticircuits.errors import InputError, require_choice
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes
from ticircuits.tasks.positions import Mask, at_position

Key = tuple[Any, ...]
Changes = Iterator[tuple[Key, Key, PerEpisode]]
# Given the run to patch, the run to patch from and the clean episodes: each patch's part and
# place, and how far it moves the metric.
Patches = Callable[[Cache, Cache, Episodes], Changes]


class NoGapWarning(UserWarning):
    """The clean and corrupt outputs hardly differ, so effects are not normalised.

    Their gap is under 2% of the outputs' size, three standard errors, or a quarter of its spread.
    """


class Places:
    """Which tokens are patched: all those of `roles` or `positions`, divided `by` either."""

    def __init__(
        self,
        contrast: Contrast,
        by: str | None = None,
        roles: Sequence[str] | None = None,
        positions: Sequence[int] | None = None,
    ) -> None:
        if by is not None:
            require_choice("value of by", by, ("role", "position"))
        episodes = contrast.clean
        roles = [roles] if isinstance(roles, str) else roles
        lengths = episodes.real_tokens.sum(dim=1)
        longest = int(lengths.max())
        for position in positions or ():
            if position not in range(-longest, longest):
                raise InputError(f"No position {position!r}: there are {longest} tokens.")
        if positions is not None and (lengths == longest).all():
            positions = [position % longest for position in positions]
        self._by, self.levels = by, [by] if by else []
        self._roles = list(episodes.roles if roles is None else roles)
        self._positions = range(longest) if positions is None else positions
        if by == "role" or roles is not None:
            contrast.require_same_roles(self._roles)
        masks = self._every_mask(episodes) if self._roles and self._positions else {}
        # For each place that any episode has: those that have it.
        self.holders = {place: mask.any(dim=1).cpu() for place, mask in masks.items() if mask.any()}
        if not self.holders:
            raise InputError("These episodes have no token with those roles and positions.")
        self.tokens: dict[int, str] = {}  # by position, where all the prompts share one
        tokenizer = contrast.subject.model.tokenizer
        if by == "position" and tokenizer and not episodes.tokens.is_floating_point():
            ids = {at: episodes.tokens[mask].unique() for (at,), mask in masks.items()}
            self.tokens = {at: tokenizer.decode(each) for at, each in ids.items() if len(each) == 1}

    def _every_mask(self, episodes: Episodes) -> dict[Key, Mask]:
        roles = {role: episodes.role(role) for role in self._roles}
        positions = {at: at_position(episodes.real_tokens, at) for at in self._positions}
        chosen = torch.stack([*roles.values()]).any(dim=0)
        chosen = chosen & torch.stack([*positions.values()]).any(dim=0)
        if self._by == "role":
            return {(role,): chosen & mask for role, mask in roles.items()}
        if self._by == "position":
            return {(at,): chosen & mask for at, mask in positions.items()}
        return {(): chosen}

    def masks(self, chunk: Episodes) -> dict[Key, Mask]:
        every = self._every_mask(chunk)
        return {place: every[place] for place in self.holders}


def _has_gap(clean: PerEpisode, corrupt: PerEpisode) -> bool:
    """The gap must be clear of sampling noise, of its own spread, and of 2% of the outputs."""
    gaps = clean - corrupt
    spread = gaps.std(correction=0)
    size = torch.cat([clean, corrupt]).square().mean().sqrt()
    return bool(gaps.mean().abs() > max(spread * max(0.25, 3 / len(gaps) ** 0.5), 0.02 * size))


def _gaps(unpatched: Float[Tensor, "2 batch"], places: Places, direction: str) -> dict[Key, float]:
    """Between the two runs, over the episodes that have each place. NaN where it is too small."""
    gaps = {}
    for place, holders in places.holders.items():
        clean, corrupt = unpatched[:, holders]
        gap = (clean - corrupt).mean().item() * (1 if direction == "denoise" else -1)
        gaps[place] = gap if _has_gap(*unpatched) and _has_gap(clean, corrupt) else np.nan
    return gaps


def effect_table(
    contrast: Contrast,
    places: Places,
    patches: Patches,
    *,
    direction: str,
    metric: Metric,
    sites: Sequence[str],
    levels: Sequence[str],
    n_parts: int,
) -> pd.DataFrame:
    """Only running sums outlive a chunk, so memory does not grow with the episodes."""
    require_choice("direction", direction, ("denoise", "noise"))
    n_rows = n_parts * len(places.holders)
    sums: dict[tuple[Key, Key], np.ndarray] = defaultdict(lambda: np.zeros(2))
    by_chunk = []
    with counting("Patching", n_rows * len(contrast.clean)) as advance:
        for runs in contrast.passes(sites):
            clean = runs[0].episodes
            by_chunk.append(torch.stack([score(metric, run.outputs, clean) for run in runs]))
            source, base = runs if direction == "denoise" else runs[::-1]
            for part, place, change in patches(base, source, clean):
                values = change.double().numpy(force=True)
                sums[part, place] += values.sum(), values @ values
                advance(len(clean))

    unpatched = torch.cat(by_chunk, dim=1).double().cpu()
    notes = {"clean": unpatched[0].mean().item(), "corrupt": unpatched[1].mean().item()}
    if not (has_gap := _has_gap(*unpatched)):
        message = "Clean ({clean:.3f}) and corrupt ({corrupt:.3f}) outputs hardly differ"
        warnings.warn(f"{message.format(**notes)}: `normalised` is NaN.", NoGapWarning, 6)
    gaps = _gaps(unpatched, places, direction)
    n = np.array([int(places.holders[place].sum()) for _, place in sums])
    mean, mean_square = np.transpose(list(sums.values())) / n
    columns = {
        "effect": mean,
        "stderr": np.sqrt((mean_square - mean**2).clip(min=0) / np.where(n > 1, n - 1, np.nan)),
        "normalised": mean / [gaps[place] for _, place in sums],
        "n": n,
    }
    names = [*levels, *places.levels]
    index = pd.DataFrame([part + place for part, place in sums], columns=names).set_index(names)
    table = pd.DataFrame(columns, index.index)
    details = {"has_gap": has_gap, "direction": direction, "metric": metric_name(metric)}
    table.attrs = {"site": "/".join(sites), "tokens": places.tokens, **notes, **details}
    return table


def agreement_table(exact: pd.Series, estimate: pd.Series) -> pd.DataFrame:
    table = pd.DataFrame({"exact": exact, "estimate": estimate})
    worst = float((table.exact - table.estimate).abs().max())
    table.attrs = {"correlation": table.exact.corr(table.estimate), "worst_error": worst}
    return table
