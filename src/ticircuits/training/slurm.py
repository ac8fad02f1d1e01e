"""Running jobs as a Slurm array, through submitit."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any

from ticircuits.errors import InputError, TicircuitsError
from ticircuits.training.jobs import Job


@dataclass(frozen=True)
class Slurm:
    """What each run asks of the cluster. `cluster="local"` tries submitit without Slurm."""

    partition: str | None = None
    minutes: int = 60
    gpus: int = 0
    cpus: int = 1
    memory_gb: int = 4
    cluster: str = "slurm"

    def __post_init__(self) -> None:
        if min(self.minutes, self.cpus, self.memory_gb) < 1 or self.gpus < 0:
            raise InputError(
                "Slurm needs minutes, cpus and memory of 1 or more, and gpus of 0 or more."
            )
        if self.partition and not re.fullmatch(r"[\w.,-]+", self.partition):
            raise InputError(f"{self.partition!r} is not a partition's name.")
        if not util.find_spec("submitit"):
            raise InputError("Slurm sweeps need submitit: install the 'slurm' extra.")
        if self.cluster == "slurm" and not shutil.which("sbatch"):
            raise InputError("Slurm is not available here: sbatch was not found.")

    def run(self, jobs: Sequence[Job], logs: Path) -> list[Any]:
        import submitit
        from submitit.core.utils import FailedJobError

        executor = submitit.AutoExecutor(logs, cluster=self.cluster)
        executor.update_parameters(
            name="ticircuits",
            timeout_min=self.minutes,
            cpus_per_task=self.cpus,
            mem_gb=self.memory_gb,
            **({"gpus_per_node": self.gpus} if self.gpus else {}),
            **({"slurm_partition": self.partition} if self.partition else {}),
        )
        try:
            submitted = executor.submit_array(jobs) if jobs else []
        except FailedJobError as error:
            raise TicircuitsError(f"Slurm refused the jobs: {str(error).strip()}") from None
        try:
            return [job.exception() or job.result() for job in submitted]
        except KeyboardInterrupt:
            for job in submitted:
                job.cancel(check=False)
            raise
