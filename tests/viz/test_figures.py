"""The paper's figures draw the numbers that their titles promise."""

import pandas as pd
import pytest
from helpers import quick
from scipy import stats

import ticircuits as tic
from ticircuits import circuits
from ticircuits.viz.figures import effect_panels


def test_curves_through_training_end_at_the_runs_own_numbers_with_their_intervals():
    run = quick("iwl")
    [figure] = effect_panels(run.history).values()
    effects = tic.evaluate(run, 24).effects()
    ends = {trace.name: trace.y[-1] for trace in figure.data if not trace.fill}
    assert ends["terminal"] == pytest.approx(effects.value["terminal"], abs=1e-4)
    assert ends["above the trend"] == pytest.approx(
        effects.value["memorisation_residual"], abs=1e-4
    )
    assert run.history.terminal_effect_high.iloc[-1] == pytest.approx(
        effects.high["terminal"], abs=1e-4
    )
    assert sum(bool(trace.fill) for trace in figure.data) == 4
    episodes = run.episodes(24, "adjacent", source="context")
    each = [circuits.induction_scores(run.model, one).induction[1, 0] for one in episodes.chunks(1)]
    recorded = run.head_history.loc[(6, 1, 0), ["induction_low", "induction_high"]].tolist()
    assert recorded == pytest.approx(
        list(stats.ttest_1samp(each, 0).confidence_interval()), abs=1e-4
    )


def test_no_effects_are_drawn_for_a_ring_or_without_a_history():
    assert effect_panels(quick("iwl", paradigm="ring").history) == {}
    assert effect_panels(pd.DataFrame()) == {}
