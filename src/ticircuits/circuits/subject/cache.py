"""The names of activations, those of one forward pass, and changes to them.

Every activation here is (batch, pos, ...). A pattern's position is the token that attends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from ticircuits.circuits.nodes import Node, Reader
from ticircuits.tasks import Episodes

HEAD_SITES = ("q", "k", "v", "pattern", "z")
MLP_SITES = ("resid_mid", "post", "mlp_out")
SITES = ("resid_pre", *HEAD_SITES, "attn_out", *MLP_SITES, "resid_post")  # in the order of a pass

Site = tuple[str, int]  # a name from above, and a layer
Values = dict[Site, Tensor]
Edit = tuple[Site, Callable[[Tensor], Tensor | None]]  # of an activation as hooks see it
Outputs = Float[Tensor, "batch d_out"]
Resid = Float[Tensor, "batch pos d_model"]
ByReader = Float[Tensor, "batch reader d_model"]
AtAnswer = Float[Tensor, "batch d_model"]
ByHead = Float[Tensor, "batch pos head d_head"]
Pattern = Float[Tensor, "batch pos head key"]
EMBEDDING: Site = ("resid_pre", 0)


def turned(name: str, activation: Tensor) -> Tensor:
    """From our order of axes to that of hooks, or back. Only a pattern's differ."""
    return activation.transpose(1, 2) if name == "pattern" else activation


def depth(site: Site) -> tuple[int, int]:
    """A change at one site can reach only deeper ones."""
    name, layer = site
    return layer, SITES.index("v" if name in ("q", "k") else name)


def first_true(anywhere: Bool[Tensor, "batch pos *rest"]) -> int:
    """The first position that has any, or the number of positions."""
    found = anywhere.reshape(*anywhere.shape[:2], -1).any(dim=2).any(dim=0)
    return int(found.int().argmax()) if found.any() else len(found)


@dataclass(frozen=True)
class Cache:
    episodes: Episodes
    outputs: Outputs  # at each episode's answer position
    values: Values

    def __getitem__(self, site: Site) -> Tensor:
        return self.values[site]


@dataclass(frozen=True)
class Patch:
    """An activation takes `value`, at some tokens or at some heads of them."""

    site: Site
    value: Tensor
    where: Bool[Tensor, "#batch #pos"] | Bool[Tensor, "#batch #pos head"]

    @property
    def mask(self) -> Bool[Tensor, "batch pos *rest"]:
        """`where`, with as many axes as `value`."""
        where = self.where.reshape(self.where.shape + (1,) * (self.value.ndim - self.where.ndim))
        return where.expand(*self.value.shape[:2], *where.shape[2:])

    def __call__(self, activation: Tensor) -> Tensor:
        return torch.where(self.mask, self.value, activation)


def everywhere(site: Site, value: Tensor) -> Patch:
    return Patch(site, value, torch.ones(1, 1, dtype=torch.bool, device=value.device))


def at_heads(site: Site, value: Tensor, heads: Sequence[int]) -> Patch:
    chosen = torch.tensor([head in heads for head in range(value.shape[2])], device=value.device)
    return Patch(site, value, chosen[None, None])


def answer_rows(rows: Tensor, answer_at: Tensor) -> Tensor:
    """With a position axis of length 1. Rows that have one already are at the answer."""
    if rows.shape[1] == 1:
        return rows
    return rows[torch.arange(len(rows), device=rows.device), answer_at][:, None]


class Wiring(Protocol):
    """Stands in for the residual stream, so that each input can read a sum of its own.

    It covers the tokens from `start` on. Those before are as in the pass `earlier`.
    """

    start: int
    earlier: Cache

    def runs(self, node: Node) -> bool:
        """Whether anything reads this node."""

    def read(self, readers: list[Reader]) -> Float[Tensor, "batch pos reader d_model"]:
        """These readers are all of one depth."""

    def read_at_answer(self, readers: list[Reader]) -> Float[Tensor, "batch 1 reader d_model"]: ...

    def scores(self, readers: list[Reader], sought: ByReader) -> Float[Tensor, "batch pos reader"]:
        """What each reads at each token, dotted with its own vector."""

    def pooled(self, readers: list[Reader], pattern: Float[Tensor, "batch pos reader"]) -> ByReader:
        """What each reads, summed over the tokens with its own weights."""

    def write(self, nodes: list[Node], values: ByHead | Resid) -> None:
        """The z of some heads of one layer, or what one other node adds to the stream.

        It may be of the answer's token alone, if only `read_at_answer` follows.
        """
