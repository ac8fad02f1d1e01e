"""How fast trials are read, and how often their intervals cover the truth.

python benchmarks/trials.py [speed] [coverage]
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import ticircuits as tic
from ticircuits.intervals import accuracy_interval, difference_interval, weighted_sum_interval

STUDIES = 2000


def jspsych_file(random, n_trials=120):
    """Three screens a trial. Each stimulus is a different page of about 2,000 characters."""
    rows, style = [], "margin:0;padding:4px;color:#222;" * 28
    for trial in range(n_trials):
        left, right = random.choice(7, 2, replace=False) + 1
        picked = (min if random.random() < 0.8 else max)(left, right)
        page = "".join(f'<img id="t{trial}" src="{n}.png" style="{style}">' for n in (left, right))
        screens = [
            ("<p>+</p>", *[None] * 3),
            (page, left, right, picked),
            ("<p>Next</p>", *[None] * 3),
        ]
        for stimulus, *items in screens:
            rows.append((stimulus, *items, random.uniform(300, 2000), "html-keyboard-response"))
    table = pd.DataFrame(rows, columns=["stimulus", "left", "right", "picked", "rt", "trial_type"])
    return table.assign(trial_index=range(len(table)), time_elapsed=table.rt.cumsum().round())


def best_seconds(function):
    def seconds():
        start = time.process_time()
        function()
        return time.process_time() - start

    return min(seconds() for _ in range(3))


def speed():
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"subject{number}.csv") for number in range(400)]
        for path in paths:
            jspsych_file(random).to_csv(path, index=False, na_rep="null")
        megabytes = sum(path.stat().st_size for path in paths) / 2**20
        columns = {"first": "left", "second": "right", "choice": "picked", "rt": "rt"}
        theirs = best_seconds(lambda: [pd.read_csv(path) for path in paths])
        ours = best_seconds(lambda: tic.read_trials(folder, **columns))
    print(
        f"400 files, {megabytes:.0f} MB: read_trials {ours:.2f} s, pandas.read_csv {theirs:.2f} s"
    )
    print(f"That is {ours / theirs:.2f} times as long.")


def true_accuracies(random, population, mean, shape):
    if population == "alike":
        return np.full(shape, mean)
    if population == "varied":
        return random.beta(6 * mean, 6 * (1 - mean), shape)
    return np.where(random.random(shape) < (0.995 - mean) / 0.495, 0.5, 0.995)


def covers(intervals, truth):
    _, low, high = np.transpose(list(intervals))
    return ((low <= truth) & (truth <= high)).mean()


def coverage():
    """A second condition takes a tenth off each subject's lead over chance."""
    random, rows = np.random.default_rng(1), {}
    populations = ("alike", "varied", "some guess")
    for design in itertools.product(populations, (4, 12, 40), (4, 50), (0.7, 0.9, 0.98)):
        population, subjects, trials, mean = design
        first = true_accuracies(random, population, mean, (STUDIES, subjects))
        skills = np.stack([first, 0.5 + 0.9 * (first - 0.5)], axis=2)
        studies, counts = random.binomial(trials, skills) / trials, np.full((subjects, 2), trials)
        one, two = ([accuracy_interval(s[:, n], counts[:, n]) for s in studies] for n in (0, 1))
        within = (weighted_sum_interval(s, counts, np.array([1, -1])) for s in studies)
        between = map(difference_interval, one, two[1:])  # another study's subjects
        gap = 0.1 * (mean - 0.5)
        rows[design] = covers(one, mean), covers(within, gap), covers(between, gap)
    table = pd.DataFrame(rows, ["accuracy", "within subjects", "between subjects"]).T
    print(f"Coverage in {len(table)} designs of {STUDIES:,} studies each:")
    print(table.agg(["min", "median", "idxmin"]).to_string())


if __name__ == "__main__":
    for name in sys.argv[1:] or ("speed", "coverage"):
        {"speed": speed, "coverage": coverage}[name]()
