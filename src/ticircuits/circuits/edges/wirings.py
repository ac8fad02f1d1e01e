"""Two stand-ins for the residual stream: one that cuts edges, and one that measures them."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.nodes import Edge, Node, Reader
from ticircuits.circuits.subject import Cache, Subject

Streams = Float[Tensor, "node batch pos d_model"]


class OnlyEdges:
    """Each input reads the corrupt stream, apart from what the senders of its edges now write."""

    def __init__(self, subject: Subject, corrupt: Cache, edges: Iterable[Edge]) -> None:
        self._subject, self._corrupt = subject, corrupt
        self._senders: dict[Reader, list[Node]] = {}
        for sender, reader in edges:
            self._senders.setdefault(reader, []).append(sender)
        self._read = {sender for senders in self._senders.values() for sender in senders}
        self._rows: dict[Node, int] = {}
        like = corrupt["resid_pre", 0]
        self._changes = like.new_empty(len(self._read), *like.shape)

    def runs(self, node: Node) -> bool:
        return node in self._read

    def write(self, nodes: list[Node], written: Streams) -> None:
        for node, now in zip(nodes, written, strict=True):
            if node in self._read:
                row = self._rows[node] = len(self._rows)
                torch.sub(
                    now, self._subject.written_by(node, self._corrupt), out=self._changes[row]
                )

    def read(self, readers: list[Reader]) -> Streams:
        stream = self._subject.stream_at(readers[0].node, self._corrupt)
        chosen = torch.zeros(len(readers), len(self._rows))
        for number, reader in enumerate(readers):
            chosen[number, [self._rows[sender] for sender in self._senders.get(reader, ())]] = 1
        changes = self._changes[: len(self._rows)].flatten(1)
        streams = torch.addmm(stream.flatten()[None], chosen.to(stream), changes)
        return streams.unflatten(1, stream.shape)


class Traced:
    """The ordinary stream from a given embedding, with each input's copy kept for its gradient."""

    def __init__(self, subject: Subject, embedding: Tensor) -> None:
        self._subject, self._embedding = subject, embedding.detach().requires_grad_()
        self._written: list[tuple[float, Tensor]] = []
        self._streams = {-1.0: self._embedding}
        self.reads: list[tuple[list[Reader], Streams]] = []

    def runs(self, node: Node) -> bool:
        return True

    def write(self, nodes: list[Node], written: Streams) -> None:
        node = nodes[0]
        if not isinstance(node, str):  # the embedding is the given one
            bias = self._subject.shared_bias(node.layer) if isinstance(node, tuple) else 0
            self._written.append((self._subject.graph.depth(node), written.sum(dim=0) + bias))

    def read(self, readers: list[Reader]) -> Streams:
        depth = self._subject.graph.depth(readers[0].node)
        if depth not in self._streams:
            before = max(self._streams)
            since = (written for at, written in self._written if before <= at < depth)
            self._streams[depth] = sum(since, self._streams[before])
        self.reads.append((readers, self._streams[depth].expand(len(readers), -1, -1, -1)))
        return self.reads[-1][1]
