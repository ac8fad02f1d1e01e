"""Two stand-ins for the residual stream: one that cuts edges, and one that measures them."""

from functools import reduce

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ticircuits.circuits.nodes import EMBED, Head, Node, Reader, head_numbers
from ticircuits.circuits.subject import Anatomy
from ticircuits.circuits.subject.cache import Cache

Streams = Float[Tensor, "batch pos node d_model"]
# For each kind of token, 1 at the edges that are kept and 0 at those that are cut.
EdgeMask = Float[Tensor, "kind reader sender"]
Kinds = Bool[Tensor, "kind batch pos"]


def changes_of(anatomy: Anatomy, nodes: list[Node], values: Tensor, before: Tensor) -> Streams:
    """What some heads of one layer, or one other node, write beyond what they did before."""
    if not isinstance(nodes[0], Head):
        return (values - before)[:, :, None]
    heads = head_numbers(nodes)
    return anatomy.project(nodes[0].layer, "o", values - before[:, :, heads], heads)


class Masked:
    """Each input reads the corrupt stream, plus the changes that the senders of its edges make.

    With `kinds`, each token uses the mask of its kind.
    """

    def __init__(
        self, anatomy: Anatomy, corrupt: Cache, start: int, mask: EdgeMask, kinds: Kinds | None
    ) -> None:
        self.earlier, self.start, self._anatomy = corrupt, start, anatomy
        self._mask = mask.to(anatomy.device, anatomy.dtype)
        self._kinds = None if kinds is None else kinds.permute(1, 2, 0).to(self._mask)
        # A cut edge still needs its sender if the mask is being learned.
        self._is_read = (mask.any(dim=0).any(dim=0) | mask.requires_grad).tolist()
        self._columns: list[int] = []
        self._changes: list[Streams] = []

    def runs(self, node: Node) -> bool:
        return self._is_read[self._anatomy.graph.sender_numbers[node]]

    def write(self, nodes: list[Node], values: Tensor) -> None:
        before = self.earlier[self._anatomy.site_of(nodes[0])][:, self.start :]
        self._changes.append(changes_of(self._anatomy, nodes, values, before))
        self._columns += [self._anatomy.graph.sender_numbers[node] for node in nodes]

    def read(self, readers: list[Reader]) -> Streams:
        stream = self._anatomy.stream_at(readers[0].node, self.earlier)[:, self.start :]
        rows = [self._anatomy.graph.reader_numbers[reader] for reader in readers]
        weights = self._mask[:, rows][:, :, self._columns]
        if self._kinds is not None:
            weights = torch.tensordot(self._kinds[:, self.start :].flatten(0, 1), weights, dims=1)
        if len(self._changes) > 1:
            self._changes = [torch.cat(self._changes, dim=2)]
        changes = self._changes[0].flatten(0, 1)
        weights = weights.expand(len(changes), -1, -1)
        streams = torch.baddbmm(stream.flatten(0, 1)[:, None], weights, changes)
        return streams.unflatten(0, stream.shape[:2])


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
