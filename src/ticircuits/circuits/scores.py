"""Where heads look: previous-token, induction and mirror scores."""

from collections.abc import Callable, Iterable

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.running import (
    Head,
    activations,
    all_heads,
    check_heads,
    chunks,
    forward,
    head_index,
    hook_name,
    labelled,
)
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes

Patterns = Float[Tensor, "batch head query key"]
Scorer = Callable[[Patterns, Episodes], Float[Tensor, "batch head"]]
_NEEDS = {"induction": "matching_label", "mirror": "mirrored_label"}


def _previous_token(patterns: Patterns, episodes: Episodes) -> Float[Tensor, "batch head"]:
    to_previous = patterns.diagonal(offset=-1, dim1=2, dim2=3)
    if episodes.is_label is not None:
        to_previous = to_previous[..., episodes.is_label[1:].to(patterns.device)]
    return to_previous.mean(dim=2)


def _preference_for(role: str) -> Scorer:
    def scorer(patterns: Patterns, episodes: Episodes) -> Float[Tensor, "batch head"]:
        wanted = episodes.roles[role][:, None, :-1]
        attention = patterns[:, :, -1, :-1]
        elsewhere = (attention * ~wanted).sum(dim=2) / (~wanted).sum(dim=2)
        return ((attention * wanted).sum(dim=2) - elsewhere)[wanted[:, 0].any(dim=1)]

    return scorer


_SCORERS = {"previous_token": _previous_token} | {n: _preference_for(r) for n, r in _NEEDS.items()}


def _applies(name: str, episodes: Episodes) -> bool:
    role = _NEEDS.get(name, "query")
    return role in episodes.roles and bool(episodes.roles[role].any())


@torch.no_grad()
def _scores(model: HookedTransformer, episodes: Episodes, names: list[str]) -> pd.DataFrame:
    hooks = [hook_name(model, "pattern", layer) for layer in range(model.cfg.n_layers)]
    parts: dict[str, list[Tensor]] = {name: [] for name in names if _applies(name, episodes)}
    for chunk in chunks(model, episodes):
        cache = forward(model, chunk.tokens, keep=hooks)[1]
        patterns = torch.cat([cache[hook] for hook in hooks], dim=1)
        for name, values in parts.items():
            values.append(_SCORERS[name](patterns, chunk))
    columns = {name: torch.cat(values).mean(dim=0).tolist() for name, values in parts.items()}
    table = pd.DataFrame(columns, index=head_index(all_heads(model))).reindex(columns=names)
    return labelled(table, "head_scores")


def _one_score(model: HookedTransformer, episodes: Episodes, name: str) -> pd.DataFrame:
    if not _applies(name, episodes):
        raise InputError(
            f"The {name} score needs episodes with a '{_NEEDS[name]}' token, such as "
            "run.episodes(pairs='adjacent', source='context')."
        )
    return _scores(model, episodes, [name])


def previous_token_scores(model: HookedTransformer, episodes: Episodes) -> pd.DataFrame:
    """Mean attention from each label to the token before it (from every token, without labels)."""
    return _one_score(model, episodes, "previous_token")


def induction_scores(model: HookedTransformer, episodes: Episodes) -> pd.DataFrame:
    """The query's attention to the matching label, minus its mean to the other context tokens.

    This is the paper's induction strength (A.5). Episodes without a matching label are left out.
    """
    return _one_score(model, episodes, "induction")


def mirror_scores(model: HookedTransformer, episodes: Episodes) -> pd.DataFrame:
    """Like `induction_scores`, for the label of the reversed pair, which is just as informative."""
    return _one_score(model, episodes, "mirror")


def head_scores(model: HookedTransformer, episodes: Episodes) -> pd.DataFrame:
    """All three scores from one pass. A score that the episodes cannot give is NaN."""
    return _scores(model, episodes, list(_SCORERS))


def attention(
    model: HookedTransformer,
    episodes: Episodes,
    heads: Iterable[Head] | None = None,
    episode: int = 0,
) -> pd.DataFrame:
    """One episode's patterns. Rows are (layer, head, attending token), columns the tokens seen."""
    if episode not in range(len(episodes)):
        raise InputError(f"No episode {episode}: there are {len(episodes)}.")
    names, chosen = episodes.token_names(episode), all_heads(model) if heads is None else heads
    tables = {
        (layer, head): pd.DataFrame(
            activations(model, episodes[episode], "pattern", layer)[0, head].numpy(), names, names
        )
        for layer, head in check_heads(model, chosen)
    }
    return labelled(pd.concat(tables, names=["layer", "head", "token"]), "attention")
