"""From patched outputs to a table of effects, shared by every kind of patching."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool
from torch import Tensor

from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.metrics import Metric, PerEpisode, metric_name, score
from ticircuits.circuits.subject import Cache
from ticircuits.errors import InputError, require_choice
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes

Key = tuple[Any, ...]
Changes = Iterator[tuple[Key, PerEpisode]]
# Given the run to patch, the run to patch from and the clean episodes: each patch's key, and how
# far it moves the metric.
Patches = Callable[[Cache, Cache, Episodes], Changes]


class NoGapWarning(UserWarning):
    """The clean and corrupt outputs hardly differ, so effects are not normalised."""


class Places:
    """Which tokens are patched: all those of `roles` or `positions`, divided `by` either."""

    def __init__(
        self,
        episodes: Episodes,
        by: str | None = None,
        roles: Sequence[str] | None = None,
        positions: Sequence[int] | None = None,
    ) -> None:
        if by is not None:
            require_choice("value of by", by, ("role", "position"))
        roles = [roles] if isinstance(roles, str) else roles
        n_tokens = episodes.tokens.shape[1]
        for position in positions or ():
            if position not in range(-n_tokens, n_tokens):
                raise InputError(f"No position {position!r}: there are {n_tokens} tokens.")
        self._by, self.levels = by, [by] if by else []
        named = episodes.roles if roles is None else roles
        self._roles = [role for role in dict.fromkeys(named) if episodes.role(role).any()]
        chosen = range(n_tokens) if positions is None else positions
        self._positions = list(dict.fromkeys(position % n_tokens for position in chosen))
        if not self._roles or not self._positions:
            raise InputError("These episodes have no token with those roles and positions.")

    def __len__(self) -> int:
        return {"role": len(self._roles), "position": len(self._positions)}.get(self._by or "", 1)

    def masks(self, episodes: Episodes) -> dict[Key, Bool[Tensor, "batch pos"]]:
        roles = {role: episodes.role(role) for role in self._roles}
        index = torch.arange(episodes.tokens.shape[1], device=episodes.tokens.device)
        chosen = torch.stack(list(roles.values())).any(dim=0)
        chosen = chosen & torch.isin(index, index.new_tensor(self._positions))
        if self._by == "role":
            return {(role,): chosen & mask for role, mask in roles.items()}
        if self._by == "position":
            return {(at,): chosen & (index == at) for at in self._positions}
        return {(): chosen}


def _has_gap(clean: PerEpisode, corrupt: PerEpisode) -> bool:
    """The gap must be clear of sampling noise, of its own spread, and of 2% of the outputs."""
    gaps = clean - corrupt
    spread = gaps.std(correction=0)
    size = torch.cat([clean, corrupt]).square().mean().sqrt()
    return bool(gaps.mean().abs() > max(spread * max(0.25, 3 / len(gaps) ** 0.5), 0.02 * size))


def effect_table(
    contrast: Contrast,
    direction: str,
    metric: Metric,
    sites: Sequence[str],
    levels: Sequence[str],
    n_rows: int,
    patches: Patches,
) -> pd.DataFrame:
    """Only running sums outlive a chunk, so memory does not grow with the episodes."""
    require_choice("direction", direction, ("denoise", "noise"))
    totals, unpatched = torch.zeros(()), []
    with counting("Patching", n_rows * len(contrast.clean)) as advance:
        for runs in contrast.passes(sites):
            clean = runs[0].episodes
            unpatched.append(torch.stack([score(metric, run.outputs, clean) for run in runs]))
            source, base = runs if direction == "denoise" else runs[::-1]
            # One block, since thousands of small tensors would keep freed memory from reuse.
            size = len(clean.scored)
            keys, values = [], base.outputs.new_empty(n_rows, size, dtype=torch.float64)
            for row, (key, change) in zip(values, patches(base, source, clean), strict=True):
                keys.append(key)
                row.copy_(change.detach())
                advance(size)
            totals = totals + torch.stack([values.sum(dim=1), values.square().sum(dim=1)]).cpu()

    count, (on_clean, on_corrupt) = len(contrast.clean), torch.cat(unpatched, dim=1)
    mean, mean_square = (totals / count).numpy()
    stderr = ((mean_square - mean**2).clip(min=0) / ((count - 1) or float("nan"))) ** 0.5
    notes = {"clean": on_clean.mean().item(), "corrupt": on_corrupt.mean().item()}
    gap = (notes["clean"] - notes["corrupt"]) * (1 if direction == "denoise" else -1)
    if not (has_gap := _has_gap(on_clean, on_corrupt)):
        message = "Clean ({clean:.3f}) and corrupt ({corrupt:.3f}) outputs hardly differ"
        warnings.warn(f"{message.format(**notes)}: `normalised` is NaN.", NoGapWarning, 6)
    index = pd.DataFrame(keys, columns=levels).set_index(list(levels)).index
    columns = {"effect": mean, "stderr": stderr, "normalised": mean / gap if has_gap else torch.nan}
    table = pd.DataFrame(columns, index)
    details = {"has_gap": has_gap, "direction": direction, "metric": metric_name(metric)}
    table.attrs = {"site": "/".join(sites), **notes, **details}
    return table


def agreement_table(exact: pd.Series, estimate: pd.Series) -> pd.DataFrame:
    table = pd.DataFrame({"exact": exact, "estimate": estimate})
    worst = float((table.exact - table.estimate).abs().max())
    table.attrs = {"correlation": table.exact.corr(table.estimate), "worst_error": worst}
    return table
