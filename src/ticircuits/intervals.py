"""95% confidence intervals of means and their differences."""

import numpy as np
from jaxtyping import Float
from scipy.special import betaincinv, stdtrit

Interval = tuple[float, float, float]


def mean_interval(values: Float[np.ndarray, " sample"]) -> Interval:
    """Mean, low and high, from Student's t. One sample has no interval."""
    mean = float(values.mean())
    if len(values) < 2:
        return mean, np.nan, np.nan
    half = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5)
    return mean, mean - half, mean + half


def share_interval(values: Float[np.ndarray, " sample"], answers_each: int = 1) -> Interval:
    """Wilson's interval, which keeps a width at 0 and 1.

    A value may be the mean of several answers. It then counts as the number of independent answers
    that would vary as little, and at 0 and 1 as all those that it has (Korn and Graubard's rule).
    """
    mean, count, z = float(values.mean()), float(len(values) * answers_each), 1.959964
    if 0 < mean < 1:
        # One more sample of the widest spread keeps a few equal values from looking certain.
        widest = mean * (1 - mean)
        variance = (values.var() * len(values) + widest) / (len(values) + 1)
        count = len(values) * widest / variance
    centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * (mean * (1 - mean) / count + (z / count) ** 2 / 4) ** 0.5 / (1 + z**2 / count)
    return mean, float(np.clip(centre - half, 0, mean)), float(np.clip(centre + half, mean, 1))


def accuracy_interval(
    accuracies: Float[np.ndarray, " subject"], trials: Float[np.ndarray, " subject"]
) -> Interval:
    """For a few subjects, who may be at the ceiling: Korn and Graubard's interval.

    It is Clopper and Pearson's, for the count of independent trials that would vary as much as the
    subjects do, cut down by as much as Student's t exceeds the normal quantile.
    """
    mean, subjects = float(accuracies.mean()), len(accuracies)
    if subjects < 2:
        return mean, np.nan, np.nan
    # A few subjects can all be at the ceiling though some in the population guess, so a quarter of
    # a subject is added who lies 0.5 from the rest.
    variance = (accuracies.var() * subjects + 0.25 * 0.5**2) / (subjects - 0.75)
    count = subjects * mean * (1 - mean) / variance * (1.96 / stdtrit(subjects - 1, 0.975)) ** 2
    # No fewer than the subjects, and no more than the trials behind their mean.
    count = np.clip(count, subjects, subjects**2 / (1 / trials).sum())
    right, wrong = mean * count, (1 - mean) * count
    low = betaincinv(right, wrong + 1, 0.025) if mean > 0 else 0
    high = betaincinv(right + 1, wrong, 0.975) if mean < 1 else 1
    return mean, float(low), float(high)


def weighted_sum_interval(
    accuracies: Float[np.ndarray, "subject cell"],
    trials: Float[np.ndarray, "subject cell"],
    weights: Float[np.ndarray, " cell"],
) -> Interval:
    """Of a contrast within subjects, whose weights sum to 0, from Student's t.

    At the ceiling subjects look alike by luck. So the variance is at least that of the trials
    themselves, with one right and one wrong answer added to each cell.
    """
    sums, subjects = accuracies @ weights, len(accuracies)
    mean = float(sums.mean())
    if subjects < 2:
        return mean, np.nan, np.nan
    shares = ((accuracies * trials).sum(axis=0) + 1) / (trials.sum(axis=0) + 2)
    least = (shares * (1 - shares) / trials).mean(axis=0) @ weights**2
    half = stdtrit(subjects - 1, 0.975) * np.sqrt(max(sums.var(ddof=1), least) / subjects)
    limit = np.abs(weights).sum() / 2
    return mean, float(max(mean - half, -limit)), float(min(mean + half, limit))


def difference_interval(first: Interval, second: Interval) -> Interval:
    """First minus second, of independent samples. Newcombe's, which keeps each one's asymmetry."""
    difference = first[0] - second[0]
    below = np.hypot(first[0] - first[1], second[2] - second[0])
    above = np.hypot(first[2] - first[0], second[0] - second[1])
    return difference, float(difference - below), float(difference + above)


def with_ends(name: str, interval: Interval) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
