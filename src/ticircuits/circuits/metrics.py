"""Metrics: from the outputs at the query, one number for each episode."""

from collections.abc import Callable
from typing import Annotated, Any

from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.subject.cache import Outputs
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import Episodes, correctness

PerEpisode = Float[Tensor, " batch"]


def _by_name(metric: Any) -> Any:
    if not isinstance(metric, str):
        return metric
    require_choice("metric", metric, _OURS)
    return _OURS[metric]


Metric = Annotated[Callable[[Outputs, Episodes], PerEpisode], _by_name]


def margin(outputs: Outputs, episodes: Episodes) -> PerEpisode:
    """How right the model is: its output times the target's sign, or the logit difference.

    Args:
        outputs: At each episode's query.
        episodes: They must all have a right answer.

    Returns:
        A number for each episode, positive where the model is right.

    Examples:
        >>> circuits.measure(model, episodes, circuits.margin) > 0
        True
    """
    values, answers = output(outputs, episodes), episodes.answers
    answers.require_scorable(outputs.shape[1])
    return values * answers.signs


def accuracy(outputs: Outputs, episodes: Episodes) -> PerEpisode:
    """Whether the model is right.

    Args:
        outputs: At each episode's query.
        episodes: They must all have a right answer.

    Returns:
        1 for a positive margin, 0 for a negative one, and a half for a tie.

    Examples:
        >>> circuits.measure(model, episodes, circuits.accuracy) > 0.9
        True
    """
    return correctness(margin(outputs, episodes))


def output(outputs: Outputs, episodes: Episodes) -> PerEpisode:
    """The signed number that the model says. Unlike `margin`, it needs no right answer.

    Args:
        outputs: At each episode's query.
        episodes: Any.

    Returns:
        The first output, or with classes the logit of "first item wins" minus that of "loses".

    Examples:
        >>> circuits.measure(model, run.episodes(8, "GA"), circuits.output) < 0
        True
    """
    if outputs.ndim != 2 or len(outputs) != len(episodes):
        raise InputError(
            f"outputs should have shape ({len(episodes)}, outputs), got {tuple(outputs.shape)}. "
            "Take them from logits with episodes.at_answer(logits)."
        )
    return episodes.answers.output(outputs.to(episodes.tokens.device))


def probability_difference(outputs: Outputs, episodes: Episodes) -> PerEpisode:
    """The probability of the targets minus that of the foils, as in the greater-than task.

    Args:
        outputs: Logits, at each episode's query.
        episodes: With classes, and all with a right answer.

    Returns:
        A number from -1 to 1 for each episode.

    Examples:
        >>> other = tic.load("classification")
        >>> circuits.measure(other.model, other.episodes(48, "AB"), "probability_difference") > 0.5
        True
    """
    answers = episodes.answers
    answers.require_scorable(outputs.shape[1])
    logs = outputs.to(episodes.tokens.device).log_softmax(dim=1)
    first, second = answers.of_both(logs).exp().unbind(dim=1)
    return (first - second) * answers.signs


_OURS = {metric.__name__: metric for metric in (margin, accuracy, output, probability_difference)}


def graded_form(metric: Metric) -> Metric:
    """Accuracy has no gradient, and a circuit can keep it while it loses the model's outputs."""
    return margin if metric is accuracy else metric


_ROWS = (
    "A metric is given some of the episodes at a time. If it holds a value for each episode, take "
    "theirs with values[episodes.rows]."
)


def score(metric: Metric, outputs: Outputs, episodes: Episodes) -> PerEpisode:
    name, count = metric_name(metric), len(episodes)
    try:
        values = metric(outputs.clone(), episodes)  # a user's metric may work in place
    except (RuntimeError, IndexError) as error:  # as PyTorch reports shapes that do not fit
        raise InputError(
            f"The metric {name} failed on {count} episodes: {error}. {_ROWS}"
        ) from error
    if not isinstance(values, Tensor) or values.shape != (count,):
        raise InputError(
            f"A metric must return one value for each episode, shape ({count},); "
            f"got {getattr(values, 'shape', type(values).__name__)}. {_ROWS}"
        )
    if not values.isfinite().all():
        raise InputError(f"The metric {name} gave NaN or infinity.")
    return values if values.is_floating_point() else values.float()


def metric_name(metric: Metric) -> str:
    """Tables know our metrics by their names, so no other may have one of those."""
    name = getattr(metric, "__name__", "metric").replace("<lambda>", "metric")
    return name if _OURS.get(name, metric) is metric else f"own_{name}"
