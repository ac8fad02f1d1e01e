"""Running a model on episodes: the calls to build an analysis of your own from."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.metrics import Metric, PerEpisode, accuracy, score
from ticircuits.circuits.nodes import EMBED, Head, NodeLike
from ticircuits.circuits.subject import Model, subject_for
from ticircuits.circuits.subject.cache import Outputs, Site, turned
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes


@checked
def forward(
    model: Model,
    episodes: Episodes,
    edits: Mapping[Site, Callable[[Tensor], Tensor | None]] | None = None,
    keep: Iterable[Site] = (),
    *,
    gradients: bool = False,
) -> tuple[Outputs, dict[Site, Tensor]]:
    """Run the model, with any activations edited or kept.

    Args:
        model: Any HookedTransformer.
        episodes: Any number. They are run in pieces, except that an edit sees them all at once.
        edits: A dictionary from (site, layer), such as ("z", 0), to a function from the activation
            to a new one.
        keep: The (site, layer)s to return, as they are after any edit.
        gradients: Keep the graph of one whole pass, for `backward`. That takes far more memory.

    Returns:
        The outputs at each episode's query, and the kept activations.

    Examples:
        >>> edits = {("z", 0): torch.zeros_like}
        >>> outputs, kept = circuits.forward(model, episodes, edits, keep=[("z", 1)])
        >>> outputs.shape, kept["z", 1].shape
        (torch.Size([48, 1]), torch.Size([48, 25, 8, 16]))
    """
    subject = subject_for(model, episodes)
    anatomy, episodes = subject.anatomy, episodes.to(subject.anatomy.device)
    sites = {site: anatomy.site(*site) for site in keep}
    changes = [(anatomy.site(*site), edit) for site, edit in (edits or {}).items()]
    kept: dict[Site, Tensor] = {}

    def keeping(site: Site, activation: Tensor) -> Tensor:
        kept[site] = activation.requires_grad_() if gradients else activation
        return activation.clone()  # which the rest of the pass goes on from

    with torch.set_grad_enabled(gradients):
        if changes or gradients:
            keepers = [(site, partial(keeping, site)) for site in set(sites.values())]
            outputs = subject.run_edited(episodes, [*changes, *keepers]).outputs
        else:
            parts = subject.map_chunks(episodes, lambda chunk: subject.run(chunk, sites.values()))
            outputs = torch.cat([part.outputs for part in parts])
            for site in sites.values():
                kept[site] = turned(site[0], torch.cat([part[site] for part in parts]))
    return outputs, {asked: kept[site] for asked, site in sites.items()}


@checked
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
    subject = subject_for(model, episodes)

    def scored(chunk: Episodes) -> PerEpisode:
        return score(metric, subject.run(chunk).outputs, chunk)

    return torch.cat(subject.map_chunks(episodes, scored)).cpu()


@checked
def measure(model: Model, episodes: Episodes, metric: Metric = accuracy) -> float:
    """The mean of a metric, under whatever hooks are on the model.

    Args:
        model: Any HookedTransformer.
        episodes: Any number; they are run in pieces.
        metric: `accuracy`, `margin`, `output` or your own.

    Returns:
        One number.

    Examples:
        >>> round(circuits.measure(model, episodes), 1)
        1.0
    """
    return per_episode(model, episodes, metric).double().mean().item()


@checked
@torch.no_grad()
def kl_from(model: Model, episodes: Episodes, *more: Episodes) -> Metric:
    """A metric: the KL divergence from what this model now says on those episodes.

    It knows an episode by its tokens, so it serves for any part of them, in any order.

    Args:
        model: Any HookedTransformer whose outputs are logits.
        episodes: The clean ones.
        more: Further ones, such as the `fresh` ones of `find_circuit`.

    Returns:
        A function to pass as `metric`. It is 0 for the model itself.

    Examples:
        >>> other = tic.load("classification")
        >>> clean = other.episodes(24, "adjacent")
        >>> kl = circuits.kl_from(other.model, clean)
        >>> circuits.ablate_each(other.model, clean, metric=kl).kl.min().item() > 0
        True
    """
    sets = episodes, *more
    subject = subject_for(model, *sets)
    if subject.anatomy.d_out < 2:
        raise InputError("A divergence needs classes, and this model has one output.")
    chunks = (chunk for each in sets for chunk in subject.chunks(each))
    logs = torch.cat([subject.run(chunk).outputs.log_softmax(dim=1) for chunk in chunks])
    prints = [number for each in sets for number in each.fingerprints.tolist()]
    rows = {number: row for row, number in enumerate(prints)}

    def kl(outputs: Outputs, some: Episodes) -> PerEpisode:
        numbers = some.fingerprints.tolist()
        if not rows.keys() >= set(numbers):
            raise InputError(
                "kl_from was not given some of these episodes, and it compares each with itself. "
                "Give it all the clean ones. To score corrupt against clean ones, use patch."
            )
        wanted = logs[[rows[number] for number in numbers]]
        return (wanted.exp() * (wanted - outputs.log_softmax(dim=1))).sum(dim=1)

    return kl


@checked
@torch.no_grad()
def activations(
    model: Model, episodes: Episodes, site: str, layer: int
) -> Float[Tensor, "batch ..."]:
    """One site's activations.

    Args:
        model: Any HookedTransformer.
        episodes: Any number; they are run in pieces.
        site: "q", "k", "v", "pattern", "z", "resid_pre", "attn_out", "resid_post", or with MLPs
            "resid_mid", "post" for the neurons, and "mlp_out".
        layer: Negative ones count back from the last.

    Returns:
        A tensor in TransformerLens's shape, on the CPU.

    Examples:
        >>> circuits.activations(model, episodes, "pattern", 0).shape
        torch.Size([48, 8, 25, 25])
    """
    subject = subject_for(model, episodes)
    key = subject.anatomy.site(site, layer)
    parts = subject.map_chunks(episodes, lambda chunk: subject.activations(chunk, [key])[key].cpu())
    return torch.cat([turned(site, part) for part in parts])


@checked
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
    subject = subject_for(model, episodes)
    [part] = subject.graph.check([node], [EMBED])
    anatomy, sites = subject.anatomy, [subject.anatomy.site_of(part)]
    if isinstance(part, Head):
        sites.append(("attn_out", part.layer))

    def written(chunk: Episodes) -> Tensor:
        values = subject.activations(chunk, sites)
        if isinstance(part, Head):
            anatomy.require_heads_add_up(part.layer, values)
        return anatomy.written_by(part, values).cpu()

    return torch.cat(subject.map_chunks(episodes, written))
