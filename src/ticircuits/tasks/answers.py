"""How a model's outputs are read as an answer, and scored. Every table's margin comes from here."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.errors import InputError

Margins = TypeVar("Margins", Tensor, np.ndarray)
NO_CLASS = -1


@dataclass(frozen=True)
class Answers:
    """The right answer to each query.

    A model says one signed number: its only output, or one class's logit minus another's. The
    logit of a set of classes is that of their summed probability.

    Attributes:
        signs: The sign that this number should have, or 0 where no answer is right.
        classes: The class that counts as positive, and the one that counts as negative. Sets have
            one more axis, and are filled up with `NO_CLASS`.
    """

    signs: Float[Tensor, "*batch"]
    classes: Int[Tensor, "*batch 2"] | Int[Tensor, "*batch 2 member"] | None = None

    @property
    def has_sets(self) -> bool:
        return self.classes is not None and self.classes.ndim > self.signs.ndim + 1

    def output(self, logits: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch"]:
        if self.classes is None:
            return logits[..., 0]
        both = self.of_both(logits)
        return both[..., 0] - both[..., 1]

    def of_both(self, logits: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch 2"]:
        if self.classes is None:
            raise InputError("This needs classes: episodes with targets and foils.")
        if not self.has_sets:
            return logits.gather(-1, self.classes)
        members = logits.gather(-1, self.classes.clamp(min=0).flatten(-2)).view_as(self.classes)
        return members.masked_fill(self.classes == NO_CLASS, -torch.inf).logsumexp(dim=-1)

    def margin(self, logits: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch"]:
        """Positive where the model is right."""
        return self.output(logits) * self.signs

    def readout(self, unembed: Float[Tensor, "d_model d_out"]) -> Float[Tensor, "*batch d_model"]:
        """The direction in the final residual stream that `output` reads."""
        if self.classes is None:
            return unembed[:, 0].expand(*self.signs.shape, -1)
        if self.has_sets:
            raise InputError(
                "The logit of a set of answers is no sum of what the parts write. Give one target "
                "and one foil for each episode, or use ablation or patching."
            )
        return unembed.T[self.classes[..., 0]] - unembed.T[self.classes[..., 1]]

    def require_scorable(self, d_out: int) -> None:
        if self.classes is None and d_out != 1:
            raise InputError(
                f"This model has {d_out} outputs. Name the right and the wrong one with "
                "Episodes(tokens, targets, foils=...), or pass a metric of your own."
            )
        if not self.signs.all():
            raise InputError(
                "Some of these episodes have no right answer (target 0), so they cannot be scored. "
                "Choose determined pairs, or use the metric `circuits.output`."
            )


def correctness(margins: Margins) -> Margins:
    """1 for a positive margin, 0 for a negative one, a half for a tie, and NaN for NaN."""
    if isinstance(margins, Tensor):  # torch's sign of NaN is 0
        return ((margins.sign() + 1) / 2).where(~margins.isnan(), margins)
    return (np.sign(margins) + 1) / 2
