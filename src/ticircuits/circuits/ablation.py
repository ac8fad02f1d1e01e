"""Ablation: replace the outputs of some heads, and see what is lost."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.replay import HeadOutputs, Replay
from ticircuits.circuits.running import (
    Head,
    Metric,
    accuracy,
    activations,
    all_heads,
    check_heads,
    check_layer,
    chunks,
    editing,
    head_index,
    hook_name,
    labelled,
    margin,
    measure,
    metric_name,
    per_episode,
    score,
)
from ticircuits.errors import InputError, require_choice
from ticircuits.intervals import mean_interval, share_interval
from ticircuits.tasks import Episodes

MAX_SHAPLEY_HEADS = 12
MAX_DONORS = 1024


class Ablation:
    """What stands in for a head's output.

    "zero" is the paper's method. "mean" is the head's mean at each position over `reference`,
    which keeps what it writes whatever the input. "resample" is its output on another episode.
    """

    def __init__(
        self, model: HookedTransformer, method: str, reference: Episodes | None, seed: int = 0
    ) -> None:
        require_choice("ablation method", method, ("zero", "mean", "resample"))
        self._model, self._seed = model, seed
        self._stored: list[Tensor] = []
        if method == "zero":
            return
        if reference is None:
            raise InputError(f"{method} ablation needs reference episodes to take outputs from.")
        for layer in range(model.cfg.n_layers):
            if method == "mean":
                parts = (activations(model, c, "z", layer).sum(0) for c in chunks(model, reference))
                self._stored.append(sum(parts, torch.zeros(()))[None] / len(reference))
            else:
                self._stored.append(activations(model, reference[:MAX_DONORS], "z", layer))

    def stand_in(self, layer: int, z: HeadOutputs, embedded: Tensor) -> HeadOutputs:
        if not self._stored:
            return torch.zeros_like(z)
        stored = self._stored[layer] = self._stored[layer].to(z)
        if stored.shape[1] != z.shape[1]:
            raise InputError(
                f"The reference episodes have {stored.shape[1]} tokens, and these {z.shape[1]}."
            )
        if len(stored) == 1:
            return stored.expand_as(z)
        # A hash of the episode picks its donor, so batching and repeated passes change nothing.
        bits = embedded.detach().float().flatten(1).view(torch.int32).long()
        salt = torch.arange(1, bits.shape[1] + 1, device=z.device) * (self._seed % 9973 + 1) % 9973
        return stored[(bits * salt).sum(dim=1) % (2**31 - 1) % len(stored)]

    def of(self, heads: Iterable[Head]) -> AbstractContextManager[None]:
        model, chosen = self._model, check_heads(self._model, heads)
        embedded: dict[str, Tensor] = {}

        def replace(layer: int, z: HeadOutputs) -> HeadOutputs:
            on = [(layer, head) in chosen for head in range(model.cfg.n_heads)]
            stand_in = self.stand_in(layer, z, embedded["now"])
            return torch.where(torch.tensor(on, device=z.device)[:, None], stand_in, z)

        remember = (hook_name(model, "resid_pre", 0), lambda resid: embedded.update(now=resid))
        layers = {layer for layer, _ in chosen}
        edits = [(hook_name(model, "z", layer), partial(replace, layer)) for layer in layers]
        return editing(model, [remember, *edits])

    def of_all_but(self, heads: Iterable[Head]) -> AbstractContextManager[None]:
        kept = check_heads(self._model, heads)
        return self.of(head for head in all_heads(self._model) if head not in kept)


def ablate(
    model: HookedTransformer,
    heads: Iterable[Head],
    method: str = "zero",
    reference: Episodes | None = None,
    seed: int = 0,
) -> AbstractContextManager[None]:
    """Inside this `with` block, the listed (layer, head)s are ablated. See `Ablation`."""
    return Ablation(model, method, reference, seed).of(heads)


def keep_only(
    model: HookedTransformer,
    heads: Iterable[Head],
    method: str = "zero",
    reference: Episodes | None = None,
    seed: int = 0,
) -> AbstractContextManager[None]:
    """Like `ablate`, for all heads but these."""
    return Ablation(model, method, reference, seed).of_all_but(heads)


def _table(
    model: HookedTransformer,
    episodes: Episodes,
    metric: Metric,
    conditions: dict[Head, AbstractContextManager[None]],
) -> pd.DataFrame:
    interval, rows = share_interval if metric is accuracy else mean_interval, []
    for condition in conditions.values():
        with condition:
            rows.append(interval(per_episode(model, episodes, metric).double().cpu().numpy()))
    name, intact = metric_name(metric), measure(model, episodes, metric)
    table = pd.DataFrame(rows, head_index(conditions), [name, f"{name}_low", f"{name}_high"])
    table.insert(1, "change", table[name] - intact)
    return labelled(table, "ablation", intact=intact, metric=name)


def ablate_each_index(
    model: HookedTransformer, episodes: Episodes, method: str = "zero", metric: Metric = accuracy
) -> pd.DataFrame:
    """The metric with the heads of one index ablated in every layer, as the paper's code does."""
    ablation, heads = Ablation(model, method, episodes), all_heads(model)
    conditions = {(0, i): ablation.of(h for h in heads if h[1] == i) for _, i in heads}
    return _table(model, episodes, metric, conditions).droplevel("layer")


