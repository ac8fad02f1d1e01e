"""A sweep's folder, and its results as tables."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ticircuits import files
from ticircuits.behaviour.intervals import mean_interval
from ticircuits.config import Config, Task
from ticircuits.errors import RunFolderError
from ticircuits.study.claims import judge_all
from ticircuits.study.measures import COLUMNS
from ticircuits.training.folder import read_versioned

MANIFEST, MEASURES, FAILURES = "sweep.json", "measures.json", "failures.json"


def run_path(sweep_folder: Path, cell_folder: str, seed: int) -> Path:
    return sweep_folder / "runs" / cell_folder / f"seed_{seed}"


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` and `load_sweep` return.

    Attributes:
        table: One row for each cell and number: its mean `value` over `seeds`, with a 95% interval.
        by_seed: The numbers behind those means.
        failures: The runs that have no result, and why.
        configs: The settings of each cell.
    """

    folder: Path
    grid_keys: list[str]
    table: pd.DataFrame
    by_seed: pd.DataFrame
    failures: pd.DataFrame
    configs: dict[str, Config]
    sampler_name: str | None

    @property
    def tasks(self) -> dict[str, Task]:
        return {cell: config.task.build() for cell, config in self.configs.items()}

    def __repr__(self) -> str:
        finished = len(self.by_seed[["cell", "seed"]].drop_duplicates())
        return f"Sweep({self.folder}: {finished} runs finished, {len(self.failures)} not)"

    def select(self, measure: str = "accuracy", model: str = "transformer") -> pd.DataFrame:
        """One measure's means, with a row for each cell and a column for each name."""
        rows = self.table[(self.table.measure == measure) & (self.table.model == model)]
        wide = rows.pivot_table("value", ["preset", *self.grid_keys], "name", sort=False)
        return wide.rename_axis(columns=measure)

    def claims(self) -> pd.DataFrame:
        """The paper's claims, judged on each cell's means and intervals over seeds."""
        cells = [] if self.sampler_name else self.table.groupby("cell", sort=False)
        return judge_all({str(cell): (self.configs[str(cell)], rows) for cell, rows in cells})


def _over_seeds(by_seed: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    rows = [
        (*key, *mean_interval(values.to_numpy()), len(values))
        for key, values in by_seed.groupby(keys, sort=False).value
    ]
    table = pd.DataFrame(rows, columns=[*keys, "value", "low", "high", "seeds"])
    shares = table.measure.astype(str).str.endswith("accuracy")
    table.loc[shares, ["low", "high"]] = table.loc[shares, ["low", "high"]].clip(0, 1)
    return table


def load_sweep(folder: files.PathLike) -> Sweep:
    """Gather whatever runs of a sweep have finished."""
    folder = Path(folder).expanduser()
    if not (folder / MANIFEST).exists():
        raise RunFolderError(f"{folder} is not a sweep folder: it has no {MANIFEST}.")
    manifest = read_versioned(folder / MANIFEST)
    errors = files.read_json(folder / FAILURES) if (folder / FAILURES).exists() else {}
    rows: list[list[Any]] = []
    failures = []
    with files.reading(folder / MANIFEST):
        grid_keys = list(manifest["cells"][0]["values"])
        for cell, seed in ((c, seed) for c in manifest["cells"] for seed in manifest["seeds"]):
            path = run_path(folder, cell["folder"], seed) / MEASURES
            if not path.exists():
                error = errors.get(f"{cell['label']}/{seed}", "Not finished.")
                failures.append((cell["label"], seed, error))
                continue
            with files.reading(path):
                about = [cell["label"], cell["preset"], *cell["values"].values(), seed]
                rows += [about + [row[key] for key in COLUMNS[:4]] for row in files.read_json(path)]
        sampler_name = manifest["cells"][0]["sampler"]
        configs = {cell["label"]: Config.parse(cell["config"]) for cell in manifest["cells"]}
    by_seed = pd.DataFrame(rows, columns=["cell", "preset", *grid_keys, "seed", *COLUMNS[:4]])
    table = _over_seeds(by_seed, ["cell", "preset", *grid_keys, *COLUMNS[:3]])
    failed = pd.DataFrame(failures, columns=["cell", "seed", "error"])
    return Sweep(folder, grid_keys, table, by_seed, failed, configs, sampler_name)
