"""Every edge scored at once, by attribution with integrated gradients (Hanna et al., 2024)."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.edges.paths import Routes, patch_routes
from ticircuits.circuits.edges.wirings import Traced
from ticircuits.circuits.intervening.patch_tables import Contrast, Places, agreement_table
from ticircuits.circuits.intervening.patching import gradients_of
from ticircuits.circuits.metrics import Metric, margin, score
from ticircuits.circuits.nodes import PATH_LEVELS, Edge, Graph
from ticircuits.circuits.subject import EMBEDDING, Cache, Model, Subject
from ticircuits.errors import InputError
from ticircuits.model.precision import require_gradients
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes

STEPS = 5
MAX_EDGES = 5_000_000
_FLOATS_FOR_ALL_READERS = 2**26


def all_edges(graph: Graph) -> list[Edge]:
    if len(graph.senders) * len(graph.readers) > 2 * MAX_EDGES:
        raise InputError(f"This model has more than the limit of {MAX_EDGES:,} edges.")
    depths = [(reader, graph.depth(reader.node)) for reader in graph.readers]
    return [
        Edge(sender, reader)
        for sender, level in zip(graph.senders, map(graph.depth, graph.senders), strict=True)
        for reader, depth in depths
        if level < depth
    ]


def _chunk_scores(
    subject: Subject, clean: Cache, corrupt: Cache, metric: Metric, steps: int
) -> Float[Tensor, "sender reader"]:
    """Summed over the chunk: each sender's change, along each reader's mean gradient."""
    graph, like = subject.graph, clean[EMBEDDING]
    row = {reader: number for number, reader in enumerate(graph.readers)}
    slopes = like.new_zeros(len(row), like.numel())
    for step in range(steps):
        with torch.enable_grad():
            wiring = Traced(subject, corrupt[EMBEDDING].lerp(like, (step + 0.5) / steps))
            outputs = subject.outputs_rewired(clean.episodes, wiring)
            total = score(metric, outputs, clean.episodes).sum()
            gradients = gradients_of(total, outputs, [streams for _, streams in wiring.reads])
        for (readers, _), gradient in zip(wiring.reads, gradients, strict=True):
            rows = torch.tensor([row[reader] for reader in readers], device=like.device)
            slopes.index_add_(0, rows, gradient.flatten(1))
    changes = [subject.written_by(n, corrupt) - subject.written_by(n, clean) for n in graph.senders]
    return torch.stack(changes).flatten(1) @ slopes.T / steps


@torch.no_grad()
def edge_scores(contrast: Contrast, metric: Metric, steps: int = STEPS) -> dict[Edge, float]:
    """For each edge, an estimate of the change in the metric if it alone were corrupted."""
    require_gradients("Scoring edges")
    if steps < 1:
        raise InputError(f"steps must be at least 1, got {steps}.")
    subject, graph = contrast.subject, contrast.subject.graph
    edges, total = all_edges(graph), torch.zeros((), dtype=torch.float64)
    share = min(0.25, _FLOATS_FOR_ALL_READERS / 2**20 / len(graph.readers))
    with counting("Scoring edges", len(contrast.clean)) as advance:
        for clean, corrupt in contrast.passes(share=share):
            subject.require_additive(clean, "Scoring edges")
            total = total + _chunk_scores(subject, clean, corrupt, metric, steps).cpu().double()
            advance(len(clean.episodes))
    means = (total / len(contrast.clean)).tolist()
    rows = dict(zip(graph.senders, means, strict=True))
    column = {reader: number for number, reader in enumerate(graph.readers)}
    return {edge: rows[edge.sender][column[edge.reader]] for edge in edges}


def _as_series(graph: Graph, scores: dict[Edge, float]) -> pd.Series:
    keys = pd.DataFrame(map(graph.path_levels, scores), columns=PATH_LEVELS)
    return pd.Series(list(scores.values()), pd.MultiIndex.from_frame(keys))


def score_edges(
    model: Model,
    clean: Episodes,
    corrupt: Episodes | str = "mean",
    metric: Metric = margin,
    steps: int = STEPS,
) -> pd.DataFrame:
    """Estimate `patch_paths` for every edge at once, from a few backward passes.

    The gradient is averaged along the line from the corrupt embedding to the clean one, which
    sees through a softmax that is saturated at either end.

    Args:
        model, clean, corrupt, metric: As for `patch_paths`.
        steps: Points on that line.

    Returns:
        The estimated `effect` of corrupting each edge, with the index of `patch_paths`. The
        embedding, MLPs and the output are all included.

    Examples:
        >>> len(circuits.score_edges(model, episodes))
        257
    """
    contrast = Contrast(model, clean, corrupt)
    return _as_series(contrast.subject.graph, edge_scores(contrast, metric, steps)).to_frame(
        "effect"
    )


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
        model, clean, corrupt, metric, steps: As for `score_edges`.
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
    scores = edge_scores(contrast, metric, steps)
    routes: Routes = {}
    for sender, reader in sorted(scores, key=lambda edge: -abs(scores[edge]))[:top]:
        routes.setdefault((sender,), []).append(reader)
    exact = patch_routes(contrast, routes, Places(clean), "noise", metric).effect
    estimates = {contrast.subject.graph.path_levels(edge): s for edge, s in scores.items()}
    return agreement_table(exact, pd.Series([estimates[key] for key in exact.index], exact.index))
