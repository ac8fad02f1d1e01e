"""Metrics: from the outputs at the query, one number for each episode."""

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor

from ticircuits.circuits.subject import Outputs
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes, correctness

PerEpisode = Float[Tensor, " batch"]
Metric = Callable[[Outputs, Episodes], PerEpisode]


def margin(outputs: Outputs, episodes: Episodes) -> PerEpisode:
    """How right the model is: its output times the target's sign, or target minus foil.

    Args:
        outputs: At each episode's query.
        episodes: They must all have a right answer.

    Returns:
        A number for each episode, positive where the model is right.

    Examples:
        >>> circuits.measure(model, episodes, circuits.margin) > 0
        True
    """
    episodes.answers.require_scorable(outputs.shape[1])
    return episodes.answers.margin(outputs)


def accuracy(outputs: Outputs, episodes: Episodes) -> PerEpisode:
    """Whether the model is right.

    Args:
        outputs, episodes: As for `margin`.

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
        outputs, episodes: As for `margin`.

    Returns:
        The first output, or with classes the logit of "first item wins" minus that of "loses".

    Examples:
        >>> circuits.measure(model, run.episodes(8, "GA"), circuits.output) < 0
        True
    """
    return episodes.answers.output(outputs)


def score(metric: Metric, outputs: Outputs, episodes: Episodes) -> PerEpisode:
    values = metric(outputs, episodes)
    if not isinstance(values, Tensor) or values.shape != (len(episodes),):
        raise InputError(
            f"A metric must return one value for each episode, shape ({len(episodes)},); "
            f"got {getattr(values, 'shape', type(values).__name__)}."
        )
    if not values.isfinite().all():
        raise InputError(f"The metric {metric_name(metric)} gave NaN or infinity.")
    return values if values.is_floating_point() else values.float()


def metric_name(metric: Metric) -> str:
    return getattr(metric, "__name__", "metric").replace("<lambda>", "metric")
