"""What is measured at each recorded step of training."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from ticircuits.behaviour.effects import effect_weights
from ticircuits.behaviour.evaluation import evaluate
from ticircuits.circuits.looking.scores import SCORES, scores_by_episode
from ticircuits.circuits.subject import subject_for
from ticircuits.errors import InputError
from ticircuits.folder import History
from ticircuits.folder.disk import storable
from ticircuits.intervals import Interval, mean_interval, share_interval
from ticircuits.model.predict import Forward, predict
from ticircuits.run import Run, named_numbers, with_experience
from ticircuits.tasks import Episodes, correctness
from ticircuits.training.tally import Tally

Record = Callable[[Run], Any]
Margins = Float[np.ndarray, "context pair"]
_CONTEXTS, _HEAD_EPISODES = 24, 24


def score_episodes(run: Run, count: int) -> Episodes:
    """Every regime's heads are scored on the same task: recalling a pair from the context."""
    task = {**vars(run.experience.filler), "hold_out_query": False}  # at a trained length
    return run.episodes(count, "adjacent", source="context", **task)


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

        # Not from the evaluation's tables, which take longer to build than a step does.
        task, margins = evaluation.task, evaluation.margins
        row = {"step": step, "loss": loss, "train_accuracy": accuracy}
        for group, chosen in _margins_by(evaluation.groups, margins).items():
            row |= _with_interval(group, _accuracy(chosen))
        if run.source == "weights":  # where the paper's effects change as training goes on
            for name, weights in effect_weights(task).items():
                effects = margins[:, weights != 0] @ weights[weights != 0]
                row |= _with_interval(f"{name}_effect", mean_interval(effects))
        with torch.no_grad():
            own = named_numbers(self._record(run)) if self._record else {}
        if taken := row.keys() & own.keys():
            raise InputError(f"The history already has '{min(taken)}'. Give yours another name.")
        history.curves.append(storable(row | own))

        names = [task.name(sorted(pair)) for pair in task.pairs]
        for pair, chosen in _margins_by(names, margins).items():
            right = _with_interval("accuracy", _accuracy(chosen))
            margin = _with_interval("margin", mean_interval(chosen.mean(axis=1)))
            history.pairs.append({"step": step, "pair": pair, **right, **margin})

        history.heads += _head_rows(run, self._episodes, step)


def _head_rows(run: Run, episodes: Episodes, step: int) -> list[dict[str, Any]]:
    """Induction, which the figures follow through training, also gets its interval."""
    cfg, rows = run.model.cfg, []
    found = scores_by_episode(subject_for(run.model, episodes), episodes)
    scores = {name: each.numpy() for name, each in found.items()}
    for number, (layer, head) in enumerate(np.ndindex(cfg.n_layers, cfg.n_heads)):
        row: dict[str, Any] = {"step": step, "layer": layer, "head": head}
        row |= dict.fromkeys(SCORES, math.nan)
        row |= {name: round(float(each[:, number].mean()), 4) for name, each in scores.items()}
        if "induction" in scores:
            mean, low, high = mean_interval(scores["induction"][:, number])
            if run.config.model.attention == "softmax":  # whose scores cannot pass 1
                high = min(high, 1)
            row |= _with_interval("induction", (mean, low, high))
        rows.append(storable(row))
    return rows


def _margins_by(keys: list[str], margins: Margins) -> dict[str, Margins]:
    """Undetermined pairs have none, and are left out."""
    of_pairs = np.array(keys)
    chosen = {key: margins[:, of_pairs == key] for key in dict.fromkeys(keys)}
    return {key: each for key, each in chosen.items() if not np.isnan(each).any()}


def _accuracy(margins: Margins) -> Interval:
    return share_interval(correctness(margins).mean(axis=1), margins.shape[1])


def _with_interval(name: str, interval: Interval) -> dict[str, float]:
    mean, low, high = (round(value, 4) for value in interval)
    return {name: mean, f"{name}_low": low, f"{name}_high": high}
