"""Shapley values: a fair share of credit for heads that can stand in for each other."""

import math

import numpy as np
import pandas as pd

from ticircuits.boundary import checked
from ticircuits.circuits.intervening.ablation import scores_without
from ticircuits.circuits.metrics import Metric, accuracy, metric_name
from ticircuits.circuits.subject import Anatomy, Model
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes

MAX_SHAPLEY_HEADS = 12


@checked
def shapley_values(
    model: Model,
    episodes: Episodes,
    layer: int = -1,
    method: str = "zero",
    metric: Metric = accuracy,
) -> pd.DataFrame:
    """Each head's mean gain over every order of restoring one layer's heads, exactly.

    Two heads that do the same job both look idle when ablated alone; here they share the credit.

    Args:
        model: Any HookedTransformer.
        episodes: To score, and to take means or donors from.
        layer: Of at most 12 heads, since every subset is tried.
        method: What an ablated part writes: "zero", "mean" or "resample", as for `ablate`.
        metric: `accuracy`, as in the paper, or `margin`, `output` or your own.

    Returns:
        By (layer, head), `shapley`. It sums to the intact metric minus that without the layer.

    Examples:
        >>> circuits.shapley_values(model, episodes).shapley.sum().item() > 0.3
        True
    """
    graph = Anatomy(model).graph
    heads = graph.heads_of(graph.layer(layer))
    if len(heads) > MAX_SHAPLEY_HEADS:
        raise InputError(f"Shapley values are limited to {MAX_SHAPLEY_HEADS} heads in a layer.")
    subsets = np.arange(2 ** len(heads))  # a bit for each head that is present
    absent = [[head for head in heads if not subset >> head.head & 1] for subset in subsets]
    worth = scores_without(model, episodes, method, metric, [absent])[1:].mean(dim=1).numpy()
    values = []
    for _, head in heads:
        without = subsets[subsets >> head & 1 == 0]
        ways = [len(heads) * math.comb(len(heads) - 1, int(s).bit_count()) for s in without]
        values.append(((worth[without | 1 << head] - worth[without]) / ways).sum())
    table = pd.DataFrame({"shapley": values}, graph.index(heads))
    table.attrs = {"intact": worth[-1], "empty": worth[0], "metric": metric_name(metric)}
    return table
