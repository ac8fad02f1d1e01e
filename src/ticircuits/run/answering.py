"""How `evaluate` gets a model's answers."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from ticircuits.model import Transformer, choose_forward, fast_forward, predict
from ticircuits.tasks import PairBatch

_ROWS_A_PASS = 4096


def answerer(model: Transformer, sample: PairBatch) -> tuple[Callable[[PairBatch], Tensor], int]:
    """For batches like the sample, and how many contexts to give it at a time."""
    forward, n_queries = choose_forward(model, sample), sample.targets.shape[1]
    n_tokens = model.layout.n_tokens(sample.labels.shape[1])
    rows = n_tokens + n_queries if forward is fast_forward else n_tokens * n_queries
    return partial(predict, model, forward=forward), max(1, _ROWS_A_PASS // rows)
