"""Simple learners that answer from the context. Each is a predictor for `evaluate`."""

from collections.abc import Callable

import torch
from jaxtyping import Float, Int
from torch import Tensor

from ticircuits.behaviour.evaluation import Predictor
from ticircuits.boundary import checked
from ticircuits.errors import InputError
from ticircuits.tasks import AnyBatch, PairBatch

Answers = Float[Tensor, "context query"]


def _linear_kernels(batch: AnyBatch) -> tuple[Tensor, Tensor]:
    """Examples and queries against the examples, in units of an example's squared length."""
    examples = batch.examples.double()
    scaled = examples.mT / examples.square().sum(dim=2).mean(dim=1)[:, None, None]
    return examples @ scaled, batch.queries.double() @ scaled


def _kernel_ridge(among: Tensor, across: Tensor, labels: Tensor, penalty: float) -> Answers:
    identity = torch.eye(among.shape[1], dtype=among.dtype, device=among.device)
    return (across @ torch.linalg.solve(among + penalty * identity, labels.double()[..., None]))[
        ..., 0
    ]


def _exact_zeros(answers: Answers) -> Answers:
    """A learner that cannot tell should score a half, not the sign of its rounding error."""
    return answers.masked_fill(answers.abs() < 1e-12, 0)


@checked
def gradient_descent(steps: int, step_size: float = 0.3) -> Callable[[AnyBatch], Answers]:
    """A linear map from 0, by steps of w += step_size · Σ (y - w·x) x / mean |x|².

    Args:
        steps: How many. On a hierarchy, each carries rank one item further in from the ends.
        step_size: In units of an example's mean squared length.

    Returns:
        A predictor for `evaluate`.

    Examples:
        >>> two_steps = tic.evaluate(run, 8, predictor=tic.reference.gradient_descent(2))
    """
    if steps < 1:
        raise InputError(f"Gradient descent needs at least 1 step, got {steps}.")

    def predictor(batch: AnyBatch) -> Answers:
        among, across = _linear_kernels(batch)
        labels = batch.labels.double()[..., None]
        weights = torch.zeros_like(labels)
        for _ in range(steps):
            weights = weights + step_size * (labels - among @ weights)
        return _exact_zeros((across @ weights)[..., 0])

    return predictor


@checked
def ridge(penalty: float = 0.1) -> Callable[[AnyBatch], Answers]:
    """Ridge regression from the examples to their labels.

    Args:
        penalty: In units of an example's mean squared length.

    Returns:
        A predictor for `evaluate`.

    Examples:
        >>> exact = tic.evaluate(run, 8, predictor=tic.reference.ridge())
    """
    if penalty <= 0:
        raise InputError(f"The penalty must be above 0, got {penalty}.")
    return lambda batch: _exact_zeros(_kernel_ridge(*_linear_kernels(batch), batch.labels, penalty))


@checked
def kernel_model(conjunctivity: float = 0.3, c: float = 5.0) -> Predictor:
    """The model of Lippl et al. (2024): pairs are alike by the slots that they share.

    Args:
        conjunctivity: The kernel is 1 for two slots shared, (1 - conjunctivity) / 2 for one, and 0.
        c: One over the ridge penalty.

    Returns:
        A predictor for `evaluate`.

    Examples:
        >>> kernel = tic.evaluate(run, 8, predictor=tic.reference.kernel_model())
    """
    if not (0 <= conjunctivity <= 1 and c > 0):
        raise InputError("The kernel model needs a conjunctivity from 0 to 1, and c above 0.")

    def similarity(pairs: Int[Tensor, "context pair 2"], shown: Tensor) -> Tensor:
        first, second = (pairs[:, :, None, slot] == shown[:, None, :, slot] for slot in (0, 1))
        shared = first.long() + second
        return shared.new_tensor([0, (1 - conjunctivity) / 2, 1], dtype=torch.float64)[shared]

    def predictor(batch: PairBatch) -> Answers:
        among, across = similarity(batch.shown, batch.shown), similarity(batch.asked, batch.shown)
        return _exact_zeros(_kernel_ridge(among, across, batch.labels, 1 / c))

    return predictor


@checked
def online_descent(step_size: float = 0.5) -> Callable[[AnyBatch], Answers]:
    """One pass through the examples in their order, with a step of gradient descent on each.

    It is what a causal mask gives in theory (Ding et al., 2024).

    Args:
        step_size: In units of an example's mean squared length.

    Returns:
        A predictor for `evaluate`.

    Examples:
        >>> online = tic.evaluate(run, 8, predictor=tic.reference.online_descent())
    """
    if step_size <= 0:
        raise InputError(f"The step size must be above 0, got {step_size}.")

    def predictor(batch: AnyBatch) -> Answers:
        among, across = _linear_kernels(batch)
        # Each example's step is its error after the earlier steps: a triangular system.
        return _exact_zeros(_kernel_ridge(among.tril(-1), across, batch.labels, 1 / step_size))

    return predictor


@checked
def newton(steps: int, step_size: float = 1.0) -> Callable[[AnyBatch], Answers]:
    """Newton's iteration for the inverse that least squares needs (Fu et al., 2024).

    From M = step_size · K / λ², where λ is the largest eigenvalue of the context's kernel K, each
    step is M ← 2M - MKM, which doubles the order of the error.

    Args:
        steps: How many.
        step_size: Between 0 and 2, where it converges.

    Returns:
        A predictor for `evaluate`.

    Examples:
        >>> fast = tic.evaluate(run, 8, predictor=tic.reference.newton(3))
    """
    if steps < 1 or not 0 < step_size < 2:
        raise InputError(
            "Newton's iteration needs at least 1 step and a step_size between 0 and 2, got "
            f"{steps} and {step_size}."
        )

    def predictor(batch: AnyBatch) -> Answers:
        among, across = _linear_kernels(batch)
        inverse = step_size * among / torch.linalg.eigvalsh(among)[:, -1, None, None] ** 2
        for _ in range(steps):
            inverse = 2 * inverse - inverse @ among @ inverse
        return _exact_zeros((across @ inverse @ batch.labels.double()[..., None])[..., 0])

    return predictor
