"""Episodes that are ready to have many circuits run on them."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.edges.masks import Chosen, EdgeSpace
from ticircuits.circuits.edges.wirings import Masked
from ticircuits.circuits.intervening.baselines import Baseline
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.metrics import Metric, PerEpisode, score
from ticircuits.circuits.subject import Cache


def null_errors(model: PerEpisode, empty: PerEpisode) -> PerEpisode:
    """The squared errors of the better of two predictions that know nothing: zero, or no edges."""
    errors = min(model.square(), (model - empty).square(), key=lambda each: each.sum().item())
    return errors * (errors.sum() > 1e-10 * model.square().sum())  # less than that is rounding


class Bench:
    """It holds the corrupt pass of every episode, and the metric for the model and for no edges."""

    def __init__(self, contrast: Contrast, space: EdgeSpace, metric: Metric, size: int) -> None:
        self.space, self._contrast, self.metric = space, contrast, metric
        self._passes: list[tuple[Cache, int]] = []
        model, empty = [], []
        for clean, corrupt in contrast.edge_passes("A circuit", size=size):
            start = contrast.start(clean, corrupt)
            self._passes.append((Cache(clean.episodes, corrupt.outputs, corrupt.values), start))
            model.append(score(metric, clean.outputs, clean.episodes))
            empty.append(score(metric, corrupt.outputs, clean.episodes))
        self._wanted = model
        self.model, self.empty = (torch.cat(each).double().cpu() for each in (model, empty))
        self.scale = null_errors(self.model, self.empty).mean().item()

    def _values(self, corrupt: Cache, start: int, edges: Float[Tensor, " edge"] | Chosen) -> Tensor:
        subject, episodes = self._contrast.subject, corrupt.episodes
        mask, kinds = self.space.mask(edges), self.space.kinds_of(episodes)
        wiring = Masked(subject.anatomy, corrupt, start, mask, kinds)
        return score(self.metric, subject.outputs_rewired(episodes, wiring), episodes)

    def run(self, edges: Chosen) -> PerEpisode:
        return torch.cat([self._values(*each, edges) for each in self._passes]).double().cpu()

    def errors(self, edges: Chosen) -> PerEpisode:
        """Their mean is 1 - R²."""
        return (self.run(edges) - self.model).square() / self.scale

    def loss(self, edges: Float[Tensor, " edge"], step: int) -> Float[Tensor, ""]:
        """1 - R² on one batch. Resampling draws new donors at each step."""
        batch = step % len(self._passes)
        (corrupt, start), other = self._passes[batch], self._contrast.other
        if isinstance(other, Baseline) and other.method == "resample":
            corrupt = replace(corrupt, values=self._contrast.ablated(corrupt, other, 1 + step))
        values = self._values(corrupt, start, edges)
        return ((values - self._wanted[batch]).square().mean() / self.scale).cpu()
