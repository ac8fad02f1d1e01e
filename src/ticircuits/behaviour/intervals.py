"""95% confidence intervals of a mean."""

import numpy as np
from jaxtyping import Float
from scipy import stats

Interval = tuple[float, float, float]


def mean_interval(values: Float[np.ndarray, " sample"]) -> Interval:
    """Mean, low and high, from Student's t. One sample has no interval."""
    mean = float(values.mean())
    if len(values) < 2:
        return mean, np.nan, np.nan
    half = float(stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5)
    return mean, mean - half, mean + half


def share_interval(values: Float[np.ndarray, " sample"]) -> Interval:
    """Wilson's interval, which keeps a width at 0 and 1. For fractional scores it errs wide."""
    mean, count, z = float(values.mean()), len(values), 1.959964
    centre = (mean + z**2 / (2 * count)) / (1 + z**2 / count)
    half = z * (mean * (1 - mean) / count + (z / count) ** 2 / 4) ** 0.5 / (1 + z**2 / count)
    return mean, float(np.clip(centre - half, 0, mean)), float(np.clip(centre + half, mean, 1))
