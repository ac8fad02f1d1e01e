"""The search for few edges whose outputs are those of the model, episode by episode."""

from collections.abc import Callable, Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.edges.bench import Bench
from ticircuits.circuits.edges.masks import Chosen, EdgeSpace
from ticircuits.runtime import generator

Scores = Float[Tensor, " edge"]
_LEARNING_RATE, _NOISE = 0.08, 0.5
_RESIZE, _MEMORY = 0.03, 0.8  # a step's change in size, and the weight of the earlier losses
FEW_EDGES = 40
_ROOM_TO_TIDY = 1.25


class Search:
    """`tries` bounds the circuits that it runs on all the episodes, to see if they can be less."""

    def __init__(
        self, bench: Bench, keep: float, tries: int, advance: Callable[[int], None]
    ) -> None:
        self._bench, self._space, self._keep = bench, bench.space, keep
        self.tries, self._advance = tries, advance

    def passes(self, edges: Chosen) -> bool:
        """The best of many circuits is partly lucky, so it must pass by two standard errors."""
        allowed = 1 - self._keep + 1e-9
        errors = self._bench.errors(edges, allowed)
        return bool(errors.mean() + 2 * errors.std() / len(errors) ** 0.5 <= allowed)

    def _tried(self, edges: Chosen) -> bool:
        if self.tries <= 0 or not edges.any():
            return False
        self.tries -= 1
        self._advance(1)
        return self.passes(edges)

    def _enough(self, scores: Scores, guess: int, precision: float) -> Chosen:
        """The fewest of the best edges that pass, by doubling and then by halving."""
        space, low, high = self._space, 0, guess
        while high < len(space) and not self.passes(space.best(scores, high)):
            low, high = high, 2 * high
        high = min(high, len(space))
        while high - low > max(1, precision * high):
            middle = (low + high) // 2
            low, high = (low, middle) if self.passes(space.best(scores, middle)) else (middle, high)
        return space.best(scores, high)

    def of_size(self, scores: Scores, size: int, steps: int) -> tuple[Chosen, Scores]:
        """The best circuit of that size that turns up, and the order that it came from."""
        refined = self._refined(scores, size, steps, resize=False)
        orders = [scores, *(order for order, _ in refined)]
        circuits = [self._space.best(order, size) for order in orders]
        best = min(range(len(orders)), key=lambda n: self._bench.errors(circuits[n]).mean())
        return circuits[best], orders[best]

    def smallest(self, scores: Scores, steps: int) -> tuple[Chosen, Scores]:
        """The smallest circuit that passes, by the given order or by the learned one."""
        found = self._enough(scores, 16, precision=0.25)
        if not steps:
            return found, scores
        order, size = self._refined(scores, int(found.sum()), steps, resize=True)[-1]
        other = self._enough(order, size, precision=0.03)
        return (other, order) if other.sum() <= found.sum() else (found, scores)

    def _refined(
        self, scores: Scores, size: float, steps: int, *, resize: bool
    ) -> list[tuple[Scores, int]]:
        """Learn which edges belong together: a score for each, of which the best `size` are kept.

        The cut is hard, and its gradient passes straight through. Fading noise gives edges near
        the cut their turn. With `resize`, the size follows the loss to where `keep` is just met.
        It gives the scores and the size a few times near the end.
        """
        logits = (scores + 1e-6 * scores.max() + 1e-30).log().float().requires_grad_()
        optimiser = torch.optim.Adam([logits], _LEARNING_RATE, eps=1e-12)
        random, recent = generator(0, "masks"), 1 - self._keep
        results = []
        for step in range(steps):
            noise = torch.randn(len(logits), generator=random) * _NOISE * (1 - step / steps)
            with torch.enable_grad():
                noisy = logits + noise
                best = noisy.detach().topk(round(size))
                soft = (noisy - best.values[-1]).sigmoid()
                mask = self._space.chosen(best.indices) + soft - soft.detach()
                loss = self._bench.loss(mask, step)
                [logits.grad] = torch.autograd.grad(loss, [logits])
            optimiser.step()
            recent = _MEMORY * recent + (1 - _MEMORY) * loss.item()
            if resize:
                size *= 1 - _RESIZE if recent < 1 - self._keep else 1 + _RESIZE / 2
                size = min(max(size, 1), len(logits))
            self._advance(1)
            if step + 1 in (steps * 8 // 10, steps * 9 // 10, steps):
                results.append((logits.detach().exp(), round(size)))
        return results

    def _without(self, edges: Chosen, groups: list[Chosen]) -> Chosen:
        """Each group in turn goes if the circuit can do without it."""
        for group in groups:
            if (edges & group).any() and self._tried(
                fewer := self._space.connected(edges & ~group)
            ):
                edges = fewer
        return edges

    def pruned(self, edges: Chosen, scores: Scores) -> tuple[Chosen, bool]:
        """Also whether each edge that is left was tried, and was needed."""
        while edges.sum() <= FEW_EDGES:
            lightest_first = sorted(edges.nonzero(), key=lambda edge: scores[edge])
            before, edges = edges, self._without(edges, [*map(self._space.chosen, lightest_first)])
            if edges is before:
                return edges, self.tries > 0
        return edges, False

    def tidied(self, edges: Chosen, scores: Scores) -> Chosen:
        """A circuit that takes few words: between two layers, for one input and role, some heads
        all send to some others. Gaps are filled, and then whole bundles and heads are dropped."""
        space, filled, bundles = self._space, edges.clone(), list(_bundles(self._space, edges))
        for bundle in bundles:
            has_sender = torch.isin(space.senders, space.senders[bundle & edges])
            filled |= bundle & has_sender & torch.isin(space.readers, space.readers[bundle & edges])
        if filled.sum() > 4 * edges.sum() or len(bundles) > self.tries / 4:
            return edges

        def lightest_first(groups: list[Chosen]) -> list[Chosen]:
            return sorted(groups, key=lambda group: scores[group & filled].log().mean())

        filled = self._without(filled, lightest_first(bundles))
        rows = [
            bundle & (ends == end)
            for bundle in bundles
            for ends in (space.senders, space.readers)
            if len(used := ends[bundle & filled].unique()) > 1
            for end in used
        ]
        filled = self._without(filled, lightest_first(rows))
        is_better = filled.sum() <= _ROOM_TO_TIDY * edges.sum() and self.passes(filled)
        return filled if is_better else edges


def _bundles(space: EdgeSpace, edges: Chosen) -> Iterator[Chosen]:
    """All the edges between two depths, of one input and role, where some are among `edges`."""
    graph = space.graph
    sent = torch.tensor([graph.depth(node) for node in graph.senders])[space.senders]
    inputs = [(graph.depth(node), side) for node, side in graph.readers]
    read = torch.tensor([inputs.index(each) for each in inputs])[space.readers]
    keys = torch.stack([sent, read, space.kinds], dim=1)
    return ((keys == key).all(dim=1) for key in keys[edges].unique(dim=0))


def random_circuit(space: EdgeSpace, size: int, seed: int) -> Chosen:
    return space.best(torch.rand(len(space), generator=generator(seed, "random circuit")), size)
