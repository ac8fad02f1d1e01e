"""Running jobs as a Slurm array, through submitit."""

import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any, Literal

from ticircuits.boundary import checked
from ticircuits.errors import InputError, TicircuitsError
from ticircuits.training.jobs import Job, portable, with_threads

_MOST_REQUEUES = 10
_MOST_SECONDS_BETWEEN_POLLS = 30
_SECONDS_FOR_A_RESULT = 10  # to show on a network file system


@dataclass(frozen=True)
class _Resumable:
    """submitit requeues a job that runs out of time only if it has this method."""

    job: Job
    cpus: int

    def __call__(self) -> Any:
        with with_threads(self.cpus):  # or each job takes a thread for every core of its node
            return self.job(failures=(Exception,))  # SystemExit is submitit leaving to queue again

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)  # the run folder already holds the state


def _is_queued(array: str) -> bool:
    """submitit would ask sacct, which not every cluster has, and then wait for ever."""
    command = ["squeue", "--me", "--all", "--noheader", "--format=%F"]
    queue = subprocess.run(command, capture_output=True, text=True)
    return queue.returncode != 0 or array in queue.stdout.split()  # a busy Slurm is asked again


def _wait_for_array(submitted: Sequence[Any]) -> None:
    array = submitted[0].job_id.partition("_")[0]
    pause = 1.0

    def all_answered() -> bool:
        return all(job.paths.result_pickle.exists() for job in submitted)

    try:
        while not all_answered() and _is_queued(array):
            time.sleep(pause)
            pause = min(1.1 * pause, _MOST_SECONDS_BETWEEN_POLLS)
    except KeyboardInterrupt:
        # A job ignores the SIGTERM of a plain scancel, and would keep its folder locked a while.
        subprocess.run(["scancel", "--quiet", "--state=RUNNING", "--signal=INT", array])
        subprocess.run(["scancel", "--quiet", array])
        raise
    if not all_answered():
        time.sleep(_SECONDS_FOR_A_RESULT)


def _wait_elsewhere(submitted: Sequence[Any]) -> None:
    try:
        for job in submitted:
            job.wait()
    except KeyboardInterrupt:
        for job in submitted:
            job.cancel(check=False)
        raise


def _outcome(job: Any) -> Any:
    if not job.paths.result_pickle.exists():
        return TicircuitsError(
            f"Job {job.job_id} was cancelled or killed: see its log in the folder slurm. The same "
            "command goes on from its last save."
        )
    return portable(error) if (error := job.exception()) else job.result()


@dataclass(frozen=True)
class Slurm:
    """What each run of a sweep asks of a cluster. One that runs out of time is queued again.

    Args:
        partition: The name of a partition. By default, the cluster's own.
        minutes: A whole number, after which a run is stopped and queued again.
        gpus: How many for each run.
        cpus: How many cores for each run, which takes as many threads.
        memory_gb: A whole number of gigabytes for each run.
        cluster: "local" tries submitit without Slurm.
        account: The name of the account to charge.
        qos: The name of a quality of service.
        array_size: The most runs in one job array. Slurm's default limit is 1,001.

    Examples:
        >>> tic.Slurm(account="lab", minutes=10, cluster="local").cpus
        1
    """

    partition: str | None = None
    minutes: int = 60
    gpus: int = 0
    cpus: int = 1
    memory_gb: int = 4
    cluster: Literal["slurm", "local"] = "slurm"
    account: str | None = None
    qos: str | None = None
    array_size: int = 1000

    @property
    def _names(self) -> dict[str, str]:
        return {key: name for key in ("partition", "account", "qos") if (name := vars(self)[key])}

    def __post_init__(self) -> None:
        if min(self.minutes, self.cpus, self.memory_gb, self.array_size) < 1 or self.gpus < 0:
            raise InputError(
                "Slurm needs gpus of 0 or more, and its other numbers must be 1 or more."
            )
        for key, name in self._names.items():
            if not re.fullmatch(r"[\w.,@-]+", name):
                raise InputError(f"{name!r} is not a {key}'s name.")
        if not util.find_spec("submitit"):
            raise InputError("Slurm sweeps need submitit: install the 'slurm' extra.")
        if self.cluster == "slurm" and not shutil.which("sbatch"):
            raise InputError("Slurm is not available here: sbatch was not found.")

    def run(self, jobs: Sequence[Job], logs: Path) -> list[Any]:
        import submitit
        from submitit.core.utils import FailedJobError

        requeues = {f"{self.cluster}_max_num_timeout": _MOST_REQUEUES}
        executor = submitit.AutoExecutor(logs, cluster=self.cluster, **requeues)
        executor.update_parameters(
            name="ticircuits",
            timeout_min=self.minutes,
            cpus_per_task=self.cpus,
            mem_gb=self.memory_gb,
            # The warning that time is up. At submitit's 90 seconds, a short job would never start.
            slurm_signal_delay_s=min(90, 10 * self.minutes),
            **({"gpus_per_node": self.gpus} if self.gpus else {}),
            **{f"slurm_{key}": name for key, name in self._names.items()},
        )
        for earlier in logs.glob("*_result.pkl"):  # a job's number may come round again
            earlier.unlink()
        wait = _wait_for_array if self.cluster == "slurm" else _wait_elsewhere
        outcomes: list[Any] = []
        # One array after another, since clusters also limit the jobs that a user has queued.
        for start in range(0, len(jobs), self.array_size):
            chunk = [_Resumable(job, self.cpus) for job in jobs[start : start + self.array_size]]
            try:
                submitted = executor.submit_array(chunk)
            except FailedJobError as error:
                raise TicircuitsError(f"Slurm refused the jobs: {str(error).strip()}") from None
            wait(submitted)
            outcomes += map(_outcome, submitted)
        return outcomes


Slurm.__init__ = checked(Slurm.__init__)  # type: ignore[method-assign]
