"""A table as what is to be drawn: a row for each number, with the words that say which it is."""

from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

from ticircuits.circuits import nodes
from ticircuits.errors import InputError
from ticircuits.viz.style import estimates, title_of, words

_PREFIXES = {"layer": "L", "other_layer": "L", "head": "H", "key": "→ ", "written": "→ "}
_LAYERS = {"head": "layer", "sender_head": "sender_layer", "receiver_head": "receiver_layer"}


def distinct(names: Iterable[str]) -> list[str]:
    """plotly merges places that have one name, so repeats get spaces of no width."""
    seen, kept = Counter[str](), []
    for name in names:
        kept.append(name + "\u200b" * seen[name])
        seen[name] += 1
    return kept


def _name(labels: dict) -> str:
    """A row's labels by level, in words such as "L1H3 query"."""
    said = {level: _PREFIXES.get(level, "") + words(label) for level, label in labels.items()}
    for head, layer in _LAYERS.items():
        if head in labels and layer in labels:
            said[head] = nodes.name(labels[layer], labels[head])
            del said[layer]
    if isinstance(labels.get("head"), str) and "layer" not in labels:  # such as "mlp"
        said["head"] = labels["head"]
    return " ".join(said.values())


def names_of(index: pd.Index, levels: Sequence[object] | None = None) -> list[str]:
    """Each row's name, by all levels or by some. Only rows with the same labels share one."""
    kept = [n for n, name in enumerate(index.names) if levels is None or name in levels]
    keys = [index.names[n] or n for n in kept]
    rows = list(map(tuple, index.to_frame().iloc[:, kept].to_numpy(object)))
    unique = dict.fromkeys(rows)
    said = distinct(_name(dict(zip(keys, row, strict=True))) for row in unique)
    names = dict(zip(unique, said, strict=True))
    return [names[row] for row in rows]


def title_of_levels(levels: Iterable[object]) -> str:
    return title_of(", ".join(str(level) for level in levels if level))


def marks(table: pd.DataFrame, columns: Sequence[str], across: Sequence[str]) -> pd.DataFrame:
    """Each number's `value`, `low` and `high`, its place `x` by the levels `across`, and the
    `series` that it is in by its column and the other levels."""
    if missing := {*across, *columns} - {*table.index.names, *table}:
        raise InputError(f"This plot needs a table with {sorted(missing)}.")
    rows = pd.concat({name: estimates(table, name) for name in columns}, names=[""])
    others = [level for level in table.index.names if level not in across]
    series = names_of(rows.index, ["", *others] if columns[1:] else others)
    return rows.assign(x=names_of(rows.index, across), series=series)
