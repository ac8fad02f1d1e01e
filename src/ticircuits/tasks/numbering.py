"""Which episodes a forward pass is about, for hooks, which see only activations."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from jaxtyping import Int
from torch import Tensor

_NUMBERS: ContextVar[Tensor | None] = ContextVar("episode numbers", default=None)


@contextmanager
def numbering(numbers: Int[Tensor, " batch"]) -> Iterator[None]:
    token = _NUMBERS.set(numbers)
    try:
        yield
    finally:
        _NUMBERS.reset(token)


def current_numbers(n_rows: int) -> Int[Tensor, " batch"]:
    """In a call that the user makes on the model itself, the rows count from 0."""
    numbers = _NUMBERS.get()
    return numbers.cpu() if numbers is not None and len(numbers) == n_rows else torch.arange(n_rows)
