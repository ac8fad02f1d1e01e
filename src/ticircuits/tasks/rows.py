"""What the rows of the running forward pass are, for hooks, which see only activations."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from ticircuits.config import Layout
from ticircuits.errors import InputError
from ticircuits.tasks.batch import AnyBatch, PairBatch
from ticircuits.tasks.episodes import Episodes
from ticircuits.tasks.roles import recall_roles


@dataclass(frozen=True)
class Rows:
    """Activations are (batch, row, ...). A row is a token, or one of a context's many queries."""

    numbers: Int[Tensor, " batch"]  # of the episodes
    positions: Int[Tensor, " row"]  # of each row, within its own sequence
    roles: Callable[[], Mapping[str, Tensor]] = dict

    @property
    def n_tokens(self) -> int:
        return int(self.positions[-1]) + 1

    def role(self, name: str) -> Bool[Tensor, "#batch row"]:
        roles = {"query": (self.positions == self.n_tokens - 1)[None], **self.roles()}
        if name not in roles:
            raise InputError(
                f"The tokens that the model is now reading have no role '{name}'. They have: "
                f"{', '.join(roles)}."
            )
        return roles[name]


# Made only when a hook asks, so that a pass without hooks does no work for it.
_ROWS: ContextVar[Callable[[], Rows] | None] = ContextVar("rows", default=None)


@contextmanager
def _telling(rows: Callable[[], Rows]) -> Iterator[None]:
    token = _ROWS.set(rows)
    try:
        yield
    finally:
        _ROWS.reset(token)


def describing(episodes: Episodes) -> AbstractContextManager[None]:
    n_tokens = episodes.tokens.shape[1]
    return _telling(lambda: Rows(episodes.numbers, torch.arange(n_tokens), lambda: episodes.roles))


def _batch_roles(batch: AnyBatch, layout: Layout) -> Mapping[str, Tensor]:
    if not isinstance(batch, PairBatch):
        return {}
    shown = batch.shown.repeat_interleave(batch.targets.shape[1], dim=0)
    named = recall_roles(shown, batch.asked.reshape(-1, 1, 2), layout)
    other = ~torch.stack(list(named.values())).any(dim=0)
    other[:, -1] = False
    return {**named, "other": other}


def describing_batch(batch: AnyBatch, layout: Layout, shared: bool) -> AbstractContextManager[None]:
    """All the queries of one context count as one episode, in one sequence or in many."""

    def rows() -> Rows:
        n_queries, n_context = batch.targets.shape[1], layout.n_tokens(batch.labels.shape[1]) - 1
        numbers = torch.arange(len(batch)) if batch.numbers is None else batch.numbers
        if shared:
            return Rows(numbers, torch.arange(n_context + n_queries).clamp(max=n_context))
        roles = partial(_batch_roles, batch, layout)
        return Rows(numbers.repeat_interleave(n_queries), torch.arange(n_context + 1), roles)

    return _telling(rows)


def current_rows(activation: Tensor) -> Rows:
    """In a call that the user makes on the model itself, episodes count from 0."""
    make, (n_batch, n_rows) = _ROWS.get(), activation.shape[:2]
    rows = make() if make else None
    if rows is None or len(rows.numbers) != n_batch:
        return Rows(torch.arange(n_batch), torch.arange(n_rows))
    return replace(rows, positions=rows.positions[-n_rows:])  # a last layer may run queries alone
