"""The tables that the package returns, each known by the exact names of its levels and columns."""

import re
from dataclasses import dataclass
from itertools import takewhile

import pandas as pd
from pandas.api.types import is_any_real_numeric_dtype, is_float_dtype

from ticircuits.behaviour.effects import EFFECTS
from ticircuits.circuits.nodes import PATH_LEVELS, Node
from ticircuits.config import GROUPS

QUANTITIES = ("step", "trial", "strength", "n_edges")  # levels that are drawn along an axis
_DECIMAL = re.compile(r"\s*[-+]?\d*[.,]\d+(e[-+]?\d+)?\s*")
_ALWAYS_LEVELS = ("layer", "head", "episode", *PATH_LEVELS, *QUANTITIES)


def _spelled(names: str) -> list[str]:
    return re.sub(r"(\S+)±", r"\1 \1_low \1_high", names).split()


@dataclass(frozen=True)
class Schema:
    """Names are separated by spaces, and "x±" stands for x, x_low and x_high."""

    kind: str
    levels: str  # "a b or c" means the levels a and b, or the level c. A concat may add others.
    shown: str  # the columns that are drawn unless others are chosen
    hidden: str = ""  # its other columns. A table that lacks one was cut, so all of it is wanted.
    sometimes: str = ""
    title: str = ""  # of the values shown
    stderr_of: str = ""

    @property
    def indexes(self) -> list[list[str]]:
        return [form.split() for form in self.levels.split(" or ")]

    @property
    def main(self) -> list[str]:
        return _spelled(self.shown)

    @property
    def columns(self) -> list[str]:
        return _spelled(f"{self.shown} {self.hidden}")

    def has_level(self, name: object) -> bool:
        return any(name in levels for levels in self.indexes)

    def is_all_in(self, table: pd.DataFrame) -> bool:
        has_levels = any(set(levels) <= set(table.index.names) for levels in self.indexes)
        return has_levels and set(self.columns) <= set(table)

    def covers(self, table: pd.DataFrame) -> bool:
        return set(table) <= {*self.columns, *_spelled(self.sometimes)}


_PARTS = ("layer", "layer head", "site", " ".join(PATH_LEVELS))
_PLACES = " or ".join(f"{part} {where}" for part in _PARTS for where in ("", "role", "position"))
_SCORES = "previous_token induction mirror"
_GROUPS = " ".join(f"{group}±" for group in GROUPS)
_EFFECTS = " ".join(f"{name}_effect±" for name in EFFECTS)
_TRIALS = "trained items rt± subjects trials"
_COMPONENTS = " ".join(f"PC{number} PC{number}_explained" for number in range(1, 65))
_PARAMETERS = "step_size penalty conjunctivity c"
SCHEMAS = (
    Schema("by_group", "group", "accuracy±", "margin±", _TRIALS),
    Schema("by_distance", "distance", "margin±", "accuracy±", _TRIALS),
    Schema("by_pair", "pair", "margin±", "group distance accuracy±", f"output± {_TRIALS}"),
    Schema("effects", "effect", "value", "low high", "subjects"),
    Schema("history", "step", "loss", "train_accuracy adjacent", f"{_GROUPS} {_EFFECTS}"),
    Schema("pair_history", "step pair", "margin", "accuracy", "margin± accuracy±"),
    Schema("head_history", "step layer head", "induction", "previous_token mirror", "induction±"),
    Schema("head_scores", "layer head", _SCORES, title="Score"),
    Schema("circuit_heads", "layer head", _SCORES, "role", "stand_ins", "Score"),
    Schema("attention_by_role", "layer head role", "attention", "per_token tokens", "n"),
    Schema(
        "patch",
        _PLACES,
        "normalised",
        "effect stderr",
        "n",
        title="Share of the gap",
        stderr_of="effect",
    ),
    Schema("agreement", _PLACES, "exact estimate"),
    Schema("direct_attribution", "layer head", "margin", "stderr", stderr_of="margin"),
    Schema("contributions", "episode layer head", "value"),
    Schema("qk_blocks", "layer head query key", "norm", "identity"),
    Schema("ov_blocks", "layer head read written", "norm", "identity"),
    Schema(
        "pca",
        "pair or episode",
        "PC1 PC2",
        "target",
        f"pair group signed_distance r r_inner {_COMPONENTS}",
    ),
    Schema("probe", "layer", "r2 shuffled_r2 untrained_r2", title="Cross-validated R²"),
    Schema("steer", "strength", "steered random"),
    Schema("interchange", "subspace", "when_changed", "accuracy r", "directions"),
    Schema("item_ranks", "item", "position±", "", "explained inner_span"),
    Schema("similarity", "model layer other_model other_layer", "cka", "rsa", title="CKA"),
    Schema("running_answers", "episode layer", "readout lens"),
    Schema("fit", "model", "r2", "gain", _PARAMETERS, "R²"),
    Schema("by_layer", "layer learner", "r2", "gain", _PARAMETERS, "R²"),
    Schema("run_circuit", "episode", "model circuit empty", sometimes="metric"),
    Schema("curve", "n_edges", "r2± faithfulness random"),
    Schema("baselines", "baseline", "r2± accuracy± model_accuracy± faithfulness±"),
    Schema("learning_curve", "trial", "accuracy±", "subjects trials", "rt±"),
    Schema("contrast", "contrast", "accuracy±", "subjects trials", "rt± paired"),
    Schema(
        "scores",
        "learner",
        "log_likelihood±",
        "vs_ceiling± bic",
        "vs_best± tied_with_best beats_nulls",
    ),
)


