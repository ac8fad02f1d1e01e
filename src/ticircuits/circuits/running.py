"""Running a model on episodes: the calls to build an analysis of your own from."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.metrics import Metric, PerEpisode, accuracy, score
from ticircuits.circuits.nodes import EMBED, NodeLike
from ticircuits.circuits.subject import Model, Outputs, Site, plain_subject
from ticircuits.tasks import Episodes


def forward(
    model: Model,
    episodes: Episodes,
    edits: Mapping[Site, Callable[[Tensor], Tensor | None]] | None = None,
    keep: Iterable[Site] = (),
) -> tuple[Outputs, dict[Site, Tensor]]:
    """One pass over all the episodes, with any activations edited or kept. Gradients flow.

    Args:
        model: Any HookedTransformer.
        episodes: For many, call this on each of `episodes.chunks(size)`.
        edits: By (site, layer), a function from the activation to a new one.
        keep: The (site, layer)s to return, as they are after any edit.

    Returns:
        The outputs at each episode's query, and the kept activations.

    Examples:
        >>> edits = {("z", 0): torch.zeros_like}
        >>> outputs, kept = circuits.forward(model, episodes, edits, keep=[("z", 1)])
        >>> outputs.shape, kept["z", 1].shape
        (torch.Size([48, 1]), torch.Size([48, 25, 8, 16]))
    """
    subject = plain_subject(model, episodes)
    sites = {site: subject.site(*site) for site in keep}
    checked = [(subject.site(*site), edit) for site, edit in (edits or {}).items()]
    cache = subject.run(episodes.to(subject.device), checked, sites.values())
    return cache.outputs, {asked: cache[site] for asked, site in sites.items()}


@torch.no_grad()
def per_episode(model: Model, episodes: Episodes, metric: Metric = accuracy) -> PerEpisode:
    """A metric for each episode, under whatever hooks are on the model.

    Args:
        model: Any HookedTransformer.
        episodes: Any number; they are run in pieces.
        metric: `accuracy`, `margin`, `output` or your own.

    Returns:
        One number for each episode, on the CPU.

    Examples:
        >>> circuits.per_episode(model, episodes, circuits.margin).shape
        torch.Size([48])
    """
    subject = plain_subject(model, episodes)
    parts = subject.map_chunks(episodes, lambda c: score(metric, subject.run(c).outputs, c))
    return torch.cat(parts).cpu()


def measure(model: Model, episodes: Episodes, metric: Metric = accuracy) -> float:
    """The mean of a metric, under whatever hooks are on the model.

    Args:
        model, episodes, metric: As for `per_episode`.

    Returns:
        One number.

    Examples:
        >>> round(circuits.measure(model, episodes), 1)
        1.0
    """
    return per_episode(model, episodes, metric).double().mean().item()


@torch.no_grad()
def activations(
    model: Model, episodes: Episodes, site: str, layer: int
) -> Float[Tensor, "batch ..."]:
    """One site's activations.

    Args:
        model: Any HookedTransformer.
        episodes: Any number; they are run in pieces.
        site: "q", "k", "v", "pattern", "z", "resid_pre", "attn_out", "resid_post", or with MLPs
            "resid_mid" and "mlp_out".
        layer: Negative ones count back from the last.

    Returns:
        A tensor in TransformerLens's shape, on the CPU.

    Examples:
        >>> circuits.activations(model, episodes, "pattern", 0).shape
        torch.Size([48, 8, 25, 25])
    """
    subject = plain_subject(model, episodes)
    key = subject.site(site, layer)
    run = partial(subject.run, keep=[key], finish=False)
    return torch.cat(subject.map_chunks(episodes, lambda chunk: run(chunk)[key].cpu()))


@torch.no_grad()
def written_by(model: Model, episodes: Episodes, node: NodeLike) -> Float[Tensor, "batch pos d"]:
    """What one part of the model adds to the residual stream.

    Args:
        model: Any HookedTransformer.
        episodes: Any number; they are run in pieces.
        node: A (layer, head), an `MLP(layer)` or "embed".

    Returns:
        A vector for each token, on the CPU. For a head it is z @ W_O.

    Examples:
        >>> circuits.written_by(model, episodes, (1, 0)).shape
        torch.Size([48, 25, 128])
    """
    subject = plain_subject(model, episodes)
    [checked] = subject.graph.check([node], [EMBED])
    run = partial(subject.run, keep=[subject.site_of(checked)], finish=False)
    parts = subject.map_chunks(episodes, lambda c: subject.written_by(checked, run(c)).cpu())
    return torch.cat(parts)
