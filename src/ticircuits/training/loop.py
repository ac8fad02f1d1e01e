"""The training loop: step, measure, save."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from ticircuits.behaviour import evaluate
from ticircuits.circuits import head_scores
from ticircuits.errors import DivergedError
from ticircuits.run import Run, Weights
from ticircuits.runtime import progress_bar
from ticircuits.tasks import Episodes, Sampler
from ticircuits.training.folder import History, RunFolder
from ticircuits.training.optimiser import Optimiser
from ticircuits.training.step import Batches, Stepper, typical_loss

_RECORD_CONTEXTS = 48
_SECONDS_BETWEEN_SAVES = 2.0
_TRAINING_PER_SAVE = 30  # in time, so that large models save less often
# Targets have variance 1, so a model that ends this far off has blown up, finite or not.
_WORST_FINAL_LOSS = 1e4


def evenly_spaced(steps: int, count: int) -> set[int]:
    return {round(steps * index / count) for index in range(count + 1)} if count else set()


def score_episodes(run: Run, count: int) -> Episodes:
    """Every regime's heads are scored on the same task: recalling a pair from the context."""
    task = {**vars(run.experience.filler), "hold_out_query": False}  # at a trained length
    return run.episodes(count, "adjacent", source="context", **task)


def _diverged(run: Run, step: int, loss: float) -> DivergedError:
    lr = run.config.training.lr
    return DivergedError(
        f"Training diverged by step {step} (loss {loss:.3g}). Try an lr below {lr:g}."
    )


def _record(run: Run, step: int, means: Float[Tensor, "2"] | None, history: History) -> None:
    loss, accuracy = (None, None) if means is None else means.tolist()
    # TransformerLens turns NaN attention into zeros, so the loss alone can look healthy.
    if not (math.isfinite(loss or 0) and all(p.isfinite().all() for p in run.model.parameters())):
        raise _diverged(run, step, loss or math.nan)
    groups = evaluate(run, _RECORD_CONTEXTS).by_group()["accuracy"].dropna().to_dict()
    history.curves.append({"step": step, "loss": loss, "train_accuracy": accuracy, **groups})
    scores = head_scores(run.model, score_episodes(run, _RECORD_CONTEXTS))
    rows = json.loads(scores.reset_index().to_json(orient="records", double_precision=4))
    history.heads += [{"step": step, **row} for row in rows]


def fit(run: Run, sampler: Sampler, folder: RunFolder | None, progress: bool) -> Run:
    """Train `run.model` in place, from wherever `folder` says it had got to."""
    settings = run.config.training
    optimiser = Optimiser(run.model, settings)
    stepper = Stepper(run, Batches(run, sampler), optimiser)
    totals = run.model.W_U.new_zeros(2)  # loss and accuracy since the last record
    state = {**optimiser.parameters, **optimiser.state, "totals": totals}
    start, history = folder.read_resume(state) if folder else (0, History())
    record_steps = evenly_spaced(settings.steps, settings.records)
    checkpoint_steps = evenly_spaced(settings.steps, settings.checkpoints)
    checkpoints: dict[int, Callable[[], Weights]] = {}

    def after(step: int) -> None:
        if step in record_steps:
            means = totals / (step - history.curves[-1]["step"]) if step else None
            _record(run, step, means, history)
            totals.zero_()
        if step in checkpoint_steps and folder:
            folder.write_checkpoint(step, run.model.weights())
        elif step in checkpoint_steps:
            checkpoints[step] = run.model.weights().copy

    if start == 0:
        after(0)
    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
    with progress_bar(progress) as bar:
        task = bar.add_task(run.name, total=settings.steps, completed=start)
        for step in range(start + 1, settings.steps + 1):
            totals += stepper(step - 1)
            after(step)
            bar.advance(task)
            if folder and (began := time.monotonic()) > next_save:
                folder.write_resume(step, state, history)
                cost = time.monotonic() - began
                next_save = time.monotonic() + max(
                    _SECONDS_BETWEEN_SAVES, _TRAINING_PER_SAVE * cost
                )

    if not (loss := typical_loss(run, sampler)) < _WORST_FINAL_LOSS:
        raise _diverged(run, settings.steps, loss)
    if folder:
        folder.finish(run, history)
        checkpoints = folder.checkpoints()
    curves, heads = history.tables()
    return replace(run, history=curves, head_history=heads, checkpoints=checkpoints)
