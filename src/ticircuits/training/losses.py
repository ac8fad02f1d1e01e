"""The losses that regimes name. Each also gives the margins, for the training accuracy."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from ticircuits.model.fast import Logits
from ticircuits.tasks import Answers, AnyBatch

Scored = tuple[Float[Tensor, ""], Float[Tensor, "context query"]]


def squared_error(logits: Logits, batch: AnyBatch) -> Scored:
    return F.mse_loss(logits[..., 0], batch.targets), batch.answers.margin(logits.detach())


def cross_entropy(logits: Logits, batch: AnyBatch) -> Scored:
    """The margin is over the strongest rival, so that accuracy is among all the classes."""
    targets, scores = batch.as_classes(batch.targets), logits.detach()
    rivals = scores.scatter(2, targets[..., None], -torch.inf).argmax(dim=2)
    answers = Answers(torch.ones_like(scores[..., 0]), torch.stack([targets, rivals], dim=2))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()), answers.margin(scores)


LOSSES: dict[str, Callable[[Logits, AnyBatch], Scored]] = {
    "squared_error": squared_error,
    "cross_entropy": cross_entropy,
}