def schema_of(table: pd.DataFrame, joined: bool = False) -> Schema | None:
    """The schema that has every column of a table or, if it may be `joined`, that is all in it."""
    schemas = list(SCHEMAS)
    if "change" in table:  # the first column of an ablation is named after the user's metric
        schemas.append(Schema("ablation", "layer head or head", f"{table.columns[0]}±", "change"))

    def closeness(schema: Schema) -> tuple[bool, int]:
        return schema.is_all_in(table), sum(map(schema.has_level, table.index.names))

    fitting = [s for s in schemas if s.covers(table) or (joined and s.is_all_in(table))]
    return max((s for s in fitting if closeness(s)[1]), key=closeness, default=None)


def is_number(column: object) -> bool:
    return is_any_real_numeric_dtype(column)


def is_text(column: pd.Series) -> bool:
    """Labels, and not measurements that were read as text or are kept in arrays."""
    if is_number(column) or column.dtype.kind in "cm":
        return False
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.CategoricalDtype):
        return True
    cells = column.dropna().tolist()
    return all(isinstance(cell, Node) and not _DECIMAL.fullmatch(str(cell)) for cell in cells)


def _numbered(names: list[str]) -> list[str]:
    """Each repeat gets its number."""
    repeats = pd.Series(names).groupby(names).cumcount()
    return [f"{name} ({n + 1})" if n else name for name, n in zip(names, repeats, strict=True)]


def _stacked(table: pd.DataFrame) -> pd.DataFrame:
    """Named levels of the columns, as after `unstack`, label numbers as those of the rows do."""
    names = table.columns.names
    measure = [number for number, name in enumerate(names) if name is None][-1:]
    labels = [number for number in range(len(names)) if number not in measure]
    if not labels or table.columns.has_duplicates:
        return table
    stacked = table.stack(labels, future_stack=True)
    return stacked if measure else stacked.to_frame("value")


def _can_label(column: pd.Series) -> bool:
    return column.name in QUANTITIES or not is_float_dtype(column)


def _levels_among(table: pd.DataFrame) -> list[str]:
    """The columns that label the rows, after `reset_index` or a CSV file."""
    labels = [
        name
        for name, column in table.items()
        if is_text(column) or (name in _ALWAYS_LEVELS and _can_label(column))
    ]
    leading: list[str] = []
    for name in takewhile(lambda name: _can_label(table[name]), table.columns[:-1]):
        leading.append(name)
        indexed = table.head(0).set_index(leading)
        if (schema := schema_of(indexed)) and schema.has_level(name):
            are_known = all(each in labels or schema.has_level(each) for each in leading)
            if are_known or schema.is_all_in(indexed):
                return leading
    return labels


def tidy(result: pd.DataFrame | pd.Series, wanted: list[str]) -> pd.DataFrame:
    """With the rows' labels in the index, and a name of its own for every level and column."""
    if isinstance(result, pd.Series):
        result = result.to_frame("value" if result.name is None else str(result.name))
    table = _stacked(result).infer_objects()
    table = table.set_axis(_numbered(list(map(str, table.columns))), axis=1)
    if table.index.names == [None] and pd.api.types.is_integer_dtype(table.index):
        if "Unnamed: 0" in table and table["Unnamed: 0"].is_unique:  # an index without a name
            table = table.set_index("Unnamed: 0").rename_axis(None)
        if levels := [name for name in _levels_among(table) if name not in wanted]:
            table = table.set_index(levels)
    unnamed = "table" if table.index.nlevels > 1 else "row"
    names = [unnamed if name in (None, "Unnamed: 0") else str(name) for name in table.index.names]
    return table.rename_axis(_numbered(names))
