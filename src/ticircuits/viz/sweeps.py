"""Plots of a sweep's table. Error bars are 95% intervals over seeds."""

from collections.abc import Mapping, Sequence

import pandas as pd
import plotly.graph_objects as go

from ticircuits.boundary import checked
from ticircuits.config import GROUPS, Task
from ticircuits.errors import InputError, require_choice
from ticircuits.viz.behaviour import pair_plot
from ticircuits.viz.grid import panels
from ticircuits.viz.style import (
    canvas,
    estimates,
    group_colours,
    guide_line,
    literal,
    title_of,
    with_intervals,
    words,
)


def _require_sweep(table: pd.DataFrame, *keys: str) -> None:
    if table.empty or {"cell", "model", "measure", "name", "value", "low", "high"} - set(table):
        raise InputError("This plot needs a sweep's `table`, or some of its rows.")
    for key in keys:
        require_choice("column", key, map(str, table))


def _rows_of(table: pd.DataFrame, model: str, measure: str) -> pd.DataFrame:
    require_choice("model", model, table.model.unique())
    rows = table[table.model == model]
    require_choice("measure", measure, rows.measure.unique())
    return rows[rows.measure == measure]


def _pair_table(rows: pd.DataFrame, task: Task, model: str, column: str) -> pd.DataFrame:
    """One model's rows, in the form of `Evaluation.by_pair`."""
    table = _rows_of(rows, model, f"pair_{column}").set_index("name")[["value", "low", "high"]]
    if table.index.has_duplicates:
        raise InputError("These rows are of several cells. Select one, or use figure6.")
    pairs = task.select(table.index)
    trained = rows[(rows.model == model) & (rows.measure == "trained") & (rows.value > 0)].name
    return table.set_axis([column, f"{column}_low", f"{column}_high"], axis=1).assign(
        group=[task.group(pair) for pair in pairs],
        trained=["yes" if task.group(pair) in set(trained) else "no" for pair in pairs],
        distance=[abs(task.signed_distance(pair)) for pair in pairs],
    )


@checked
def cell_pairs(
    rows: pd.DataFrame, task: Task, column: str = "accuracy", references: Sequence[str] = ()
) -> go.Figure:
    """One cell of a sweep, pair by pair.

    Args:
        rows: That cell's part of `Sweep.table`.
        task: From `Sweep.tasks`.
        column: "accuracy" or "margin".
        references: Reference models to draw beside it, such as "ridge".

    Returns:
        A plotly figure.

    Examples:
        >>> viz.cell_pairs(sweep.table.query("cell == 'icl'"), sweep.tasks["icl"])  # doctest: +SKIP
    """
    _require_sweep(rows)
    names = [references] if isinstance(references, str) else references
    fitted = [name for name in names if name in set(rows.model)]  # not every cell has each
    others = {name: _pair_table(rows, task, name, column) for name in fitted}
    return pair_plot(_pair_table(rows, task, "transformer", column), column, others)


@checked
def figure6(
    table: pd.DataFrame,
    tasks: Mapping[str, Task],
    references: Sequence[str] = (),
    columns: int = 2,
    column: str = "margin",
) -> go.Figure:
    """Figure 6: the margin of each pair, with a panel for each cell of a sweep.

    Args:
        table: A sweep's `table`.
        tasks: A sweep's `tasks`.
        references: Reference models to draw beside each, such as "ridge".
        columns: Panels in a row.
        column: "margin" or "accuracy".

    Returns:
        A plotly figure.

    Examples:
        >>> viz.figure6(sweep.table, sweep.tasks)  # doctest: +SKIP
    """
    _require_sweep(table, "seeds")
    for cell in table.cell.unique():
        require_choice("cell among `tasks`", cell, tasks)
    plots = {
        f"{cell} ({rows.seeds.max()} seeds)": cell_pairs(rows, tasks[str(cell)], column, references)
        for cell, rows in table.groupby("cell", sort=False)
    }
    return panels(plots, columns)


@checked
@literal
def group_plot(table: pd.DataFrame, key: str = "cell", measure: str = "accuracy") -> go.Figure:
    """Accuracy in each group of pairs, against one column of a sweep's table.

    Args:
        table: A sweep's `table`.
        key: "cell", or a key of its grid.
        measure: "accuracy" or "margin".

    Returns:
        A plotly figure.

    Examples:
        >>> viz.group_plot(sweep.table, "n_layers")  # doctest: +SKIP
    """
    _require_sweep(table, key)
    rows = _rows_of(table, "transformer", measure)
    values = list(dict.fromkeys(rows[key]))
    groups = [group for group in GROUPS if group in set(rows.name)]
    figure = canvas("" if key == "cell" else title_of(key), title_of(measure))
    for number, group in enumerate(groups):
        part = rows[rows.name == group]
        figure.add_scatter(
            x=[
                values.index(value) + 0.12 * (number - (len(groups) - 1) / 2) for value in part[key]
            ],
            **with_intervals(
                [f"{words(group)}, {cell}" for cell in part.cell], estimates(part, "value")
            ),
            name=words(group),
            mode="markers",
            marker={"color": group_colours()[group], "size": 9},
        )
    labels = [str(value).replace(",", "\n") for value in values]
    figure.update_xaxes(
        tickvals=list(range(len(values))), ticktext=labels, range=[-0.5, len(values) - 0.5]
    )
    guide_line(figure, 0.5 if measure.endswith("accuracy") else 0)
    return figure.update_yaxes(range=[-0.02, 1.05]) if measure.endswith("accuracy") else figure


def grid_panels(table: pd.DataFrame, key: str, grid_keys: Sequence[str]) -> dict[str, go.Figure]:
    _require_sweep(table, "preset", key, *grid_keys)
    others = ["preset", *(other for other in grid_keys if other != key)]
    plots = {}
    for (preset, *values), rows in table.groupby(others, sort=False):
        fixed = (f"{name}={value}" for name, value in zip(others[1:], values, strict=True))
        plots[", ".join([str(preset), *fixed])] = group_plot(rows, key)
    return plots


@checked
def grid_figure(table: pd.DataFrame, key: str, grid_keys: Sequence[str]) -> go.Figure:
    """`group_plot` with a panel for each preset, and each value of the grid's other keys.

    Args:
        table: A sweep's `table`.
        key: The key to put along the x axis.
        grid_keys: A sweep's `grid_keys`.

    Returns:
        A plotly figure.

    Examples:
        >>> viz.grid_figure(sweep.table, "n_layers", sweep.grid_keys)  # doctest: +SKIP
    """
    return panels(grid_panels(table, key, grid_keys))
