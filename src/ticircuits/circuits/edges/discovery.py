"""Finding a circuit: a connected graph of edges that keeps a behaviour, with its evidence."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
import torch

from ticircuits.circuits.edges.scoring import edge_scores
from ticircuits.circuits.edges.search import (
    Budget,
    Trial,
    connected,
    from_the_output,
    growing,
    random_circuit,
    smallest_found,
)
from ticircuits.circuits.intervening.patch_tables import Contrast
from ticircuits.circuits.looking.scores import head_scores
from ticircuits.circuits.metrics import Metric, accuracy, margin, metric_name
from ticircuits.circuits.nodes import Edge, Graph, Head, Reader
from ticircuits.circuits.subject import Model
from ticircuits.config.claims import ROLE_SCORE
from ticircuits.errors import InputError
from ticircuits.runtime import counting, generator
from ticircuits.tasks import Episodes

Corruption = Episodes | Callable[[Episodes], Episodes] | None
_SCORED_EPISODES = 48  # enough to put the edges in order
_LARGE_MODEL = 10_000_000  # parameters
_STAND_IN = 0.8  # of the circuit's own faithfulness
_RANDOM_CIRCUITS = 2


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """What `find_circuit` returns. Its numbers come from episodes that the search did not see.

    Attributes:
        table: The heads, with their scores, `role`, and `stand_ins`: heads outside the circuit
            that can take their place in it.
        edges: Each `sender`, `receiver` and `input`, with the share of the circuit's margin that
            is `lost` without it (NaN past the budget), and an `estimate` of its share in the model.
        performance: The metric for the "intact" model, the "circuit" alone, the model
            "without" the circuit's edges, and an "empty" one with every edge cut.
        curve: By number of edges, the `faithfulness` of the best circuit and of `random` ones.
        irreducible: Whether each edge was tried and found to be needed. Another circuit may
            still be smaller.
        n_model_edges, n_model_heads: What the whole model has.
    """

    table: pd.DataFrame
    edges: pd.DataFrame
    performance: pd.Series
    curve: pd.DataFrame
    irreducible: bool
    n_model_edges: int
    n_model_heads: int

    @property
    def heads(self) -> list[tuple[int, int]]:
        return [(int(layer), int(head)) for layer, head in self.table.index]

    @property
    def faithfulness(self) -> float:
        """1 if the circuit alone does as the model does, and 0 if it does as no edges do."""
        intact, circuit, empty = self.performance[["intact", "circuit", "empty"]]
        return (circuit - empty) / (intact - empty)

    @property
    def proven_smallest(self) -> bool:
        """The search tries few of the smaller circuits, so only a single edge is proven to be."""
        return len(self.edges) == 1

    @property
    def sparse(self) -> bool:
        """It has at most a tenth of the edges and half of the heads, or is tiny anyway."""
        few_edges = len(self.edges) <= max(12, self.n_model_edges / 10)
        return few_edges and len(self.table) <= max(3, self.n_model_heads / 2)

    @property
    def groups(self) -> list[tuple[tuple[int, int], ...]]:
        """Redundant senders: heads of one layer that have one role, and their stand-ins."""
        groups: dict[tuple, set] = {}
        for head, row in zip(self.heads, self.table.itertuples(), strict=True):
            key = head if row.role == "other" else (head[0], row.role)
            groups.setdefault(key, set()).update([head, *row.stand_ins])
        return [tuple(sorted(group)) for group in groups.values() if len(group) > 1]

    @property
    def summary(self) -> str:
        size = (
            f"{len(self.edges):,} of {self.n_model_edges:,} edges, through {len(self.table)} of "
            f"{self.n_model_heads} heads"
        )
        result = f"faithfulness {self.faithfulness:.2f} on fresh episodes"
        if self.sparse:
            return f"{size}; {result}."
        why = "" if self.irreducible else " within the budget"
        return f"No sparse circuit was found{why}. The smallest has {size}; {result}."

    def __repr__(self) -> str:
        roles = [
            f"{Head(*head)} {role}" for head, role in self.table.role.items() if role != "other"
        ]
        return f"Circuit({' '.join([self.summary, ', '.join(roles)]).strip()})"


def _keys(episodes: Episodes) -> list[bytes]:
    return [row.tobytes() for row in episodes.tokens.cpu().numpy()]


def _contrasts(
    model: Model, episodes: Episodes, fresh: Episodes | None, corrupt: Corruption, method: str
) -> list[Contrast]:
    """For the search, for scoring edges, and for the test."""
    if corrupt is not None and method != "mean":
        raise InputError("Give corrupt episodes or an ablation method, not both.")
    if isinstance(corrupt, Episodes) and (fresh is not None or len(corrupt) != len(episodes)):
        raise InputError(
            "corrupt needs one episode for each of `episodes`. With `fresh`, give a function that "
            "corrupts any episodes."
        )
    distinct = torch.tensor(
        sorted(dict(zip(_keys(episodes), range(len(episodes)), strict=True)).values())
    )
    # Shuffled, since halves or alternate episodes may differ in the pairs that they ask.
    order = distinct[torch.randperm(len(distinct), generator=generator(0, "circuit"))]
    if len(order) < 4:
        raise InputError("find_circuit needs at least 4 different episodes.")
    if fresh is not None and (shared := len(set(_keys(episodes)) & set(_keys(fresh)))):
        raise InputError(
            f"{shared} of the fresh episodes are also among those searched. Draw them with another "
            "seed, or leave out `fresh` to have half set aside."
        )
    searched = order if fresh is not None else order[::2]
    picks = [searched, searched[:_SCORED_EPISODES], order[1::2]]
    parts = [episodes[rows] for rows in picks]
    parts[2] = parts[2] if fresh is None else fresh
    others: list[Episodes | None] = [None] * 3
    if corrupt is not None:
        others = (
            [corrupt[r] for r in picks] if isinstance(corrupt, Episodes) else [*map(corrupt, parts)]
        )
    first = Contrast(model, parts[0], method if others[0] is None else others[0])
    return [first, *map(first.on, parts[1:], others[1:])]


def _curve(
    graph: Graph, trial: Trial, budget: Budget, found: list[Edge], order: list[Edge], own: float
) -> pd.DataFrame:
    """Smaller circuits are parts of the one found, and larger ones add the next edges to it."""
    inside = set(found)
    outside = [edge for edge in order if edge not in inside]
    smaller = list(growing(graph, found, 2))[::-1]
    larger = [connected(graph, [*found, *outside[: n * len(found)]]) for n in (1, 7)]
    rows = {len(order): (1.0, 1.0)}
    for edges in (found, *smaller[:1], larger[0], *smaller[1:4], larger[1]):
        if len(edges) not in rows and budget.allows(1 + _RANDOM_CIRCUITS, reserve=0.15):
            seeds = range(_RANDOM_CIRCUITS)
            chance = [trial.run(random_circuit(graph, order, len(edges), seed)) for seed in seeds]
            value = own if edges is found else trial.faithfulness(trial.run(edges))[0]
            rows[len(edges)] = value, trial.faithfulness(torch.stack(chance).mean(dim=0))[0]
    rows.setdefault(len(found), (own, np.nan))
    table = pd.DataFrame.from_dict(rows, orient="index", columns=["faithfulness", "random"])
    return table.sort_index().rename_axis("n_edges")


def _stand_ins(
    trial: Trial, budget: Budget, found: list[Edge], weights: dict[Edge, float], own: float
) -> dict[Head, list[Head]]:
    """Heads that matter about as much in the model are tried in each head's place."""
    sent: dict[Head, float] = {}
    for edge, weight in weights.items():
        if isinstance(edge.sender, Head):
            sent[edge.sender] = sent.get(edge.sender, 0) + weight
    inside = dict.fromkeys(edge.sender for edge in found if isinstance(edge.sender, Head))
    outside = sorted(set(sent) - set(inside), key=lambda head: -sent[head])
    stand_ins: dict[Head, list[Head]] = {head: [] for head in inside}
    for head in inside:
        rivals = (h for h in outside if h.layer == head.layer and sent[h] > sent[head] / 4)
        for other in islice(rivals, 3):
            if not budget.allows():
                return stand_ins
            swapped = [
                Edge(other if s == head else s, Reader(other, r.input) if r.node == head else r)
                for s, r in found
            ]
            without = [edge for edge in found if edge.sender != head and edge.reader.node != head]
            if trial.faithfulness(trial.run(swapped))[0] >= _STAND_IN * own and budget.allows():
                # If the circuit hardly needs the head, anything would seem to stand in for it.
                if trial.faithfulness(trial.run(without))[0] >= _STAND_IN * own:
                    break
                stand_ins[head].append(other)
    return stand_ins


