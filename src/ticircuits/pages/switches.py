"""What each head of the last layer adds to each pair's margin, on the episodes of `evaluate`.

After that layer's attention every token goes its own way. So one pass that keeps what reached the
answering tokens there is enough to tell the outputs with any of its heads switched off.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import stdtrit
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.behaviour.evaluation import Evaluation, Predictor
from ticircuits.circuits import Head
from ticircuits.errors import InputError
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


def _by_pair(states: States, evaluation: Evaluation) -> list[dict[str, Any]]:
    """The mean margin and each head's change to it, and how those vary together over contexts."""
    task, n_contexts, intact = evaluation.task, len(states), states[..., :1]
    parts = np.concatenate([intact, states[..., 1:] - intact], axis=2)
    margins = parts * evaluation.answers[:, None] / np.maximum(1, abs(intact) / evaluation.limit)
    # With this factor, a sum of squares is the square of half a 95% interval.
    freedom = max(1, n_contexts - 1)
    factor = stdtrit(freedom, 0.975) ** 2 / (n_contexts * freedom)
    names, pairs = np.array([task.name(sorted(pair)) for pair in task.pairs]), []
    for name, group in evaluation.by_pair(ordered=False).dropna(subset="margin").group.items():
        pooled = margins[:, names == name].mean(axis=1)
        means = pooled.mean(axis=0)
        spread = (factor * (pooled - means).T @ (pooled - means)).round(8).tolist()
        pairs.append(
            {"name": name, "group": group, "means": means.round(4).tolist(), "spread": spread}
        )
    return pairs


class Switchboard:
    """It stands for a learner in one call of `evaluate`, and then gives that call's `switches`."""

    def __init__(self, learner: Run) -> None:
        self._learner, self._model = learner, learner.model
        self.source, self.usual_contexts = learner.source, learner.usual_contexts
        self.world, self.trained = learner.world, learner.trained
        after = self._model.blocks[-1], self._model.unembed, getattr(self._model, "ln_final", None)
        self._is_hooked = any(has_hooks(part) for part in after if part)
        self._states: dict[str, list[Tensor]] = {}  # by the queries that were asked together

    def answerer(self, sample: PairBatch) -> tuple[Predictor, int]:
        answer, size = self._learner.answerer(sample)
        return answer if self._is_hooked else partial(self._watching, answer), size

    def _watching(self, answer: Predictor, batch: PairBatch) -> Tensor:
        n_contexts, n_queries = batch.targets.shape
        block, entered, seen = self._model.blocks[-1], [], []

        def at_answers(values: Tensor) -> Tensor:
            """A sequence ends with one query, or in the fast pass with all of its context's."""
            is_shared = len(values) == n_contexts
            return values[:, -n_queries:].flatten(0, 1) if is_shared else values[:, -1]

        def keep_stream(_: Any, __: Any, stream: Tensor) -> None:
            entered.append(at_answers(stream))

        def keep_heads(_: Any, __: Any, z: Tensor) -> None:
            seen.append((entered[-1], at_answers(z)))

        with (
            block.hook_resid_pre.register_forward_hook(Declared(keep_stream)),
            block.attn.hook_z.register_forward_hook(Declared(keep_heads)),
        ):
            said = answer(batch)
        stream, z = map(torch.cat, zip(*seen, strict=True))
        classes = batch.answers.classes
        flat = None if classes is None else classes.flatten(0, 1).to(z.device)
        outputs = _outputs(self._model, stream, z, Answers(batch.targets.flatten(), flat))
        found = self._states.setdefault(str(batch.asked[0].tolist()), [])
        found.append(outputs.unflatten(0, batch.targets.shape).cpu())
        return said

    def switches(self, evaluation: Evaluation) -> dict[str, Any]:
        if self._is_hooked:
            raise InputError("This model has hooks in its last layer, or after it.")
        cfg = self._model.cfg
        states = torch.cat([*map(torch.cat, self._states.values())], dim=1).double().numpy()
        if not np.allclose(states[..., 0], evaluation.outputs, rtol=1e-2, atol=2e-3):
            raise InputError("Its outputs do not follow from its last layer and unembedding alone.")
        return {
            "contexts": len(states),
            "heads": [str(Head(cfg.n_layers - 1, head)) for head in range(cfg.n_heads)],
            "add_up": _adds_up(self._model),
            "pairs": _by_pair(states, evaluation),
        }
