"""The search for a small set of edges that keeps a behaviour."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice

import torch

from ticircuits.circuits.edges.wirings import OnlyEdges
from ticircuits.circuits.intervening.patch_tables import Contrast
from ticircuits.circuits.metrics import Metric, PerEpisode, score
from ticircuits.circuits.nodes import EMBED, OUTPUT, Edge, Graph, Node
from ticircuits.errors import InputError

_ANOTHER_TRY = 20


class Budget:
    """Counts the circuits that are run."""

    def __init__(self, total: int, advance: Callable[[int], None]) -> None:
        self.total, self.left, self._advance = total, total, advance

    def allows(self, runs: int = 1, reserve: float = 0) -> bool:
        """`reserve` is a share of the whole, kept for later work."""
        return self.left - runs >= reserve * self.total

    def spend(self) -> None:
        self.left -= 1
        self._advance(1)


class Trial:
    """Runs circuits on some episodes. Every edge outside a circuit carries its corrupt value."""

    def __init__(self, contrast: Contrast, metrics: Sequence[Metric], budget: Budget) -> None:
        self._subject, self._metrics, self._budget = contrast.subject, metrics, budget
        self._chunks, outputs = [], []
        for clean, corrupt in contrast.passes(share=0.5):
            self._chunks.append((clean.episodes, corrupt))
            outputs.append(clean.outputs)
        self.intact = self._scores(outputs)
        self.empty = self._scores(corrupt.outputs for _, corrupt in self._chunks)

    def _scores(self, outputs: Iterable[torch.Tensor]) -> torch.Tensor:
        """A row for each metric, and a column for each episode."""
        parts = [
            torch.stack([score(metric, each, episodes) for metric in self._metrics])
            for each, (episodes, _) in zip(outputs, self._chunks, strict=True)
        ]
        return torch.cat(parts, dim=1).double()

    def run(self, edges: Sequence[Edge], counted: bool = True) -> torch.Tensor:
        if not edges:
            return self.empty
        if counted:
            self._budget.spend()
        subject = self._subject
        return self._scores(
            subject.outputs_rewired(episodes, OnlyEdges(subject, corrupt, edges))
            for episodes, corrupt in self._chunks
        )

    def faithfulness(self, scores: torch.Tensor) -> list[float]:
        """For each metric: 1 at the intact model, and 0 at the corrupt one, on either side."""
        gained, possible = ((each - self.empty).mean(dim=1) for each in (scores, self.intact))
        return (gained / possible).tolist()

    def require_behaviour(self) -> None:
        gains = self.intact[0] - self.empty[0]
        if gains.mean().abs() <= 3 * _stderr(gains):
            raise InputError(
                f"The heads add nothing here: the model scores {self.intact[0].mean():.3f} on "
                f"these episodes, and {self.empty[0].mean():.3f} with every edge cut."
            )

    def suffices(self, edges: Sequence[Edge], keep: float) -> bool:
        """The best of many circuits is partly lucky, so it must pass with room to spare."""
        gain = (self.intact[0] - self.empty[0]).mean()
        losses = (self.intact[0] - self.run(edges)[0]) * gain.sign()
        return bool(losses.mean() + 2 * _stderr(losses) <= (1 - keep + 1e-6) * gain.abs())


def _stderr(values: PerEpisode) -> torch.Tensor:
    return values.std(correction=0) / len(values) ** 0.5


def connected(graph: Graph, edges: Sequence[Edge]) -> list[Edge]:
    """Those of the edges, in their order, that lie on a path from the embedding to the output."""
    by_depth = sorted(edges, key=lambda edge: graph.depth(edge.sender))
    fed, heard = set[Node]([EMBED]), set[Node]([OUTPUT])
    for sender, reader in by_depth:
        if sender in fed:
            fed.add(reader.node)
    for sender, reader in reversed(by_depth):
        if reader.node in heard:
            heard.add(sender)
    return [edge for edge in edges if edge.sender in fed and edge.reader.node in heard]


def from_the_output(weights: dict[Edge, float]) -> list[Edge]:
    """Always the heaviest edge next, of those into a node that already reaches the output."""
    into: dict[Node, list[Edge]] = {}
    for edge in weights:
        into.setdefault(edge.reader.node, []).append(edge)
    order, waiting, ties = list[Edge](), list[tuple[float, int, Edge]](), count()

    def reach(node: Node) -> None:
        for edge in into.pop(node, ()):
            heapq.heappush(waiting, (-weights[edge], next(ties), edge))

    reach(OUTPUT)
    while waiting:
        order.append(heapq.heappop(waiting)[2])
        reach(order[-1].sender)
    return order


def growing(graph: Graph, order: Sequence[Edge], factor: float) -> Iterator[list[Edge]]:
    """Ever larger connected circuits from the front of `order`, short of the whole of it."""
    size, last = 1.0, 0
    while size < len(order):
        if len(edges := connected(graph, order[: round(size)])) > last:
            last = len(edges)
            yield edges
        size = max(size + 1, size * factor)


def smallest_found(
    graph: Graph,
    order: list[Edge],
    suffices: Callable[[list[Edge]], bool],
    more: Callable[[], bool],
) -> tuple[list[Edge], bool]:
    """Grow a circuit until it suffices, then drop edges in ever smaller blocks, lightest first.

    Also returns whether every single edge that is left was tried, and was needed.
    """
    edges = order
    for candidate in growing(graph, order, 2):
        if not more():
            return edges, False
        if suffices(candidate):
            edges = candidate
            break
    block = max(1, len(edges) // 4)
    while True:
        before = edges
        for end in range(len(before), 0, -block):
            dropped = set(before[max(0, end - block) : end])
            smaller = connected(graph, [edge for edge in edges if edge not in dropped])
            if 0 < len(smaller) < len(edges):
                if not more():
                    return edges, False
                edges = smaller if suffices(smaller) else edges
        if block == 1 and edges is before:
            return edges, True
        block = max(1, min(block // 2, len(edges) // 4))


def random_circuit(graph: Graph, everything: Sequence[Edge], size: int, seed: int) -> list[Edge]:
    """Random paths from the output back to the embedding, with at least `size` edges in all."""
    stream = random.Random(seed)
    if size > len(everything) / 4:  # so many are connected anyway, and paths would be slow to fill
        return connected(graph, stream.sample(everything, size))
    earlier = {
        depth: [node for node in graph.senders if graph.depth(node) < depth]
        for depth in set(map(graph.depth, [*graph.parts, OUTPUT]))
    }

    def path() -> set[Edge]:
        edges: set[Edge] = set()
        node: Node = OUTPUT
        while node != EMBED:
            reader = stream.choice(graph.inputs_of(node))
            node = stream.choice(earlier[graph.depth(node)])
            edges.add(Edge(node, reader))
        return edges

    chosen: set[Edge] = set()
    while len(chosen) < size:
        tries = (chosen | path() for _ in count())
        fitting = (each for each in islice(tries, _ANOTHER_TRY) if len(each) <= size)
        chosen = next(fitting, chosen | path())
    return sorted(chosen, key=str)
