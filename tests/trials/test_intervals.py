"""Intervals over subjects, against SciPy and by simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ticircuits as tic
from ticircuits.intervals import accuracy_interval, weighted_sum_interval


def test_subjects_who_are_all_perfect_get_clopper_and_pearsons_interval():
    exact = stats.binomtest(8, 8).proportion_ci()
    assert accuracy_interval(np.ones(8), np.full(8, 4)) == pytest.approx((1, *exact))


@pytest.mark.parametrize(
    ("subjects", "trials", "mean"), [(8, 4, 0.97), (20, 100, 0.98), (5, 24, 0.7)]
)
def test_intervals_cover_and_stay_in_range(subjects, trials, mean):
    random = np.random.default_rng(0)
    skill = random.beta(8 * mean, 8 * (1 - mean), (600, subjects, 1)) * [1, 0.97]
    studies, counts = random.binomial(trials, skill) / trials, np.full((subjects, 2), trials)
    _, low, high = np.transpose([accuracy_interval(each[:, 0], counts[:, 0]) for each in studies])
    assert ((low <= mean) & (mean <= high)).mean() >= 0.93
    assert low.min() >= 0 and high.max() <= 1 and (high - low).mean() < 0.6
    weights = np.array([1, -1])
    _, low, high = np.transpose([weighted_sum_interval(each, counts, weights) for each in studies])
    assert ((low <= 0.03 * mean) & (0.03 * mean <= high)).mean() >= 0.93


def test_a_contrast_is_paired_if_the_subjects_are_the_same():
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"id": np.arange(12) // 2, "pair": "AB", "n": 900})
    rows = rows.assign(
        drug=["off", "on"] * 6, ok=random.uniform(0.5, 0.9, 12), ms=random.uniform(400, 900, 12)
    )
    options = {"first": "pair", "correct": "ok", "count": "n", "rt": "ms", "ranking": "A,B,C"}
    within = (
        tic.read_trials(rows, subject="id", **options).contrast("drug").loc["on − off", "adjacent"]
    )
    for ours, theirs in (("accuracy", rows.ok), ("rt", rows.ms)):
        expected = stats.ttest_rel(theirs[1::2], theirs[::2]).confidence_interval()
        assert [within[f"{ours}_low"], within[f"{ours}_high"]] == pytest.approx(list(expected))
    apart = tic.read_trials(rows.assign(id=range(12)), subject="id", **options)
    between = apart.contrast("drug").iloc[0]
    assert (within.paired, within.subjects, between.paired, between.subjects) == (
        True,
        6,
        False,
        12,
    )
    groups = apart.by_group(by="drug")
    assert between.accuracy == pytest.approx(within.accuracy)
    assert between.rt_high - between.rt == pytest.approx(np.hypot(*(groups.rt_high - groups.rt)))
