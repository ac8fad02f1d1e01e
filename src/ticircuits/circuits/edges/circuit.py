"""A circuit as a value: edges that can be read, changed, stored and run."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.circuits.edges.evidence import Evidence
from ticircuits.circuits.edges.masks import Link
from ticircuits.circuits.edges.statements import statements
from ticircuits.circuits.nodes import EMBED, INPUTS, OUTPUT, Graph, Head, Reader
from ticircuits.config.claims import ROLE_SCORE
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import Episodes

_FORMAT, _MOST_LINES = 1, 20
Written = Sequence[Sequence[Any]]  # (sender, receiver, input) or (sender, receiver, input, role)
Corrupter = Callable[[Episodes], Episodes]
# The baseline of a circuit that was found against episodes, which it does not hold.
GIVEN = "corrupt"


def _several(part: Any) -> list:
    """One node or name, or a list of them. Two integers are a head."""
    if isinstance(part, str) or not isinstance(part, Iterable):
        return [part]
    items = list(part)
    if not items:
        raise InputError("A list of senders, receivers, inputs or roles is empty.")
    is_one_node = len(items) == 2 and isinstance(items[0], Integral)
    return [tuple(items)] if is_one_node else items


def _links_of_row(graph: Graph, row: Sequence[Any]) -> list[Link]:
    if isinstance(row, str) or len(row) not in (3, 4):
        raise InputError(
            f"An edge is (sender, receiver, input) or (sender, receiver, input, role), not {row!r}."
        )
    senders, receivers = (
        graph.check(_several(row[0]), [EMBED]),
        graph.check(_several(row[1]), [OUTPUT]),
    )
    inputs, roles = _several(row[2]), _several(row[3] if len(row) == 4 else None)
    for side in inputs:
        require_choice("input", side, (*INPUTS, "in", "readout"))
    if not all(isinstance(role, str | None) for role in roles):
        raise InputError(f"A role is a name, such as 'label'; got {row[3]!r}.")
    links = [
        Link(sender, receiver, side, role).simplified()
        for sender, receiver, side, role in product(senders, receivers, inputs, roles)
        if graph.depth(sender) < graph.depth(receiver)
        and Reader(receiver, side) in graph.reader_numbers
    ]
    for column, named in enumerate((senders, receivers, inputs)):
        if unused := set(named) - {link[column] for link in links}:
            raise InputError(
                f"In {tuple(row)!r}, {unused.pop()} is on no edge. A sender comes before its "
                "receiver; a head reads 'q', 'k' and 'v', an MLP 'in', and the output 'readout'."
            )
    return links


def read_links(graph: Graph, edges: "Circuit | Written") -> list[Link]:
    """An edge that is read at every token makes needless the same one at a role."""
    if isinstance(edges, Circuit):
        if edges.graph != graph:
            raise InputError(f"This circuit is of another model, with {edges.graph}, not {graph}.")
        return list(edges.links)
    links = dict.fromkeys(link for row in edges for link in _links_of_row(graph, row))
    return [link for link in links if link.role is None or link._replace(role=None) not in links]


def _digest(edges: list) -> str:
    return hashlib.sha256(json.dumps(edges).encode()).hexdigest()[:16]


def with_roles(scores: pd.DataFrame) -> pd.DataFrame:
    """A table of head scores, with the name of each head's best score if that is high enough."""
    best = scores.fillna(0)
    roles = [row.idxmax() if row.max() >= ROLE_SCORE else "other" for _, row in best.iterrows()]
    return scores.assign(role=roles)


@dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """A set of edges of one model, from `find_circuit`, `make_circuit` or `load_circuit`.

    `circuit + edges` and `circuit - edges` give new circuits, where `edges` is a circuit or a list
    as for `run_circuit`. These keep its `baseline`, but are untested, and so have no `performance`,
    `curve` or `baselines`.

    Attributes:
        graph: The model's numbers of layers and heads.
        links: Each edge, as (sender, receiver, input, role).
        scores: The `head_scores` of the model's heads, if they are known.
        division: The roles that it was searched by. Its role "other" is what these leave.
        evidence: What `find_circuit` measured, on episodes that its search did not see.
        baseline: What its cut edges carry in `run_circuit`: that of its search, or "resample".
        model: A checksum of the weights of the model that it is of.

    Examples:
        >>> mine = circuits.make_circuit(model, [("embed", [(1, 0), (1, 1)], "v", "label")])
        >>> print((mine + [([(1, 0), (1, 1)], "output", "readout")]).text)
        embed → values of L1H0, 1, at labels
        L1H0, 1 → output
    """

    graph: Graph
    links: tuple[Link, ...]
    scores: pd.DataFrame = field(default_factory=pd.DataFrame)
    division: tuple[str, ...] = ()
    evidence: Evidence | None = None
    baseline: str | Corrupter = "resample"
    model: str | None = None

    def __len__(self) -> int:
        return len(self.links)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Circuit) and (self.graph, {*self.links}) == (
            other.graph,
            {*other.links},
        )

    def __hash__(self) -> int:
        return hash((self.graph, frozenset(self.links)))

    def _links_of(self, edges: "Circuit | Written") -> list[Link]:
        links = read_links(self.graph, edges)
        if isinstance(edges, Circuit) and len({self.model, edges.model} - {None}) > 1:
            raise InputError(
                "These circuits are of two models, whose heads are unrelated. See compare_circuits."
            )
        return links

    def __add__(self, edges: "Circuit | Written") -> "Circuit":
        divisions = {self.division, edges.division if isinstance(edges, Circuit) else ()} - {()}
        if len(divisions) > 1 and any("other" in division for division in divisions):
            raise InputError("These circuits divide the tokens differently, so 'other' is unclear.")
        links = read_links(self.graph, [*self.links, *self._links_of(edges)])
        return replace(self, links=tuple(links), division=max(divisions, default=()), evidence=None)

    def __sub__(self, edges: "Circuit | Written") -> "Circuit":
        """An edge that is named without a role goes at every role."""
        gone = set(self._links_of(edges))
        for link in gone:
            if link.role is not None and link._replace(role=None) in self.links:
                raise InputError(
                    f"The circuit has {tuple(link[:3])!r} at every token. Take that away, and add "
                    "it at the roles that should keep it."
                )
        present = {*self.links, *(link._replace(role=None) for link in self.links)}
        for row in () if isinstance(edges, Circuit) else edges:
            if present.isdisjoint(read_links(self.graph, [row])):
                raise InputError(f"The circuit has none of the edges {tuple(row)!r}.")
        left = [link for link in self.links if not {link, link._replace(role=None)} & gone]
        return replace(self, links=tuple(left), evidence=None)

    @property
    def _tested(self) -> Evidence:
        if self.evidence is None:
            raise InputError(
                "This circuit was written or changed by hand. Test it with run_circuit."
            )
        return self.evidence

    @property
    def edges(self) -> pd.DataFrame:
        """Each `sender`, `receiver`, `input` and any `role`. From `find_circuit`, also the R² that
        is `lost` without it (NaN in a large circuit), and an `estimate` of its share of the gap."""
        table = pd.DataFrame(list(self.links), columns=list(Link._fields), dtype=object)
        table = table if table.role.notna().any() else table.drop(columns="role")
        if self.evidence is None:
            return table
        return table.assign(lost=self.evidence.lost, estimate=self.evidence.estimates)

    @property
    def heads(self) -> list[Head]:
        """Those that are on an edge."""
        return sorted({n for link in self.links for n in link[:2] if isinstance(n, Head)})

    @property
    def table(self) -> pd.DataFrame:
        """Its heads' scores and `role`, and `stand_ins`: other heads that can take their place."""
        index = pd.MultiIndex.from_arrays(
            np.reshape(self.heads, (-1, 2)).T, names=["layer", "head"]
        )
        known = self.evidence.stand_ins if self.evidence else {}
        table = (
            with_roles(self.scores.reindex(index))
            if len(self.scores)
            else pd.DataFrame({"role": "other"}, index)
        )
        return table.assign(stand_ins=[tuple(known.get(head, ())) for head in self.heads])

    @property
    def groups(self) -> list[tuple[Head, ...]]:
        """Redundant senders: heads of one layer that have one role, and their stand-ins."""
        groups: dict[tuple, set[Head]] = {}
        for head, row in zip(self.heads, self.table.itertuples(), strict=True):
            key = head if row.role == "other" else (head.layer, row.role)
            groups.setdefault(key, set()).update([head, *row.stand_ins])
        return [tuple(sorted(group)) for group in groups.values() if len(group) > 1]

    @cached_property
    def statements(self) -> pd.DataFrame:
        """The edges, with heads that have the same ones grouped. Every one of a row's `senders`
        feeds those `inputs` of all its `receivers`, at those `roles`; `weight` is its share."""
        weights = np.abs(self.evidence.estimates) if self.evidence else np.ones(len(self))
        return statements(self.graph, dict(zip(self.links, weights, strict=True)))

    @property
    def text(self) -> str:
        """A line for each of the `statements`."""
        return "\n".join(self.statements.text)

    @property
    def performance(self) -> pd.Series:
        """The mean metric for the "intact" model, the "circuit" alone, the model "without" the
        circuit's edges, and an "empty" one with every edge cut."""
        return self._tested.performance

    @property
    def baselines(self) -> pd.DataFrame:
        """A row of `circuit_agreement` for each kind of baseline. The first is the search's own."""
        return self._tested.baselines

    @property
    def curve(self) -> pd.DataFrame:
        """By number of edges: `r2` and `faithfulness`, and the latter for `random` circuits."""
        return self._tested.curve

    @property
    def r2(self) -> float:
        """1 if the circuit gives the model's own output on every episode."""
        return float(self.baselines.r2.iloc[0])

    @property
    def faithfulness(self) -> float:
        """The mean kept: 1 at the model's mean, and 0 at that of no edges."""
        return float(self.baselines.faithfulness.iloc[0])

    @property
    def irreducible(self) -> bool:
        """Whether each edge was tried and found to be needed. Another circuit may be smaller."""
        return self._tested.irreducible

    @property
    def n_model_edges(self) -> int:
        """Of all that the search chose from."""
        return int(self.curve.index.max())

    @property
    def n_model_heads(self) -> int:
        """In the whole model."""
        return len(self.graph.heads)

    @property
    def sparse(self) -> bool:
        """It has at most a fifth of the edges, or is tiny anyway."""
        return len(self) <= max(12, self.n_model_edges / 5)

    @property
    def summary(self) -> str:
        """Its size, and how well it agrees with the model."""
        heads = f"through {len(self.heads)} of {self.n_model_heads} heads"
        if self.evidence is None:
            return f"{len(self):,} edge{'' if len(self) == 1 else 's'}, {heads}; not tested."
        size = f"{len(self):,} of {self.n_model_edges:,} edges, {heads}"
        remark = "" if self.sparse else ", which is not sparse"
        return f"{size}{remark}. {self.evidence.in_words(len(self))}"

    def __repr__(self) -> str:
        lines = list(self.statements.text)
        if len(lines) > _MOST_LINES:
            heaviest = self.statements.nlargest(_MOST_LINES, "weight").sort_index()
            share = 1 - heaviest.weight.sum()
            rest = len(lines) - _MOST_LINES
            lines = [*heaviest.text, f"... `text` has {rest} more, with {share:.0%} of the weight"]
        return "\n  ".join([f"Circuit: {self.summary}", *lines])

    @checked
    def save(self, path: files.PathLike, overwrite: bool = False) -> Path:
        """Write it as JSON, with its evidence, for `load_circuit`.

        Args:
            path: Of the file.
            overwrite: Also replace a file that ticircuits did not write, or that has changed since.
        """
        edges = [[str(link.sender), str(link.receiver), *link[2:]] for link in self.links]
        stored = {
            "circuit_format": _FORMAT,
            "model": asdict(self.graph),
            "edges": edges,
            "division": self.division,
            "baseline": self.baseline if isinstance(self.baseline, str) else GIVEN,
            "weights": self.model,
            "tested_edges": _digest(edges),
            "scores": json.loads(self.scores.reset_index().to_json(orient="records")),
            "evidence": self.evidence and self.evidence.as_json(),
        }
        files.write(path := Path(path).expanduser(), json.dumps(stored, indent=1) + "\n", overwrite)
        return path


