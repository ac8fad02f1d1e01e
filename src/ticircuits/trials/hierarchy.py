"""Which items each trial showed, and where they stand in their list."""

import re
from collections.abc import Mapping, Sequence
from string import ascii_uppercase
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import bdtr

from ticircuits.errors import InputError
from ticircuits.spreadsheets import NOTHING, as_text, each_value, is_nothing, plain_text, texts
from ticircuits.trials.cells import keys, refuse, value_key

Order: TypeAlias = str | Sequence[Any]
Ranking: TypeAlias = Mapping[Any, Order] | Order | None
_GIVE_RANKING = "List the whole hierarchy from the top with ranking"


def item_pairs(first: pd.Series, second: pd.Series | None) -> pd.DataFrame:
    """The keys of each row's `first` and `second` item."""
    first, second = (first, second) if second is not None else _split(first)
    pairs = pd.DataFrame({"first": keys(first), "second": keys(second)})
    pairs.loc[is_nothing(first) & is_nothing(second)] = ""  # one item may be called "none"
    return pairs


def has_items(pairs: pd.DataFrame) -> np.ndarray:
    return pairs["first"].to_numpy(bool) | pairs["second"].to_numpy(bool)


def _split(cells: pd.Series) -> tuple[pd.Series, ...]:
    """Two items in one cell: "1|2", "cat, dog", '["A","B"]' or "AB"."""

    def items(text: str) -> list[str]:
        parts = [part for part in re.split(r"""\s*[|/,;>:_\[\]()"'-]\s*""", text) if part]
        parts = parts if len(parts) != 1 else parts[0].split()
        parts = list(text) if len(parts) == 1 and len(text) == 2 else parts
        return parts if len(parts) == 2 else [text, ""]

    found = np.array([items(text) for text in texts(cells)], dtype=object)
    empty = is_nothing(cells)
    return tuple(as_text(each_value(cells, found[:, slot]).mask(empty, "")) for slot in (0, 1))


def _linked_items(pairs: pd.DataFrame, scored: pd.Series) -> list[str]:
    """Those that trials link to the scored ones, which leaves out the items of a practice."""
    codes, items = pd.factorize(pairs.to_numpy().ravel())
    codes = codes.reshape(-1, 2)
    graph = coo_array((np.ones(len(codes)), tuple(codes.T)), shape=(len(items),) * 2)
    component = connected_components(graph, directed=False)[1]
    linked = items[np.isin(component, component[codes[scored.to_numpy(), 0]])]
    return [item for item in linked if item not in NOTHING]


def _default_order(items: list[str]) -> list[str]:
    """Numbers or letters say the order only if they run from the start, without a gap."""
    from_one = [str(number + 1) for number in range(len(items))]
    from_zero = [str(number) for number in range(len(items))]
    for order in (from_one, from_zero, list(ascii_uppercase[: len(items)])):
        if set(map(value_key, order)) == set(items):
            return order
    listed = ", ".join(sorted(items, key=lambda item: (len(item), item))[:30])
    raise InputError(
        f"The items are {listed[:300]}. They do not run from 1 or A, or they have gaps, so their "
        f"order and the list's ends are not known. {_GIVE_RANKING}."
    )


def _given_order(order: Order) -> list[str]:
    names = list(map(plain_text, order.split(",") if isinstance(order, str) else order))
    if len(set(map(value_key, names))) < len(names) or "" in names:
        raise InputError("ranking lists an item twice, or an empty one.")
    return names


