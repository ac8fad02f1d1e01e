"""The names of activations, and those of one forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.nodes import Node, Reader
from ticircuits.tasks import Episodes

HEAD_SITES = ("q", "k", "v", "pattern", "z")
RESID_SITES = ("resid_pre", "attn_out", "resid_post")
MLP_SITES = ("resid_mid", "mlp_out")

Site = tuple[str, int]  # a name from above, and a layer
Edit = tuple[Site, Callable[[Tensor], Tensor | None]]
Outputs = Float[Tensor, "batch d_out"]
Resid = Float[Tensor, "batch pos d_model"]
AtAnswer = Float[Tensor, "batch d_model"]
ByHead = Float[Tensor, "batch pos head d_head"]
EMBEDDING: Site = ("resid_pre", 0)


@dataclass(frozen=True)
class Cache:
    episodes: Episodes
    outputs: Outputs  # at each episode's answer position
    values: dict[Site, Tensor]

    def __getitem__(self, site: Site) -> Tensor:
        return self.values[site]


class Wiring(Protocol):
    """Stands in for the residual stream, so that each input can read a sum of its own."""

    def runs(self, node: Node) -> bool:
        """Whether anything reads this node."""

    def read(self, readers: list[Reader]) -> Float[Tensor, "reader batch pos d_model"]:
        """These readers are all of one depth."""

    def write(self, nodes: list[Node], written: Float[Tensor, "node batch pos d_model"]) -> None:
        """What they add to the stream, apart from a bias that their layer shares."""


def position_first(site: str, activation: Tensor) -> Tensor:
    """(batch, pos, ...) for every site. A pattern's position is the token that attends."""
    return activation.transpose(1, 2) if site == "pattern" else activation
