"""A sweep's results as tables."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.config import Config, Task
from ticircuits.errors import require_choice
from ticircuits.study.measures import COLUMNS, over_seeds
from ticircuits.study.sweep_folder import SweepFolder, SweptRun
from ticircuits.study.verdicts import departure, judge_seeds, stacked

_UNFINISHED = "Not finished."


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """What `sweep` and `load_sweep` return.

    Attributes:
        table: One row for each cell and number: its mean `value` over `seeds`, with a 95% interval.
        by_seed: The numbers behind those means.
        failures: The runs that have no result, and why.
        configs: The settings of each cell.
        departures: For each cell, why the paper's claims are not about it, or None.
        samplers: For each cell, the name of the sampler of yours that trained it, or None.
    """

    folder: Path
    grid_keys: list[str]
    table: pd.DataFrame
    by_seed: pd.DataFrame
    failures: pd.DataFrame
    configs: dict[str, Config]
    departures: dict[str, str | None]
    samplers: dict[str, str | None]

    @property
    def plain(self) -> list[str]:
        """The cells that the paper's claims are about."""
        return [cell for cell, why in self.departures.items() if not why]

    @property
    def tasks(self) -> dict[str, Task]:
        return {cell: config.task.build() for cell, config in self.configs.items()}

    def __repr__(self) -> str:
        finished = len(self.by_seed[["cell", "seed"]].drop_duplicates())
        return f"Sweep({self.folder}: {finished} runs finished, {len(self.failures)} not)"

    @checked
    def select(self, measure: str = "accuracy", model: str = "transformer") -> pd.DataFrame:
        """One measure's means, with a row for each cell and a column for each name.

        Args:
            measure: A value of the table's column `measure`, such as "margin" or "own".
            model: "transformer", or a reference model such as "ridge".
        """
        require_choice("model", model, self.table.model.unique())
        of_model = self.table[self.table.model == model]
        require_choice("measure", measure, of_model.measure.unique())
        rows = of_model[of_model.measure == measure]
        wide = rows.pivot_table("value", ["preset", *self.grid_keys], "name", sort=False)
        return wide.rename_axis(columns=f"{measure} by name")

    def claims(self) -> pd.DataFrame:
        """The paper's claims, judged on each cell's means and intervals over seeds.

        Only seeds that learned their training task enter a mean, and a verdict counts the others.
        """
        finished = self.by_seed[self.by_seed.cell.isin(self.plain)].groupby("cell", sort=False)
        return stacked({str(cell): self._judge(str(cell), rows) for cell, rows in finished})

    def _judge(self, cell: str, rows: pd.DataFrame) -> pd.DataFrame:
        failed = self.failures[(self.failures.cell == cell) & (self.failures.error != _UNFINISHED)]
        return judge_seeds(self.configs[cell], rows, n_seeds=len({*rows.seed, *failed.seed}))


def _rows(run: SweptRun, measured_by: str | None) -> list[list[Any]]:
    """Of a model, a measure, a name, a value, and the call that took it."""
    with files.reading(run.measures_path):
        rows = [[*(row[key] for key in COLUMNS[:4]), 0] for row in run.measures(measured_by)]
    own = run.own_measures() if rows else {}
    return rows + [["transformer", "own", name, *taken] for name, taken in own.items()]


def _latest(rows: pd.DataFrame) -> pd.DataFrame:
    """Two calls may give one name to two measures, whose numbers must not be pooled."""
    is_latest = rows.call == rows.groupby(["measure", "name"]).call.transform("max")
    return rows[is_latest].dropna(subset="value").drop(columns="call").reset_index(drop=True)


@checked
def load_sweep(folder: files.PathLike) -> Sweep:
    """Gather whatever runs of a sweep have finished, and warn of any that have not.

    Args:
        folder: The `out` of a call to `sweep`.

    Returns:
        A `Sweep`, with `table`, `by_seed` and `failures`.

    Examples:
        >>> tic.load_sweep("runs/depth").select("accuracy")  # doctest: +SKIP
    """
    stored = SweepFolder.read(Path(folder).expanduser().absolute())
    rows: list[list[Any]] = []
    failures = []
    for label, cell in stored.cells.items():
        for seed in cell.seeds:
            numbers = _rows(stored.run(cell, seed), stored.measured_by)
            if error := stored.errors.get(f"{label}/{seed}", None if numbers else _UNFINISHED):
                failures.append((label, seed, error))
            if not error or stored.measured_by is None:  # which may have failed in `measure` alone
                rows += [[label, cell.preset, *cell.values.values(), seed, *n] for n in numbers]
    if failures:
        message = "Runs without a result: {}. The first is {}, seed {}: {} See `failures`."
        # Unlike `warn`, this speaks again when a notebook's cell is run again.
        warnings.warn_explicit(message.format(len(failures), *failures[0]), UserWarning, "sweep", 0)
    grid_keys = list(next(iter(stored.cells.values())).values)
    keys = ["cell", "preset", *grid_keys]
    by_seed = _latest(pd.DataFrame(rows, columns=[*keys, "seed", *COLUMNS[:4], "call"]))
    identities = {label: cell.identity for label, cell in stored.cells.items()}
    return Sweep(
        stored.path,
        grid_keys,
        over_seeds(by_seed, keys),
        by_seed,
        pd.DataFrame(failures, columns=["cell", "seed", "error"]),
        {label: identity.config for label, identity in identities.items()},
        {label: departure(identity) for label, identity in identities.items()},
        {label: identity.sampler for label, identity in identities.items()},
    )
