"""Where heads look: previous-token, induction and mirror scores, and attention by role."""

from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.nodes import NodeLike
from ticircuits.circuits.subject import Model, Subject, subject_for
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes

Patterns = Float[Tensor, "batch head query key"]
Scorer = Callable[[Patterns, Episodes], Float[Tensor, "batch head"]]
_NEEDS = {"induction": "matching_label", "mirror": "mirrored_label"}


def _previous_token(patterns: Patterns, episodes: Episodes) -> Float[Tensor, "batch head"]:
    counted = episodes.real_tokens[:, 1:] & episodes.real_tokens[:, :-1]
    if episodes.is_label is not None:
        counted = counted & episodes.is_label[1:].to(counted.device)
    to_previous = patterns.diagonal(offset=-1, dim1=2, dim2=3) @ counted.to(patterns)[..., None]
    return (to_previous[..., 0] / counted.sum(dim=1, keepdim=True))[counted.any(dim=1)]


def _preference_for(role: str) -> Scorer:
    def scorer(patterns: Patterns, episodes: Episodes) -> Float[Tensor, "batch head"]:
        positions = torch.arange(patterns.shape[3], device=patterns.device)
        context = episodes.real_tokens & (positions < episodes.answer_at[:, None])
        wanted, others = (context & (episodes.role(role) == is_it) for is_it in (True, False))
        attention = episodes.at_answer(patterns.transpose(1, 2))
        n_others = others.sum(dim=1, keepdim=True).clamp(min=1)
        elsewhere = (attention * others[:, None]).sum(dim=2) / n_others
        return ((attention * wanted[:, None]).sum(dim=2) - elsewhere)[wanted.any(dim=1)]

    return scorer


SCORES = {"previous_token": _previous_token} | {n: _preference_for(r) for n, r in _NEEDS.items()}


def _applies(name: str, episodes: Episodes) -> bool:
    mask = episodes.find_role(_NEEDS.get(name, "query"))
    return mask is not None and bool(mask.any())


def _patterns(subject: Subject, chunk: Episodes) -> list[Patterns]:
    """Of each layer."""
    sites = subject.anatomy.sites("pattern")
    values = subject.activations(chunk, sites)
    return [values[site].transpose(1, 2) for site in sites]


@torch.no_grad()
def scores_by_episode(
    subject: Subject, episodes: Episodes, names: Iterable[str] = SCORES
) -> dict[str, Float[Tensor, "batch head"]]:
    """Those of the scores that these episodes can give."""
    scorers = {name: SCORES[name] for name in names if _applies(name, episodes)}

    def scored(chunk: Episodes) -> dict[str, Float[Tensor, "batch head"]]:
        layers = _patterns(subject, chunk)
        return {
            name: torch.cat([scorer(patterns, chunk) for patterns in layers], dim=1)
            for name, scorer in scorers.items()
        }

    parts = subject.map_chunks(episodes, scored)
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in scorers}


def _scores(model: Model, episodes: Episodes, names: list[str]) -> pd.DataFrame:
    subject = subject_for(model, episodes)
    graph, found = subject.graph, scores_by_episode(subject, episodes, names)
    means = {name: scores.mean(dim=0).tolist() for name, scores in found.items()}
    return pd.DataFrame(means, graph.index(graph.heads), names, dtype=float)


def _one_score(model: Model, episodes: Episodes, name: str) -> pd.DataFrame:
    if not _applies(name, episodes):
        raise InputError(
            f"The {name} score needs episodes with a '{_NEEDS[name]}' token, such as "
            "run.episodes(pairs='adjacent', source='context')."
        )
    return _scores(model, episodes, [name])


@checked
def previous_token_scores(model: Model, episodes: Episodes) -> pd.DataFrame:
    """Mean attention from each label to the token before it (from every token, without labels).

    Args:
        model: Any HookedTransformer.
        episodes: Any.

    Returns:
        By (layer, head), `previous_token`: 1 for a head that looks nowhere else.

    Examples:
        >>> circuits.previous_token_scores(model, episodes).previous_token.idxmax()[0] == 0
        np.True_
    """
    return _one_score(model, episodes, "previous_token")


@checked
def induction_scores(model: Model, episodes: Episodes) -> pd.DataFrame:
    """The query's attention to the matching label, minus its mean to the other context tokens.

    This is the paper's induction strength (A.5).

    Args:
        model: Any HookedTransformer.
        episodes: With the role "matching_label". Those without such a token are left out.

    Returns:
        By (layer, head), `induction`: 1 for a head that looks nowhere else, 0 for an even one.

    Examples:
        >>> circuits.induction_scores(model, episodes).induction.max().item() > 0.7
        True
    """
    return _one_score(model, episodes, "induction")


