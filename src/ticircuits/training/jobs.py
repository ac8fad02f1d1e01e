"""One run among many, and the progress display that they share."""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from rich.markup import escape
from threadpoolctl import threadpool_limits

from ticircuits.config import Config, resolve
from ticircuits.errors import TicircuitsError
from ticircuits.folder import RunFolder
from ticircuits.model.shortcuts import passes_are_plain, plain_passes
from ticircuits.run import Run
from ticircuits.runtime import progress_bar, without_bars
from ticircuits.training.api import load, training
from ticircuits.training.loop import Steps, finish


@contextmanager
def with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def portable(error: BaseException) -> TicircuitsError:
    """As an error of ours, since a user's own kind may not survive the way between processes."""
    if type(error).__module__ == TicircuitsError.__module__ and isinstance(error, TicircuitsError):
        return error
    plain = TicircuitsError(f"{type(error).__name__}: {str(error).strip()[:300]}")
    plain.add_note("".join(traceback.format_exception(error)))
    return plain


@dataclass(frozen=True)
class Job:
    """Train into `folder`, then hand the run to `analyse`. Its result is that, or the error."""

    label: str
    config: Config
    folder: Path
    options: dict[str, Any]  # for `train`
    analyse: Callable[[Run], Any]
    plain: bool = field(default_factory=passes_are_plain)  # which another process would not know

    def __call__(self, failures: tuple[type[BaseException], ...] = (Exception, SystemExit)) -> Any:
        try:
            with without_bars(), plain_passes() if self.plain else nullcontext():
                return finish(self.steps())
        except failures as error:  # one failure must not stop the other jobs
            return portable(error)

    def steps(self) -> Steps[Any]:
        # Whoever made the job has decided that what its folder holds may be used.
        run = yield from training(
            resolve(self.config), out=self.folder, resume=True, **self.options
        )
        return self.analyse(run)

    def last_written(self) -> int:
        return self.folder.stat().st_mtime_ns if self.folder.exists() else 0

    def steps_done(self) -> int:
        folder = RunFolder(self.folder)
        return self.config.training.steps if folder.finished else folder.steps_saved()


class Reanalysis(Job):
    """Of a finished run that the call does not describe. Its options are for `load`."""

    def steps(self) -> Steps[Any]:
        yield
        return self.analyse(load(self.folder, **self.options))


@contextmanager
def watching(jobs: Sequence[Job], show: bool) -> Iterator[None]:
    """Progress is read from the run folders, so it works for any process on any node."""
    stop = threading.Event()
    with progress_bar(show) as bar:
        groups = {job.label: [j for j in jobs if j.label == job.label] for job in jobs}
        tasks = {
            bar.add_task(
                escape(label), start=False, total=sum(job.config.training.steps for job in group)
            ): group
            for label, group in groups.items()
        }
        at_first = {job.folder: job.last_written() for job in jobs}

        def refresh() -> None:
            for task, group in tasks.items():
                if any(job.last_written() != at_first[job.folder] for job in group):
                    bar.start_task(task)  # its clock leaves out the wait for a free worker
                bar.update(task, completed=sum(job.steps_done() for job in group))

        def poll() -> None:
            while show and not stop.wait(1):
                refresh()

        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            stop.set()
            refresh()
