"""Episodes that are ready to have many circuits run on them."""

import math
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.edges.masks import Chosen, EdgeSpace
from ticircuits.circuits.edges.wirings import EdgeMask, Kinds, Masked, Memory
from ticircuits.circuits.intervening.baselines import Baseline
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.metrics import Metric, PerEpisode, metric_name, score
from ticircuits.circuits.subject.cache import Cache


def null_errors(model: PerEpisode, empty: PerEpisode, metric: str) -> PerEpisode:
    """The squared errors of a prediction that knows nothing: that of no edges, or for a signed
    output zero, if that is better. Under a divergence zero would be the right answer."""
    errors = (model - empty).square()
    if metric in ("margin", "output") and model.square().sum() < errors.sum():
        errors = model.square()
    return errors * (errors.sum() > 1e-10 * model.square().sum())  # less than that is rounding


@dataclass(frozen=True)
class _Batch:
    corrupt: Cache
    start: int
    kinds: Kinds | None
    wanted: PerEpisode  # the model's own metric
    memory: Memory | None


class Bench:
    """It holds the corrupt pass of every episode, and the metric for the model and for no edges."""

    def __init__(self, contrast: Contrast, space: EdgeSpace, metric: Metric, size: int) -> None:
        self.space, self._contrast, self.metric = space, contrast, metric
        self._batches: list[_Batch] = []
        empty = []
        for clean, corrupt in contrast.edge_passes("A circuit", size=size):
            episodes = clean.episodes
            batch = _Batch(
                corrupt=Cache(episodes, corrupt.outputs, corrupt.values),
                start=contrast.start(clean, corrupt),
                kinds=space.kinds_of(episodes),
                wanted=score(metric, clean.outputs, episodes),
                memory={} if contrast.subject.runs_heads_apart else None,
            )
            self._batches.append(batch)
            empty.append(score(metric, corrupt.outputs, episodes))
        self.model = torch.cat([batch.wanted for batch in self._batches]).double().cpu()
        self.empty = torch.cat(empty).double().cpu()
        self.scale = null_errors(self.model, self.empty, metric_name(metric)).mean().item()

    def _values(self, batch: _Batch, mask: EdgeMask) -> PerEpisode:
        subject, episodes = self._contrast.subject, batch.corrupt.episodes
        wiring = Masked(
            subject.anatomy, batch.corrupt, batch.start, mask, batch.kinds, batch.memory
        )
        return score(self.metric, subject.outputs_rewired(episodes, wiring), episodes)

    def run(self, edges: Chosen) -> PerEpisode:
        mask = self.space.mask(edges)
        return torch.cat([self._values(batch, mask) for batch in self._batches]).double().cpu()

    def errors(self, edges: Chosen, allowed: float = math.inf) -> PerEpisode:
        """Their mean is 1 - R². Once that must exceed `allowed`, the rest are left at 0."""
        mask, errors = self.space.mask(edges), torch.zeros_like(self.model)
        sizes = [len(batch.wanted) for batch in self._batches]
        for batch, part in zip(self._batches, errors.split(sizes), strict=True):
            part.copy_((self._values(batch, mask).double() - batch.wanted).square() / self.scale)
            if errors.mean() > allowed:
                break
        return errors

    def loss(self, edges: Float[Tensor, " edge"], step: int) -> Float[Tensor, ""]:
        """1 - R² on one batch. Resampling draws new donors at each step."""
        batch, other = self._batches[step % len(self._batches)], self._contrast.other
        corrupt = batch.corrupt
        if isinstance(other, Baseline) and other.method == "resample":
            corrupt = replace(corrupt, values=self._contrast.ablated(corrupt, other, 1 + step))
        values = self._values(replace(batch, corrupt=corrupt, memory=None), self.space.mask(edges))
        return ((values - batch.wanted).square().mean() / self.scale).cpu()
