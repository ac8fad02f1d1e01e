"""Sets of edges as masks over a graph, by the kind of token at which each edge is read."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ticircuits.circuits.edges.wirings import EdgeMask, Kinds
from ticircuits.circuits.nodes import OUTPUT, Graph, Node, Reader
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import Episodes

MAX_EDGES = 5_000_000
Chosen = Bool[Tensor, " edge"]


class Link(NamedTuple):
    """An edge, read at the tokens of one role, or with None at every token."""

    sender: Node
    receiver: Node
    input: str
    role: str | None = None

    def simplified(self) -> "Link":
        """The output is read at the query alone, so that role goes without saying."""
        return self._replace(role=None) if (self.receiver, self.role) == (OUTPUT, "query") else self

    def renamed(self, names: Mapping[Node, Node]) -> "Link":
        sender, receiver = (names.get(node, node) for node in self[:2])
        return self._replace(sender=sender, receiver=receiver)


def roles_to_split_by(episodes: Episodes, by: str | None) -> list[str] | None:
    if by is None:
        return None
    require_choice("value of by", by, ["role"])
    roles = {name: mask for name, mask in episodes.roles.items() if mask.any()}
    if torch.stack(list(roles.values())).sum(dim=0).max() > 1:
        raise InputError("by='role' needs each token to have one role, and some here have two.")
    return list(roles)


def _places(graph: Graph, roles: Sequence[str | None], links: Sequence[Link]) -> tuple[Tensor, ...]:
    """In a mask."""
    places = [
        (roles.index(role), graph.reader_numbers[Reader(node, side)], graph.sender_numbers[sender])
        for sender, node, side, role in links
    ]
    return torch.tensor(places, dtype=torch.long).reshape(-1, 3).unbind(dim=1)


def _tokens_of(episodes: Episodes, role: str | None, division: Sequence[str]) -> Tensor:
    """In a `division` that has it, "other" is what its roles leave, on any episodes."""
    if role == "other" and "other" in division:
        named = [episodes.role(name) for name in ("query", *division) if name != "other"]
        return episodes.real_tokens & ~torch.stack(named).any(dim=0)
    return episodes.real_tokens if role is None else episodes.role(role)


class EdgeSpace:
    """All the edges of a graph, numbered. With roles there is one for each role."""

    def __init__(self, graph: Graph, roles: Sequence[str] | None = None) -> None:
        self.graph, self.roles = graph, roles
        self._kind_names: list[str | None] = list(roles) if roles else [None]
        n_kinds = len(self._kind_names)
        if n_kinds * len(graph.senders) * len(graph.readers) > 2 * MAX_EDGES:
            raise InputError(f"This model has more than the limit of {MAX_EDGES:,} edges.")
        sent = torch.tensor([graph.depth(node) for node in graph.senders])
        read = torch.tensor([graph.depth(reader.node) for reader in graph.readers])
        exists = (sent[:, None] < read)[:, :, None].repeat(1, 1, n_kinds)
        if roles:  # the output is read at the query alone
            exists[:, -1] &= torch.tensor([role == "query" for role in roles])
        self.senders, self.readers, self.kinds = exists.nonzero().unbind(dim=1)
        self._shape = n_kinds, len(graph.readers), len(graph.senders)

    def __len__(self) -> int:
        return len(self.senders)

    def mask(self, values: Float[Tensor, " edge"] | Chosen) -> EdgeMask:
        places = self.kinds, self.readers, self.senders
        return torch.zeros(self._shape).index_put(places, values.float())

    def values(self, table: Float[Tensor, "kind reader sender"]) -> Float[Tensor, " edge"]:
        return table[self.kinds, self.readers, self.senders]

    def kinds_of(self, episodes: Episodes) -> Kinds | None:
        if not self.roles:
            return None
        return torch.stack([_tokens_of(episodes, role, self.roles) for role in self.roles])

    def links(self, edges: Int[Tensor, " chosen"]) -> list[Link]:
        graph, roles = self.graph, self._kind_names
        parts = (each[edges].tolist() for each in (self.senders, self.readers, self.kinds))
        return [
            Link._make((graph.senders[sender], *graph.readers[reader], roles[kind])).simplified()
            for sender, reader, kind in zip(*parts, strict=True)
        ]

    def numbers(self, links: Sequence[Link]) -> Int[Tensor, " chosen"]:
        """The inverse of `links`."""
        table = self.mask(torch.arange(len(self))).long()
        if self.roles:
            links = [link._replace(role=link.role or "query") for link in links]
        return table[_places(self.graph, self._kind_names, links)]

    def chosen(self, edges: Int[Tensor, " chosen"]) -> Chosen:
        return torch.zeros(len(self), dtype=torch.bool).index_fill(0, edges, True)

    @cached_property
    def receivers(self) -> Int[Tensor, " edge"]:
        """Numbered as the senders are, and the output after them."""
        numbers = {**self.graph.sender_numbers, OUTPUT: len(self.graph.senders)}
        return torch.tensor([numbers[reader.node] for reader in self.graph.readers])[self.readers]

    def connected(self, chosen: Chosen) -> Chosen:
        """Those of the edges that lie on a path from the embedding to the output."""
        n_nodes = len(self.graph.senders) + 1
        feeds = torch.zeros(n_nodes, n_nodes, dtype=torch.bool)
        feeds[self.senders[chosen], self.receivers[chosen]] = True
        fed, heard = torch.eye(n_nodes, dtype=torch.bool)[[0, -1]]
        for _ in range(2 * self.graph.n_layers + 1):
            fed, heard = fed | feeds[fed].any(dim=0), heard | feeds[:, heard].any(dim=1)
        return chosen & fed[self.senders] & heard[self.receivers]

    def best(self, scores: Float[Tensor, " edge"], size: int) -> Chosen:
        """That many edges, as high in score as they can be while all lie on a path."""
        order = scores.argsort(descending=True, stable=True)
        low, high = 0, len(self)
        while low < high:  # the longest front of the order with no more edges on paths than that
            middle = (low + high + 1) // 2
            fits = self.connected(self.chosen(order[:middle])).sum() <= size
            low, high = (middle, high) if fits else (low, middle - 1)
        chosen = self.connected(self.chosen(order[:low]))
        # The rest go between nodes that are already on paths, as far as there is room.
        nodes = torch.cat([self.senders[chosen], self.receivers[chosen]])
        is_inside = torch.isin(self.senders, nodes) & torch.isin(self.receivers, nodes)
        priority = (chosen.int() + is_inside)[order].argsort(descending=True, stable=True)
        return self.chosen(order[priority[:size]])


def mask_of_links(
    graph: Graph, links: Iterable[Link], episodes: Episodes, division: Sequence[str]
) -> tuple[EdgeMask, Kinds | None]:
    """Roles may overlap, so the tokens that have the same ones are a kind."""
    links = list(links)
    roles = list(dict.fromkeys([None, *(link.role for link in links)]))
    by_role = torch.zeros(len(roles), len(graph.readers), len(graph.senders))
    by_role[_places(graph, roles, links)] = 1
    if len(roles) == 1:
        return by_role, None
    has = torch.stack([_tokens_of(episodes, role, division) for role in roles], dim=2)
    kinds = has.flatten(0, 1).unique(dim=0)
    mask = torch.einsum("kr,rab->kab", kinds.float().cpu(), by_role).clamp(max=1)
    return mask, (has == kinds[:, None, None]).all(dim=3)
