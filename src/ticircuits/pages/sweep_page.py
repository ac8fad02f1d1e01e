"""The report page for a sweep."""

import pandas as pd

from ticircuits import viz
from ticircuits.config import GROUPS
from ticircuits.errors import RunFolderError
from ticircuits.study.sweep_results import Sweep
from ticircuits.study.verdicts import with_interval
from ticircuits.viz.pages import render


def interval_table(table: pd.DataFrame, measure: str, index: list[str]) -> pd.DataFrame:
    """One measure of a sweep's table as text with intervals, with a column for each name."""
    rows = table[table.measure == measure]
    texts = [with_interval(*numbers) for numbers in rows[["value", "low", "high"]].to_numpy()]
    wide = rows.assign(text=texts).pivot_table("text", index, "name", aggfunc="first", sort=False)
    order = sorted(wide, key=lambda name: (*GROUPS, name).index(name))
    return wide[order].fillna("–").reset_index()


def sweep_page(sweep: Sweep) -> str:
    table = sweep.table
    if table.empty:
        raise RunFolderError(f"No run of {sweep.folder} has finished. {sweep.failures.error[0]}")
    ours = table[table.model == "transformer"]
    measures = (
        "accuracy",
        "own",
        "effect",
        "heads",
        "pca",
        "weights_accuracy",
        "conflict_accuracy",
    )
    present = [measure for measure in measures if measure in set(ours.measure)]
    return render(
        "sweep.html",
        finished=len(sweep.by_seed[["cell", "seed"]].drop_duplicates()),
        failures=sweep.failures,
        trained_on_far_pairs=ours.query("measure == 'trained'").cell.unique(),
        figure6=viz.figure6(table, sweep.tasks),
        with_references=viz.figure6(table, sweep.tasks, ("gd_2", "ridge", "kernel")),
        grid={key: viz.grid_figure(table, key, sweep.grid_keys) for key in sweep.grid_keys},
        tables={measure: interval_table(ours, measure, ["cell"]) for measure in present},
        references=interval_table(table, "accuracy", ["cell", "model"]),
        fits=interval_table(table, "fit", ["cell", "model"]),
        claims=sweep.claims(),
    )
