"""What is measured at each recorded step of training."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pandas as pd
import torch

from ticircuits.behaviour import evaluate
from ticircuits.circuits import head_scores
from ticircuits.errors import InputError, RunFolderError
from ticircuits.folder import History
from ticircuits.folder.disk import storable
from ticircuits.model.predict import Forward, predict
from ticircuits.run import Run, named_numbers, with_experience
from ticircuits.tasks import Episodes
from ticircuits.training.tally import Tally

Record = Callable[[Run], Any]
_CONTEXTS, _HEAD_EPISODES = 24, 24


def score_episodes(run: Run, count: int) -> Episodes:
    """Every regime's heads are scored on the same task: recalling a pair from the context."""
    task = {**vars(run.experience.filler), "hold_out_query": False}  # at a trained length
    return run.episodes(count, "adjacent", source="context", **task)


@torch.no_grad()
def _own_numbers(run: Run, record: Record | None) -> dict[str, float]:
    return named_numbers(record(run)) if record else {}


def require_recorded(run: Run, record: Record | None, row: Mapping[str, Any]) -> None:
    """A stored history must be that of `record`, which for `run` must give its `row` again."""
    numbers, again = _own_numbers(run, record), _own_numbers(run, record)
    for name, value in storable(numbers).items():
        is_repeatable = numbers[name] == again.get(name)  # unlike a time, or a random number
        if name not in row:
            fault = f"without recording '{name}'"
        elif is_repeatable and not _is_close(value, row[name]):
            fault = f"with another record, whose '{name}' is {row[name]} where this gives {value}"
        else:
            continue
        raise RunFolderError(
            f"{run.folder} was trained {fault}. Use over_checkpoints, or train into another folder."
        )


def _is_close(first: float | None, second: float | None) -> bool:
    if first is None or second is None:
        return first is second
    return math.isclose(first, second, rel_tol=1e-2)  # another machine rounds otherwise


class Recorder:
    def __init__(self, run: Run, tally: Tally, history: History, record: Record | None) -> None:
        self._run, self._tally, self._history, self._record = run, tally, history, record
        self._episodes = score_episodes(run, _HEAD_EPISODES)

    def __call__(
        self, step: int, loss: float | None, accuracy: float | None, forward: Forward
    ) -> None:
        """`forward` is the pass that training has found to be right for this model."""
        history = self._history
        # A pair that a user's sampler has asked is no test of inference, whatever the settings say.
        run = with_experience(self._run, self._tally.experience(self._run.experience, step))
        answer = partial(predict, run.model, forward=forward)
        evaluation = evaluate(run, _CONTEXTS, source=run.source, predictor=answer)

        groups = _numbers(evaluation.by_group())
        row = {"step": step, "loss": loss, "train_accuracy": accuracy}
        for end in ("", "_low", "_high"):
            row |= {f"{group}{end}": each[f"accuracy{end}"] for group, each in groups.items()}
        own = _own_numbers(run, self._record)
        if taken := row.keys() & own.keys():
            raise InputError(f"The history already has '{min(taken)}'. Give yours another name.")
        history.curves.append(storable(row | own))

        for pair, numbers in _numbers(evaluation.by_pair(ordered=False)).items():
            history.pairs.append(storable({"step": step, "pair": pair, **numbers}))
        scores = head_scores(run.model, self._episodes).astype(float).round(4).reset_index()
        history.heads += [storable({"step": step, **head}) for head in scores.to_dict("records")]


def _numbers(table: pd.DataFrame) -> dict[Any, dict[Any, float]]:
    """Undetermined pairs have none, and are left out."""
    scored = table.filter(regex="^(accuracy|margin)").dropna(subset="accuracy")
    return scored.round(4).to_dict("index")
