"""A task: a set of items, the relations shown, and the answer that they imply for every pair."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from string import ascii_lowercase, ascii_uppercase

from ticircuits.errors import InputError

Pair = tuple[int, int]

GROUPS = (
    "adjacent",
    "link",
    "exception",
    "shown",
    "inner",
    "one_terminal",
    "both_terminal",
    "between_inner",
    "between_terminal",
    "undetermined",
)
SHOWN_GROUPS = GROUPS[:4]
_BY_TERMINAL_ITEMS = GROUPS[4:7]


def _path_lengths(n_items: int, relations: tuple[Pair, ...]) -> dict[Pair, float]:
    """The fewest relations that lead down from one item to another (Floyd-Warshall)."""
    items = range(n_items)
    length = {pair: 1 if pair in relations else math.inf for pair in product(items, items)}
    for via, high, low in product(items, items, items):
        length[high, low] = min(length[high, low], length[high, via] + length[via, low])
    return length


@dataclass(frozen=True)
class Task:
    """Items are numbered from 0 and named from A. A link is a (winner, loser).

    A pair is *determined* if it is a link, or if links lead from one item down to the other
    and none lead back. That one rule covers lines, rings, separate lists and exceptions.
    """

    n_items: int
    links: tuple[Pair, ...]
    max_distance: int = 1
    special: tuple[Pair, str] | None = None  # a link that is scored in a group of its own
    learned: tuple[Pair, ...] = ()  # pairs trained into the weights, whatever this task shows

    @cached_property
    def _distances(self) -> dict[Pair, int]:
        length = _path_lengths(self.n_items, self.links)
        distances = {}
        for high, low in permutations(range(self.n_items), 2):
            if length[high, low] == 1 or length[high, low] < length[low, high] == math.inf:
                distances[high, low] = int(length[high, low])
                distances[low, high] = -int(length[high, low])
        return distances

    def signed_distance(self, pair: Pair) -> int:
        """Positive if the first item wins, and 0 if the links do not say."""
        return self._distances.get(pair, 0)

    def answer(self, pair: Pair) -> int:
        distance = self.signed_distance(pair)
        return (distance > 0) - (distance < 0)

    @cached_property
    def pairs(self) -> tuple[Pair, ...]:
        """Every ordered pair, nearest first."""
        everything = permutations(range(self.n_items), 2)
        return tuple(
            sorted(everything, key=lambda p: (abs(self.signed_distance(p)) or math.inf, sorted(p)))
        )

    @cached_property
    def shown(self) -> tuple[Pair, ...]:
        """The (winner, loser) relations that a learner sees."""
        return tuple(p for p in self.pairs if 0 < self.signed_distance(p) <= self.max_distance)

    @cached_property
    def implied(self) -> tuple[Pair, ...]:
        """The shown relations that the other shown ones would determine."""
        return tuple(pair for pair in self.shown if self.signed_distance(pair) > 1)

    @cached_property
    def far(self) -> tuple[Pair, ...]:
        """The (winner, loser) pairs that follow from the links, and are not shown."""
        return tuple(p for p in self.pairs if self.signed_distance(p) > self.max_distance)

    @property
    def longest_distance(self) -> int:
        return max(self._distances.values())

    @property
    def is_line(self) -> bool:
        """Every pair is determined, and the items are numbered from the top."""
        return all(self.answer(pair) == (1 if pair[0] < pair[1] else -1) for pair in self.pairs)

    def is_inferred(self, pair: Pair) -> bool:
        """Determined, and yet neither shown nor learned."""
        is_learned = pair in self.learned or pair[::-1] in self.learned
        return abs(self.signed_distance(pair)) > self.max_distance and not is_learned

    @cached_property
    def terminal_items(self) -> frozenset[int]:
        """Those that do not both win and lose, in what was learned or else in the links."""
        winners, losers = zip(*(self.learned or self.links), strict=True)
        linked = frozenset(item for link in self.links for item in link)
        return linked - (set(winners) & set(losers))

    def group(self, pair: Pair) -> str:
        distance = abs(self.signed_distance(pair))
        if distance == 0:
            return "undetermined"
        if self.special and set(pair) == set(self.special[0]):
            return self.special[1]
        if not self.is_inferred(pair):
            return "adjacent" if distance == 1 else "shown"
        n_terminal = len(self.terminal_items.intersection(pair))
        if self._crosses_link(pair) or self._learned_apart(pair):
            return "between_terminal" if n_terminal else "between_inner"
        return _BY_TERMINAL_ITEMS[n_terminal]

    def _crosses_link(self, pair: Pair) -> bool:
        """One item is from each of two linked lists."""
        if not self.special or self.special[1] != "link":
            return False
        return min(pair) <= self.special[0][0] < max(pair)

    @cached_property
    def _learned_distances(self) -> dict[Pair, int]:
        return Task(1 + max(map(max, self.learned)), self.learned)._distances

    def _learned_apart(self, pair: Pair) -> bool:
        """Nothing that was trained into the weights leads from one item to the other."""
        return bool(self.learned) and pair not in self._learned_distances

    def name(self, pair: Sequence[int]) -> str:
        """Items numbered past the task's own are unrelated to it, and named in lower case."""
        letters = ascii_uppercase[: self.n_items] + ascii_lowercase
        return "".join(letters[item] for item in pair)

    @cached_property
    def _by_name(self) -> dict[str, list[Pair]]:
        named: dict[str, list[Pair]] = {}
        for pair in self.pairs:
            for name in ("all", self.group(pair), self.name(pair)):
                named.setdefault(name, []).append(pair)
        return named

    def select(self, names: str | Sequence[str]) -> tuple[Pair, ...]:
        """Pairs by name: "all", a group (both orders), or one ordered pair such as "BD"."""
        chosen: list[Pair] = []
        for name in [names] if isinstance(names, str) else names:
            found = self._by_name.get(name) if isinstance(name, str) else None
            if not found:
                groups = ", ".join(dict.fromkeys(map(self.group, self.pairs)))
                raise InputError(
                    f"This task has no pairs called {name!r}. Use 'all', a pair of its "
                    f"{self.n_items} items such as 'AB', or one of: {groups}."
                )
            chosen += found
        if not chosen:
            raise InputError("Name at least one pair or group of pairs.")
        return tuple(dict.fromkeys(chosen))


