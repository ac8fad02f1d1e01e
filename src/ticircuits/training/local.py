"""Many runs on this machine: a process for each core, or side by side on one GPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import joblib
import torch
from joblib.externals import loky
from threadpoolctl import threadpool_limits

from ticircuits import workers
from ticircuits.errors import InputError, TicircuitsError
from ticircuits.run import Run
from ticircuits.runtime import without_bars
from ticircuits.training.jobs import Job, portable

Work = Callable[[], Any]
_MOST_THREADS = 4  # these models are too small to gain from more
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_RUNS_ON_A_GPU, _MOST_STREAMS = 10, 32  # PyTorch has no more streams that differ
_MOST_MEASURERS, _GPU_BYTES_A_MEASURER = 4, 4 * 2**30
_RUNS_WORTH_WORKERS = 8  # fewer are done before a worker has imported torch


def runs_at_once(wanted: int | None, device: torch.device) -> int:
    if wanted is not None and wanted < 1:
        raise InputError(f"jobs must be at least 1, got {wanted}.")
    if device.type == "cuda":
        return min(wanted or _RUNS_ON_A_GPU, _MOST_STREAMS)
    return wanted or joblib.cpu_count()


@contextmanager
def _with_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        with threadpool_limits(count, "blas"):
            yield
    finally:
        torch.set_num_threads(before)


def _get_ready(device: torch.device) -> None:
    """To call this, a worker must import all that a job needs."""
    torch.zeros(1, device=device)


@contextmanager
def _processes(count: int, device: torch.device) -> Iterator[Callable[[Sequence[Work]], list[Any]]]:
    """Gives a function that shares work out. This process is one of the `count`, and takes the
    first piece while the others start up."""
    if count < 2:
        yield lambda work: [piece() for piece in work]
        return
    threads = max(1, min(_MOST_THREADS, joblib.cpu_count() // count))
    others = loky.ProcessPoolExecutor(
        count - 1,
        initializer=workers.serve,
        initargs=(os.getpid(),),
        env=dict.fromkeys(_THREAD_VARIABLES, str(threads)),
    )

    def elsewhere(piece: Work) -> Any:
        return others.submit(piece).result()

    def share(work: Sequence[Work]) -> list[Any]:
        waiting = iter(range(1, len(work)))  # all draw from the one iterator
        results = {}

        def work_through(run: Callable[[Work], Any]) -> None:
            for number in waiting:
                results[number] = run(work[number])

        fed = [feeders.submit(work_through, elsewhere) for _ in range(count - 1)]
        if work:
            results[0] = work[0]()
        work_through(lambda piece: piece())
        for each in fed:
            each.result()
        return [results[number] for number in range(len(work))]

    with ThreadPoolExecutor(count - 1) as feeders, _with_threads(threads):
        try:
            for _ in range(count - 1):
                others.submit(_get_ready, device)
            yield share
        except BrokenProcessPool:
            raise TicircuitsError(
                "A worker process was killed, perhaps for lack of memory. Run the same command to "
                "resume, with fewer jobs if it happens again."
            ) from None
        finally:
            others.shutdown(kill_workers=True)  # each holds torch in memory


def train_together(jobs: Sequence[Job], device: torch.device) -> list[Run | TicircuitsError]:
    """A step of each in turn. On streams of their own, the steps overlap on the GPU."""
    streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in jobs]
    outcomes: dict[int, Run | TicircuitsError] = {}
    crowded_out = []
    with ExitStack() as stack, without_bars():
        going = {n: stack.enter_context(closing(job.steps())) for n, job in enumerate(jobs)}
        while going:
            for number, steps in list(going.items()):
                try:
                    with torch.cuda.stream(streams[number]):
                        next(steps)
                except StopIteration as end:
                    outcomes[number] = end.value
                except (Exception, SystemExit) as error:  # one failure must not stop the others
                    outcomes[number] = portable(error)
                    if isinstance(error, torch.OutOfMemoryError) and len(jobs) > 1:
                        crowded_out.append(number)
                else:
                    continue
                del going[number]
    for number in crowded_out:
        [outcomes[number]] = train_together([jobs[number]], device)
    return [outcomes[number] for number in range(len(jobs))]


def _count_measurers(n_runs: int, device: torch.device) -> int:
    if n_runs < _RUNS_WORTH_WORKERS:
        return 1
    fitting = torch.cuda.mem_get_info(device)[0] // _GPU_BYTES_A_MEASURER
    return min(_MOST_MEASURERS, joblib.cpu_count(), fitting)


def _share_gpu(jobs: Sequence[Job], at_once: int, device: torch.device) -> list[Any]:
    """Processes only take turns on a GPU, so one trains. Measuring is mostly work for the CPU."""
    torch.cuda.synchronize(device)  # other streams do not wait for what the caller has queued
    results = []
    with _processes(_count_measurers(min(len(jobs), at_once), device), device) as share:
        for first in range(0, len(jobs), at_once):
            group = jobs[first : first + at_once]
            outcomes = [
                partial(job.analyse_stored, run.hooks) if isinstance(run, Run) else run
                for job, run in zip(group, train_together(group, device), strict=True)
            ]
            measured = iter(share([each for each in outcomes if callable(each)]))
            results += [next(measured) if callable(each) else each for each in outcomes]
    return results


def run_here(jobs: Sequence[Job], at_once: int, device: torch.device) -> list[Any]:
    """Each job's result, or its error."""
    if device.type == "cuda":
        return _share_gpu(jobs, at_once, device)
    with _processes(min(len(jobs), at_once), device) as share:
        return share(jobs)
