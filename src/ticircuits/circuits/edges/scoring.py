"""Every edge scored at once, by attribution with integrated gradients (Hanna et al., 2024)."""

from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.edges.masks import EdgeSpace, roles_to_split_by
from ticircuits.circuits.edges.paths import Routes, patch_routes
from ticircuits.circuits.edges.wirings import Change, Traced
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.intervening.patch_tables import Places, agreement_table
from ticircuits.circuits.intervening.patching import gradients_of
from ticircuits.circuits.metrics import Metric, margin, score
from ticircuits.circuits.nodes import PATH_LEVELS, Reader
from ticircuits.circuits.subject import Model
from ticircuits.circuits.subject.cache import EMBEDDING, Cache
from ticircuits.errors import InputError
from ticircuits.model.matmul import project
from ticircuits.model.precision import require_gradients
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes

STEPS = 5
_FLOATS_FOR_ALL_READERS = 2**27
_MOST_EPISODES_A_PASS = 24


def _slopes(
    contrast: Contrast, runs: tuple[Cache, Cache], metric: Metric, steps: int, by_gap: bool
) -> Float[Tensor, "reader batch pos d_model"]:
    """Each reader's mean gradient along the line between the two embeddings."""
    subject, (clean, corrupt) = contrast.subject, runs
    graph, episodes, start = subject.graph, clean.episodes, contrast.start(*runs)
    gaps = score(metric, clean.outputs, episodes) - score(metric, corrupt.outputs, episodes)
    weights = (gaps if by_gap else torch.ones_like(gaps)) / steps
    slopes = clean[EMBEDDING].new_zeros(len(graph.readers), *clean[EMBEDDING][:, start:].shape)
    for step in range(steps):
        with torch.enable_grad():
            embedding = corrupt[EMBEDDING].lerp(clean[EMBEDDING], (step + 0.5) / steps)
            wiring = Traced(subject.anatomy, clean, start, embedding)
            outputs = subject.outputs_rewired(episodes, wiring)
            values = score(metric, outputs, episodes)
            streams = [each for _, each in wiring.reads]
            gradients = gradients_of(values, outputs, streams, weights)
        for (readers, _), gradient in zip(wiring.reads, gradients, strict=True):
            for reader, each in zip(readers, gradient.unbind(dim=2), strict=True):
                slopes[graph.reader_numbers[reader]] += each
    return slopes


def _chunk_scores(
    contrast: Contrast, runs: tuple[Cache, Cache], space: EdgeSpace, slopes: Tensor
) -> Float[Tensor, "kind reader sender"]:
    """Summed over the chunk: each sender's change, along each reader's slope."""
    anatomy, graph, (clean, corrupt) = contrast.subject.anatomy, space.graph, runs
    start, kinds = contrast.start(*runs), space.kinds_of(clean.episodes)
    scores = slopes.new_zeros(1 if kinds is None else len(kinds), len(slopes), len(graph.senders))
    for site, nodes in anatomy.by_site(graph.senders).items():
        change = Change.of(anatomy, nodes, corrupt[site][:, start:], clean[site][:, start:])
        changes = change.written.permute(2, 0, 1, 3)[None]
        if kinds is not None:
            changes = changes * kinds[:, None, :, start:, None]
        # The readers are in order of depth, and only the later ones read these senders.
        first = sum(graph.depth(reader.node) <= graph.depth(nodes[0]) for reader in graph.readers)
        columns = [graph.sender_numbers[node] for node in nodes]
        scores[:, first:, columns] = project(changes.flatten(2), slopes[first:].flatten(1).T).mT
    return scores


