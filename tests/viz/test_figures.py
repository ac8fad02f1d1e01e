"""The paper's figures draw the numbers that their titles promise."""

import pandas as pd
import pytest

import ticircuits as tic
from ticircuits.viz.figures import effect_panels


def history_of(task, margin):
    rows = {
        (step, task.name(pair)): step * margin(*pair)
        for step in (1, 2)
        for pair in task.pairs
        if task.answer(pair) > 0
    }
    return pd.DataFrame({"margin": rows}).rename_axis(["step", "pair"])


def test_effects_through_training_are_those_put_into_the_margins():
    def margin(high, low):
        return 0.5 * (low - high) + 0.3 * (high == 0 or low == 6) + 0.2 * (low - high == 1)

    task = tic.preset("iwl").task.build()
    [figure] = effect_panels(history_of(task, margin), task).values()
    drawn = {trace.name: list(trace.y) for trace in figure.data}
    wanted = {"distance": 0.5, "terminal": 0.3, "memorisation": -0.3, "above the trend": 0.2}
    assert drawn == {name: pytest.approx([value, 2 * value]) for name, value in wanted.items()}


def test_no_effects_are_drawn_for_a_ring_or_without_a_history():
    ring, line = (tic.preset("iwl", paradigm=name).task.build() for name in ("ring", "line"))
    assert effect_panels(history_of(ring, lambda *_: 1.0), ring) == {}
    assert effect_panels(pd.DataFrame(), line) == {}
