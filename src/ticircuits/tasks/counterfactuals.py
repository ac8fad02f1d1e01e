"""Copies of episodes that differ in one thing, aligned with them token by token.

Patching scores both members of a pair against the clean episodes' targets. A copy's own target
is negated by `reverse_query`, and otherwise kept.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.config import Pair
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks.batch import PairBatch
from ticircuits.tasks.episodes import Episodes


def _rebuild(episodes: Episodes, **changes: Tensor) -> Episodes:
    origin = replace(episodes.origin, batch=replace(episodes.origin.batch, **changes))
    rebuilt = Episodes.from_origin(origin).to(episodes.tokens.device)
    rebuilt.numbers = episodes.numbers
    return rebuilt


def _showing(batch: PairBatch, pairs: Int[Tensor, "... 2"]) -> Bool[Tensor, "batch example"]:
    found = (batch.shown == pairs).all(dim=2)
    if missing := int((~found.any(dim=1)).sum()):
        raise InputError(
            f"{missing} of the {len(batch)} episodes do not show that pair in their context. "
            "Draw them with pairs='adjacent' and source='context'."
        )
    return found


def _showing_link(batch: PairBatch, link: Int[Tensor, "... 2"]) -> Bool[Tensor, "batch example"]:
    return _showing(replace(batch, shown=batch.shown.sort(dim=2).values), link.sort(dim=-1).values)


def _flip(episodes: Episodes, examples: Bool[Tensor, "batch example"]) -> Episodes:
    labels = episodes.origin.batch.labels
    return _rebuild(episodes, labels=torch.where(examples, -labels, labels))


def _with_spare(batch: PairBatch, pairs: Tensor, where: Tensor) -> Tensor:
    if (batch.vectors[:, -1:] == batch.vectors[:, :-1]).all(dim=2).any():
        raise InputError("These episodes have no item to spare for a stranger. Give one more.")
    return pairs.masked_fill(where, batch.vectors.shape[1] - 1)


def with_queries(episode: Episodes, pairs: Sequence[Pair]) -> Episodes:
    """Each of the pairs, after the context of one episode."""
    origin = episode.origin
    targets = torch.tensor([origin.task.answer(pair) for pair in pairs]).float()[:, None]
    batch = origin.batch[torch.zeros(len(pairs), dtype=torch.long)]
    sign = -1 if origin.source == "conflict" else 1
    batch = replace(batch, asked=torch.tensor(pairs)[:, None], targets=sign * targets)
    return Episodes.from_origin(replace(origin, batch=batch)).to(episode.tokens.device)


def with_same_classes(episodes: Episodes) -> Episodes:
    """All get the first one's two classes, or a mean over episodes would cancel the answer."""
    classes = episodes.origin.batch.classes if episodes.has_origin else None
    if classes is None:
        return episodes
    rebuilt = _rebuild(episodes, classes=classes[:1].expand_as(classes))
    return rebuilt.with_roles(episodes.roles)


def flip_matching_label(episodes: Episodes) -> Episodes:
    """Negate the label of the queried pair, and leave that of its reverse.

    Args:
        episodes: From `run.episodes`.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.flip_matching_label(episodes).token_names().count("+1")
        5
    """
    batch = episodes.origin.batch
    return _flip(episodes, _showing(batch, batch.asked))


def flip_mirrored_label(episodes: Episodes) -> Episodes:
    """Negate the label of the reverse of the queried pair.

    Args:
        episodes: From `run.episodes`.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.flip_mirrored_label(episodes).token_names().count("+1")
        7
    """
    batch = episodes.origin.batch
    return _flip(episodes, _showing(batch, batch.asked.flip(-1)))


def flip_links(episodes: Episodes, *links: str) -> Episodes:
    """Negate the labels of some relations, in both orders.

    Args:
        episodes: From `run.episodes`.
        links: Such as "CD", or a group such as "adjacent". By default, the queried pair.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.flip_links(episodes, "CD", "DE").token_names().count("+1")
        6
    """
    batch, task = episodes.origin.batch, episodes.origin.task
    pairs = [torch.tensor(pair) for pair in task.select(*links)] if links else [batch.asked]
    return _flip(episodes, torch.stack([_showing_link(batch, pair) for pair in pairs]).any(dim=0))


def reverse_query(episodes: Episodes) -> Episodes:
    """Ask DB in place of BD.

    Args:
        episodes: From `run.episodes`.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.reverse_query(run.episodes(1, "BD")).pairs
        ['DB']
    """
    batch = episodes.origin.batch
    return _rebuild(episodes, asked=batch.asked.flip(-1), targets=-batch.targets)


def replace_item(episodes: Episodes, item: str | None = None) -> Episodes:
    """Put a stranger in place of an item wherever the context shows it, but not in the query.

    Args:
        episodes: From `run.episodes`.
        item: A letter. By default, the query's first item.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> "B*" in circuits.replace_item(episodes, "C").token_names()
        True
    """
    batch, task = episodes.origin.batch, episodes.origin.task
    letters = [task.name([number]) for number in range(task.n_items)]
    if item is not None:
        require_choice("item", item, letters)
    where = batch.shown == (batch.asked[..., :1] if item is None else letters.index(item))
    if not where.flatten(1).any(dim=1).all():
        raise InputError("The context does not show that item. Draw with source='context'.")
    return _rebuild(episodes, shown=_with_spare(batch, batch.shown, where))


def break_link(episodes: Episodes, link: str) -> Episodes:
    """Cut the chain: with "CD", C is shown to beat a stranger, and nothing leads down to D.

    Args:
        episodes: From `run.episodes`.
        link: A relation that the context shows.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> "C*" in circuits.break_link(episodes, "CD").token_names()
        True
    """
    batch, task = episodes.origin.batch, episodes.origin.task
    winner_first = {task.name(order): pair for pair in task.shown for order in (pair, pair[::-1])}
    require_choice("link", link, winner_first)
    examples = _showing_link(batch, torch.tensor(winner_first[link]))
    where = examples[..., None] & (batch.shown == winner_first[link][1])
    return _rebuild(episodes, shown=_with_spare(batch, batch.shown, where))
