"""Finding a circuit: few edges that give the model's own outputs, with the evidence for it."""

from dataclasses import replace
from itertools import islice

import torch
from jaxtyping import Int
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.edges.assessment import Candidate, Pair, assessed
from ticircuits.circuits.edges.bench import Bench
from ticircuits.circuits.edges.circuit import GIVEN, Circuit
from ticircuits.circuits.edges.masks import EdgeSpace, roles_to_split_by
from ticircuits.circuits.edges.running import Corruption, corrupted
from ticircuits.circuits.edges.scoring import edge_scores
from ticircuits.circuits.edges.search import Search
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.metrics import Metric, accuracy, graded_form, margin, metric_name
from ticircuits.circuits.running import per_episode
from ticircuits.circuits.subject import Model, subject_for
from ticircuits.errors import InputError
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes, correctness
from ticircuits.tasks.fingerprints import scrambled

_SCORED_EPISODES = 32  # enough to put the edges in order
_LARGE_MODEL = 10_000_000  # parameters
_MOST_FLOATS = 2**25  # of the residual stream, over all the layers and episodes of one set


def _paired(clean: Episodes, corrupt: Corruption) -> Pair:
    other = corrupted(corrupt, clean)
    if isinstance(other, Episodes):
        clean.require_aligned(other)
    return clean, other


def _taken(pair: Pair, index: Int[Tensor, " chosen"]) -> Pair:
    clean, other = pair
    if len(index) < 2:
        raise InputError("find_circuit needs at least 4 different episodes.")
    return clean.take(index), other if isinstance(other, str) else other.take(index)


def _lots(episodes: Episodes) -> Int[Tensor, " batch"]:
    """A random rank for each, whatever their order. Copies and counterfactuals share one."""
    return scrambled(episodes.numbers).unique(return_inverse=True)[1].cpu()


def _halves(episodes: Episodes, corrupt: Corruption) -> list[Pair]:
    pair, sides = _paired(episodes, corrupt), _lots(episodes) % 2
    return [_taken(pair, (sides == side).nonzero()[:, 0]) for side in (0, 1)]


def _with_fresh(
    episodes: Episodes, fresh: Episodes | tuple[Episodes, Episodes], corrupt: Corruption
) -> list[Pair]:
    if isinstance(corrupt, Episodes) == isinstance(fresh, Episodes):
        raise InputError("Give fresh=(clean, corrupt) with corrupt episodes, and only then.")
    tested, against = (fresh, corrupt) if isinstance(fresh, Episodes) else fresh
    if shared := int(torch.isin(tested.numbers.cpu(), episodes.numbers.cpu()).sum()):
        raise InputError(
            f"{shared} of the fresh episodes are also among those searched, or are counterfactuals "
            "of them. Draw them with another seed, or leave out `fresh` to have half set aside. "
            "Corrupt episodes go in `corrupt=`."
        )
    return [_paired(episodes, corrupt), _paired(tested.after(episodes), against)]


def _sample(pair: Pair, most: int, batch: int) -> Pair:
    """At most that many. Several batches are shuffled, since they may have come sorted."""
    chosen = _lots(pair[0]).argsort(stable=True)[:most]
    return _taken(pair, chosen if len(chosen) > batch else chosen.sort().values)


def _require_behaviour(bench: Bench, metric: Metric) -> None:
    gains = bench.model - bench.empty, correctness(bench.model) - correctness(bench.empty)
    is_clear = any(each.mean().abs() > 3 * each.std() / len(each) ** 0.5 for each in gains)
    if not bench.scale or (metric is margin and not is_clear):
        raise InputError(
            f"The heads add nothing clear: the model's mean {metric_name(metric)} is "
            f"{bench.model.mean():.3f} on these episodes, and {bench.empty.mean():.3f} with every "
            "edge cut. Give more episodes or, for outputs that are at chance, metric='output'."
        )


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
        episodes: To search on. With under 500 or so, the circuit may miss `keep` on fresh ones.
        fresh: To test on; with corrupt episodes, a tuple of clean and corrupt ones. By default half
            of `episodes` are set aside. For a metric, their `rows` go on from those of `episodes`.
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
    subject = subject_for(model, episodes)
    anatomy = subject.anatomy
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
    against = corrupt if corrupt is not None else method or "mean"
    search, test = (
        _halves(episodes, against) if fresh is None else _with_fresh(episodes, fresh, against)
    )
    most = max(
        16, _MOST_FLOATS // (episodes.tokens.shape[1] * anatomy.d_model * anatomy.graph.n_layers)
    )
    batch = 8 if is_large else 24
    if fresh is None:
        subject.require_free_order("Without `fresh`, find_circuit")
    if not subject.needs_all_episodes:
        search, test = _sample(search, most, batch), _sample(test, most, batch=most)
    graded = graded_form(metric)
    for role in space.roles or ():
        test[0].role(role)
    per_episode(model, test[0], graded)  # what is wrong with the test should show before the search

    contrast = Contrast(model, *search)
    contrast.require_same_roles(space.roles or ())
    bench = Bench(contrast, space, graded, batch)
    _require_behaviour(bench, graded)
    passes = islice(contrast.edge_passes("A circuit", size=batch), -(-_SCORED_EPISODES // batch))
    estimates = -edge_scores(contrast, space, graded, by_gap=True, passes=passes)
    estimates /= (bench.model - bench.empty).square().mean()
    with counting("Finding a circuit", 2 * budget) as advance:
        searcher = Search(bench, keep, budget // 4 if is_large else budget, advance)
        if size is None:
            found, scores = searcher.smallest(estimates.abs(), budget)
            found, irreducible = searcher.pruned(searcher.tidied(found, scores), scores)
        else:
            (found, scores), irreducible = searcher.of_size(estimates.abs(), size, budget), False
    del bench, searcher, contrast  # their passes are as large as those of the test
    candidate = Candidate(space, found, scores, estimates, irreducible)
    circuit = assessed(model, candidate, test, metric, keep, each_edge=budget > 0)
    baseline = GIVEN if isinstance(against, Episodes) else against
    return replace(circuit, baseline=baseline, model=anatomy.checksum())
