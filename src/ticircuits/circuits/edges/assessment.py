"""The evidence for a circuit that was found, from episodes that the search did not see."""

from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pandas as pd
import torch

from ticircuits.circuits.edges.bench import Bench
from ticircuits.circuits.edges.circuit import GIVEN, Circuit
from ticircuits.circuits.edges.evidence import Evidence, by_episode, circuit_agreement
from ticircuits.circuits.edges.masks import Chosen, EdgeSpace
from ticircuits.circuits.edges.running import run_circuit
from ticircuits.circuits.edges.search import FEW_EDGES, Scores, random_circuit
from ticircuits.circuits.intervening.baselines import METHODS
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.looking.scores import head_scores
from ticircuits.circuits.metrics import Metric, accuracy, graded_form, metric_name
from ticircuits.circuits.nodes import Head
from ticircuits.circuits.subject import Model
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes, correctness

Pair = tuple[Episodes, Episodes | str]  # clean episodes, and what they are set against
_STAND_IN = 0.8  # of the circuit's own R²
_EPISODES_A_PASS = 48


@dataclass(frozen=True)
class Candidate:
    space: EdgeSpace
    edges: Chosen
    order: Scores  # in which the search would keep them
    estimates: Scores
    irreducible: bool


def _agreement(bench: Bench, values: torch.Tensor) -> pd.Series:
    return circuit_agreement(by_episode(bench.model, values, bench.empty, bench.metric))


def _curve(bench: Bench, candidate: Candidate, own: pd.Series) -> pd.DataFrame:
    """Smaller circuits are parts of the one found, and larger ones add the next edges to it."""
    space, found, size = bench.space, candidate.edges, int(candidate.edges.sum())
    columns = ["r2", "r2_low", "r2_high", "faithfulness"]
    inside, outside = (
        each.argsort().argsort() for each in (candidate.order, candidate.estimates.abs())
    )
    ranks = torch.where(found, inside + len(space), outside)
    rows = {len(space): [1.0] * 5}
    for n_edges in {size // 4, size // 2, size * 3 // 4, size, 2 * size, 4 * size}:
        if 0 < n_edges < len(space):
            best = (
                own if n_edges == size else _agreement(bench, bench.run(space.best(ranks, n_edges)))
            )
            chance = bench.run(random_circuit(space, n_edges, seed=n_edges))
            rows[n_edges] = [*best[columns], _agreement(bench, chance).faithfulness]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=[*columns, "random"])
    return table.sort_index().rename_axis("n_edges")


def _stand_ins(bench: Bench, found: Chosen, sizes: Scores, r2: float) -> dict[Head, list[Head]]:
    """Heads that matter about as much in the model are tried in each head's place."""
    space, graph = bench.space, bench.space.graph
    sent = torch.zeros(len(graph.senders)).index_add(0, space.senders, sizes.float())
    weights = {head: sent[graph.sender_numbers[head]] for head in graph.heads}
    links, stand_ins = space.links(found.nonzero()[:, 0]), dict[Head, list[Head]]()
    inside = [head for head in graph.heads if any(link.sender == head for link in links)]

    def is_enough(changed: list) -> bool:
        allowed = 1 - _STAND_IN * r2
        return bool(bench.errors(space.chosen(space.numbers(changed)), allowed).mean() <= allowed)

    for head in inside:
        others = [h for h in graph.heads_of(head.layer) if weights[h] > weights[head] / 4]
        rivals = sorted(set(others) - set(inside), key=lambda other: -weights[other])
        # If the circuit hardly needs the head, anything would seem to stand in for it.
        if rivals and not is_enough([link for link in links if head not in link[:2]]):
            for other in islice(rivals, 3):
                if is_enough([link.renamed({head: other}) for link in links]):
                    stand_ins.setdefault(head, []).append(other)
    return stand_ins


def _baselines(
    model: Model, circuit: Circuit, test: Pair, metric: Metric, own: pd.Series
) -> pd.DataFrame:
    rows = {test[1] if isinstance(test[1], str) else GIVEN: own}
    for method in (method for method in METHODS if method not in rows):
        with suppress(InputError):  # these episodes cannot be their own reference
            rows[method] = circuit_agreement(run_circuit(model, test[0], circuit, method, metric))
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("baseline")


def assessed(
    model: Model, candidate: Candidate, test: Pair, metric: Metric, keep: float, each_edge: bool
) -> Circuit:
    space, found, graded = candidate.space, candidate.edges, graded_form(metric)
    edges = found.nonzero()[:, 0]
    circuit = Circuit(
        space.graph,
        tuple(space.links(edges)),
        head_scores(model, test[0]),
        tuple(space.roles or ()),
    )
    contrast = Contrast(model, *test)
    contrast.require_same_roles(circuit.division)
    bench = Bench(contrast, space, graded, _EPISODES_A_PASS)
    values = {
        "intact": bench.model,
        "circuit": bench.run(found),
        "without": bench.run(~found),
        "empty": bench.empty,
    }
    own = _agreement(bench, values["circuit"])
    if metric is accuracy:
        values = {name: correctness(each) for name, each in values.items()}
    curve, lost, stand_ins = _curve(bench, candidate, own), [np.nan] * len(edges), {}
    if each_edge and len(edges) <= FEW_EDGES:
        errors = (bench.errors(found & ~space.chosen(edge[None])).mean() for edge in edges)
        lost = [error.item() - (1 - own.r2) for error in errors]
        stand_ins = _stand_ins(bench, found, candidate.estimates.abs(), own.r2)
    smaller_passes = (curve.r2[curve.index < len(edges)] >= keep).any()
    evidence = Evidence(
        keep=keep,
        performance=pd.Series(
            {n: v.mean().item() for n, v in values.items()}, name=metric_name(metric)
        ),
        baselines=_baselines(model, circuit, test, graded, own),
        curve=curve,
        lost=lost,
        estimates=candidate.estimates[edges].tolist(),
        stand_ins=stand_ins,
        irreducible=candidate.irreducible and not smaller_passes,
    )
    return replace(circuit, evidence=evidence)