def _head_table(model: Model, fresh: Episodes, stand_ins: dict[Head, list[Head]]) -> pd.DataFrame:
    heads = sorted(stand_ins)
    table = head_scores(model, fresh).loc[[tuple(head) for head in heads]]
    best = table.fillna(0)
    roles = [row.idxmax() if row.max() >= ROLE_SCORE else "other" for _, row in best.iterrows()]
    return table.assign(role=roles, stand_ins=[tuple(stand_ins[head]) for head in heads])


@torch.no_grad()
def find_circuit(
    model: Model,
    episodes: Episodes,
    fresh: Episodes | None = None,
    *,
    keep: float = 0.95,
    method: str = "mean",
    metric: Metric = accuracy,
    budget: int | None = None,
    corrupt: Corruption = None,
) -> Circuit:
    """A small connected graph of edges that alone keeps what the model does on some episodes.

    Edges are put in order by `score_edges`. The circuit grows from the output until it suffices,
    and then loses the edges that it can do without. What it keeps may be below chance.

    Args:
        model: Any HookedTransformer whose residual stream is the sum of its parts.
        episodes: To search on.
        fresh: To test on. Without them, half of `episodes` are set aside.
        keep: The share of the gap between the intact model and one with no edges to keep.
        method: What a cut edge carries: "mean", "zero" or "resample". A circuit cuts so many
            that the default is not "zero", as it is for `ablate`.
        metric: Where accuracy is noisy or at its ceiling, `margin` tells circuits apart better.
        budget: The most circuits to run, for the search and its evidence together. By default
            200, or 80 for a model of over 10 million parameters.
        corrupt: In place of `method`: episodes, or a function such as `flip_links` that makes them.

    Returns:
        A `Circuit`. Its `summary` says so if there is no sparse one.

    Examples:
        >>> circuit = circuits.find_circuit(model, run.episodes(240, "adjacent"))
        >>> circuit.sparse, "induction" in set(circuit.table.role)
        (True, True)
    """
    if not 0 < keep <= 1:
        raise InputError(f"keep must be above 0 and at most 1, got {keep}.")
    search, scored, test = _contrasts(model, episodes, fresh, corrupt, method)
    if budget is None:
        budget = 80 if sum(p.numel() for p in model.parameters()) > _LARGE_MODEL else 200
    if budget < 0:
        raise InputError(f"budget cannot be negative, got {budget}.")
    # Accuracy has no gradient, and hides an edge that has a twin; the margin shows each one's part.
    graph, metrics = search.subject.graph, [metric, margin if metric is accuracy else metric]
    with counting("Finding a circuit", budget) as advance:
        runs = Budget(budget, advance)
        trial = Trial(search, metrics, runs)
        trial.require_behaviour()
        scores = edge_scores(scored, metrics[1])
        weights = {edge: abs(value) for edge, value in scores.items()}
        order = from_the_output(weights)
        found, irreducible = smallest_found(
            graph, order, lambda e: trial.suffices(e, keep), lambda: runs.allows(reserve=0.4)
        )

        trial, inside = Trial(test, metrics, runs), set(found)
        rest = [edge for edge in order if edge not in inside]
        alone, without = trial.run(found, counted=False), trial.run(rest, counted=False)
        own, own_graded = trial.faithfulness(alone)
        curve = _curve(graph, trial, runs, found, order, own)
        lost = [np.nan] * len(found)
        if runs.allows(len(found), reserve=0.05):
            less = (trial.run([other for other in found if other != edge]) for edge in found)
            lost = [1 - trial.faithfulness(each)[1] / own_graded for each in less]
        stand_ins = _stand_ins(trial, runs, found, weights, own)

    gap = (trial.intact[1] - trial.empty[1]).mean().item()
    rows = [
        (s, r.node, r.input, lost[n], -scores[Edge(s, r)] / gap) for n, (s, r) in enumerate(found)
    ]
    results = {"intact": trial.intact, "circuit": alone, "without": without, "empty": trial.empty}
    return Circuit(
        table=_head_table(model, test.clean, stand_ins),
        edges=pd.DataFrame(rows, columns=["sender", "receiver", "input", "lost", "estimate"]),
        performance=pd.Series(
            {name: each[0].mean().item() for name, each in results.items()},
            name=metric_name(metric),
        ),
        curve=curve,
        irreducible=irreducible,
        n_model_edges=len(order),
        n_model_heads=len(graph.heads),
    )
