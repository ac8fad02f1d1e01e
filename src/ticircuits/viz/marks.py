"""A table as what is to be drawn: a row for each number, with the words that say which it is."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd

from ticircuits.circuits import nodes
from ticircuits.errors import InputError
from ticircuits.viz.style import GROUP_COLOURS, estimates, head_colour, title_of, words

MEASURE = ""  # the key that tells a table's columns apart
REPEAT = "repeated row"  # the key that tells rows with the same labels apart
_PARTS = {
    "head": ("layer", "head"),
    "sender": ("sender_layer", "sender_head"),
    "receiver": ("receiver_layer", "receiver_head"),
}
_PREFIXES = {"layer": "L", "other_layer": "L", "head": "H"}
_TARGETS = ("key", "written")


def distinct(names: Iterable[str]) -> list[str]:
    """plotly merges places that have one name, so repeats get spaces of no width."""
    seen, kept = Counter[str](), []
    for name in names:
        kept.append(name + "\u200b" * seen[name])
        seen[name] += 1
    return kept


def _label(level: str, value: object) -> str:
    if pd.isna(value) is True:
        return "–"
    if level in _TARGETS:
        return f"→ {words(value)}"
    return _PREFIXES.get(level, "") + str(value) if str(value).isdigit() else words(value)


@dataclass(frozen=True)
class Marks:
    """No two rows have the same `keys`. `numbers` has each one's `value`, `low` and `high`."""

    keys: pd.DataFrame
    numbers: pd.DataFrame
    colours: dict[str, str]  # of the names that have their own: heads, and groups of pairs

    @classmethod
    def of(cls, table: pd.DataFrame, measures: Sequence[str], along: str | None = None) -> "Marks":
        """The level `along` keeps its numbers. A layer and head become one key, such as "L1H3"."""
        levels = table.index.to_frame(index=False)
        if missing := {along, *measures} - {None, *levels, *table}:
            raise InputError(
                f"This plot needs a table with {', '.join(sorted(map(repr, missing)))}."
            )
        keys = pd.DataFrame({name: [_label(name, v) for v in levels[name]] for name in levels})
        colours = {words(group): shade for group, shade in GROUP_COLOURS.items()}
        for key, pair in _PARTS.items():
            if set(pair) <= set(levels) and along not in pair:
                parts = list(levels[list(pair)].itertuples(index=False))
                keys[pair[1]] = [nodes.name(*part) for part in parts]
                keys = keys.drop(columns=pair[0]).rename(columns={pair[1]: key})
                heads = {part for part in parts if all(str(n).isdigit() for n in part)}
                colours |= {nodes.name(*head): head_colour(*map(int, head)) for head in heads}
        if along is not None:
            keys[along] = levels[along]
        if keys.duplicated().any():  # as after a concat without keys
            copies = keys.groupby(list(keys), dropna=False).cumcount()
            keys.insert(0, REPEAT, [f"#{copy + 1}" for copy in copies])
        numbers = pd.concat([estimates(table, name) for name in measures], ignore_index=True)
        keys = pd.concat([keys] * len(measures), ignore_index=True)
        if len(measures) > 1:
            keys.insert(0, MEASURE, pd.Index(distinct(map(words, measures))).repeat(len(table)))
        return cls(keys, numbers, colours)

    def besides(self, keys: Sequence[str]) -> list[str]:
        return [key for key in self.keys if key not in keys]

    def names(self, keys: Sequence[str]) -> pd.Series:
        """Each number's name by some of the keys, such as "L1H3 query"."""
        rows = list(map(tuple, self.keys[list(keys)].to_numpy().tolist()))
        unique = list(dict.fromkeys(rows))
        joined = distinct(" ".join(map(str, row)) for row in unique)
        names = dict(zip(unique, joined, strict=True))
        return pd.Series([names[row] for row in rows], dtype=object)

    def title(self, keys: Sequence[str]) -> str:
        return title_of(", ".join(key for key in keys if key != MEASURE))
