"""Ablation: replace the outputs of some heads or MLPs, and see what is lost."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ContextDecorator, ExitStack

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.intervening.baselines import Baseline
from ticircuits.circuits.metrics import (
    Metric,
    accuracy,
    margin,
    metric_name,
    score,
)
from ticircuits.circuits.nodes import Head, Node, NodeLike, head_numbers
from ticircuits.circuits.subject import Anatomy, Model, Subject, subject_for
from ticircuits.circuits.subject.cache import Cache, Outputs
from ticircuits.circuits.subject.editing import editing, watching_calls
from ticircuits.errors import InputError
from ticircuits.intervals import mean_interval, share_interval
from ticircuits.runtime import counting
from ticircuits.tasks import Episodes, correctness

_LEAST_LEAD = 0.1


class _Ablation(ContextDecorator):
    """It can be entered any number of times."""

    def __init__(self, baseline: Baseline, nodes: list[Node], role: str | None) -> None:
        self._baseline, self._nodes, self._role = baseline, nodes, role
        self._undo: list[ExitStack] = []

    def __enter__(self) -> None:
        anatomy = self._baseline.anatomy
        with ExitStack() as undo:
            call = undo.enter_context(watching_calls(anatomy.model))
            undo.enter_context(
                editing(anatomy, self._baseline.edits(self._nodes, self._role, call))
            )
            self._undo.append(undo.pop_all())

    def __exit__(self, *_: object) -> None:
        self._undo.pop().close()


@checked
def ablate(
    model: Model,
    heads: Iterable[NodeLike],
    method: str = "zero",
    reference: Episodes | None = None,
    seed: int = 0,
    *,
    role: str | None = None,
) -> AbstractContextManager[None]:
    """Inside this `with` block, some heads or MLPs are ablated, for every use of the model.

    A mean is taken at each position, counted from an episode's first real token. Where only the
    longest prompt is left, the last mean of two or more serves.

    A donor is another episode among up to 1,024 of `reference`. It is as long as the episode if any
    is, and otherwise longer; failing that it is the longest, and its last token serves for the
    rest. It is chosen by the episode's content, and a counterfactual gets that of its original.

    Args:
        model: Any HookedTransformer.
        heads: A list of (layer, head) and `MLP(layer)`.
        method: What they write instead. "zero" is the paper's method, but takes the model off its
            distribution. "mean" is their mean at each position over `reference`, and "resample"
            their output on one of those episodes.
        reference: Episodes, for "mean" and "resample". Those of our tasks are balanced.
        seed: Draws the donors of "resample".
        role: Ablate only at the tokens of this role, such as "query".

    Returns:
        A context manager.

    Examples:
        >>> with circuits.ablate(model, [(0, head) for head in range(8)]):
        ...     circuits.measure(model, episodes) < 0.7
        True
    """
    anatomy = Anatomy(model)
    nodes = anatomy.graph.check(heads)
    if method == "zero" and reference is not None:
        raise InputError("Zero ablation uses no reference. Add method='mean' or 'resample'.")
    if method != "resample" and seed:
        raise InputError("Only method='resample' uses a seed.")
    return _Ablation(Baseline(anatomy, method, reference, nodes, seed), nodes, role)


@checked
def keep_only(
    model: Model,
    heads: Iterable[NodeLike],
    method: str = "zero",
    reference: Episodes | None = None,
    seed: int = 0,
    *,
    role: str | None = None,
) -> AbstractContextManager[None]:
    """Inside this `with` block, all heads but these are ablated. MLPs stay as they are.

    Args:
        model: Any HookedTransformer.
        heads: A list of (layer, head) to keep.
        method: What the other heads write instead: "zero", "mean" or "resample", as in `ablate`.
        reference: Episodes, for "mean" and "resample". Those of our tasks are balanced.
        seed: Draws the donors of "resample".
        role: Ablate only at the tokens of this role, such as "query".

    Returns:
        A context manager.

    Examples:
        >>> with circuits.keep_only(model, []):
        ...     circuits.measure(model, episodes) < 0.7
        True
    """
    graph = Anatomy(model).graph
    kept = graph.check_heads(heads)
    others = [head for head in graph.heads if head not in kept]
    return ablate(model, others, method, reference, seed, role=role)


def outputs_without(
    subject: Subject, cache: Cache, baseline: Baseline, sets: Sequence[Sequence[Node]]
) -> Iterable[Outputs]:
    """For each set of nodes, the outputs with that set ablated."""
    nodes = [node for each in sets for node in each]
    if len(subject.anatomy.by_site(nodes)) == 1 and isinstance(nodes[0], Head):
        heads = [head_numbers(each) for each in sets]
        return subject.each_head_set(cache, baseline.patches(nodes, cache)[0], heads)
    return (subject.outputs_with(cache, *baseline.patches(each, cache)) for each in sets)


@torch.no_grad()
def scores_without(
    model: Model,
    episodes: Episodes,
    method: str,
    metric: Metric,
    batches: Sequence[Sequence[Sequence[Node]]],
) -> Float[Tensor, "set batch"]:
    """The metric with nothing ablated, and then with each set. A batch of sets in one layer is
    quicker than a mixed one."""
    nodes = [node for sets in batches for each in sets for node in each]
    subject = subject_for(model, episodes)
    baseline, columns = Baseline(subject.anatomy, method, episodes, nodes), []
    with counting("Ablating", sum(map(len, batches)) * len(episodes)) as advance:
        for chunk in subject.chunks(episodes):
            cache = subject.prepare(chunk)
            rows = [score(metric, cache.outputs, chunk)]
            for sets in batches:
                for outputs in outputs_without(subject, cache, baseline, sets):
                    rows.append(score(metric, outputs, chunk))
                    advance(len(chunk))
            columns.append(torch.stack(rows).cpu())
    return torch.cat(columns, dim=1).double()


def _table(scores: Float[Tensor, "set batch"], index: pd.Index, metric: Metric) -> pd.DataFrame:
    interval: Callable = share_interval if metric is accuracy else mean_interval
    name, intact = metric_name(metric), scores[0].mean().item()
    rows = [interval(values) for values in scores[1:].numpy()]
    table = pd.DataFrame(rows, index, [name, f"{name}_low", f"{name}_high"])
    table.insert(1, "change", table[name] - intact)
    table.attrs = {"intact": intact, "metric": name}
    return table


@checked
def ablate_each(
    model: Model, episodes: Episodes, method: str = "zero", metric: Metric = accuracy
) -> pd.DataFrame:
    """Ablate each head, and each MLP, alone (Figure 4C). One that has a stand-in looks idle.

    Args:
        model: Any HookedTransformer.
        episodes: To score, and to take means or donors from.
        method: What an ablated part writes: "zero", "mean" or "resample", as for `ablate`.
        metric: `accuracy`, as in the paper, or `margin`, `output` or your own.

    Returns:
        By layer and head: the metric, its `change` from the intact model, and its 95% interval.

    Examples:
        >>> list(circuits.ablate_each(model, episodes))
        ['accuracy', 'change', 'accuracy_low', 'accuracy_high']
    """
    anatomy = Anatomy(model)
    groups = anatomy.by_site(anatomy.graph.parts).values()
    batches = [[[node] for node in group] for group in groups]
    scores = scores_without(model, episodes, method, metric, batches)
    return _table(scores, anatomy.graph.index(anatomy.graph.parts), metric)


@checked
def ablate_each_index(
    model: Model, episodes: Episodes, method: str = "zero", metric: Metric = accuracy
) -> pd.DataFrame:
    """Ablate the heads of one index in every layer at once, as the code of the paper does.

    Args:
        model: Any HookedTransformer.
        episodes: To score, and to take means or donors from.
        method: What an ablated part writes: "zero", "mean" or "resample", as for `ablate`.
        metric: `accuracy`, as in the paper, or `margin`, `output` or your own.

    Returns:
        The columns of `ablate_each`, by head index.

    Examples:
        >>> len(circuits.ablate_each_index(model, episodes))
        8
    """
    graph = Anatomy(model).graph
    indices = pd.RangeIndex(graph.n_heads, name="head")
    sets = [[head for head in graph.heads if head.head == index] for index in indices]
    return _table(scores_without(model, episodes, method, metric, [sets]), indices, metric)


@checked
def keep_each(
    model: Model,
    episodes: Episodes,
    beside: Iterable[NodeLike],
    method: str = "zero",
    metric: Metric = accuracy,
) -> pd.DataFrame:
    """Ablate all heads but those `beside` and one more, for each head in turn (Figure 4D).

    Args:
        model: Any HookedTransformer.
        episodes: To score, and to take means or donors from.
        beside: The heads that always stay, such as those of `essential_set`.
        method: What an ablated part writes: "zero", "mean" or "resample", as for `ablate`.
        metric: `accuracy`, as in the paper, or `margin`, `output` or your own.

    Returns:
        The columns of `ablate_each`, by the (layer, head) that was kept.

    Examples:
        >>> len(circuits.keep_each(model, episodes, beside=[(0, 1), (0, 2)]))
        14
    """
    graph = Anatomy(model).graph
    kept = graph.check_heads(beside)
    others = [head for head in graph.heads if head not in kept]
    sets = [[head for head in others if head != spared] for spared in others]
    scores = scores_without(model, episodes, method, metric, [sets])
    return _table(scores, graph.index(others), metric)


@checked
def essential_heads(ablations: pd.DataFrame) -> list[tuple[int, int]]:
    """The heads whose loss alone costs half of the model's lead over chance.

    Args:
        ablations: From `ablate_each`, with the metric accuracy.

    Returns:
        A list of (layer, head). It is empty if the lead is under 0.1.

    Examples:
        >>> circuits.essential_heads(circuits.ablate_each(model, episodes))
        []
    """
    if not {"accuracy", "change"} <= set(ablations):
        raise InputError("essential_heads needs a table from ablate_each with the metric accuracy.")
    if {"layer", "head"} <= set(ablations):
        ablations = ablations.set_index(["layer", "head"])
    lead = ablations.accuracy - ablations.change - 0.5
    essential = ablations.index[(lead > _LEAST_LEAD) & (ablations.change <= -lead / 2)]
    return [(int(layer), int(head)) for layer, head in essential if head != "mlp"]


@checked
def essential_set(model: Model, episodes: Episodes, layer: int = 0) -> list[Head]:
    """Heads of a layer that are essential together, though each may have a stand-in.

    The head whose zeroing hurts the margin most is added until half of accuracy's lead over
    chance is gone.

    Args:
        model: Any HookedTransformer.
        episodes: To score.
        layer: Whose heads to try.

    Returns:
        A sorted list of (layer, head): the whole layer, if even that does not cost so much. It is
        empty if the model's lead is under 0.1, since nothing is essential to a model at chance.

    Examples:
        >>> {layer for layer, _ in circuits.essential_set(model, episodes)}
        {0}
    """
    graph = Anatomy(model).graph
    left, removed = graph.heads_of(graph.layer(layer)), list[Head]()
    while left:
        sets = [[*removed, head] for head in left]
        margins = scores_without(model, episodes, "zero", margin, [sets])
        worst, right = int(margins[1:].mean(dim=1).argmin()), correctness(margins).mean(dim=1)
        if right[0] - 0.5 <= _LEAST_LEAD:
            return []
        removed.append(left.pop(worst))
        if right[1 + worst] <= (right[0] + 0.5) / 2:
            break
    return sorted(removed)
