"""The tables that the package returns, each known by the exact names of its levels and columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go

from ticircuits.viz import special
from ticircuits.viz.behaviour import pair_plot, pca_plot
from ticircuits.viz.heads import score_curves
from ticircuits.viz.style import interval_columns


@dataclass(frozen=True)
class Schema:
    """A column's interval, such as `accuracy_low` and `accuracy_high`, goes without saying."""

    levels: list[str]  # that it must have. A concat adds others.
    shown: list[str]  # the columns that are drawn unless others are chosen
    others: Sequence[str] = ()  # the rest of those that it always has
    sometimes: Sequence[str] = ()
    title: str = ""  # of the values shown
    along: str | None = None  # the level to draw lines along
    stderr_of: str | None = None
    # A plot of its own, for a table with no other levels: of what is shown, or of any one column.
    draw: Callable[[pd.DataFrame], go.Figure] | None = None
    draw_column: Callable[[pd.DataFrame, str], go.Figure] | None = None


_HEADS = ["layer", "head"]
_SCORES = ["previous_token", "induction", "mirror"]
_COUNTS = ["subjects", "trials"]
_TRIALS = ["trained", "items", "rt", *_COUNTS]
_PARAMETERS = ["step_size", "penalty", "conjunctivity", "c"]
_SCHEMAS = (
    # Behaviour
    Schema(["group"], ["accuracy"], ["margin"], _TRIALS, draw_column=special.group_bars),
    Schema(["distance"], ["margin"], ["accuracy"], _TRIALS, draw_column=special.group_bars),
    Schema(
        ["pair"],
        ["margin"],
        ["group", "distance", "accuracy"],
        ["output", *_TRIALS],
        draw_column=pair_plot,
    ),
    Schema(["effect"], ["value"], sometimes=["subjects"]),
    Schema(["model"], ["r2"], ["gain"], _PARAMETERS, title="R²"),
    Schema(["layer", "learner"], ["r2"], ["gain"], _PARAMETERS, title="R²", along="layer"),
    # Training
    Schema(["step", "pair"], ["margin"], ["accuracy"]),
    Schema(["step", *_HEADS], ["induction"], _SCORES, draw_column=score_curves),
    # Heads
    Schema(_HEADS, _SCORES, sometimes=["role", "stand_ins"], title="Score"),
    *(Schema(_HEADS, [name]) for name in (*_SCORES, "shapley")),
    Schema(["role"], ["attention"], ["per_token", "tokens", "n"]),
    Schema(["head"], ["margin"], ["stderr"], stderr_of="margin"),
    Schema([], ["norm"], ["identity"]),
    Schema(["input"], ["composition"]),
    # Patches and circuits
    Schema(
        [], ["normalised"], ["effect", "stderr", "n"], title="Share of the gap", stderr_of="effect"
    ),
    Schema(["input"], ["effect"], ["n"]),
    Schema([], ["exact", "estimate"], draw=special.agreement),
    Schema(["episode"], ["model", "circuit", "empty"], [], ["metric"], draw=special.circuit_run),
    Schema(["n_edges"], ["r2", "faithfulness", "random"], along="n_edges", draw=special.curve),
    Schema(["baseline"], ["r2", "accuracy", "model_accuracy", "faithfulness"]),
    # Representations
    Schema(["layer"], ["r2", "shuffled_r2", "untrained_r2"], title="Cross-validated R²"),
    Schema(["strength"], ["steered", "random"], title="Mean of the metric", along="strength"),
    Schema(["subspace"], ["when_changed"], ["accuracy", "r"], ["directions"]),
    Schema(["item"], ["position"], sometimes=["explained", "inner_span"]),
    Schema(["other_layer"], ["cka"], ["rsa"], title="CKA"),
    Schema(
        ["episode", "layer"], ["margin"], ["readout"], ["lens", "top"], draw=special.running_answers
    ),
    # Subjects' trials
    Schema(["trial"], ["accuracy"], _COUNTS, ["rt"], along="trial"),
    Schema(["contrast"], ["accuracy"], _COUNTS, ["rt", "paired"]),
    Schema(
        ["learner"],
        ["log_likelihood"],
        ["vs_ceiling", "bic"],
        ["vs_best", "tied_with_best", "beats_nulls"],
    ),
    Schema(["learner"], ["difference"]),
    # Sweeps, after `labelled_sweep`
    Schema(["name"], ["value"], sometimes=["seeds"]),
)


def _with_columns_from_the_call(columns: list[str]) -> list[Schema]:
    """A metric, a `record`, a number of components or an analysis gives these their columns."""
    return [
        Schema(["head"], columns[:1], ["change"]),
        Schema(["step"], ["loss"], ["train_accuracy"], columns, draw_column=special.history),
        Schema(["pair"], ["PC1"], ["PC1_explained"], columns, draw=pca_plot),
        Schema(["episode"], ["PC1"], ["PC1_explained"], columns, draw=pca_plot),
        Schema(["step"], columns),
    ]


def schema_of(table: pd.DataFrame) -> Schema | None:
    ends = {end for name in table for end in interval_columns(table, name)}
    columns = [name for name in table if name not in ends]
    for schema in (*_SCHEMAS, *_with_columns_from_the_call(columns)):
        always = {*schema.shown, *schema.others}
        has_columns = always <= set(columns) <= always.union(schema.sometimes)
        if has_columns and any(table.index.names) and set(schema.levels) <= set(table.index.names):
            return schema
    return None


def labelled_sweep(table: pd.DataFrame) -> pd.DataFrame:
    """A sweep's `table` or `by_seed` with its labels as levels. Any other table is left as it is.

    A cell's name says what its settings are, so their columns are left out.
    """
    if not {"cell", "model", "measure", "name", "value"} <= set(table):
        return table
    differing = [
        name
        for name in ("cell", "seed", "model", "measure")
        if name in table and table[name].nunique() > 1
    ]
    labelled = table.set_index([*differing, "name"], append=True)
    return labelled.droplevel(table.index.nlevels - 1).filter(["value", "low", "high", "seeds"])
