"""Path patching: change what one input reads from one earlier part, and nothing else."""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd
import torch

from ticircuits.boundary import checked
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.intervening.patch_tables import Changes, Places, effect_table
from ticircuits.circuits.metrics import Metric, margin, score
from ticircuits.circuits.nodes import (
    EMBED,
    INPUTS,
    OUTPUT,
    PATH_LEVELS,
    Graph,
    Head,
    Node,
    NodeLike,
    Reader,
)
from ticircuits.circuits.subject import Model
from ticircuits.circuits.subject.cache import Cache
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import Episodes

Routes = dict[tuple[Node, ...], list[Reader]]  # the readers of each group of senders


def _side_by_side(graph: Graph, readers: Iterable[Reader]) -> Iterator[list[Reader]]:
    """The same input of heads of one layer can be changed in one go."""
    groups: dict[tuple, list[Reader]] = {}
    for reader in readers:
        groups.setdefault((graph.depth(reader.node), reader.input), []).append(reader)
    return iter(groups.values())


def _sender_levels(graph: Graph, senders: tuple[Node, ...]) -> tuple[int, int | str]:
    if len(senders) == 1:
        return graph.levels(senders[0])
    return max(graph.levels(node)[0] for node in senders), "+".join(map(str, senders))


def patch_routes(
    contrast: Contrast, routes: Routes, places: Places, direction: str, metric: Metric
) -> pd.DataFrame:
    subject, anatomy, graph = contrast.subject, contrast.subject.anatomy, contrast.subject.graph
    anatomy.require_edges("Path patching")
    sides = [s for s in INPUTS if any(r.input == s for each in routes.values() for r in each)]

    def patches(base: Cache, source: Cache, episodes: Episodes) -> Changes:
        anatomy.require_additive(base, "Path patching")
        before, masks = score(metric, base.outputs, episodes), places.masks(episodes)
        for senders, readers in routes.items():
            named, found = _sender_levels(graph, senders), {}
            change = torch.zeros_like(base["resid_pre", 0])
            for node in senders:
                change += anatomy.written_by(node, source.values)
                change -= anatomy.written_by(node, base.values)
            for place, mask in masks.items():
                for group in _side_by_side(graph, readers):
                    results = subject.each_reader(base, change * mask[..., None], group)
                    for reader, outputs in zip(group, results, strict=True):
                        found[reader, place] = score(metric, outputs, episodes) - before
            for reader in readers:
                for place in masks:
                    path = (*named, *graph.levels(reader.node), reader.input)
                    yield path, place, found[reader, place]

    table = effect_table(
        contrast,
        places,
        patches,
        direction=direction,
        metric=metric,
        sites=sides,
        levels=PATH_LEVELS,
        n_parts=sum(map(len, routes.values())),
    )
    table.attrs["site"] = "paths"
    is_plain = all(table.index.levels[n].dtype == int for n in range(4))
    return table.sort_index() if is_plain and not places.levels else table


@checked
@torch.no_grad()
def patch_paths(
    model: Model,
    clean: Episodes,
    corrupt: Episodes | str,
    senders: Iterable[NodeLike] | None = None,
    inputs: Sequence[str] = INPUTS,
    direction: str = "noise",
    metric: Metric = margin,
    *,
    receivers: Iterable[NodeLike] | None = None,
    together: bool = False,
    by: str | None = None,
    roles: Sequence[str] | None = None,
    positions: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Patch the direct path from each sender into each later receiver, exactly.

    Parts in between do not see the change; parts after the receiver see what it then writes.

    Args:
        model: Any HookedTransformer whose residual stream is the sum of its parts.
        clean: Both runs are scored against these episodes' targets.
        corrupt: Episodes, or "mean", "zero" or "resample" to ablate the path.
        senders: (layer, head), `MLP(layer)` or "embed". By default, every head.
        inputs: Which of a receiving head's "q", "k" and "v".
        direction: "noise" asks if a path is needed. It is the default here, unlike in `patch`,
            since one path alone seldom suffices.
        metric: `margin`, `accuracy`, `output` or your own.
        receivers: (layer, head), `MLP(layer)` or "output". By default, every head.
        together: Patch all the senders at once, into the receivers that follow them all.
        by: "role" or "position", for a row for each. By default all tokens are patched at once.
        roles: Patch only at the tokens of these roles.
        positions: Patch only at these positions of each prompt. Negative ones count from its end.

    Returns:
        The columns of `patch`, by (sender_layer, sender_head, receiver_layer, receiver_head,
        input). Where a part is no head, its level has "mlp", "embed" or "output".

    Examples:
        >>> table = circuits.patch_paths(model, episodes, "mean", receivers=["output"])
        >>> table.effect.idxmin()[2:]
        (np.int64(2), 'output', 'readout')
    """
    if isinstance(corrupt, str) and direction == "denoise":
        raise InputError("An ablation has no corrupt run to denoise. Use direction='noise'.")
    for side in inputs:
        require_choice("input", side, INPUTS)
    contrast = Contrast(model, clean, corrupt)
    places = Places(contrast, by, roles, positions)
    graph = contrast.subject.graph
    sending = list[Node](graph.heads) if senders is None else graph.check(senders, [EMBED])
    receiving = graph.heads if receivers is None else graph.check(receivers, [OUTPUT])
    readers = [
        reader
        for node in receiving
        for reader in graph.inputs_of(node)
        if reader.input in inputs or not isinstance(node, Head)
    ]
    groups = [tuple(sending)] if together and sending else [(node,) for node in sending]
    routes = {
        group: later
        for group in groups
        if (later := [r for r in readers if graph.depth(r.node) > max(map(graph.depth, group))])
    }
    if not routes:
        raise InputError("There is no path to patch: no sender has a later layer to send to.")
    return patch_routes(contrast, routes, places, direction, metric)
