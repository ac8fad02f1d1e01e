"""`plot`: our own tables as their schemas say, and any other table whole."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from torch import Tensor, float32, promote_types

from ticircuits.boundary import checked
from ticircuits.circuits import Circuit
from ticircuits.errors import InputError, require_choice
from ticircuits.viz.diagram import circuit_diagram
from ticircuits.viz.generic import (
    MOST_NAMES,
    bars,
    heatmap,
    lines,
    matrix_plot,
    require_no_infinity,
    scatter,
)
from ticircuits.viz.heads import attention_in, attention_map, head_map, is_grid_of_heads
from ticircuits.viz.marks import MEASURE, Marks
from ticircuits.viz.schemas import QUANTITIES, Schema, is_number, is_text, schema_of, tidy
from ticircuits.viz.special import DRAWERS
from ticircuits.viz.style import PALETTE, interval_columns, literal, title_of

# The keys that go along the x axis of a map: those of the first set that a table has.
_ACROSS = (
    ("receiver", "input"),
    ("other_model", "other_layer"),
    ("query", "key", "read", "written"),
    ("role", "position"),
)
_MOST_BARS, _MOST_LINES = 200, 48


def _ask(why: str, table: pd.DataFrame) -> InputError:
    levels = [name for name in table.index.names if name != "row"]
    names = ", ".join(map(repr, [*levels, *table][:12]))
    return InputError(f"{why} Say what to draw with x= and y=. The columns are {names}.")


def _measures(table: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """The columns of numbers, but for those that are drawn as another's interval."""
    numbers = [name for name in columns if name in table and is_number(table[name])]
    ends = {end for name in numbers for end in interval_columns(table, name)}
    return [name for name in numbers if name not in ends]


def _shown(table: pd.DataFrame, schema: Schema | None) -> list[str]:
    if schema and schema.is_all_in(table):
        main = _measures(table, schema.main)
        if table[main].notna().any(axis=None):
            return main
        # As when a patch has no gap to be a share of.
        others = _measures(table.dropna(axis="columns", how="all"), schema.columns)
        return others[:1] or main
    for name, column in table.items():
        is_declared = schema and name in schema.sometimes.split()
        if not (is_number(column) or is_text(column) or is_declared):
            raise _ask(f"The column {name!r} is neither plain numbers nor plain text.", table)
    return _measures(table, list(table))


def _with_stderr(table: pd.DataFrame, of: str) -> pd.DataFrame:
    if of not in table:
        raise _ask(f"`stderr` is that of `{of}`, which this table lacks.", table)
    reach = 1.96 * table.stderr
    return table.assign(**{f"{of}_low": table[of] - reach, f"{of}_high": table[of] + reach})


def _quantity(index: pd.Index, x: str | None) -> str | None:
    """The level to draw lines along, if there is one."""
    levels = index.to_frame(index=False).dropna(axis="columns")
    for name, values in levels.items():
        is_continuous = values.dtype.kind in "fM" or len(values) > _MOST_BARS
        is_wanted = name == x if x else name in QUANTITIES or (index.nlevels == 1 and is_continuous)
        if is_wanted and values.dtype.kind in "iufM":
            return str(name)
    return None


def _whole(table: pd.DataFrame, measures: list[str], title: str, x: str | None) -> go.Figure:
    """Lines along a quantity, a map of heads or of two kinds of label, or else bars."""
    along = _quantity(table.index, x)
    if along is None and x is None and is_grid_of_heads(table):
        return head_map(table, measures, title)
    marks = Marks.of(table, measures, along)
    if along is not None:
        is_legible = marks.names(marks.besides([along])).nunique() <= _MOST_LINES
        return lines(marks, along, title) if is_legible else heatmap(marks, [along], title)
    keys = marks.besides([MEASURE])
    wide = next((names for names in _ACROSS if set(names) & set(keys)), ())
    across = [key for key in keys if key in wide]
    if x is None and 0 < len(across) < len(keys):
        return heatmap(marks, across, title)
    # If one key tells the rows apart, the others only describe them.
    is_list = any(marks.keys[key].nunique() == len(table) for key in keys)
    across = keys if is_list and x is None else keys[-1:]
    n_colours = marks.names(marks.besides(across)).nunique()
    if n_colours <= len(PALETTE) and len(table) <= (MOST_NAMES if is_list else _MOST_BARS):
        return bars(marks, across, title)
    return heatmap(marks, [MEASURE] if is_list and measures[1:] else keys[-1:], title)


