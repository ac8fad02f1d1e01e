import numpy as np
import pytest
import torch
from helpers import untrained
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ticircuits as tic
from ticircuits import circuits
from ticircuits.behaviour.intervals import mean_interval, share_interval


def answering(rule, **changes):
    """An evaluation of a rule on the two items' numbers."""
    run = untrained(**changes)
    return tic.evaluate(run, 4, predictor=lambda batch: rule(*batch.asked.float().unbind(dim=2)))


def test_a_number_line_has_a_distance_effect_and_no_other():
    evaluation = answering(lambda first, second: second - first)
    assert evaluation.by_group().accuracy.tolist() == [1] * 4
    assert evaluation.by_pair().output[["AG", "DB"]].tolist() == [6, -2]
    assert evaluation.by_distance(inner_only=True).margin.tolist() == [1, 2, 3, 4]
    expected = {"distance": 1, "distance_inner": 1, "terminal": 0, "memorisation": -1}
    assert evaluation.effects().value.to_dict() == pytest.approx(expected)


def test_knowing_only_the_ends_fakes_a_distance_effect():
    def rank(item):
        return (item == 0).float() - (item == 6).float()

    evaluation = answering(lambda first, second: rank(first) - rank(second))
    effects = evaluation.effects().value
    assert evaluation.by_group().accuracy["inner"] == 0.5
    assert effects["distance"] > 0.1
    assert (effects["distance_inner"], effects["terminal"]) == pytest.approx((0, 1))


def test_undetermined_pairs_are_never_scored():
    evaluation = answering(lambda first, second: second - first, paradigm="ring", n_items=5)
    row = evaluation.by_pair().loc["AC"]
    assert (row.group, row.output) == ("undetermined", 2)
    assert evaluation.by_group().loc["undetermined"].isna().all()
    assert evaluation.by_group().accuracy["adjacent"] == pytest.approx(0.8)
    run = untrained(paradigm="ring", n_items=5)
    with pytest.raises(tic.InputError, match="no right answer"):
        circuits.ablate_each(run.model, run.episodes(20))


def test_holding_the_query_out_leaves_adjacent_pairs_open(built):
    table = tic.evaluate(built, 8, hold_out_query=True).by_pair()
    assert set(table.group[table.distance == 1]) == {"undetermined"}


def test_hooks_change_the_route_but_not_the_episodes(icl):
    plain = tic.evaluate(icl, 20)
    with circuits.ablate(icl.model, []):
        assert np.allclose(tic.evaluate(icl, 20).outputs, plain.outputs, atol=1e-4)


@given(st.integers(0, 40))
def test_intervals_match_scipy(right):
    values = (np.arange(40) < right).astype(float)
    wilson = stats.binomtest(right, 40).proportion_ci(method="wilson")
    assert share_interval(values)[1:] == pytest.approx(tuple(wilson), abs=1e-6)
    values += np.linspace(0, 1, 40)
    student = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_interval(values)[1:] == pytest.approx(tuple(student))


def test_three_items_have_no_inner_pairs():
    evaluation = answering(lambda first, second: torch.sign(second - first), n_items=3)
    assert list(evaluation.by_group().index) == ["adjacent", "both_terminal"]
    assert evaluation.effects().empty
