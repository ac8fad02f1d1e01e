"""Interchange interventions (Geiger et al., 2024): does a subspace hold a causal variable?"""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.metrics import output, score
from ticircuits.circuits.representations.geometry import correlation, require_features, role_mean
from ticircuits.circuits.subject import Model, subject_for
from ticircuits.circuits.subject.cache import Patch, Site
from ticircuits.errors import InputError, require_choice
from ticircuits.model.precision import require_gradients
from ticircuits.runtime import counting, generator
from ticircuits.tasks import Episodes, TaskEpisodes, correctness

Basis = Float[Tensor, "feature rank"]
CausalModel = Callable[[Episodes, Episodes], Float[Tensor, " batch"]]
_BATCH, _LEARNING_RATE = 64, 0.1
# For each variable: whether the query's first and second item take their rank from the source.
_VARIABLES = {"first": (True, False), "second": (False, True), "difference": (True, True)}


def _ranks(episodes: Episodes) -> Float[Tensor, "batch 2"]:
    """Of the query's two items. The top item has the highest."""
    if not isinstance(episodes, TaskEpisodes):
        raise InputError("Only episodes from `run.episodes` have ranks. Pass a causal model.")
    task, asked = episodes.origin.task, episodes.origin.batch.asked[:, 0]
    if not task.is_line:
        raise InputError("Only items on one line have ranks. Pass a causal model of your own.")
    return -asked.float() * (-1 if episodes.origin.source == "conflict" else 1)


def _rank_model(variable: str) -> CausalModel:
    require_choice("variable", variable, _VARIABLES)

    def answer(base: Episodes, source: Episodes) -> Float[Tensor, " batch"]:
        ranks = torch.where(torch.tensor(_VARIABLES[variable]), _ranks(source), _ranks(base))
        return ranks[:, 0] - ranks[:, 1]

    return answer


@dataclass(frozen=True)
class _Swaps:
    """Pairs of episodes, and what the causal model says once the source's value is swapped in."""

    base: Episodes
    source: Episodes
    expected: Float[Tensor, " batch"]

    def __getitem__(self, rows: Tensor) -> "_Swaps":
        return _Swaps(self.base.take(rows), self.source.take(rows), self.expected[rows])


def _paired(episodes: Episodes, causal: CausalModel, random: torch.Generator) -> _Swaps:
    source = episodes.take(torch.randperm(len(episodes), generator=random))
    expected = torch.as_tensor(causal(episodes, source)).float().cpu()
    if expected.shape != (len(episodes),) or (expected != 0).sum() < 2:
        raise InputError(
            f"A causal model must give one signed number for each of the {len(episodes)} pairs of "
            "episodes, and they cannot all be 0."
        )
    return _Swaps(episodes, source, expected)[expected.nonzero()[:, 0]]


class _Swapper:
    def __init__(self, model: Model, episodes: Episodes, site: Site, role: str) -> None:
        self.subject, self.role = subject_for(model, episodes), role
        self.subject.require_free_order("interchange")
        self.site = self.subject.anatomy.site(*site)
        self.width = self._vectors(episodes[0].to(self.subject.anatomy.device)).shape[1]

    @torch.no_grad()
    def _vectors(self, episodes: Episodes) -> Float[Tensor, "batch feature"]:
        values = self.subject.activations(episodes, [self.site])
        return role_mean(values[self.site], episodes, self.role)

    def prepared(self, swaps: _Swaps) -> Callable[[Basis], Float[Tensor, " batch"]]:
        """A function from a subspace to the outputs with that subspace swapped."""
        device = self.subject.anatomy.device
        base, source = swaps.base.to(device), swaps.source.to(device)
        with torch.no_grad():
            cache = self.subject.prepare(base, [self.site[0]])
        values = cache[self.site]
        difference = self._vectors(source) - role_mean(values, base, self.role)

        def outputs(basis: Basis) -> Float[Tensor, " batch"]:
            moved = difference @ basis.to(difference) @ basis.to(difference).T
            swapped = values + moved.view(len(base), 1, *values.shape[2:])
            patch = Patch(self.site, swapped, base.role(self.role))
            return score(output, self.subject.outputs_with(cache, patch), base).cpu()

        return outputs

    def learn(self, swaps: _Swaps, start: Basis, steps: int) -> Basis:
        """Distributed alignment search: gradient descent on the subspace, with the model fixed."""
        pieces = torch.arange(len(swaps.expected)).split(_BATCH)[:steps]
        batches = [(self.prepared(swaps[rows]), swaps.expected[rows]) for rows in pieces]
        free = start.clone().requires_grad_()
        optimiser = torch.optim.Adam([free], _LEARNING_RATE)
        with torch.no_grad():
            scale = batches[0][0](torch.zeros_like(start)).square().mean().sqrt().clamp(min=1e-12)
        with counting("Learning a subspace", steps) as advance, torch.enable_grad():
            for step in range(steps):
                outputs, expected = batches[step % len(batches)]
                margins = outputs(torch.linalg.qr(free).Q) * expected.sign() / scale
                [free.grad] = torch.autograd.grad(F.softplus(-4 * margins).mean(), [free])
                optimiser.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
                optimiser.step()
                advance(1)
        return torch.linalg.qr(free.detach()).Q

    @torch.no_grad()
    def scores(self, swaps: _Swaps, basis: Basis) -> dict[str, float]:
        pieces = torch.arange(len(swaps.expected)).split(4 * _BATCH)
        outputs = torch.cat([self.prepared(swaps[rows])(basis) for rows in pieces]).float()
        right = correctness(outputs * swaps.expected.sign())
        changes = swaps.expected.sign() != swaps.base.answers.signs.cpu()
        return {
            "accuracy": right.mean().item(),
            "when_changed": right[changes].mean().item(),
            "r": correlation(pd.Series(outputs.numpy()), pd.Series(swaps.expected.numpy())),
        }


