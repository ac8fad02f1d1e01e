"""Running jobs as a Slurm array, through submitit."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any

from ticircuits.errors import InputError, TicircuitsError
from ticircuits.training.jobs import Job, portable

_MOST_REQUEUES = 10


@dataclass(frozen=True)
class _Resumable:
    """submitit requeues a job that runs out of time only if it has this method."""

    job: Job

    def __call__(self) -> Any:
        return self.job()

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)  # the run folder already holds the state


@dataclass(frozen=True)
class Slurm:
    """What each run of a sweep asks of a cluster. One that runs out of time is queued again.

    Args:
        partition, account, qos: As for sbatch.
        minutes, gpus, cpus, memory_gb: For each run.
        cluster: "local" tries submitit without Slurm.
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
    cluster: str = "slurm"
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
            **({"gpus_per_node": self.gpus} if self.gpus else {}),
            **{f"slurm_{key}": name for key, name in self._names.items()},
        )
        outcomes: list[Any] = []
        # One array after another, since clusters also limit the jobs that a user has queued.
        for start in range(0, len(jobs), self.array_size):
            chunk = [_Resumable(job) for job in jobs[start : start + self.array_size]]
            try:
                submitted = executor.submit_array(chunk)
            except FailedJobError as error:
                raise TicircuitsError(f"Slurm refused the jobs: {str(error).strip()}") from None
            try:
                outcomes += [portable(e) if (e := j.exception()) else j.result() for j in submitted]
            except KeyboardInterrupt:
                for job in submitted:
                    job.cancel(check=False)
                raise
        return outcomes
