"""Many runs on this machine: a process for each core, or side by side on one GPU."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing
from typing import Any

import joblib
import torch
from joblib.externals import loky

from ticircuits import workers
from ticircuits.errors import InputError, TicircuitsError
from ticircuits.runtime import without_bars
from ticircuits.training.jobs import Job, portable, with_threads

_MOST_THREADS = 4  # these models are too small to gain from more
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_RUNS_ON_A_GPU, _MOST_STREAMS = 10, 32  # PyTorch has no more streams that differ


def runs_at_once(wanted: int | None, device: torch.device) -> int:
    if wanted is not None and wanted < 1:
        raise InputError(f"jobs must be at least 1, got {wanted}.")
    if device.type == "cuda":
        return min(wanted or _RUNS_ON_A_GPU, _MOST_STREAMS)
    return wanted or joblib.cpu_count()


def _in_processes(jobs: Sequence[Job], n_workers: int) -> list[Any]:
    """This process is one of the workers, and takes the first job while the others start up."""
    if n_workers < 2:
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
            with with_threads(threads):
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


def take_turns(jobs: Sequence[Job], device: torch.device) -> list[Any]:
    """A step of each in turn. On streams of their own, the steps overlap on the GPU."""
    streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in jobs]
    results, crowded_out = {}, []
    with ExitStack() as stack, without_bars():
        going = {n: stack.enter_context(closing(job.steps())) for n, job in enumerate(jobs)}
        while going:
            for number, steps in list(going.items()):
                try:
                    with torch.cuda.stream(streams[number]):
                        next(steps)
                except StopIteration as end:
                    results[number] = end.value
                except (Exception, SystemExit) as error:
                    results[number] = portable(error)
                    if isinstance(error, torch.OutOfMemoryError) and len(jobs) > 1:
                        crowded_out.append(number)
                else:
                    continue
                del going[number]
    for number in crowded_out:
        [results[number]] = take_turns([jobs[number]], device)
    return [results[number] for number in range(len(jobs))]


def run_here(jobs: Sequence[Job], at_once: int, device: torch.device) -> list[Any]:
    """Each job's result, or its error. A GPU gets one process, since several cannot overlap."""
    if device.type != "cuda":
        return _in_processes(jobs, min(len(jobs), at_once))
    torch.cuda.synchronize(device)  # other streams do not wait for what the caller has queued
    groups = [jobs[first : first + at_once] for first in range(0, len(jobs), at_once)]
    with with_threads(1):  # what is left for the CPU is too small to divide
        return [result for group in groups for result in take_turns(group, device)]
