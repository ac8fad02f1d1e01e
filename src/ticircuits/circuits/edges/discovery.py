"""Finding a circuit: few edges that give the model's own outputs, with the evidence for it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd
import torch

from ticircuits.boundary import checked
from ticircuits.circuits.edges.bench import Bench
from ticircuits.circuits.edges.circuit import Circuit
from ticircuits.circuits.edges.evidence import Evidence, circuit_agreement
from ticircuits.circuits.edges.masks import Chosen, EdgeSpace, roles_to_split_by
from ticircuits.circuits.edges.running import Corruption, corrupted, run_circuit
from ticircuits.circuits.edges.scoring import edge_scores
from ticircuits.circuits.edges.search import Scores, Search, random_circuit
from ticircuits.circuits.intervening.baselines import METHODS
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.looking.scores import head_scores
from ticircuits.circuits.metrics import Metric, accuracy, margin, metric_name
from ticircuits.circuits.nodes import Head
from ticircuits.circuits.subject import Anatomy, Model
from ticircuits.errors import InputError
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes, correctness
from ticircuits.tasks.fingerprints import scrambled

Pair = tuple[Episodes, Episodes | str]  # clean episodes, and what they are set against
_SCORED_EPISODES = 32  # enough to put the edges in order
_LARGE_MODEL = 10_000_000  # parameters
_MOST_FLOATS = 2**25  # of the residual stream, over all the layers and episodes of one set
_FEW_EDGES, _STAND_IN = 40, 0.8


def _split(
    episodes: Episodes, fresh: Episodes | Sequence[Episodes] | None, corrupt: Corruption, most: int
) -> list[Pair]:
    """For the search and for the test. Their order is random, whatever order they came in."""
    tested, against = (fresh, corrupt) if isinstance(fresh, Episodes | None) else fresh
    if tested is not None and isinstance(corrupt, Episodes) != isinstance(against, Episodes):
        raise InputError("Give fresh=(clean, corrupt) with corrupt episodes, and only then.")
    if tested is not None and against is corrupt and isinstance(corrupt, Episodes):
        raise InputError(
            "With corrupt episodes, the fresh ones need theirs: fresh=(clean, corrupt)."
        )

    def shuffled(clean: Episodes, other: Corruption, part: slice) -> Pair:
        other = corrupted(other, clean)
        if isinstance(other, Episodes):
            clean.require_aligned(other)
        rows = np.unique(scrambled(clean.fingerprints).cpu(), return_index=True)[1][part][:most]
        if len(rows) < 2:
            raise InputError("find_circuit needs at least 4 different episodes.")
        return clean[rows], other if isinstance(other, str) else other[rows]

    if tested is None:
        return [shuffled(episodes, corrupt, slice(half, None, 2)) for half in (0, 1)]
    if shared := int(torch.isin(tested.numbers.cpu(), episodes.numbers.cpu()).sum()):
        raise InputError(
            f"{shared} of the fresh episodes are also among those searched, or are counterfactuals "
            "of them. Draw them with another seed, or leave out `fresh` to have half set aside. "
            "Corrupt episodes go in `corrupt=`."
        )
    return [shuffled(episodes, corrupt, slice(None)), shuffled(tested, against, slice(None))]


def _require_behaviour(bench: Bench, metric: Metric) -> None:
    gains = bench.model - bench.empty
    is_chance = metric is margin and gains.mean().abs() <= 3 * gains.std() / len(gains) ** 0.5
    if is_chance or not bench.scale > 1e-10 * bench.model.square().mean():
        raise InputError(
            f"The heads add nothing here: the model's mean {metric_name(metric)} is "
            f"{bench.model.mean():.3f} on these episodes, and {bench.empty.mean():.3f} with every "
            "edge cut."
        )


def _agreement(bench: Bench, values: torch.Tensor) -> pd.Series:
    table = pd.DataFrame({"model": bench.model, "circuit": values, "empty": bench.empty})
    return circuit_agreement(table)


def _curve(bench: Bench, found: Chosen, scores: Scores, own: pd.Series) -> pd.DataFrame:
    """Smaller circuits are parts of the one found, and larger ones add the next edges to it."""
    space, size, columns = (
        bench.space,
        int(found.sum()),
        ["r2", "r2_low", "r2_high", "faithfulness"],
    )
    ranks = scores.argsort().argsort() + found * len(space)
    rows = {len(space): [1.0] * 5}
    for n_edges in {size // 4, size // 2, size * 3 // 4, size, 2 * size, 4 * size}:
        if 0 < n_edges < len(space):
            best = (
                own if n_edges == size else _agreement(bench, bench.run(space.best(ranks, n_edges)))
            )
            chance = bench.run(random_circuit(space, n_edges, seed=n_edges))
            kept = (chance - bench.empty).mean() / (bench.model - bench.empty).mean()
            rows[n_edges] = [*best[columns], kept.item()]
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
        return bool(1 - bench.errors(space.chosen(space.numbers(changed))).mean() >= _STAND_IN * r2)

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
    rows = {test[1] if isinstance(test[1], str) else "corrupt": own}
    for method in (method for method in METHODS if method not in rows):
        with suppress(InputError):  # these episodes cannot be their own reference
            rows[method] = circuit_agreement(run_circuit(model, test[0], circuit, method, metric))
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("baseline")
    if metric is not margin:  # whose sign says nothing of being right
        table.loc[:, table.columns.str.contains("accuracy")] = np.nan
    return table


@checked
@torch.no_grad()
def find_circuit(
    model: Model,
    episodes: Episodes,
    fresh: Episodes | tuple[Episodes, Episodes] | None = None,
    *,
    keep: float = 0.95,
    method: str | None = None,
    metric: Metric = accuracy,
    budget: int | None = None,
    corrupt: Corruption | None = None,
    by: str | None = None,
    size: int | None = None,
) -> Circuit:
    """Few edges that alone give the model's own output on each episode.

    Edges are put in order by `score_edges`. Learned masks then refine that order, to minimise the
    squared error from the model. What the circuit keeps may be below chance.

    Args:
        model: Any HookedTransformer whose residual stream is the sum of its parts.
        episodes: To search on. A few hundred serve best.
        fresh: To test on; with corrupt episodes, a tuple of clean and corrupt ones. By default half
            of `episodes` are set aside.
        keep: The R² to reach; see `circuit_agreement`.
        method: What a cut edge carries: "mean", the default, "resample" or "zero".
        metric: For `performance`. The search follows it too, but in place of accuracy the margin.
        budget: The steps of learning masks, and the most circuits that are then tried in pruning.
            By default 300, or 100 for a model of over 10 million parameters. 0 keeps the order.
        corrupt: In place of `method`: episodes, or a function such as `flip_links` that makes them.
        by: "role", for edges that are read only at the tokens of one role. For our tasks,
            `episodes.by_part()` gives the roles "pair", "label" and "query".
        size: The number of edges. By default, as few as reach `keep`.

    Returns:
        A `Circuit`. Its numbers come from the fresh episodes, and its `summary` says so if they
        miss `keep`, or if it is not sparse.

    Examples:
        >>> circuit = circuits.find_circuit(model, run.episodes(240, "adjacent"), budget=40)
        >>> circuit.sparse, "induction" in set(circuit.table.role)
        (True, True)
    """
    anatomy = Anatomy(model)
    space = EdgeSpace(anatomy.graph, roles_to_split_by(episodes, by))
    is_large = sum(p.numel() for p in model.parameters()) > _LARGE_MODEL
    budget = budget if budget is not None else 100 if is_large else 300
    if not 0 < keep <= 1:
        raise InputError(f"keep must be above 0 and at most 1, got {keep}.")
    if budget < 0:
        raise InputError(f"budget cannot be negative, got {budget}.")
    if size is not None and not 1 <= size <= len(space):
        raise InputError(f"size must be from 1 to the model's {len(space):,} edges, got {size}.")
    if corrupt is not None and method not in (None, "mean"):
        raise InputError("Give corrupt episodes or an ablation method, not both.")
    floats = episodes.tokens.shape[1] * anatomy.cfg.d_model * anatomy.graph.n_layers
    against = corrupt if corrupt is not None else method or "mean"
    search, test = _split(episodes, fresh, against, max(16, _MOST_FLOATS // floats))
    # Accuracy has no gradient, and a circuit can keep it while it loses the model's outputs.
    graded, batch = margin if metric is accuracy else metric, 8 if is_large else 24
    for role in space.roles or ():
        test[0].role(role)

    contrast = Contrast(model, *search, graded)
    bench = Bench(contrast, space, graded, batch)
    _require_behaviour(bench, graded)
    passes = islice(contrast.edge_passes("A circuit", size=batch), -(-_SCORED_EPISODES // batch))
    estimates = -edge_scores(contrast, space, graded, by_gap=True, passes=passes)
    estimates /= (bench.model - bench.empty).square().mean()
    with counting("Finding a circuit", 2 * budget) as advance:
        searcher, irreducible = (
            Search(bench, keep, budget // (4 if is_large else 1), advance),
            False,
        )
        first = size or int(searcher.enough(estimates.abs(), 16, precision=0.5).sum())
        scores, last = searcher.refined(estimates.abs(), first, budget, resize=size is None)
        if size is None:
            found = searcher.tidied(searcher.enough(scores, last, precision=0.03), scores)
            found, irreducible = searcher.pruned(found, scores)
        else:
            found = space.best(scores, size)

    del bench, searcher, contrast
    bench, edges = (
        Bench(Contrast(model, *test, graded), space, graded, 8 * batch),
        found.nonzero()[:, 0],
    )
    circuit = Circuit(space.graph, tuple(space.links(edges)), head_scores(model, test[0]))
    values = {
        "intact": bench.model,
        "circuit": bench.run(found),
        "without": bench.run(~found),
        "empty": bench.empty,
    }
    own = _agreement(bench, values["circuit"])
    curve, lost, stand_ins = _curve(bench, found, scores, own), [np.nan] * len(edges), {}
    if len(edges) <= min(_FEW_EDGES, budget):
        less = (bench.errors(found & ~space.chosen(edge[None])).mean().item() for edge in edges)
        lost = [error - (1 - own.r2) for error in less]
        stand_ins = _stand_ins(bench, found, estimates.abs(), own.r2)
    means = {
        n: (correctness(v) if metric is accuracy else v).mean().item() for n, v in values.items()
    }
    evidence = Evidence(
        keep=keep,
        performance=pd.Series(means, name=metric_name(metric)),
        baselines=_baselines(model, circuit, test, graded, own),
        curve=curve,
        lost=lost,
        estimates=estimates[edges].tolist(),
        stand_ins=stand_ins,
        irreducible=irreducible and not (curve.r2[curve.index < len(edges)] >= keep).any(),
    )
    return Circuit(circuit.graph, circuit.links, circuit.scores, evidence)
