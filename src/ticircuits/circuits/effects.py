"""From patched outputs to a table of effects, shared by every kind of patching."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.replay import Replay
from ticircuits.circuits.running import Metric, chunks, labelled, metric_name, score
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import Episodes

PerEpisode = Float[Tensor, " batch"]
# Given the run to patch, the run to patch from and the clean episodes: each patch's key, and how
# far it moves the metric.
Patches = Callable[[Replay, Replay, Episodes], Iterator[tuple[tuple[Any, ...], PerEpisode]]]


class NoGapWarning(UserWarning):
    """The clean and corrupt outputs hardly differ, so effects are not normalised."""


def _has_gap(clean: PerEpisode, corrupt: PerEpisode) -> bool:
    """The gap must be clear of sampling noise, of its own spread, and of 2% of the outputs."""
    gaps = clean - corrupt
    spread = gaps.std(correction=0)
    size = torch.cat([clean, corrupt]).square().mean().sqrt()
    return bool(gaps.mean().abs() > max(spread * max(0.25, 3 / len(gaps) ** 0.5), 0.02 * size))


def _check_aligned(clean: Episodes, corrupt: Episodes) -> None:
    if clean.tokens.shape != corrupt.tokens.shape:
        raise InputError(
            f"The episodes are misaligned: the clean ones have shape {tuple(clean.tokens.shape)} "
            f"and the corrupt ones {tuple(corrupt.tokens.shape)}."
        )
    if clean.has_origin and corrupt.has_origin:
        ours, theirs = clean.origin.batch, corrupt.origin.batch
        same_place = (ours.shown == theirs.shown) | (
            torch.maximum(ours.shown, theirs.shown) == ours.vectors.shape[1] - 1  # the spare item
        )
        if not same_place.all():
            raise InputError(
                "The episodes are misaligned: their contexts are in different orders. Make the "
                "corrupt ones from the clean ones, with a counterfactual such as reverse_query."
            )


def effect_table(
    model: HookedTransformer,
    pair: tuple[Episodes, Episodes],
    direction: str,
    metric: Metric,
    sites: Sequence[str],
    levels: Sequence[str],
    patches: Patches,
) -> pd.DataFrame:
    """Only running sums outlive a chunk, so memory does not grow with the episodes."""
    require_choice("direction", direction, ("denoise", "noise"))
    _check_aligned(*pair)
    sums: dict[tuple[Any, ...], Tensor] = {}
    unpatched = []
    for clean, corrupt in zip(*(chunks(model, episodes) for episodes in pair), strict=True):
        runs = [Replay(model, episodes.tokens, sites) for episodes in (clean, corrupt)]
        unpatched.append(torch.stack([score(metric, run.outputs, clean) for run in runs]).detach())
        source, base = runs if direction == "denoise" else runs[::-1]
        for key, change in patches(base, source, clean):
            change = change.detach().double()
            sums[key] = sums.get(key, 0) + torch.stack([change.sum(), change.square().sum()])

    count, (on_clean, on_corrupt) = len(pair[0]), torch.cat(unpatched, dim=1)
    mean, mean_square = (torch.stack(list(sums.values())) / count).cpu().numpy().T
    stderr = ((mean_square - mean**2).clip(min=0) / ((count - 1) or float("nan"))) ** 0.5
    notes = {"clean": on_clean.mean().item(), "corrupt": on_corrupt.mean().item()}
    gap = (notes["clean"] - notes["corrupt"]) * (1 if direction == "denoise" else -1)
    if not (has_gap := _has_gap(on_clean, on_corrupt)):
        message = "Clean ({clean:.3f}) and corrupt ({corrupt:.3f}) outputs hardly differ"
        warnings.warn(f"{message.format(**notes)}: `normalised` is NaN.", NoGapWarning, 3)
    index = pd.DataFrame(list(sums), columns=levels).set_index(list(levels)).index
    columns = {"effect": mean, "stderr": stderr, "normalised": mean / gap if has_gap else torch.nan}
    details = {"has_gap": has_gap, "direction": direction, "metric": metric_name(metric)}
    return labelled(
        pd.DataFrame(columns, index), "patching", site="/".join(sites), **notes, **details
    )
