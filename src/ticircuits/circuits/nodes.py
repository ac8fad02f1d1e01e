"""A model as a graph: the parts that write to the residual stream, and the inputs that read it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple

import pandas as pd

from ticircuits.errors import InputError

INPUTS = ("q", "k", "v")
PATH_LEVELS = ["sender_layer", "sender_head", "receiver_layer", "receiver_head", "input"]
# The two ends of the graph are named by plain words, and so is the sum of its biases.
EMBED, OUTPUT, BIAS = "embed", "output", "bias"


class Head(NamedTuple):
    """An attention head. It equals the plain tuple (layer, head), which works in its place."""

    layer: int
    head: int

    def __repr__(self) -> str:
        return f"({self.layer}, {self.head})"

    def __str__(self) -> str:
        return f"L{self.layer}H{self.head}"


@dataclass(frozen=True)
class MLP:
    """The MLP of a layer, wherever a list of heads is asked for: `[(0, 3), MLP(1)]`."""

    layer: int

    def __str__(self) -> str:
        return f"L{self.layer}MLP"


Node = Head | MLP | str
NodeLike = Node | tuple[int, int | str]


class Reader(NamedTuple):
    """A head's "q", "k" or "v", an MLP's "in", or the output's "readout"."""

    node: Node
    input: str


READOUT = Reader(OUTPUT, "readout")


@dataclass(frozen=True)
class Graph:
    n_layers: int
    n_heads: int
    has_mlps: bool
    parallel: bool = False  # a layer's MLP runs beside its heads, and so does not read them

    def __str__(self) -> str:
        mlps = "parallel MLPs" if self.parallel else "MLPs" if self.has_mlps else "no MLPs"
        return f"{self.n_layers} layers of {self.n_heads} heads and {mlps}"

    def heads_of(self, layer: int) -> list[Head]:
        return [Head(layer, head) for head in range(self.n_heads)]

    @cached_property
    def heads(self) -> list[Head]:
        return [head for layer in range(self.n_layers) for head in self.heads_of(layer)]

    @cached_property
    def parts(self) -> list[Node]:
        """Heads and MLPs, in the order in which they run."""
        parts: list[Node] = []
        for layer in range(self.n_layers):
            parts += [*self.heads_of(layer), *([MLP(layer)] if self.has_mlps else [])]
        return parts

    @cached_property
    def senders(self) -> list[Node]:
        return [EMBED, *self.parts]

    @cached_property
    def readers(self) -> list[Reader]:
        return [reader for node in (*self.parts, OUTPUT) for reader in self.inputs_of(node)]

    @cached_property
    def sender_numbers(self) -> dict[Node, int]:
        return {node: number for number, node in enumerate(self.senders)}

    @cached_property
    def reader_numbers(self) -> dict[Reader, int]:
        return {reader: number for number, reader in enumerate(self.readers)}

    def inputs_of(self, node: Node) -> list[Reader]:
        if isinstance(node, Head):
            return [Reader(node, side) for side in INPUTS]
        if isinstance(node, MLP):
            return [Reader(node, "in")]
        return [READOUT] if node == OUTPUT else []

    def depth(self, node: Node) -> float:
        """A node reads all those of less depth."""
        if isinstance(node, str):
            return -1 if node == EMBED else self.n_layers
        return node.layer + (0.5 if isinstance(node, MLP) and not self.parallel else 0)

    def levels(self, node: Node) -> tuple[int, int | str]:
        """A node as the layer and head of a table's index."""
        if isinstance(node, Head):
            return node.layer, node.head
        return int(self.depth(node)), "mlp" if isinstance(node, MLP) else node

    def index(self, nodes: Iterable[Node]) -> pd.MultiIndex:
        return pd.MultiIndex.from_tuples(map(self.levels, nodes), names=["layer", "head"])

    def layer(self, layer: int) -> int:
        """The layer counted from 0; negative ones count back from the end."""
        if not isinstance(layer, Integral) or not -self.n_layers <= layer < self.n_layers:
            raise InputError(f"No layer {layer!r}: the model has layers 0 to {self.n_layers - 1}.")
        return int(layer) % self.n_layers

    def check(self, nodes: Iterable[NodeLike], ends: Sequence[str] = ()) -> list[Node]:
        """Heads and MLPs as users name them, and those of the two `ends` that are allowed."""
        known = {node: node for node in (*self.parts, *ends)}
        checked = []
        for given in nodes:
            if isinstance(_as_node(given), MLP) and not self.has_mlps:
                raise InputError(f"No {_as_node(given)}: only heads can be named here.")
            if (node := known.get(_as_node(given))) is None:
                others = [*(["MLP(layer)"] if self.has_mlps else []), *map(repr, ends)]
                raise InputError(
                    f"No head {given!r}. Give a list of (layer, head), with layers 0 to "
                    f"{self.n_layers - 1} and heads 0 to {self.n_heads - 1}"
                    f"{''.join(f', or {other}' for other in others)}."
                )
            checked.append(node)
        return list(dict.fromkeys(checked))

    def check_heads(self, heads: Iterable[NodeLike]) -> list[Head]:
        only_heads = Graph(self.n_layers, self.n_heads, has_mlps=False)
        return [head for head in only_heads.check(heads) if isinstance(head, Head)]


def head_numbers(nodes: Iterable[Node]) -> list[int]:
    """Within their layer."""
    return [node.head for node in nodes if isinstance(node, Head)]


def name(layer: int, head: int | str) -> str:
    """Of a row of any table of parts: "L1H3", "L1MLP" or "embed"."""
    if head == "mlp":
        return str(MLP(layer))
    return head if isinstance(head, str) and not head.isdigit() else str(Head(layer, int(head)))


def names(group: Iterable[Node]) -> str:
    """Such as "L0H0, 4, 6", or "embed + L1MLP". Three heads in a row are a range."""
    parts: list[str] = []
    for layer, nodes in groupby(group, lambda n: n.layer if isinstance(n, Head) else n):
        heads = head_numbers(nodes)
        spans = []
        for _, run in groupby(enumerate(heads), lambda pair: pair[1] - pair[0]):
            numbers = [str(head) for _, head in run]
            spans += numbers if len(numbers) < 3 else [f"{numbers[0]}–{numbers[-1]}"]
        parts.append(f"L{layer}H{', '.join(spans)}" if heads else str(layer))
    return " + ".join(parts)


def _as_node(given: Any) -> Any:
    """From a name such as "L1H3", or from the levels of a table's index."""
    if isinstance(given, str) and (found := re.fullmatch(r"L(\d+)(?:H(\d+)|MLP)", given)):
        return Head(int(found[1]), int(found[2])) if found[2] else MLP(int(found[1]))
    if isinstance(given, tuple | list) and len(given) == 2:
        layer, head = given
        if isinstance(head, str):
            return MLP(layer) if head == "mlp" else head
        return (layer, head) if isinstance(layer, Integral) and isinstance(head, Integral) else None
    return given if isinstance(given, str | MLP) else None
