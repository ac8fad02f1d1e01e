"""What the rows of the running forward pass are, for hooks, which see only activations."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.config import Layout
from ticircuits.errors import InputError
from ticircuits.tasks.batch import AnyBatch, PairBatch
from ticircuits.tasks.episodes import Episodes
from ticircuits.tasks.fingerprints import fingerprints
from ticircuits.tasks.positions import at_position
from ticircuits.tasks.roles import Roles, part_roles, recall_roles


@dataclass(frozen=True)
class Rows:
    """Activations are (batch, row, ...). A row is a token, or one of a context's many queries."""

    numbers: Int[Tensor, " batch"]  # of the episodes
    positions: Int[Tensor, " row"]  # of each row, within its own sequence
    real_tokens: Bool[Tensor, "#batch pos"]  # of the whole sequences
    role: Callable[[str], Bool[Tensor, "#batch pos"]]

    @property
    def places(self) -> Int[Tensor, "#batch row"]:
        """Each row's position, not counting padding."""
        return (self.real_tokens.cumsum(dim=1) - 1).clamp(min=0)[:, self.positions]


# Made only when a hook asks, so that a pass without hooks does no work for it.
_ROWS: ContextVar[Callable[[], Rows] | None] = ContextVar("rows", default=None)


@contextmanager
def _telling(rows: Callable[[], Rows]) -> Iterator[None]:
    token = _ROWS.set(rows)
    try:
        yield
    finally:
        _ROWS.reset(token)


def rows_of(episodes: Episodes) -> Rows:
    positions = torch.arange(episodes.tokens.shape[1])
    return Rows(episodes.numbers.cpu(), positions, episodes.real_tokens.cpu(), episodes.role)


def describing(episodes: Episodes) -> AbstractContextManager[None]:
    return _telling(cache(lambda: rows_of(episodes)))


def _bare_rows(
    numbers: Tensor, positions: Tensor, real: Tensor, roles: Callable[[], Roles] = dict
) -> Rows:
    """Of sequences that come without `Episodes`. The query is the last real token."""

    def role(name: str) -> Bool[Tensor, "#batch pos"]:
        known = {"query": at_position(real, -1), **roles()}
        if name not in known:
            raise InputError(
                f"The tokens that the model is now reading have no role '{name}'. They have: "
                f"{', '.join(known)}."
            )
        return known[name]

    return Rows(numbers.cpu(), positions, real, role)


def _batch_roles(batch: AnyBatch, layout: Layout) -> Roles:
    if not isinstance(batch, PairBatch):
        return {}
    shown = batch.shown.repeat_interleave(batch.targets.shape[1], dim=0).cpu()
    asked = batch.asked.reshape(-1, 1, 2).cpu()
    named = recall_roles(shown, asked, layout)
    other = ~torch.stack(list(named.values())).any(dim=0)
    other[:, -1] = False
    return {**named, "other": other, **part_roles(shown, asked, layout)}


def describing_batch(batch: AnyBatch, layout: Layout, shared: bool) -> AbstractContextManager[None]:
    """All the queries of one context count as one episode, in one sequence or in many."""

    def rows() -> Rows:
        n_queries, n_tokens = batch.targets.shape[1], layout.n_tokens(batch.labels.shape[1])
        numbers = torch.arange(len(batch)) if batch.numbers is None else batch.numbers
        real = torch.ones(1, n_tokens, dtype=torch.bool)
        if shared:
            positions = torch.arange(n_tokens - 1 + n_queries).clamp(max=n_tokens - 1)
            return _bare_rows(numbers, positions, real)
        numbers, roles = numbers.repeat_interleave(n_queries), partial(_batch_roles, batch, layout)
        return _bare_rows(numbers, torch.arange(n_tokens), real, roles)

    return _telling(cache(rows))


def rows_of_call(tokens: Tensor, mask: Tensor | None) -> Rows:
    """Of a call that the user makes on the model itself. With stored keys, the mask is longer."""
    real = torch.ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask.cpu().bool()
    numbers = fingerprints(tokens.cpu(), real[:, -tokens.shape[1] :])
    return _bare_rows(numbers, torch.arange(real.shape[1]), real)


def current_rows(activation: Tensor, call: Callable[[], Rows] | None = None) -> Rows:
    """Of our own pass if one is running, and otherwise of the user's `call`."""
    make = _ROWS.get() or call
    rows = make() if make else rows_of_call(activation.new_zeros(activation.shape[:2]).long(), None)
    # A pass may run the last rows alone.
    return replace(rows, positions=rows.positions[-activation.shape[1] :])
