"""How a model's outputs are read as an answer, and scored. Every table's margin comes from here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.errors import InputError

Margins = TypeVar("Margins", Tensor, np.ndarray)


@dataclass(frozen=True)
class Answers:
    """The right answer to each query.

    A model says one signed number: its only output, or one class's logit minus another's.

    Attributes:
        signs: The sign that this number should have, or 0 where no answer is right.
        classes: The class that counts as positive, and the one that counts as negative.
        bias: A leaning to one answer that is taken from the output.
    """

    signs: Float[Tensor, "*batch"]
    classes: Int[Tensor, "*batch 2"] | None = None
    bias: Float[Tensor, "*batch"] | None = None

    def map(self, change: Callable[[Tensor], Tensor]) -> "Answers":
        present = {name: value for name, value in vars(self).items() if value is not None}
        return Answers(**{name: change(value) for name, value in present.items()})

    def output(self, logits: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch"]:
        if self.classes is None:
            return logits[..., 0]
        positive, negative = logits.gather(-1, self.classes).unbind(dim=-1)
        return positive - negative - (0 if self.bias is None else self.bias)

    def margin(self, logits: Float[Tensor, "*batch d_out"]) -> Float[Tensor, "*batch"]:
        """Positive where the model is right."""
        return self.output(logits) * self.signs

    def readout(self, unembed: Float[Tensor, "d_model d_out"]) -> Float[Tensor, "*batch d_model"]:
        """The direction in the final residual stream that `output` reads."""
        if self.classes is None:
            return unembed[:, 0].expand(*self.signs.shape, -1)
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
