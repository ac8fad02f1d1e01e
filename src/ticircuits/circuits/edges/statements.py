"""A set of edges in a few lines: heads that have the same edges are named together."""

from collections.abc import Iterable, Sequence
from itertools import groupby, permutations

import pandas as pd

from ticircuits.circuits.edges.masks import Link
from ticircuits.circuits.nodes import INPUTS, OUTPUT, Graph, Head, Node, names
from ticircuits.errors import listed

Box = tuple[frozenset, ...]  # senders, receivers, inputs and roles: it holds every combination
_INPUT_WORDS = {"q": "queries", "k": "keys", "v": "values"}
_TRY_EVERY_ORDER = 2000  # edges


def _merged(boxes: Iterable[Box], axis: int) -> list[Box]:
    """Boxes that differ along one axis alone become one."""
    joined: dict[Box, frozenset] = {}
    for box in boxes:
        rest = box[:axis] + box[axis + 1 :]
        joined[rest] = joined.get(rest, frozenset()) | box[axis]
    return [(*rest[:axis], members, *rest[axis:]) for rest, members in joined.items()]


def _fewest_boxes(links: Sequence[Link]) -> list[Box]:
    orders = permutations(range(4)) if len(links) <= _TRY_EVERY_ORDER else [(0, 1, 2, 3)]
    covers = []
    for order in orders:
        boxes = [tuple(frozenset([part]) for part in link) for link in links]
        for axis in order:
            boxes = _merged(boxes, axis)
        covers.append(boxes)
    return min(covers, key=len)


def _group(graph: Graph, nodes: Sequence[Node]) -> str:
    """A layer with all its heads is named as a whole."""
    parts = []
    for _, run in groupby(nodes, lambda node: node.layer if isinstance(node, Head) else node):
        first, *rest = members = list(run)
        is_layer = rest and isinstance(first, Head) and members == graph.heads_of(first.layer)
        parts.append(f"layer {graph.levels(first)[0]}" if is_layer else names(members))
    return " + ".join(parts)


def _text(graph: Graph, senders: tuple, receivers: tuple, inputs: tuple, roles: tuple) -> str:
    target = _group(graph, receivers)
    if inputs[0] in INPUTS:
        target = f"{listed([_INPUT_WORDS[side] for side in inputs])} of {target}"
    places = [{"pair": "pairs", "label": "labels", "query": "the query"}.get(r, r) for r in roles]
    where = f", at {listed(places)}" if places else ""
    return f"{_group(graph, senders)} → {target}{where}"


def statements(graph: Graph, weights: dict[Link, float]) -> pd.DataFrame:
    """Together they hold exactly those edges, each once."""
    numbers = {**graph.sender_numbers, OUTPUT: len(graph.senders)}
    rows, total = [], sum(weights.values())
    for box in _fewest_boxes(list(weights)):
        senders, receivers = (tuple(sorted(nodes, key=numbers.__getitem__)) for nodes in box[:2])
        inputs = tuple(sorted(box[2], key=(*INPUTS, "in", "readout").index))
        roles = tuple(sorted(box[3] - {None}))
        members = [
            Link(s, r, i, at) for s in senders for r in receivers for i in inputs for at in box[3]
        ]
        weight = sum(weights[link] for link in members) / (total or 1)
        parts = senders, receivers, inputs, roles
        rows.append((*parts, len(members), weight, _text(graph, *parts)))
    rows.sort(key=lambda row: (graph.depth(row[1][0]), -row[5]))
    columns = ["senders", "receivers", "inputs", "roles", "n_edges", "weight", "text"]
    return pd.DataFrame(rows, columns=columns)
