"""Two circuits side by side. Seeds number their heads differently, so heads are matched first."""

from collections import Counter

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from ticircuits.boundary import checked
from ticircuits.circuits.edges.circuit import Circuit
from ticircuits.circuits.edges.masks import Link
from ticircuits.circuits.nodes import Head, Node
from ticircuits.errors import InputError, require_choice

_ROUNDS = 4


def _jobs(circuit: Circuit, head: Head, known: dict[Node, Node] | None = None) -> Counter:
    """A head's edges, with each partner known by its depth, or by the head matched to it."""
    jobs: Counter = Counter()
    for link in circuit.links:
        for own, partner in ((0, link.receiver), (1, link.sender)):
            if link[own] == head:
                who = circuit.graph.depth(partner) if known is None else known.get(partner, partner)
                jobs[own, who, link.input, link.role] += 1
    return jobs


def _likeness(first: Counter, second: Counter) -> float:
    return (first & second).total() / ((first | second).total() or 1)


def _likeness_in_kind(first: Circuit, second: Circuit, layer: int) -> np.ndarray:
    """By the kinds of edge that two heads have, and by where they look."""
    heads = first.graph.heads_of(layer)
    ours, theirs = ([Counter(set(_jobs(c, head))) for head in heads] for c in (first, second))
    likeness = np.array([[_likeness(a, b) for b in theirs] for a in ours])
    if len(first.scores) and len(second.scores):
        a, b = (c.scores.loc[layer].fillna(0).to_numpy() for c in (first, second))
        likeness -= np.abs(a[:, None] - b).max(axis=2)
    return likeness + 1e-6 * np.eye(len(heads))  # in a tie a head keeps its number


def _matching(first: Circuit, second: Circuit) -> dict[Node, Node]:
    """From the second's heads to the first's. Later rounds break ties by who talks to whom."""
    layers = range(first.graph.n_layers)
    in_kind, matched = [_likeness_in_kind(first, second, n) for n in layers], dict[Node, Node]()
    for turn in range(_ROUNDS):
        for layer in layers:
            heads, likeness = first.graph.heads_of(layer), in_kind[layer]
            if turn or layer:
                ours = [_jobs(first, head, {}) for head in heads]
                theirs = [_jobs(second, head, matched) for head in heads]
                likeness = (
                    likeness + np.array([[_likeness(a, b) for b in theirs] for a in ours]) / 2
                )
            rows, columns = linear_sum_assignment(likeness, maximize=True)
            matched |= {heads[b]: heads[a] for a, b in zip(rows, columns, strict=True)}
    return matched


@checked
def compare_circuits(
    first: Circuit, second: Circuit, match: bool | None = None, by: str | None = None
) -> pd.DataFrame:
    """The edges that two circuits share, and those that only one has.

    Args:
        first: A `Circuit`.
        second: A `Circuit` of a model with the same layers and heads, such as another seed's.
        match: Pair each layer's heads by what they do: their scores, and the edges that they have.
            With False they go by their numbers, which is the default for circuits of one model.
        by: "role", to tell an edge at one role from the same edge at another, or at every token.
            By default roles are left out.

    Returns:
        A row for each edge of either: its `sender`, `receiver`, `input` and any `role`; the second
        model's `other_sender` and `other_receiver`; and whether it is in the `first`, the `second`
        and `both`. The mean of `both` is their overlap. Matching raises the overlap of any two
        circuits, so read it beside that of unrelated ones.

    Examples:
        >>> edges = [[("embed", (1, h), "v"), ((1, h), "output", "readout")] for h in (0, 5)]
        >>> first, second = (circuits.make_circuit(model, each) for each in edges)
        >>> circuits.compare_circuits(first, second, match=True).both.mean().item()
        1.0
    """
    if first.graph != second.graph:
        raise InputError(f"The circuits are of unlike models: {first.graph}, and {second.graph}.")
    if match is None:
        match = first.model is None or first.model != second.model
    if by is not None:
        require_choice("value of by", by, ["role"])
        if len({first.division, second.division} - {()}) > 1:
            raise InputError("These circuits were searched by different roles. Leave out `by`.")
    else:
        first, second = (
            Circuit(c.graph, tuple({link._replace(role=None): 0 for link in c.links}), c.scores)
            for c in (first, second)
        )
    to_first = _matching(first, second) if match else {}
    to_second = {ours: theirs for theirs, ours in to_first.items()}

    ours, theirs = set(first.links), {link.renamed(to_first): 0 for link in second.links}
    rows = [
        (*link, *link.renamed(to_second)[:2], link in ours, link in theirs)
        for link in dict.fromkeys([*first.links, *theirs])
    ]
    columns = [*Link._fields, "other_sender", "other_receiver", "first", "second"]
    table = pd.DataFrame(rows, columns=columns, dtype=object).astype(
        {"first": bool, "second": bool}
    )
    table = table if by else table.drop(columns="role")
    return table.assign(both=table["first"] & table["second"])
