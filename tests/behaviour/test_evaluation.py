import numpy as np
import pytest
import torch
from helpers import quick, untrained
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ticircuits as tic
from ticircuits import circuits
from ticircuits.intervals import mean_interval, share_interval
from ticircuits.tasks import correctness, separate_tokens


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
    expected["memorisation_residual"] = 0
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


def test_a_bonus_for_shown_pairs_is_found_under_a_distance_effect():
    def rule(first, second):
        return (second - first) * (1 + 0.4 * ((second - first).abs() == 1))

    effects = answering(rule).effects().value
    assert effects[["memorisation", "memorisation_residual"]].tolist() == pytest.approx([-0.6, 0.4])


@pytest.mark.parametrize("shared", [0, 0.5])
def test_a_groups_interval_covers_the_truth_and_is_no_wider_than_it_needs(shared):
    """Twelve answers a context, either independent or sharing the context's luck."""
    random = np.random.default_rng(0)
    chance = 0.7 + shared * random.uniform(-0.5, 0.5, size=(600, 100, 1))
    scores = (random.random((600, 100, 12)) < chance).mean(axis=2)
    mean, low, high = np.array([share_interval(sample) for sample in scores]).T
    assert 0.93 <= ((low <= 0.7) & (high >= 0.7)).mean() <= 0.98
    assert (high - low).mean() == pytest.approx(2 * 1.96 * mean.std(), rel=0.15)


def test_evaluate_agrees_with_the_logits_of_a_model_with_classes():
    run = untrained("classification")

    def by_hand(batch):
        logits = run.model(separate_tokens(batch, run.config.layout))[:, -1]
        logits = logits.reshape(*batch.targets.shape, 32)
        pairs = zip(logits, batch.classes, strict=True)
        return torch.stack([each[:, wins] - each[:, loses] for each, (wins, loses) in pairs])

    expected = tic.evaluate(run, 3, predictor=by_hand).outputs
    assert np.allclose(tic.evaluate(run, 3).outputs, expected, atol=1e-5)


def test_other_precisions_work_or_are_refused_by_name(icl):
    expected = tic.evaluate(icl, 4).outputs
    with torch.inference_mode():
        assert np.allclose(tic.evaluate(icl, 4).outputs, expected)
        with pytest.raises(tic.InputError, match="inference_mode"):
            quick()
    with torch.autocast("cpu"), pytest.raises(tic.InputError, match="autocast"):
        tic.evaluate(icl, 4)
    icl.model.to(torch.float64, print_details=False)
    assert np.allclose(tic.evaluate(icl, 4).outputs, expected, atol=1e-4)
    icl.model.to(torch.bfloat16, print_details=False)
    with pytest.raises(tic.InputError, match="bfloat16"):
        tic.evaluate(icl, 4)


def test_nan_is_never_half_right(icl):
    assert correctness(torch.tensor([torch.nan, 0, 2])).tolist()[1:] == [0.5, 1]
    assert correctness(torch.tensor([torch.nan])).isnan().all()
    with pytest.raises(tic.InputError, match="NaN"):
        tic.evaluate(icl, 2, predictor=lambda batch: batch.targets * torch.nan)
    icl.model.blocks[0].attn.W_Q.data[0, 0, 0] = torch.nan  # the outputs stay finite
    with pytest.raises(tic.InputError, match="W_Q holds NaN"):
        tic.evaluate(icl, 2)


def test_a_reference_model_beside_iwl_is_shown_its_training_pairs():
    evaluation = tic.evaluate(tic.load("iwl"), 4, predictor=tic.reference.ridge())
    assert evaluation.by_group().accuracy["adjacent"] == 1


@pytest.mark.parametrize("n_contexts", [2, 24, 1024])
def test_an_interval_does_not_widen_when_the_last_wrong_answer_becomes_right(icl, n_contexts):
    answers = tic.evaluate(icl, 1).answers
    outputs, lows = np.tile(answers, (n_contexts, 1)) * 1.0, []
    for sign in (-1, 1):
        outputs[0, 0] = sign * answers[0]
        lows.append(tic.Evaluation(icl.task, outputs, answers).by_group().accuracy_low["adjacent"])
    assert lows[0] < lows[1] < 1
