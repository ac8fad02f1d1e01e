"""A sweep's folder, and its results as tables."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ticircuits import files
from ticircuits.config import Config, Task
from ticircuits.errors import RunFolderError
from ticircuits.folder import Identity, read_versioned
from ticircuits.intervals import mean_interval
from ticircuits.study.measures import COLUMNS
from ticircuits.study.verdicts import LEARNED_LOSS, judge, stacked

MANIFEST, MEASURES, FAILURES = "sweep.json", "measures.json", "failures.json"
OWN_MEASURES = "own_measures.json"
_UNFINISHED = "Not finished."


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
        plain: The cells trained from scratch by their regime's sampler, with no hooks.
    """

    folder: Path
    grid_keys: list[str]
    table: pd.DataFrame
    by_seed: pd.DataFrame
    failures: pd.DataFrame
    configs: dict[str, Config]
    plain: list[str]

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
        """The paper's claims, judged on each cell's means and intervals over seeds.

        Only seeds that learned their training task enter a mean, and a verdict counts the others.
        """
        finished = self.by_seed[self.by_seed.cell.isin(self.plain)].groupby("cell", sort=False)
        return stacked({str(cell): self._judge(str(cell), rows) for cell, rows in finished})

    def _judge(self, cell: str, rows: pd.DataFrame) -> pd.DataFrame:
        learned = rows.seed[(rows.name == "final_loss") & (rows.value < LEARNED_LOSS)]
        failed = self.failures[(self.failures.cell == cell) & (self.failures.error != _UNFINISHED)]
        n_seeds = len({*rows.seed, *failed.seed})
        counted = rows[rows.seed.isin(learned)] if len(learned) else rows
        table = judge(self.configs[cell], _over_seeds(counted, COLUMNS[:3]), len(learned) > 0)
        if 0 < len(learned) < n_seeds:
            table["verdict"] += f" ({n_seeds - len(learned)} of {n_seeds} seeds did not learn)"
        return table


def _over_seeds(by_seed: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    rows = [
        (*key, *mean_interval(values.to_numpy()), len(values))
        for key, values in by_seed.groupby(keys, sort=False).value
    ]
    table = pd.DataFrame(rows, columns=[*keys, "value", "low", "high", "seeds"])
    shares = table.measure.astype(str).str.endswith("accuracy")
    table.loc[shares, ["low", "high"]] = table.loc[shares, ["low", "high"]].clip(0, 1)
    return table


def _read_measures(path: Path, sampler: str | None) -> list[list[Any]]:
    rows = [[row[key] for key in COLUMNS[:4]] for row in files.read_json(path)]
    history = path.with_name("history.json")
    if not sampler and history.exists() and not any(row[2] == "final_loss" for row in rows):
        # Format version 1 has it in the history alone, and only losses for which guessing gives 1.
        last = files.read_json(history)["curves"][-1]["loss"]
        rows.append(["transformer", "learning", "final_loss", last])
    if (own := path.with_name(OWN_MEASURES)).exists():
        rows += [["transformer", "own", *item] for item in files.read_json(own).items()]
    return [row for row in rows if row[3] is not None]


def load_sweep(folder: files.PathLike) -> Sweep:
    """Gather whatever runs of a sweep have finished.

    Args:
        folder: The `out` of a call to `sweep`.

    Returns:
        A `Sweep`, with `table`, `by_seed` and `failures`.

    Examples:
        >>> tic.load_sweep("runs/depth").select("accuracy")  # doctest: +SKIP
    """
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
            error = errors.get(f"{cell['label']}/{seed}", None if path.exists() else _UNFINISHED)
            if error:
                failures.append((cell["label"], seed, error))
            if not path.exists():
                continue
            with files.reading(path):
                about = [cell["label"], cell["preset"], *cell["values"].values(), seed]
                rows += [about + row for row in _read_measures(path, cell["sampler"])]
        identities = {cell["label"]: Identity.from_json(cell) for cell in manifest["cells"]}
    configs = {label: identity.config for label, identity in identities.items()}
    plain = [k for k, each in identities.items() if not (each.sampler or each.hooks or each.start)]
    by_seed = pd.DataFrame(rows, columns=["cell", "preset", *grid_keys, "seed", *COLUMNS[:4]])
    table = _over_seeds(by_seed, ["cell", "preset", *grid_keys, *COLUMNS[:3]])
    failed = pd.DataFrame(failures, columns=["cell", "seed", "error"])
    return Sweep(folder, grid_keys, table, by_seed, failed, configs, plain)