def rank(
    pairs: pd.DataFrame, scored: pd.Series, lists: pd.Series, ranking: Ranking
) -> tuple[pd.DataFrame, dict[str, tuple[str, ...]]]:
    """Each trial's `first` and `second` place, -1 if not ranked, and `n_items`; and the rankings.

    `lists` names the ranking that holds for each trial.
    """
    given = {value_key(k): v for k, v in ranking.items()} if isinstance(ranking, Mapping) else {}
    places, rankings = np.full((len(pairs), 3), -1), {}
    for name, rows in lists.groupby(lists.to_numpy(), sort=False).indices.items():
        if not scored.iloc[rows].any():
            continue
        if ranking is None:
            order = _default_order(_linked_items(pairs.iloc[rows], scored.iloc[rows]))
        elif not isinstance(ranking, Mapping):
            order = _given_order(ranking)
        elif value_key(name) in given:
            order = _given_order(given[value_key(name)])
        else:
            raise InputError(f"ranking has no entry for {name!r}.")
        if not 3 <= len(order) <= 26:
            raise InputError(
                f"A hierarchy has 3 to 26 items, between commas. This one has {len(order)}."
            )
        index = pd.Index(list(map(value_key, order)), dtype=object)
        places[rows, :2] = index.get_indexer(pairs.iloc[rows].to_numpy().ravel()).reshape(-1, 2)
        places[rows, 2], rankings[name] = len(order), tuple(order)
    table = pd.DataFrame(places, pairs.index, ["first", "second", "n_items"])
    is_unranked = scored & (places < 0).any(axis=1)
    refuse(is_unranked, lambda at: f"{list(pairs.iloc[at])} are not both in the ranking")
    return table, rankings


def require_default_fits(table: pd.DataFrame, from_choices: bool) -> None:
    """Nobody gave the ranking, so it must not be at odds with the trials."""
    rows = table[["subject", "session", "n_items"]].assign(
        high=np.minimum(table["first"], table["second"]),
        low=np.maximum(table["first"], table["second"]),
    )
    _require_whole_lists(rows)
    _require_adjacent_training(rows[table.teaches])
    if from_choices:
        higher_won = table.correct.where(~table.outcome_known, ~table.misled).astype(float)
        _require_direction(higher_won.dropna(), table.subject)


def _require_whole_lists(rows: pd.DataFrame) -> None:
    reached = rows.groupby(["subject", "session"], sort=False)[["low", "n_items"]].max()
    if len(short := reached[reached.low + 1 < reached.n_items]):
        raise InputError(
            f"A list of the subject {short.index[0][0]!r} ends at item {short.low.iloc[0] + 1}, "
            f"and others at item {short.n_items.iloc[0]}. If the lists differ in length, name the "
            "column that tells them apart with ranking_by. If they do not, give the one ranking."
        )


def _require_adjacent_training(taught: pd.DataFrame) -> None:
    """Trained pairs that form one chain through all the items are the hierarchy."""
    pairs = taught.value_counts(sort=False).reset_index(name="repeats")
    n_pairs = pairs.groupby(["subject", "session"]).repeats.transform("size")
    for (subject, _), own in pairs[n_pairs == pairs.n_items - 1].groupby(["subject", "session"]):
        links = own[["high", "low"]].to_numpy()
        uses = np.bincount(links.ravel(), minlength=len(links) + 1)
        is_chain = set(uses) == {1, 2} and own.repeats.min() > 1
        if is_chain and (np.diff(links) > 1).any():
            raise InputError(
                f"The pairs that the subject {subject!r} was trained on form a chain in another "
                f"order than the items' numbers or letters. {_GIVE_RANKING}."
            )


def _require_direction(higher_won: pd.Series, subjects: pd.Series) -> None:
    """Of each subject, since labs often reverse the order for half of them, and of all."""
    tallies = higher_won.groupby(subjects).agg(["sum", "count"])
    tallies.index = [f"for the subject {name!r}" for name in tallies.index]
    tallies.loc["over all subjects"] = tallies.sum()
    wins, trials = tallies["sum"].astype(int), tallies["count"].astype(int)
    is_plain = (wins < trials / 3) & (bdtr(wins, trials, 0.5) < 0.001 / len(tallies))
    if is_plain.any():
        who = is_plain.idxmax()
        raise InputError(
            f"The item that comes first by number or letter won only {wins[who]:,} of "
            f"{trials[who]:,} trials {who}, so it may not be the higher. {_GIVE_RANKING}."
        )
