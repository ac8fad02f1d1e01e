"""Copies of episodes that differ in one thing, aligned with them token by token.

Patching scores both members of a pair against the clean episodes' targets. A copy's own target
is negated by `reverse_query`, and otherwise kept. So are its roles.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.config import Pair
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks.batch import PairBatch
from ticircuits.tasks.task_episodes import TaskEpisodes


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


def _flip(episodes: TaskEpisodes, examples: Bool[Tensor, "batch example"]) -> TaskEpisodes:
    labels = episodes.origin.batch.labels
    return episodes.changed(labels=torch.where(examples, -labels, labels))


def unused_items(
    used: Float[Tensor, "batch item width"],
    pool: Float[Tensor, "pool width"],
    starts: Int[Tensor, " batch"],
) -> Float[Tensor, "batch 1 width"]:
    """For each episode, the pool's next item that it does not have, or a used one if none is."""
    tried = pool[(starts[:, None] % len(pool) + torch.arange(used.shape[1] + 1)) % len(pool)]
    is_used = torch.stack([(tried == item[:, None]).all(dim=2) for item in used.unbind(1)]).any(0)
    return tried.take_along_dim(is_used.int().argmin(dim=1)[:, None, None], dim=1)


def _with_stranger(episodes: TaskEpisodes, where: Bool[Tensor, "batch example 2"]) -> TaskEpisodes:
    """The spare item goes there, and a new spare is drawn."""
    vectors, shown = episodes.origin.batch.vectors, episodes.origin.batch.shown
    if (vectors[:, -1:] == vectors[:, :-1]).all(dim=2).any():
        raise InputError("These episodes have no item to spare for a stranger. Give one more.")
    spare = unused_items(vectors, episodes.origin.pool, episodes.numbers.cpu())
    return episodes.changed(
        shown=shown.masked_fill(where, vectors.shape[1] - 1),
        vectors=torch.cat([vectors, spare], dim=1),
    )


def with_queries(episode: TaskEpisodes, pairs: Sequence[Pair]) -> TaskEpisodes:
    """Each of the pairs, after the context of one episode."""
    targets = torch.tensor([episode.origin.task.answer(pair) for pair in pairs]).float()[:, None]
    sign = -1 if episode.origin.source == "conflict" else 1
    copies = episode[torch.zeros(len(pairs), dtype=torch.long)]
    return copies.changed(asked=torch.tensor(pairs)[:, None], targets=sign * targets)


@checked
def flip_matching_label(episodes: TaskEpisodes) -> TaskEpisodes:
    """Negate the label of the queried pair, and leave that of its reverse.

    Args:
        episodes: From `run.episodes`, and not changed by `replace`.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.flip_matching_label(episodes).token_names().count("+1")
        5
    """
    batch = episodes.origin.batch
    return _flip(episodes, _showing(batch, batch.asked))


@checked
def flip_mirrored_label(episodes: TaskEpisodes) -> TaskEpisodes:
    """Negate the label of the reverse of the queried pair.

    Args:
        episodes: From `run.episodes`, and not changed by `replace`.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.flip_mirrored_label(episodes).token_names().count("+1")
        7
    """
    batch = episodes.origin.batch
    return _flip(episodes, _showing(batch, batch.asked.flip(-1)))


@checked
def flip_links(episodes: TaskEpisodes, *links: str) -> TaskEpisodes:
    """Negate the labels of some relations, in both orders.

    Args:
        episodes: From `run.episodes`, and not changed by `replace`.
        links: Such as "CD", or a group such as "adjacent". By default, the queried pair.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.flip_links(episodes, "CD", "DE").token_names().count("+1")
        6
    """
    batch, task = episodes.origin.batch, episodes.origin.task
    pairs = [torch.tensor(pair) for pair in task.select(links)] if links else [batch.asked]
    return _flip(episodes, torch.stack([_showing_link(batch, pair) for pair in pairs]).any(dim=0))


@checked
def reverse_query(episodes: TaskEpisodes) -> TaskEpisodes:
    """Ask DB in place of BD.

    Args:
        episodes: From `run.episodes`, and not changed by `replace`.

    Returns:
        Episodes that line up with those, token by token.

    Examples:
        >>> circuits.reverse_query(run.episodes(1, "BD")).pairs
        ['DB']
    """
    return episodes.reversed()


@checked
def replace_item(episodes: TaskEpisodes, item: str | None = None) -> TaskEpisodes:
    """Put a new stranger in place of an item wherever the context shows it, but not the query.

    Args:
        episodes: From `run.episodes`, and not changed by `replace`.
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
    return _with_stranger(episodes, where)


@checked
def break_link(episodes: TaskEpisodes, link: str) -> TaskEpisodes:
    """Cut the chain: with "CD", C is shown to beat a stranger, and nothing leads down to D.

    Args:
        episodes: From `run.episodes`, and not changed by `replace`.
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
    return _with_stranger(episodes, where)
