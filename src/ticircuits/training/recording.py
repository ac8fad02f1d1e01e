"""What is measured at each recorded step of training."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from ticircuits.behaviour import evaluate
from ticircuits.circuits import head_scores
from ticircuits.errors import InputError, RunFolderError
from ticircuits.folder import History
from ticircuits.model.predict import Forward, predict
from ticircuits.run import Run, named_numbers
from ticircuits.tasks import Episodes, correctness

Record = Callable[[Run], Any]
_CONTEXTS, _HEAD_EPISODES = 24, 24


def score_episodes(run: Run, count: int) -> Episodes:
    """Every regime's heads are scored on the same task: recalling a pair from the context."""
    task = {**vars(run.experience.filler), "hold_out_query": False}  # at a trained length
    return run.episodes(count, "adjacent", source="context", **task)


def _own_numbers(run: Run, record: Record | None) -> dict[str, float | None]:
    with torch.no_grad():
        numbers = named_numbers(record(run)) if record else {}
    return {name: value if math.isfinite(value) else None for name, value in numbers.items()}


def require_recorded(run: Run, record: Record | None, columns: Iterable[str]) -> None:
    if missing := set(_own_numbers(run, record)) - set(columns):
        raise RunFolderError(
            f"{run.folder} was trained without recording '{min(missing)}'. Use over_checkpoints, "
            "or train into another folder."
        )


class Recorder:
    def __init__(self, run: Run, history: History, record: Record | None) -> None:
        self._run, self._history, self._record = run, history, record
        self._episodes = score_episodes(run, _HEAD_EPISODES)
        if history.curves:
            require_recorded(run, record, history.curves[0])

    def __call__(
        self, step: int, loss: float | None, accuracy: float | None, forward: Forward
    ) -> None:
        """`forward` is the pass that training has found to be right for this model."""
        run, history = self._run, self._history
        answer = partial(predict, run.model, forward=forward)
        evaluation = evaluate(run, _CONTEXTS, source=run.source, predictor=answer)
        task, margins = evaluation.task, evaluation.margins
        groups = _means_by(evaluation.groups, correctness(margins))
        row = {"step": step, "loss": loss, "train_accuracy": accuracy, **groups}
        own = _own_numbers(run, self._record)
        if taken := row.keys() & own.keys():
            raise InputError(f"The history already has '{min(taken)}'. Give yours another name.")
        history.curves.append(row | own)

        names = [task.name(sorted(pair)) for pair in task.pairs]
        right, margin = (_means_by(names, each) for each in (correctness(margins), margins))
        history.pairs += [
            {"step": step, "pair": name, "accuracy": right[name], "margin": margin[name]}
            for name in right
        ]
        scores = head_scores(run.model, self._episodes)
        for (layer, head), values in zip(
            scores.index, scores.to_numpy().round(4).tolist(), strict=True
        ):
            named = {k: None if math.isnan(v) else v for k, v in zip(scores, values, strict=True)}
            history.heads.append({"step": step, "layer": int(layer), "head": int(head), **named})


def _means_by(keys: list[str], values: Float[np.ndarray, "context pair"]) -> dict[str, float]:
    """Undetermined pairs have no mean, and are left out."""
    of_pairs, names = values.mean(axis=0), np.array(keys)
    means = {key: float(of_pairs[names == key].mean()) for key in dict.fromkeys(keys)}
    return {key: round(mean, 4) for key, mean in means.items() if not math.isnan(mean)}
