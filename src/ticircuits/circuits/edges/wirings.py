"""Two stand-ins for the residual stream: one that cuts edges, and one that measures them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ticircuits.circuits.nodes import EMBED, INPUTS, Head, Node, Reader, head_numbers
from ticircuits.circuits.subject import Anatomy
from ticircuits.circuits.subject.cache import ByReader, Cache, Resid, answer_rows

Streams = Float[Tensor, "batch pos node d_model"]
# For each kind of token, 1 at the edges that are kept and 0 at those that are cut.
EdgeMask = Float[Tensor, "kind reader sender"]
Weights = Float[Tensor, "batch pos reader sender"]
Pattern = Float[Tensor, "batch pos reader"]
Kinds = Bool[Tensor, "kind batch pos"]
Memory = dict[Node, tuple[list, Tensor]]  # a head's edges, and the change of z that they gave


@dataclass(frozen=True)
class Change:
    """What some heads of one layer, or one other node, write beyond what they did before.

    Heads keep it as z, which is narrower than the stream, until it is asked for as `written`.
    """

    anatomy: Anatomy
    nodes: list[Node]
    values: Float[Tensor, "batch pos node width"]

    @classmethod
    def of(cls, anatomy: Anatomy, nodes: list[Node], now: Tensor, before: Tensor) -> "Change":
        if isinstance(nodes[0], Head):
            return cls(anatomy, nodes, now - before[:, :, head_numbers(nodes)])
        return cls(anatomy, nodes, (now - before)[:, :, None])

    @cached_property
    def _output(self) -> Float[Tensor, "node width d_model"] | None:
        if not isinstance(first := self.nodes[0], Head):
            return None
        return self.anatomy.weight(first.layer, "o", head_numbers(self.nodes))

    @cached_property
    def written(self) -> Streams:
        if self._output is None:
            return self.values
        return torch.einsum("bpne,ned->bpnd", self.values, self._output)

    def scores(self, sought: ByReader) -> Weights:
        if self._output is None:
            return (self.values[:, :, 0] @ sought.mT)[..., None]
        narrow = torch.einsum("brd,ned->brne", sought, self._output)
        return torch.einsum("bpne,brne->bprn", self.values, narrow)

    def pooled(self, shares: Weights) -> ByReader:
        if self._output is None:
            return shares[..., 0].mT @ self.values[:, :, 0]
        narrow = torch.einsum("bprn,bpne->brne", shares, self.values)
        return narrow.flatten(2) @ self._output.flatten(0, 1)


class Masked:
    """Each input reads the corrupt stream, plus the changes that the senders of its edges make.

    With `kinds`, each token uses the mask of its kind. `memory` is for many masks on one pass: a
    head of the first layer is run again only if its own edges are not what they last were.
    """

    def __init__(
        self,
        anatomy: Anatomy,
        corrupt: Cache,
        start: int,
        mask: EdgeMask,
        kinds: Kinds | None,
        memory: Memory | None = None,
    ) -> None:
        self.earlier, self.start, self._anatomy = corrupt, start, anatomy
        self._graph = graph = anatomy.graph
        self._mask = mask.to(anatomy.device, anatomy.dtype)
        self._kinds = None if kinds is None else kinds.permute(1, 2, 0).to(self._mask)
        # A cut edge still needs its sender if the mask is being learned.
        self._is_read = (mask.any(dim=0).any(dim=0) | mask.requires_grad).tolist()
        self._changes: list[Change] = []
        self._memory = {} if memory is None else memory
        self._edges_into: dict[Node, list] = {
            head: mask[:, [graph.reader_numbers[Reader(head, side)] for side in INPUTS], 0].tolist()
            for head in (graph.heads_of(0) if memory is not None else ())
        }
        known = {
            head: z
            for head, (edges, z) in self._memory.items()
            if self.runs(head) and edges == self._edges_into[head]
        }
        for head in known:
            self._is_read[graph.sender_numbers[head]] = False
        if known:
            self._changes.append(Change(anatomy, [*known], torch.stack([*known.values()], dim=2)))

    def runs(self, node: Node) -> bool:
        return self._is_read[self._graph.sender_numbers[node]]

    def write(self, nodes: list[Node], values: Tensor) -> None:
        before = self.earlier[self._anatomy.site_of(nodes[0])][:, self.start :]
        before = self._at_answer(before) if values.shape[1] == 1 else before
        self._changes.append(change := Change.of(self._anatomy, nodes, values, before))
        for node, each in zip(nodes, change.values.unbind(dim=2), strict=True):
            if node in self._edges_into:
                self._memory[node] = self._edges_into[node], each

    def _at_answer(self, rows: Tensor) -> Tensor:
        return answer_rows(rows, self.earlier.episodes.answer_at - self.start)

    def _stream(self, readers: list[Reader]) -> Resid:
        return self._anatomy.stream_at(readers[0].node, self.earlier)[:, self.start :]

    def _read_by(self, readers: list[Reader]) -> tuple[list[Change], Weights]:
        """The changes that come before those readers, and how much of each they read."""
        graph, depth = self._graph, self._graph.depth(readers[0].node)
        changes = [change for change in self._changes if graph.depth(change.nodes[0]) < depth]
        senders = [graph.sender_numbers[node] for change in changes for node in change.nodes]
        mask = self._mask[:, [graph.reader_numbers[reader] for reader in readers]][:, :, senders]
        if self._kinds is None:
            return changes, mask.expand(*self._stream(readers).shape[:2], -1, -1)
        return changes, torch.tensordot(self._kinds[:, self.start :], mask, dims=1)

    def _terms(self, readers: list[Reader]) -> Iterator[tuple[Change, Weights]]:
        changes, weights = self._read_by(readers)
        return zip(
            changes, weights.split([len(each.nodes) for each in changes], dim=3), strict=True
        )

    def read(self, readers: list[Reader]) -> Streams:
        stream = self._stream(readers)
        changes, weights = self._read_by(readers)
        written = torch.cat([change.written for change in changes], dim=2).flatten(0, 1)
        streams = torch.baddbmm(stream.flatten(0, 1)[:, None], weights.flatten(0, 1), written)
        return streams.unflatten(0, stream.shape[:2])

    def read_at_answer(self, readers: list[Reader]) -> Streams:
        added = (
            replace(change, values=self._at_answer(change.values)).pooled(self._at_answer(weights))
            for change, weights in self._terms(readers)
        )
        return sum(added, self._at_answer(self._stream(readers)))[:, None]

    def scores(self, readers: list[Reader], sought: ByReader) -> Pattern:
        terms = self._terms(readers)
        added = ((change.scores(sought) * weights).sum(dim=3) for change, weights in terms)
        return sum(added, self._stream(readers) @ sought.mT)

    def pooled(self, readers: list[Reader], pattern: Pattern) -> ByReader:
        terms = self._terms(readers)
        added = (change.pooled(pattern[..., None] * weights) for change, weights in terms)
        return sum(added, pattern.mT @ self._stream(readers))


class Traced:
    """The ordinary stream from a given embedding, with each input's copy kept for its gradient."""

    def __init__(self, anatomy: Anatomy, clean: Cache, start: int, embedding: Tensor) -> None:
        self.earlier, self.start, self._anatomy = clean, start, anatomy
        embedding = embedding[:, start:].detach().requires_grad_()
        self._written: list[tuple[float, Tensor]] = [(-1, embedding)]  # with each one's depth
        self.reads: list[tuple[list[Reader], Streams]] = []

    def runs(self, node: Node) -> bool:
        return True

    def write(self, nodes: list[Node], values: Tensor) -> None:
        node, anatomy = nodes[0], self._anatomy
        if isinstance(node, Head):
            values = anatomy.written_together(node.layer, values) + anatomy.bias(node.layer, "o")
        if node != EMBED:  # which is the given one
            self._written.append((anatomy.graph.depth(node), values))

    def read(self, readers: list[Reader]) -> Streams:
        depth = self._anatomy.graph.depth(readers[0].node)
        stream = reduce(torch.add, [written for at, written in self._written if at < depth])
        copies = stream[:, :, None].expand(-1, -1, len(readers), -1)
        self.reads.append((readers, copies))
        return copies

    def read_at_answer(self, readers: list[Reader]) -> Streams:
        return answer_rows(self.read(readers), self.earlier.episodes.answer_at - self.start)

    def scores(self, readers: list[Reader], sought: ByReader) -> Pattern:
        return (self.read(readers) * sought[:, None]).sum(dim=3)

    def pooled(self, readers: list[Reader], pattern: Pattern) -> ByReader:
        return (self.read(readers) * pattern[..., None]).sum(dim=1)
