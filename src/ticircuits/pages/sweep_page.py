"""The report page for a sweep."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from ticircuits import viz
from ticircuits.config import GROUPS
from ticircuits.errors import RunFolderError
from ticircuits.pages.parts import RUN_TERMS, group_terms
from ticircuits.pages.story import headline, plain_headline, training, what_was_tested
from ticircuits.study.measures import over_seeds
from ticircuits.study.sweep_results import Sweep
from ticircuits.study.verdicts import accuracies, that_learned, with_interval
from ticircuits.viz.pages import render
from ticircuits.viz.sweeps import grid_panels

_TABLES = {
    "accuracy": "Accuracy by group",
    "trained": "The share of each group's pairs that training asked",
    "own": "Your own measures",
    "effect": "Effects, in units of margin",
    "heads": "Head scores",
    "pca": "Principal components",
    "weights_accuracy": "Accuracy when the answer is only in the weights",
    "conflict_accuracy": "Agreement with the context when it contradicts the weights",
}
_COLUMNS = {
    "pc1_variance": "PC1's share of variance",
    "pc2_variance": "PC2's share of variance",
    "r": "PC1's correlation with signed distance",
    "r_inner": "the same over inner pairs",
    "r_within_sign": "and among those of one answer",
    "r2": "R²",
}


def interval_table(table: pd.DataFrame, measure: str, index: list[str]) -> pd.DataFrame:
    """One measure of a sweep's table as text with intervals, with a column for each name."""
    rows = table[table.measure == measure]
    texts = [with_interval(*numbers) for numbers in rows[["value", "low", "high"]].to_numpy()]
    wide = rows.assign(text=texts).pivot_table("text", index, "name", aggfunc="first", sort=False)
    order = sorted(wide, key=lambda name: (*GROUPS, name).index(name))
    titles = {} if measure == "own" else _COLUMNS
    return wide[order].fillna("–").rename(columns=titles).reset_index(allow_duplicates=True)


def _cell(sweep: Sweep, name: str, claims: pd.DataFrame) -> dict[str, Any]:
    rows = sweep.by_seed[sweep.by_seed.cell == name]
    config, learned = sweep.configs[name], that_learned(rows)
    cell = {"name": name, "claims": claims[claims.run == name]}
    if why := sweep.departures[name]:
        words = plain_headline(accuracies(over_seeds(rows)), config)
        return cell | {"headline": words, "about": what_was_tested(config, why)}
    about = training(config)
    if 0 < learned.seed.nunique() < rows.seed.nunique():
        about += (
            f" Only {learned.seed.nunique()} of its {rows.seed.nunique()} finished seeds learned "
            "their training task. Its verdicts rest on those, and plots and other tables on all."
        )
    if learned.seed.nunique() == 1:
        about += " One seed says nothing of how seeds differ, so no verdict on it is clear."
    words = headline(accuracies(over_seeds(learned)), len(learned) > 0)
    return cell | {"headline": words, "about": about}


def _by_pair(sweep: Sweep, column: str, references: Sequence[str] = ()) -> dict[str, go.Figure]:
    return {
        f"{cell} (seeds: {rows.seeds.max()})": viz.cell_pairs(
            rows, sweep.tasks[str(cell)], column, references
        )
        for cell, rows in sweep.table.groupby("cell", sort=False)
    }


def sweep_page(sweep: Sweep) -> str:
    table, claims = sweep.table, sweep.claims()
    if table.empty:
        raise RunFolderError(f"No run of {sweep.folder} has finished. {sweep.failures.error[0]}")
    ours = table[table.model == "transformer"]
    figures = {
        "Accuracy for each pair, both orders pooled": _by_pair(sweep, "accuracy"),
        "Margin for each pair, as in the paper's Figure 6": _by_pair(sweep, "margin"),
    }
    for key in sweep.grid_keys:
        if table[key].nunique() > 1:
            figures[f"Accuracy against {key}"] = grid_panels(table, key, sweep.grid_keys)
    return render(
        "sweep.html",
        cells=[_cell(sweep, name, claims) for name in table.cell.unique()],
        finished=len(sweep.by_seed[["cell", "seed"]].drop_duplicates()),
        failures=sweep.failures,
        terms=[*RUN_TERMS, *group_terms(set(ours.name))],
        figures=figures,
        with_references=_by_pair(sweep, "accuracy", ("gd_2", "ridge", "kernel")),
        tables={
            title: interval_table(ours, measure, ["cell"])
            for measure, title in _TABLES.items()
            if measure in set(ours.measure)
        },
        references=interval_table(table, "accuracy", ["cell", "model"]),
        fits=interval_table(table, "fit", ["cell", "model"]),
    )