def _against(table: pd.DataFrame, x: str, measures: list[str], title: str) -> go.Figure:
    require_choice("column or level for x", x, [*table.index.names, *table])
    if x in table and is_number(table[x]):
        return scatter(Marks.of(table, measures), table[x], title_of(x), title)
    if x not in table.index.names:
        table = table.set_index(x, append=True)
    others = [name for name in table.index.names if name != x]
    if table.index.get_level_values(x).is_unique:
        table = table.droplevel(others)
    elif others:
        table = table.reorder_levels([*others, x])
    return _whole(table, measures, title, x)


def _table_plot(table: pd.DataFrame, x: str | None, chosen: list[str]) -> go.Figure:
    for name in chosen:
        require_choice(
            "column of numbers", name, [each for each in table if is_number(table[each])]
        )
    schema = schema_of(table, joined=bool(chosen))
    measures = chosen or [name for name in _shown(table, schema) if name != x]
    if schema and schema.stderr_of and "stderr" in table and measures != ["stderr"]:
        if schema.stderr_of in table or not chosen:
            table = _with_stderr(table, schema.stderr_of)
        measures = chosen or [name for name in measures if name != "stderr"]
    if not measures:
        raise _ask("This table has no column of numbers besides its labels.", table)
    require_no_infinity(table[measures].astype(float).to_numpy())
    title = "Value" if measures[1:] else title_of(measures[0])
    if schema and schema.is_all_in(table) and measures == _measures(table, schema.main):
        title = schema.title or title
    if x is not None:
        return _against(table, x, measures, title)
    if measures[1:] and not chosen and table.index.names == ["row"] and is_number(table.index):
        raise _ask("Nothing labels the rows of this table.", table)
    has_own_index = schema and table.index.is_unique and table.index.names in schema.indexes
    if schema and has_own_index and schema.kind in DRAWERS:
        return DRAWERS[schema.kind](table, measures) or _whole(table, measures, title, None)
    return _whole(table, measures, title, None)


@checked
@literal
def plot(
    result: pd.DataFrame | pd.Series | Tensor | np.ndarray | Circuit,
    column: str | int | None = None,
    *,
    x: str | int | None = None,
    y: str | int | Sequence[str | int] | None = None,
) -> go.Figure:
    """Draw a result as bars, lines, a map or a scatter.

    One of our tables shows its main measure, also after a concat, a selection of rows or a trip
    through CSV. Any other table has all its numbers drawn, or you are asked for `x` and `y`.
    Columns such as `accuracy_low` and `accuracy_high` are drawn as the interval of `accuracy`.

    Args:
        result: A table of ours or yours, a matrix such as a QK circuit, or a `Circuit`.
        column: The one column to show. It is the same as `y`.
        x: The column, or level of the index, to put along the x axis.
        y: The column of numbers to show, or a list of them.

    Returns:
        A plotly figure.

    Examples:
        >>> viz.plot(tic.load("icl").history, "loss").layout.yaxis.title.text
        'Loss'
        >>> scores = circuits.head_scores(model, episodes)
        >>> viz.plot(scores, x="previous_token", y="induction").layout.xaxis.title.text
        'Previous token'
    """
    if column is not None and y is not None:
        raise InputError("Give `column` or `y`, not both.")
    y = column if y is None else y
    if not isinstance(result, pd.DataFrame | pd.Series):
        if (x, y) != (None, None):
            raise InputError("Only a table has columns to choose from.")
        if isinstance(result, Circuit):
            return circuit_diagram(result)
        if isinstance(result, Tensor):  # NumPy has no bfloat16
            result = result.detach().cpu().to(promote_types(result.dtype, float32)).numpy()
        return matrix_plot(result)
    if result.empty:
        raise InputError("This table is empty, so there is nothing to draw.")
    if (x, y) == (None, None) and (patterns := attention_in(result)) is not None:
        return attention_map(patterns)
    chosen = [] if y is None else list(map(str, y if isinstance(y, list) else [y]))
    table = tidy(result, chosen)
    figure = _table_plot(table, None if x is None else str(x), chosen)
    # pandas keeps a patch's notes when other columns are added, which they do not describe.
    is_patch = set(chosen or table) <= {"effect", "stderr", "normalised", "n", "value"}
    if is_patch and {"site", "direction", "has_gap"} <= set(notes := result.attrs):
        remark = "" if notes["has_gap"] else ": clean and corrupt outputs hardly differ"
        figure.update_layout(title=f"Patching {notes['site']} ({notes['direction']}){remark}")
    return figure