@torch.no_grad()
def edge_scores(
    contrast: Contrast,
    space: EdgeSpace,
    metric: Metric,
    steps: int = STEPS,
    by_gap: bool = False,
    passes: Iterable[tuple[Cache, Cache]] | None = None,
) -> Float[Tensor, " edge"]:
    """For each edge, an estimate of the change in the metric if it alone were corrupted.

    With `by_gap`, each episode counts by the gap between its two runs, so that effects of both
    signs do not cancel.
    """
    require_gradients("Scoring edges")
    if steps < 1:
        raise InputError(f"steps must be at least 1, got {steps}.")
    stream = contrast.clean.tokens.shape[1] * contrast.subject.anatomy.d_model
    floats = len(space.graph.readers) * stream
    size = max(1, min(_MOST_EPISODES_A_PASS, _FLOATS_FOR_ALL_READERS // floats))
    total, count = torch.zeros((), dtype=torch.float64), 0
    with counting("Scoring edges", len(contrast.clean)) as advance:
        for runs in passes or contrast.edge_passes("Scoring edges", size):
            slopes = _slopes(contrast, runs, metric, steps, by_gap)
            total = total + _chunk_scores(contrast, runs, space, slopes).cpu().double()
            count += len(runs[0].episodes)
            advance(len(runs[0].episodes))
    return space.values(total / count)


def _index(space: EdgeSpace) -> pd.MultiIndex:
    graph = space.graph
    senders = pd.DataFrame(map(graph.levels, graph.senders))
    readers = pd.DataFrame((*graph.levels(node), side) for node, side in graph.readers)
    roles = pd.DataFrame(space.roles or ["query"])
    chosen = (senders, space.senders), (readers, space.readers), (roles, space.kinds)
    levels = [table[column].to_numpy()[rows] for table, rows in chosen for column in table]
    index = pd.MultiIndex.from_arrays(levels, names=[*PATH_LEVELS, "role"])
    return index if space.roles else index.droplevel("role")


@checked
def score_edges(
    model: Model,
    clean: Episodes,
    corrupt: Episodes | str = "mean",
    metric: Metric = margin,
    steps: int = STEPS,
    *,
    by: str | None = None,
) -> pd.DataFrame:
    """Estimate `patch_paths` for every edge at once, from a few backward passes.

    The gradient is averaged along the line from the corrupt embedding to the clean one, which
    sees through a softmax that is saturated at either end.

    Args:
        model: Any HookedTransformer whose residual stream is the sum of its parts.
        clean: Both runs are scored against these episodes' targets.
        corrupt: Episodes, or "mean", "zero" or "resample" to ablate the path.
        metric: `margin`, `output` or any other that has a gradient.
        steps: Points on that line.
        by: "role", for a row for each role of the token at which an edge is read.

    Returns:
        The estimated `effect` of corrupting each edge, over the `n` episodes that have its role,
        with the index of `patch_paths`. The embedding, MLPs and the output are all included.

    Examples:
        >>> len(circuits.score_edges(model, episodes))
        257
        >>> len(circuits.score_edges(model, episodes.by_part(), by="role"))
        737
    """
    contrast = Contrast(model, clean, corrupt)
    space = EdgeSpace(contrast.subject.graph, roles_to_split_by(clean, by))
    contrast.require_same_roles(space.roles or ())
    kinds = space.kinds_of(clean)
    counts = torch.tensor([len(clean)]) if kinds is None else kinds.any(dim=2).sum(dim=1).cpu()
    n = counts[space.kinds]
    effects = edge_scores(contrast, space, metric, steps) * len(clean) / n
    return pd.DataFrame({"effect": effects, "n": n}, _index(space))


@checked
@torch.no_grad()
def edge_agreement(
    model: Model,
    clean: Episodes,
    corrupt: Episodes | str = "mean",
    metric: Metric = margin,
    steps: int = STEPS,
    top: int = 300,
) -> pd.DataFrame:
    """How far `score_edges` can be trusted on this model.

    Args:
        model: Any HookedTransformer whose residual stream is the sum of its parts.
        clean: Both runs are scored against these episodes' targets.
        corrupt: Episodes, or "mean", "zero" or "resample" to ablate the path.
        metric: `margin`, `output` or any other that has a gradient.
        steps: As for `score_edges`.
        top: How many of the largest estimates to patch exactly.

    Returns:
        The `exact` effect and its `estimate`. `attrs` has their `correlation` and `worst_error`.

    Examples:
        >>> circuits.edge_agreement(model, episodes, top=20).shape
        (20, 2)
    """
    if top < 2:
        raise InputError(f"top must be at least 2, got {top}.")
    contrast = Contrast(model, clean, corrupt)
    space = EdgeSpace(contrast.subject.graph)
    scores = edge_scores(contrast, space, metric, steps)
    routes: Routes = {}
    for link in space.links(scores.abs().argsort(descending=True)[:top]):
        routes.setdefault((link.sender,), []).append(Reader(link.receiver, link.input))
    exact = patch_routes(contrast, routes, Places(contrast), "noise", metric).effect
    return agreement_table(exact, pd.Series(scores, _index(space)).reindex(exact.index))