def paradigm_task(paradigm: str, n_items: int, max_distance: int) -> Task:
    line = tuple((item, item + 1) for item in range(n_items - 1))
    middle = n_items // 2
    bridge, exception = (middle - 1, middle), (middle + 1, middle - 1)
    links, special, fewest_items = {
        "line": (line, None, 3),
        "ring": ((*line, (n_items - 1, 0)), None, 3),
        "two_lists": (tuple(link for link in line if link != bridge), None, 4),
        "linked_lists": (line, (bridge, "link"), 4),
        "exception": ((*line, exception), (exception, "exception"), 5),
    }[paradigm]
    if n_items < fewest_items:
        raise InputError(f"The paradigm '{paradigm}' needs n_items of {fewest_items} or more.")
    return Task(n_items, links, max_distance, special)


def custom_task(relations: tuple[str, ...], n_items: int, max_distance: int) -> Task:
    """From relations written winner first, such as ("AB", "BC", "BD")."""
    letters = ascii_uppercase[:n_items]
    links: list[Pair] = []
    for relation in relations:
        pair = tuple(letters.find(letter) for letter in relation.upper().replace(">", ""))
        if len(pair) != 2 or -1 in pair or pair[0] == pair[1]:
            raise InputError(
                f"The relation {relation!r} is not two different letters from A to {letters[-1]}."
            )
        if pair in links or pair[::-1] in links:
            raise InputError(f"The relation {relation!r} is given twice, or in both directions.")
        links.append((pair[0], pair[1]))
    return Task(n_items, tuple(links), max_distance)
