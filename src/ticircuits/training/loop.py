"""The training loop: step, record, save."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from ticircuits import files
from ticircuits.errors import DivergedError, NotFiniteError
from ticircuits.folder import History, RunFolder, Weights, hook_probe
from ticircuits.run import Run
from ticircuits.runtime import generator, global_stream, progress_bar
from ticircuits.tasks import Sampler
from ticircuits.training.optimiser import Optimiser
from ticircuits.training.recording import Record, Recorder
from ticircuits.training.setup import Prepared
from ticircuits.training.step import Batches, Stepper, typical_loss

Result = TypeVar("Result")
Steps = Generator[None, None, Result]  # pauses after each step, so that runs can take turns
_SECONDS_BETWEEN_SAVES = 2.0
_TRAINING_PER_SAVE = 30  # in time, so that large models save less often
# A model that ends this far off, in units of its targets' variance, has blown up, finite or not.
_WORST_FINAL_LOSS = 1e4


def _chosen_steps(steps: int, which: int | tuple[int, ...]) -> set[int]:
    """The steps themselves, or a number of equal spans."""
    if isinstance(which, tuple):
        return set(which)
    return {round(steps * index / which) for index in range(which + 1)} if which else set()


def _diverged(run: Run, step: int, loss: float) -> DivergedError:
    lr = run.config.training.lr
    return DivergedError(
        f"Training diverged by step {step} (loss {loss:.3g}). Try an lr below {lr:g}."
    )


def _resumed(folder: RunFolder, state: dict[str, Tensor], batches: Batches) -> tuple[int, History]:
    """Restore `state` in place."""
    start, saved, history = folder.read_resume()
    for name in saved.keys() & state.keys():
        state[name].detach().copy_(saved[name])
    if state.keys() - saved.keys():  # an earlier format kept no tally, so it is taken again
        for step in range(start):
            batches[step]
    return start, history


def fit(
    prepared: Prepared,
    sampler: Sampler,
    folder: RunFolder | None,
    record: Record | None,
    progress: bool,
) -> Steps[Run]:
    """Train the model in place, from wherever `folder` says it had got to."""
    run = prepared.run
    settings = run.config.training
    optimiser = Optimiser(run.model, settings)
    batches = Batches(run, sampler)
    totals = run.model.W_U.new_zeros(2)  # loss and accuracy since the last record
    state = {**optimiser.parameters, **optimiser.state, **batches.tally.state, "totals": totals}
    start, history = _resumed(folder, state, batches) if folder else (0, History())
    stepper = Stepper(run, batches, optimiser)
    recorder = Recorder(run, batches.tally, history, record)
    record_steps = _chosen_steps(settings.steps, settings.records)
    checkpoint_steps = _chosen_steps(settings.steps, settings.checkpoints)
    checkpoints: dict[int, Callable[[], Weights]] = {}

    def after(step: int) -> None:
        if step == 0:
            recorder(0, None, None, stepper.forward)
        elif step in record_steps:
            loss, accuracy = (totals / (step - history.curves[-1]["step"])).tolist()
            if not math.isfinite(loss):
                raise _diverged(run, step, loss)
            recorder(step, loss, accuracy, stepper.forward)
            totals.zero_()
        if record and step in record_steps and step < settings.steps:
            stepper.choose_route(step)
        if step in checkpoint_steps and folder:
            folder.write_checkpoint(step, run.model.weights())
        elif step in checkpoint_steps:
            checkpoints[step] = run.model.weights().copy

    def seeded(step: int) -> AbstractContextManager[None]:
        """A hook has no generator of its own to draw from."""
        if not run.hooks:
            return nullcontext()
        return global_stream(generator(run.config.seed, "hooks", step), totals.device)

    if start == 0:
        with seeded(0):
            after(0)
    next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES
    with progress_bar(progress) as bar, closing(stepper):
        task = bar.add_task(run.name, total=settings.steps, completed=start)
        for step in range(start + 1, settings.steps + 1):
            try:
                with seeded(step):
                    totals += stepper(step - 1)
                    after(step)
            except NotFiniteError:
                raise _diverged(run, step, math.nan) from None
            bar.advance(task)
            if folder and (began := time.monotonic()) > next_save:
                folder.write_resume(step, state, history)
                pause = max(_SECONDS_BETWEEN_SAVES, _TRAINING_PER_SAVE * (time.monotonic() - began))
                next_save = time.monotonic() + pause
            yield

    targets = batches[settings.steps - 1].targets
    scale = max(1, targets.square().mean().item()) if targets.is_floating_point() else 1
    if not (loss := typical_loss(run, sampler)) < _WORST_FINAL_LOSS * scale:
        raise _diverged(run, settings.steps, loss)
    weights = run.model.weights()
    identity = replace(
        prepared.identity,
        experience=batches.tally.experience(prepared.before, settings.steps),
        hook_probe=hook_probe(run.config, run.hooks, totals.device),  # a hook may follow a schedule
    )
    if folder:
        folder.finish(weights, history, identity)
        checkpoints = folder.checkpoints()
    digest = files.checksum(weights)
    return replace(
        run, identity=identity, checkpoints=checkpoints, trained_weights=digest, **history.tables()
    )


def finish(steps: Steps[Result]) -> Result:
    with closing(steps):  # frees the folder's lock after Ctrl-C too
        try:
            while True:
                next(steps)
        except StopIteration as end:
            return end.value
