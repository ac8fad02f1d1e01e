"""Many runs at once, on this machine or on Slurm, under one progress display."""

import os
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import joblib
import torch
from joblib.externals import loky
from rich.markup import escape
from threadpoolctl import threadpool_limits

from ticircuits import workers
from ticircuits.config import Config
from ticircuits.errors import InputError, TicircuitsError
from ticircuits.folder import RunFolder
from ticircuits.run import Run
from ticircuits.runtime import choose_device, progress_bar, without_bars
from ticircuits.training.api import train

_MOST_THREADS = 4  # these models are too small to gain from more
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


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

    def __call__(self) -> Any:
        try:
            with without_bars():
                run = train(self.config, out=self.folder, progress=False, **self.options)
                return self.analyse(run)
        except (Exception, SystemExit) as error:  # one failure must not stop the other jobs
            return portable(error)

    def last_written(self) -> int:
        return self.folder.stat().st_mtime_ns if self.folder.exists() else 0

    def steps_done(self) -> int:
        folder = RunFolder(self.folder)
        return self.config.training.steps if folder.finished else folder.steps_saved()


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


def count_workers(n_jobs: int, wanted: int | None, device: Any) -> int:
    """One for each core. Processes would only take turns on a GPU, so it gets one."""
    if wanted is not None and wanted < 1:
        raise InputError(f"jobs must be at least 1, got {wanted}.")
    default = 1 if choose_device(device).type == "cuda" else joblib.cpu_count()
    return min(n_jobs, wanted or default)


@contextmanager
def _with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def run_here(jobs: Sequence[Job], n_workers: int) -> list[Any]:
    """This process is one of the workers, and takes the first job while the others start up."""
    if n_workers == 1 or len(jobs) < 2:
        return [job() for job in jobs]
    threads = max(1, min(_MOST_THREADS, joblib.cpu_count() // n_workers))
    waiting, results = iter(range(1, len(jobs))), {}  # all draw from the one iterator
    others = loky.ProcessPoolExecutor(
        n_workers - 1,
        initializer=workers.serve,
        initargs=(os.getpid(),),
        env=dict.fromkeys(_THREAD_VARIABLES, str(threads)),
    )

    def work_through(run: Callable[[Job], Any]) -> None:
        for number in waiting:
            results[number] = run(jobs[number])

    def elsewhere(job: Job) -> Any:
        return others.submit(job).result()

    with ThreadPoolExecutor(n_workers - 1) as feeders:
        try:
            fed = [feeders.submit(work_through, elsewhere) for _ in range(n_workers - 1)]
            with _with_threads(threads):
                results[0] = jobs[0]()
                work_through(Job.__call__)
            for each in fed:
                each.result()
        except BrokenProcessPool:
            raise TicircuitsError(
                "A worker process was killed, perhaps for lack of memory. Run the same command to "
                "resume, with fewer jobs if it happens again."
            ) from None
        finally:
            others.shutdown(kill_workers=True)  # each holds torch in memory
    return [results[number] for number in range(len(jobs))]
