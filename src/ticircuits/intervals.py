"""95% confidence intervals of a mean."""

import numpy as np
from jaxtyping import Float
from scipy.special import stdtrit

Interval = tuple[float, float, float]


def mean_interval(values: Float[np.ndarray, " sample"]) -> Interval:
    """Mean, low and high, from Student's t. One sample has no interval."""
    mean = float(values.mean())
    if len(values) < 2:
        return mean, np.nan, np.nan
    half = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / len(values) ** 0.5)
    return mean, mean - half, mean + half


def share_interval(values: Float[np.ndarray, " sample"]) -> Interval:
    """Wilson's interval, which keeps a width at 0 and 1.

    A value may be the mean of several answers. It then counts as the number of independent
    answers that would vary as little (Kish's effective sample size).
    """
    mean, count, z = float(values.mean()), float(len(values)), 1.959964
    if 0 < mean < 1 and count > 1:
        # One more sample of the widest spread keeps a few equal values from looking certain.
        widest = mean * (1 - mean)
        count *= widest / ((values.var() * count + widest) / (count + 1))
    centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * (mean * (1 - mean) / count + (z / count) ** 2 / 4) ** 0.5 / (1 + z**2 / count)
    return mean, float(np.clip(centre - half, 0, mean)), float(np.clip(centre + half, mean, 1))