def ablate_each(
    model: HookedTransformer, episodes: Episodes, method: str = "zero", metric: Metric = accuracy
) -> pd.DataFrame:
    """The metric with each head ablated alone (Figure 4C)."""
    ablation = Ablation(model, method, episodes)
    return _table(model, episodes, metric, {h: ablation.of([h]) for h in all_heads(model)})


def keep_each(
    model: HookedTransformer,
    episodes: Episodes,
    beside: Sequence[Head],
    method: str = "zero",
    metric: Metric = accuracy,
) -> pd.DataFrame:
    """The metric with only the heads `beside` and one more left (Figure 4D)."""
    ablation, kept = Ablation(model, method, episodes), check_heads(model, beside)
    others = (head for head in all_heads(model) if head not in kept)
    return _table(model, episodes, metric, {h: ablation.of_all_but([*kept, h]) for h in others})


def essential_heads(ablations: pd.DataFrame) -> list[Head]:
    """In an accuracy table of `ablate_each`: heads whose loss costs half the lead over chance."""
    if "accuracy" not in ablations:
        raise InputError("essential_heads needs a table from ablate_each with the metric accuracy.")
    lead = ablations.accuracy - ablations.change - 0.5
    return list(ablations.index[(lead > 0.1) & (ablations.change <= -lead / 2)])


def essential_set(model: HookedTransformer, episodes: Episodes, layer: int = 0) -> list[Head]:
    """Heads of a layer that are essential together, though each may have a stand-in.

    The head whose zeroing hurts the margin most is added until half of accuracy's lead over
    chance is gone. If even the whole layer does not cost that much, all of it is returned.
    """
    left = [head for head in all_heads(model) if head[0] == check_layer(model, layer)]
    goal = (measure(model, episodes) + 0.5) / 2
    removed: list[Head] = []

    def without(heads: list[Head], metric: Metric) -> float:
        with ablate(model, heads):
            return measure(model, episodes, metric)

    while left and (not removed or without(removed, accuracy) > goal):
        removed.append(min(left, key=lambda head: without([*removed, head], margin)))
        left.remove(removed[-1])
    return sorted(removed)


@torch.no_grad()
def shapley_values(
    model: HookedTransformer,
    episodes: Episodes,
    layer: int = -1,
    method: str = "zero",
    metric: Metric = accuracy,
) -> pd.DataFrame:
    """Each head's mean gain over every order of restoring one layer's heads, exactly.

    Two heads that do the same job both look idle when ablated alone; here they share the
    credit. The values sum to the intact metric minus that with the whole layer ablated.
    """
    layer, n_heads = check_layer(model, layer), model.cfg.n_heads
    if n_heads > MAX_SHAPLEY_HEADS:
        raise InputError(f"Shapley values are limited to {MAX_SHAPLEY_HEADS} heads in a layer.")
    ablation, subsets = Ablation(model, method, episodes), np.arange(2**n_heads)
    worth = np.zeros(len(subsets))
    for chunk in chunks(model, episodes):
        replay = Replay(model, chunk.tokens, [])
        z = replay["z", layer]
        shift = ablation.stand_in(layer, z, replay["resid_pre", 0]) - z
        for present in subsets:
            absent = [head for head in range(n_heads) if not present >> head & 1]
            total = score(metric, replay.shifting(layer, shift, absent), chunk).sum()
            worth[present] += total.item() / len(episodes)
    values = []
    for head in range(n_heads):
        without = subsets[subsets >> head & 1 == 0]
        ways = [n_heads * math.comb(n_heads - 1, int(subset).bit_count()) for subset in without]
        values.append(((worth[without | 1 << head] - worth[without]) / ways).sum())
    table = pd.DataFrame({"shapley": values}, head_index((layer, h) for h in range(n_heads)))
    return labelled(table, "shapley", intact=worth[-1], empty=worth[0], metric=metric_name(metric))