@checked
def mirror_scores(model: Model, episodes: Episodes) -> pd.DataFrame:
    """Like `induction_scores`, for the label of the reversed pair, which is just as informative.

    Args:
        model: Any HookedTransformer.
        episodes: With the role "mirrored_label".

    Returns:
        By (layer, head), `mirror`.

    Examples:
        >>> circuits.mirror_scores(model, episodes).mirror.max().item() > 0.5
        True
    """
    return _one_score(model, episodes, "mirror")


@checked
def head_scores(model: Model, episodes: Episodes) -> pd.DataFrame:
    """All three scores from one pass. They show where a head looks, not what it does.

    Args:
        model: Any HookedTransformer.
        episodes: Any. A score that they cannot give is NaN.

    Returns:
        By layer and head: `previous_token`, `induction` and `mirror`.

    Examples:
        >>> circuits.head_scores(model, episodes).shape
        (16, 3)
    """
    return _scores(model, episodes, list(SCORES))


@checked
@torch.no_grad()
def attention_by_role(model: Model, episodes: Episodes, attending: str = "query") -> pd.DataFrame:
    """How each head divides its attention among the roles.

    Args:
        model: Any HookedTransformer.
        episodes: With the roles of interest, such as from `by_item`, `by_hops` or `by_link`.
        attending: The role of the tokens that attend.

    Returns:
        By layer, head and role, over the `n` episodes that have the role: the mean `attention` to
        all its tokens together, that `per_token`, and the mean number of its `tokens`.

    Examples:
        >>> circuits.attention_by_role(model, episodes).attention[1, 0].sum().round(3).item()
        1.0
    """
    subject = subject_for(model, episodes)
    episodes.require_role(attending)
    roles = [name for name, mask in episodes.roles.items() if mask.any()]

    def summed(chunk: Episodes) -> Float[Tensor, "head role"]:
        layers = _patterns(subject, chunk)
        rows = chunk.role(attending) / chunk.role(attending).sum(dim=1, keepdim=True)
        masks = torch.stack([chunk.roles[role] for role in roles]).to(layers[0])
        seen = torch.cat([torch.einsum("bq,bhqk->bhk", rows.to(p), p) for p in layers], dim=1)
        return torch.einsum("bhk,rbk->hr", seen, masks).double().cpu()

    total = torch.stack(subject.map_chunks(episodes, summed)).sum(dim=0)
    sizes = torch.stack([episodes.roles[role].sum(dim=1) for role in roles]).cpu().double()
    n, tokens = sizes.count_nonzero(dim=1), sizes.sum(dim=1)
    columns = {"attention": total / n, "per_token": total / tokens, "tokens": tokens / n, "n": n}
    keys = [(*head, role) for head in subject.graph.heads for role in roles]
    index = pd.MultiIndex.from_tuples(keys, names=["layer", "head", "role"])
    return pd.DataFrame({name: c.expand_as(total).flatten() for name, c in columns.items()}, index)


@checked
@torch.no_grad()
def attention(
    model: Model, episodes: Episodes, heads: Iterable[NodeLike] | None = None, episode: int = 0
) -> pd.DataFrame:
    """One episode's attention patterns, for `viz.plot` or `viz.attention_view`.

    Args:
        model: Any HookedTransformer.
        episodes: To pick from.
        heads: By default, all.
        episode: Which one.

    Returns:
        A row for each (layer, head, attending token), and a column for each token seen.

    Examples:
        >>> circuits.attention(model, episodes, heads=[(0, 1)]).shape
        (25, 25)
    """
    subject = subject_for(model, episodes)
    if episode not in range(len(episodes)):
        raise InputError(f"No episode {episode}: there are {len(episodes)}.")
    chosen = subject.graph.heads if heads is None else subject.graph.check_heads(heads)
    if not chosen:
        raise InputError("Name at least one head.")
    run, row = (episodes, episode) if subject.needs_all_episodes else (episodes[episode], 0)
    [layers] = [_patterns(subject, chunk) for chunk in subject.chunks(run)]
    real = episodes.real_tokens[episode].cpu()
    names = np.array(episodes.token_names(episode))
    if model.tokenizer is not None and not episodes.tokens.is_floating_point():
        names = np.array(model.to_str_tokens(episodes.tokens[episode]))
    names = names[real.numpy()]
    tables = {
        (layer, head): pd.DataFrame(
            layers[layer][row, head].cpu()[real][:, real].numpy(), names, names
        )
        for layer, head in chosen
    }
    return pd.concat(tables, names=["layer", "head", "token"])
