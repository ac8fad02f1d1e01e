"""What each head of the last layer adds to each pair's margin, on the episodes of `evaluate`.

After that layer's attention every token goes its own way. So one pass that keeps what reached the
answering tokens there is enough to tell the outputs with any of its heads switched off.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import stdtrit
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.behaviour import Evaluation, evaluate
from ticircuits.circuits import Head
from ticircuits.errors import InputError
from ticircuits.language import LanguageModel
from ticircuits.model import has_hooks
from ticircuits.model.hook_points import Declared
from ticircuits.run import Run
from ticircuits.tasks import Answers, PairBatch

Stream = Float[Tensor, "answer d_model"]
Heads = Float[Tensor, "answer head d_head"]
# The first state is the intact model, and each of the others has one head off.
States = Float[np.ndarray, "context pair state"]


def _adds_up(model: HookedTransformer) -> bool:
    """Nothing but a linear readout comes after the last heads."""
    return model.cfg.attn_only and model.cfg.normalization_type is None


def _at_last_layer(
    learner: Run | LanguageModel, answer: Callable[[PairBatch], Tensor], batch: PairBatch
) -> tuple[Stream, Heads]:
    """The stream that enters the last layer, and its heads' z, at each answer of the batch."""
    n_contexts, n_queries = batch.targets.shape
    block = learner.model.blocks[-1]
    points = block.hook_resid_pre, block.attn.hook_z
    seen: dict[Any, list[Tensor]] = {point: [] for point in points}

    def keep(point: Any, _: Any, values: Tensor) -> None:
        # A sequence ends with one query, or in a run's fast pass with all of its context's.
        rows = n_queries if isinstance(learner, Run) and len(values) == n_contexts else 1
        seen[point].append(values[:, -rows:].flatten(0, 1))

    with ExitStack() as handles:
        for point in points:
            handles.enter_context(point.register_forward_hook(Declared(keep)))
        answer(batch)
    # A language model may first run a context alone.
    stream, z = (torch.cat(seen[point])[-n_contexts * n_queries :] for point in points)
    return stream, z


def _through_the_rest(model: HookedTransformer, stream: Stream, z: Heads) -> Stream:
    block = model.blocks[-1]
    with block.attn.hook_z.register_forward_hook(lambda *_: z[:, None]):
        final = block(stream[:, None])
    return (model.ln_final(final) if model.cfg.normalization_type else final)[:, 0]


def _outputs(
    model: HookedTransformer, stream: Stream, z: Heads, answers: Answers
) -> Float[Tensor, "answer state"]:
    readout, bias = answers.readout(model.W_U), answers.readout(model.b_U[None])
    if _adds_up(model):
        attn = model.blocks[-1].attn
        heads = (z * (readout @ attn.W_O.flatten(0, 1).T).view_as(z)).sum(dim=2)
        intact = ((stream + attn.b_O) * readout).sum(dim=1, keepdim=True) + heads.sum(1, True)
        return torch.cat([intact, intact - heads], dim=1) + bias
    is_on = 1 - torch.eye(z.shape[1] + 1).to(z)[:, 1:, None]
    finals = (_through_the_rest(model, stream, z * state) for state in is_on)
    return torch.stack([(final * readout).sum(dim=1) for final in finals], dim=1) + bias


@torch.no_grad()
def _states(learner: Run | LanguageModel, n_contexts: int) -> States:
    model = learner.model
    by_queries: dict[str, list[Tensor]] = {}
    answerers: list[tuple[Callable[[PairBatch], Tensor], int]] = []  # made at the first batch

    def predictor(batch: PairBatch) -> Tensor:
        if not answerers:
            answerers.append(learner.answerer(batch))
        answer, size = answerers[0]
        for at in range(0, len(batch), size):
            part = batch[at : at + size]
            answers = _answers(learner, part.to(model.W_U.device))
            outputs = _outputs(model, *_at_last_layer(learner, answer, part), answers)
            found = by_queries.setdefault(str(part.asked[0].tolist()), [])
            found.append(outputs.unflatten(0, part.targets.shape).cpu())
        return batch.targets

    evaluate(learner, n_contexts, source=learner.source, predictor=predictor)
    return torch.cat([torch.cat(parts) for parts in by_queries.values()], dim=1).double().numpy()


def _answers(learner: Run | LanguageModel, batch: PairBatch) -> Answers:
    """With one row for each query of each context."""
    classes = batch.answers.classes
    if isinstance(learner, LanguageModel):
        words = torch.tensor(learner.layout.skeleton(batch.shown.shape[1]).answer_ids)
        classes = words.to(batch.targets.device).expand(*batch.targets.shape, 2)
    return Answers(batch.targets.flatten(), None if classes is None else classes.flatten(0, 1))


def switches(learner: Run | LanguageModel, evaluation: Evaluation, limit: float) -> dict[str, Any]:
    """For each pair, the mean margin and each head's change to it, and how those vary together."""
    model, task, n_contexts = learner.model, evaluation.task, len(evaluation.outputs)
    if has_hooks(model.blocks[-1]) or has_hooks(model.unembed):
        raise InputError("Its last layer has hooks of its own.")
    states = _states(learner, n_contexts)
    if isinstance(learner, LanguageModel) and learner.layout.removes_bias:
        states = (states - states[:, [task.pairs.index(pair[::-1]) for pair in task.pairs]]) / 2
    intact = states[..., :1]
    if not np.allclose(intact[..., 0].clip(-limit, limit), evaluation.outputs, 1e-2, 1e-2):
        raise InputError("Its outputs do not follow from its last layer and its unembedding alone.")
    shrunk = 1 / np.maximum(1, np.abs(intact) / limit)
    parts = np.concatenate([intact, states[..., 1:] - intact], axis=2) * shrunk
    margins = parts * evaluation.answers[:, None]
    # With this factor, a variance is the square of half a 95% interval.
    factor = stdtrit(n_contexts - 1, 0.975) ** 2 / n_contexts if n_contexts > 1 else 0
    names, pairs = np.array([task.name(sorted(pair)) for pair in task.pairs]), []
    for name, group in evaluation.by_pair(ordered=False).dropna(subset="margin").group.items():
        pooled = margins[:, names == name].mean(axis=1)
        centred = pooled - pooled.mean(axis=0)
        spread = factor * centred.T @ centred / max(1, n_contexts - 1)
        means = pooled.mean(axis=0).round(4).tolist()
        pairs.append(
            {"name": name, "group": group, "means": means, "spread": spread.round(8).tolist()}
        )
    return {
        "contexts": n_contexts,
        "heads": [str(Head(model.cfg.n_layers - 1, head)) for head in range(model.cfg.n_heads)],
        "add_up": _adds_up(model),
        "pairs": pairs,
    }