def _given(subspace: Tensor, width: int) -> Basis:
    rows = torch.atleast_2d(subspace.detach().float().cpu())
    if rows.ndim != 2 or rows.shape[1] != width or torch.linalg.matrix_rank(rows) < len(rows):
        raise InputError(
            f"subspace should be one direction of {width} entries, or independent ones as rows; "
            f"got the shape {tuple(rows.shape)}."
        )
    return torch.linalg.qr(rows.T).Q


@checked
def interchange(
    model: Model,
    episodes: Episodes,
    variable: str | CausalModel = "first",
    site: str = "resid_post",
    layer: int = -1,
    *,
    role: str = "query",
    subspace: int | Tensor = 1,
    steps: int = 60,
    seed: int = 0,
) -> pd.DataFrame:
    """Swap a subspace between episodes, and see if the answer moves as a causal model says.

    The default causal model is "the answer is rank(first) - rank(second)". Half of the episodes
    are held out for the scores.

    Args:
        model: Any HookedTransformer.
        episodes: Each must have a token of that role.
        variable: What is swapped: the rank of the query's "first" or "second" item, or their
            "difference". Or a function from base and source episodes to the signed answers expected
            after the swap, with 0 for those to leave out.
        site: As for `activations`.
        layer: Negative ones count back from the last.
        role: At whose tokens to swap. If it has several, their mean is swapped.
        subspace: Directions as rows, or the rank of a subspace to learn.
        steps: Of gradient descent, when it is learned.
        seed: Pairs the episodes, and draws the controls.

    Returns:
        A row for the "given" or "learned" subspace, and for three controls: a "random" subspace,
        "none" swapped, and the same procedure on an "untrained" model. `accuracy` is the share of
        answers with the expected sign, `when_changed` is that share where the swap should change
        the answer, and `r` is the correlation. `directions` has the subspace, as rows.

    Examples:
        >>> iwl = tic.load("iwl")
        >>> table = circuits.interchange(iwl.model, iwl.episodes(168), "first", "resid_pre", 0)
        >>> table.when_changed["learned"].item() > table.when_changed["random"].item()
        True
    """
    if len(episodes) < 8 or steps < 1:
        raise InputError("interchange needs at least 8 episodes and 1 step.")
    require_features(episodes, site, role)
    causal = _rank_model(variable) if isinstance(variable, str) else variable
    episodes = episodes.with_same_classes()
    random = generator(seed, "interchange")
    order = torch.randperm(len(episodes), generator=random)
    train, test = (
        _paired(episodes.take(half), causal, random) for half in (order[::2], order[1::2])
    )
    ours = _Swapper(model, episodes, (site, layer), role)
    control = _Swapper(
        ours.subject.anatomy.description.untrained(seed), episodes, (site, layer), role
    )
    given = None if isinstance(subspace, int) else _given(subspace, ours.width)
    rank = int(subspace) if given is None else given.shape[1]
    if not 1 <= rank <= ours.width:
        raise InputError(f"A subspace at '{site}' has a rank of 1 to {ours.width}, not {rank}.")
    start, chance = torch.linalg.qr(torch.randn(2, ours.width, rank, generator=random)).Q
    if given is None:
        require_gradients("Learning a subspace")
    found, untrained = (
        each.learn(train, start, steps) if given is None else given for each in (ours, control)
    )
    tried = {
        "learned" if given is None else "given": (ours, found),
        "random": (ours, chance),
        "none": (ours, torch.zeros_like(found)),
        "untrained": (control, untrained),
    }
    rows = {
        name: {**swapper.scores(test, basis), "directions": basis.T.numpy()}
        for name, (swapper, basis) in tried.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("subspace")
    table.attrs = {"subspace": found.T.tolist()}
    return table
