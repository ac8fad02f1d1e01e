"""Finding a circuit: few edges that give the model's own outputs, with the evidence for it."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch

from ticircuits.boundary import checked
from ticircuits.circuits.edges.assessment import Candidate, Pair, assessed
from ticircuits.circuits.edges.bench import Bench
from ticircuits.circuits.edges.circuit import Circuit
from ticircuits.circuits.edges.masks import EdgeSpace, roles_to_split_by
from ticircuits.circuits.edges.running import Corruption, corrupted
from ticircuits.circuits.edges.scoring import edge_scores
from ticircuits.circuits.edges.search import Search
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.metrics import Metric, accuracy, graded_form, margin, metric_name
from ticircuits.circuits.subject import Anatomy, Model
from ticircuits.errors import InputError
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes, correctness
from ticircuits.tasks.fingerprints import scrambled

_SCORED_EPISODES = 32  # enough to put the edges in order
_LARGE_MODEL = 10_000_000  # parameters
_MOST_FLOATS = 2**25  # of the residual stream, over all the layers and episodes of one set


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
        _, distinct = np.unique(scrambled(clean.fingerprints).cpu().numpy(), return_index=True)
        rows = torch.as_tensor(distinct[part][:most].copy())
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
    gains = bench.model - bench.empty, correctness(bench.model) - correctness(bench.empty)
    is_clear = any(each.mean().abs() > 3 * each.std() / len(each) ** 0.5 for each in gains)
    if not bench.scale or (metric is margin and not is_clear):
        hint = (
            " To explain outputs that are at chance, pass metric='output'." if bench.scale else ""
        )
        raise InputError(
            f"The heads add nothing here: the model's mean {metric_name(metric)} is "
            f"{bench.model.mean():.3f} on these episodes, and {bench.empty.mean():.3f} with every "
            f"edge cut.{hint}"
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
    graded = graded_form(metric)
    batch = 8 if is_large else 24
    for role in space.roles or ():
        test[0].role(role)

    contrast = Contrast(model, *search)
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
    return assessed(model, candidate, test, metric, keep, each_edge=budget > 0)