@checked
def load_circuit(path: files.PathLike) -> Circuit:
    """Read a circuit that `Circuit.save` wrote.

    Args:
        path: Of the JSON file.

    Returns:
        The `Circuit`, with any evidence that it had.

    Examples:
        >>> mine = circuits.make_circuit(model, [("embed", "output", "readout")])
        >>> circuits.load_circuit(mine.save("mine.json")) == mine
        True
    """
    stored = files.read_json(path := Path(path).expanduser())
    if not isinstance(stored, dict) or stored.get("circuit_format") != _FORMAT:
        raise InputError(f"{path} is not a circuit that this version of ticircuits saves.")
    with files.reading(path):
        graph, scores = Graph(**stored["model"]), pd.DataFrame(stored["scores"])
        links = tuple(read_links(graph, stored["edges"]))
        scores = scores.set_index(["layer", "head"]).astype(float) if len(scores) else scores
        evidence = stored["evidence"] and Evidence.from_json(stored["evidence"], graph)
        # Edges that were edited in the file are no longer those that were tested.
        is_tested = stored["tested_edges"] == _digest(stored["edges"])
        searched_with = evidence.baselines.index[0] if evidence else "resample"
        return Circuit(
            graph,
            links,
            scores,
            tuple(stored["division"]),
            evidence if is_tested else None,
            stored.get("baseline", searched_with),
            stored.get("weights"),
        )
