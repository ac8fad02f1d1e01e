"""What is measured at each recorded step of training."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
import torch

from ticircuits.behaviour import evaluate
from ticircuits.circuits import head_scores
from ticircuits.errors import InputError, RunFolderError
from ticircuits.folder import History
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

    def __call__(self, step: int, loss: float | None, accuracy: float | None) -> None:
        evaluation, history = evaluate(self._run, _CONTEXTS), self._history
        task, margins = evaluation.task, evaluation.margins
        pairs = pd.DataFrame(
            {"accuracy": correctness(margins).mean(axis=0), "margin": margins.mean(axis=0)},
            pd.Index([task.name(sorted(pair)) for pair in task.pairs], name="pair"),
        )
        groups = pairs.accuracy.groupby(evaluation.groups, sort=False).mean().dropna().to_dict()
        row = {"step": step, "loss": loss, "train_accuracy": accuracy, **groups}
        own = _own_numbers(self._run, self._record)
        if taken := row.keys() & own.keys():
            raise InputError(f"The history already has '{min(taken)}'. Give yours another name.")
        history.curves.append(row | own)
        tables = (
            head_scores(self._run.model, self._episodes),
            pairs.groupby("pair", sort=False).mean(),
        )
        for rows, table in zip((history.heads, history.pairs), tables, strict=True):
            rows += [{"step": step, **each} for each in History.rows(table, digits=4)]
