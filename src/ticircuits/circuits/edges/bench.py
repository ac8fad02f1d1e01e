"""Episodes that are ready to have many circuits run on them."""

from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.edges.masks import Chosen, EdgeSpace
from ticircuits.circuits.edges.wirings import Masked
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
        self.scale = null_errors(self.model, self.empty, metric_name(metric)).mean().item()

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
