"""Which item each cell names, and the order of those items."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from ticircuits.errors import InputError
from ticircuits.spreadsheets import as_text, each_value, is_nothing


def _key(text: str) -> str:
    """Digits stay text, since two long ids may round to one number."""
    if number := re.fullmatch(r"(-?)0*(\d+)(?:[.,](\d+))?", text):
        sign, whole, decimals = number.groups("")
        return f"{sign}{whole}.{decimals}" if decimals.strip("0") else sign + whole
    return " ".join(text.lower().split())


def item_keys(cells: pd.Series) -> pd.Series:
    """3, 3.0 and 3,0 are one item, as are b and B. A cell with nothing gives ""."""
    keys = np.array([_key(text) for text in cells.cat.categories], dtype=object)
    return each_value(cells, keys).mask(is_nothing(cells), "")


def _default_order(items: list[str]) -> list[str]:
    if all(item.isdecimal() for item in items):
        places = {item: int(item) for item in items}
    elif all(len(item) == 1 and item.isalpha() for item in items):
        places = {item: ord(item) for item in items}
    else:
        raise InputError(
            f"The items are {', '.join(sorted(items)[:12])}. Give their order from the top with "
            "ranking."
        )
    order = sorted(items, key=lambda item: places[item])
    if places[order[-1]] - places[order[0]] != len(order) - 1:
        raise InputError(
            f"The items {', '.join(order[:30])} have gaps, so their distances are unclear. List "
            "all of the hierarchy from the top with ranking."
        )
    return order


def item_order(pairs: pd.DataFrame, scored: pd.Series, ranking: Sequence | str | None) -> list[str]:
    """From the top. Without a ranking, the items are those that trials link to the scored ones."""
    if ranking is not None:
        listed = ranking.split(",") if isinstance(ranking, str) else list(ranking)
        order = list(item_keys(as_text(pd.Series(listed, dtype=object))))
        if len(set(order)) < len(order) or "" in order:
            raise InputError("ranking lists an item twice, or an empty one.")
    else:
        distinct = pairs.drop_duplicates().to_numpy()
        linked = DisjointSet(distinct.ravel())
        for first, second in distinct:
            linked.merge(first, second)
        tested = set(pairs[scored].drop_duplicates().to_numpy().ravel())
        order = _default_order(list(set().union(*map(linked.subset, tested))))
    if not 3 <= len(order) <= 26:
        raise InputError(f"A hierarchy has 3 to 26 items, and this one has {len(order)}.")
    return order
