"""Finding the smallest set of heads that keeps a behaviour, and the edges between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import combinations

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.ablation import Ablation
from ticircuits.circuits.paths import INPUTS, as_read_by
from ticircuits.circuits.replay import Replay
from ticircuits.circuits.running import (
    Head,
    Metric,
    Outputs,
    accuracy,
    all_heads,
    chunks,
    forward,
    hook_name,
    margin,
    measure,
    metric_name,
    per_episode,
    require_no_layer_norm,
    score,
)
from ticircuits.circuits.scores import head_scores
from ticircuits.errors import InputError
from ticircuits.model import has_hooks
from ticircuits.runtime import generator
from ticircuits.tasks import Episodes

Heads = tuple[Head, ...]
Edge = tuple[Head, Head | str, str]
_ROLE_SCORE = 0.5
_EDGE_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Circuit:
    """The numbers here come from episodes that the search did not see.

    Attributes:
        table: The heads, with their scores and roles.
        edges: Each direct path, and the share of the margin (or your metric) `lost` without it.
        performance: The metric for the "intact" model, the "circuit" alone, the model
            "without" the circuit, and an "empty" one with every head ablated.
        proven_smallest: Whether every smaller set was tried.
    """

    table: pd.DataFrame
    edges: pd.DataFrame
    performance: pd.Series
    proven_smallest: bool

    @property
    def heads(self) -> list[Head]:
        return list(self.table.index)

    @property
    def faithfulness(self) -> float:
        """1 if the circuit alone does as well as the model, and 0 if no better than no heads."""
        intact, circuit, empty = self.performance[["intact", "circuit", "empty"]]
        return (circuit - empty) / (intact - empty)

    def __repr__(self) -> str:
        heads = ", ".join(f"{head} {role}" for head, role in self.table.role.items())
        return f"Circuit({heads}; faithfulness {self.faithfulness:.2f})"


def _worth_of_sets(
    model: HookedTransformer, episodes: Episodes, ablation: Ablation, metric: Metric
) -> Callable[[Heads], float]:
    """The metric with all but a set of heads ablated."""
    last, on_device = model.cfg.n_layers - 1, episodes.to(model.W_U.device)
    first_name, z_name = hook_name(model, "resid_pre", 0), hook_name(model, "z", last)

    def by_running(heads: Heads) -> float:
        with ablation.of_all_but(heads):
            return measure(model, episodes, metric)

    @lru_cache(256)
    def last_layer(earlier: Heads) -> tuple[Outputs, Float[Tensor, "batch head d_out"]]:
        """The outputs with the last layer whole, and what ablating each of its heads adds."""
        outputs, changes = [], []
        with ablation.of_all_but([*earlier, *(h for h in all_heads(model) if h[0] == last)]):
            for chunk in chunks(model, episodes):
                out, kept = forward(model, chunk.tokens, keep=[first_name, z_name])
                shift = ablation.stand_in(last, kept[z_name], kept[first_name]) - kept[z_name]
                outputs.append(out)
                changes.append(
                    torch.einsum("bhe,heo->bho", shift[:, -1], model.W_O[last] @ model.W_U)
                )
        return torch.cat(outputs), torch.cat(changes)

    def by_adding(heads: Heads) -> float:
        outputs, changes = last_layer(tuple(head for head in heads if head[0] < last))
        absent = [head for head in range(model.cfg.n_heads) if (last, head) not in heads]
        return score(metric, outputs + changes[:, absent].sum(dim=1), on_device).mean().item()

    return cache(by_adding if model.cfg.attn_only and not has_hooks(model) else by_running)


def _smallest(
    heads: list[Head],
    worth: Callable[[Heads], float],
    suffices: Callable[[Heads], bool],
    budget: int,
) -> tuple[Heads, bool]:
    """Drop the least useful head again and again, then try all smaller sets while they are few."""
    current = best = tuple(heads)
    while len(current) > 1:
        current = max(combinations(current, len(current) - 1), key=worth)
        best = current if suffices(current) else best
    for size in range(1, len(best)):
        budget -= math.comb(len(heads), size)
        if budget < 0:
            return best, False
        if suffices(candidate := max(combinations(heads, size), key=worth)):
            return candidate, True
    return best, True


def _cut_edges(
    model: HookedTransformer,
    episodes: Episodes,
    heads: list[Head],
    ablation: Ablation,
    metric: Metric,
) -> dict[Edge, float]:
    """The drop in the metric when one reader alone sees a sender as ablated."""
    drops: dict[Edge, float] = {}
    for chunk in chunks(model, episodes):
        replay = Replay(model, chunk.tokens, INPUTS)
        cut: dict[Edge, Tensor] = {}
        for sender in heads:
            z = replay["z", sender[0]]
            change = ablation.stand_in(sender[0], z, replay["resid_pre", 0]) - z
            written = change[:, -1, sender[1]] @ model.blocks[sender[0]].attn.W_O[sender[1]]
            cut[sender, "output", "readout"] = replay.outputs + written @ model.W_U
            for layer, index in (head for head in heads if head[0] > sender[0]):
                for side in INPUTS:
                    value = replay[side, layer].clone()
                    value[:, :, index] += as_read_by(model, sender, change, layer, side)[
                        :, :, index
                    ]
                    cut[sender, (layer, index), side] = replay.replacing(side, layer, value)
        for edge, outputs in cut.items():
            drop = score(metric, replay.outputs, chunk) - score(metric, outputs, chunk)
            drops[edge] = drops.get(edge, 0.0) + drop.sum().item() / len(episodes)
    return drops


@torch.no_grad()
def find_circuit(
    model: HookedTransformer,
    episodes: Episodes,
    fresh: Episodes | None = None,
    *,
    keep: float = 0.95,
    method: str = "mean",
    metric: Metric = accuracy,
    budget: int = 700,
) -> Circuit:
    """The fewest heads that keep a share `keep` of what all heads add to the metric.

    Args:
        fresh: Episodes to test the circuit on. Without them, half of `episodes` are set aside.
        method: How the other heads are ablated: "mean", "zero" or "resample".
        budget: The most sets that the exhaustive part of the search may try.
    """
    require_no_layer_norm(model, "find_circuit")
    if not 0 < keep <= 1:
        raise InputError(f"keep must be above 0 and at most 1, got {keep}.")
    if fresh is None:
        # Shuffled, since halves or alternate episodes may differ in the pairs that they ask.
        order = torch.randperm(len(episodes), generator=generator(0, "circuit"))
        episodes, fresh = episodes[order[::2]], episodes[order[1::2]]
    ablation, everything = Ablation(model, method, episodes), all_heads(model)

    worth = _worth_of_sets(model, episodes, ablation, metric)
    suffices = _sufficiency_test(model, episodes, ablation, metric, keep)
    found, proven = _smallest(everything, worth, suffices, budget)
    rest = tuple(head for head in everything if head not in found)
    sets = {"intact": tuple(everything), "circuit": found, "without": rest, "empty": ()}
    on_fresh = _worth_of_sets(model, fresh, ablation, metric)
    performance = pd.Series({n: on_fresh(s) for n, s in sets.items()}, name=metric_name(metric))

    # Accuracy hides an edge that has a twin; the margin shows each one's part.
    graded = margin if metric is accuracy else metric
    by_grade = _worth_of_sets(model, fresh, ablation, graded)
    gain = by_grade(found) - by_grade(())
    with ablation.of_all_but(found):
        drops = _cut_edges(model, fresh, list(found), ablation, graded)
    rows = [(*edge, drop / gain) for edge, drop in drops.items() if drop > _EDGE_SHARE * gain > 0]
    table = head_scores(model, fresh).loc[list(found)]
    best = table.fillna(0)
    table["role"] = best.idxmax(axis=1).where(best.max(axis=1) >= _ROLE_SCORE, "other")
    edges = pd.DataFrame(rows, columns=["sender", "receiver", "input", "lost"])
    return Circuit(table, edges, performance, proven)


def _stderr(values: Float[Tensor, " batch"]) -> Tensor:
    return values.std(correction=0) / len(values) ** 0.5


def _sufficiency_test(
    model: HookedTransformer, episodes: Episodes, ablation: Ablation, metric: Metric, keep: float
) -> Callable[[Heads], bool]:
    def alone(heads: Heads) -> Float[Tensor, " batch"]:
        with ablation.of_all_but(heads):
            return per_episode(model, episodes, metric)

    intact, empty = per_episode(model, episodes, metric), alone(())
    gains = intact - empty
    if gains.mean() <= 3 * _stderr(gains):
        raise InputError(
            f"The heads add nothing here: the model scores {intact.mean():.3f} on these "
            f"episodes, and {empty.mean():.3f} with every head ablated."
        )

    def suffices(heads: Heads) -> bool:
        # The best of many sets is partly lucky, so it must pass with room to spare.
        losses = intact - alone(heads)
        return bool(losses.mean() + 2 * _stderr(losses) <= (1 - keep) * gains.mean())

    return suffices
