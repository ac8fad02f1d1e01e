"""Plots of a sweep's table. Error bars are 95% intervals over seeds."""

from collections.abc import Mapping, Sequence

import pandas as pd
import plotly.graph_objects as go

from ticircuits.config import GROUPS, Task
from ticircuits.viz.behaviour import pair_plot
from ticircuits.viz.grid import panels
from ticircuits.viz.style import GROUP_COLOURS, canvas, error_bars, guide_line, text, words


def _pair_table(rows: pd.DataFrame, task: Task, column: str) -> pd.DataFrame:
    """One model's rows, in the form of `Evaluation.by_pair`."""
    table = rows[rows.measure == f"pair_{column}"].set_index("name")[["value", "low", "high"]]
    pairs, trained = (
        task.select(*table.index),
        rows.query("measure == 'trained' and value > 0").name,
    )
    return table.set_axis([column, f"{column}_low", f"{column}_high"], axis=1).assign(
        group=[task.group(pair) for pair in pairs],
        trained=["yes" if task.group(pair) in set(trained) else "no" for pair in pairs],
        distance=[abs(task.signed_distance(pair)) for pair in pairs],
    )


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
    models = ("transformer", *references)
    tables = {model: _pair_table(rows[rows.model == model], task, column) for model in models}
    return pair_plot(tables.pop("transformer"), column, tables)


def figure6(
    table: pd.DataFrame, tasks: Mapping[str, Task], references: Sequence[str] = (), columns: int = 2
) -> go.Figure:
    """Figure 6: accuracy for each pair, with a panel for each cell of a sweep.

    Args:
        table, tasks: A `Sweep`'s.
        references: Reference models to draw beside each, such as "ridge".
        columns: Panels in a row.

    Returns:
        A plotly figure.

    Examples:
        >>> viz.figure6(sweep.table, sweep.tasks)  # doctest: +SKIP
    """
    plots = {
        f"{cell} ({rows.seeds.max()} seeds)": cell_pairs(
            rows, tasks[str(cell)], "accuracy", references
        )
        for cell, rows in table.groupby("cell", sort=False)
    }
    return panels(plots, columns)


def group_plot(table: pd.DataFrame, key: str = "cell", measure: str = "accuracy") -> go.Figure:
    """Accuracy in each group of pairs, against one column of a sweep's table.

    Args:
        table: A `Sweep`'s.
        key: "cell", or a key of its grid.
        measure: "accuracy" or "margin".

    Returns:
        A plotly figure.

    Examples:
        >>> viz.group_plot(sweep.table, "n_layers")  # doctest: +SKIP
    """
    rows = table[(table.model == "transformer") & (table.measure == measure)]
    values = list(dict.fromkeys(rows[key]))
    groups = [group for group in GROUPS if group in set(rows.name)]
    figure = canvas(words(key).capitalize() * (key != "cell"), words(measure).capitalize())
    for number, group in enumerate(groups):
        part = rows[rows.name == group]
        figure.add_scatter(
            x=[
                values.index(value) + 0.12 * (number - (len(groups) - 1) / 2) for value in part[key]
            ],
            y=part.value,
            error_y=error_bars(part.value, part.low, part.high),
            name=words(group),
            mode="markers",
            marker={"color": GROUP_COLOURS[group], "size": 9},
        )
    labels = [text(value).replace(",", "<br>") for value in values]
    figure.update_xaxes(
        tickvals=list(range(len(values))), ticktext=labels, range=[-0.5, len(values) - 0.5]
    )
    guide_line(figure, 0.5)
    return figure.update_yaxes(range=[-0.02, 1.05]) if measure.endswith("accuracy") else figure


def grid_figure(table: pd.DataFrame, key: str, grid_keys: Sequence[str]) -> go.Figure:
    """`group_plot` with a panel for each preset, and each value of the grid's other keys.

    Args:
        table, grid_keys: A `Sweep`'s.
        key: The key to put along the x axis.

    Returns:
        A plotly figure.

    Examples:
        >>> viz.grid_figure(sweep.table, "n_layers", sweep.grid_keys)  # doctest: +SKIP
    """
    others = ["preset", *(other for other in grid_keys if other != key)]
    plots = {}
    for (preset, *values), rows in table.groupby(others, sort=False):
        fixed = (f"{name}={value}" for name, value in zip(others[1:], values, strict=True))
        plots[", ".join([str(preset), *fixed])] = group_plot(rows, key)
    return panels(plots)
