"""One rule for each claim, and the numbers that the rules read."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import quick
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ticircuits as tic
from ticircuits import circuits
from ticircuits.folder import Identity
from ticircuits.pages.story import sentence
from ticircuits.study.measures import _pca_numbers, loss_drop, measure_run, over_pairs, over_seeds
from ticircuits.study.verdicts import departure, judge, judge_seeds

SCORES = pd.DataFrame({"induction": [0.1, 0.49]})


def verdicts(preset, measure, name, low, high):
    row = {"model": "transformer", "measure": measure, "name": name, "low": low, "high": high}
    numbers = pd.DataFrame([row | {"value": (low + high) / 2}])
    return judge(tic.preset(preset), numbers, True).set_index("claim").verdict


def by_seed(measure, name, values, losses=None):
    rows = [(seed, measure, name, value) for seed, value in enumerate(values)]
    losses = losses or [0.1] * len(values)
    rows += [(seed, "learning", "final_loss", loss) for seed, loss in enumerate(losses)]
    table = pd.DataFrame(rows, columns=["seed", "measure", "name", "value"])
    return table.assign(model="transformer")


@pytest.mark.parametrize(
    ("preset", "claim", "number", "interval", "verdict"),
    [
        ("iwl", "Terminal item effect", ("effect", "terminal"), (0.003, 0.005), "fails"),
        ("iwl", "Terminal item effect", ("effect", "terminal"), (0.02, 0.22), "unclear"),
        ("iwl", "Terminal item effect", ("effect", "terminal"), (0.2, 0.4), "holds"),
        ("iwl", "No memorisation effect", ("effect", "memorisation"), (-0.6, -0.4), "holds"),
        ("iwl", "No memorisation effect", ("effect", "memorisation"), (-2, 3), "unclear"),
        ("iwl", "No memorisation effect", ("effect", "memorisation"), (0.1, 0.3), "fails"),
        ("icl", "PC1 does not order inner pairs", ("pca", "r_inner"), (-0.9, -0.7), "fails"),
        ("icl", "PC1 does not order inner pairs", ("pca", "r_inner"), (-0.67, -0.36), "unclear"),
        ("icl", "PC1 does not order inner pairs", ("pca", "r_inner"), (-0.3, 0.2), "holds"),
    ],
)
def test_a_verdict_reads_the_whole_interval(preset, claim, number, interval, verdict):
    assert verdicts(preset, *number, *interval)[claim] == verdict


@given(st.floats(0.4, 0.7), st.floats(0, 0.2))
def test_a_claim_its_denial_and_the_headline_agree(low, width):
    interval = ("accuracy", "inner", low, low + width)
    row = {"value": low + width / 2, "low": low, "high": low + width}
    said = (
        verdicts("iwl", *interval)["Infers transitively"],
        verdicts("icl", *interval)["Does not infer transitively"],
        sentence(pd.DataFrame(row, ["inner"]), SCORES).split(".")[0],
    )
    assert said in {
        ("holds", "fails", "It infers"),
        ("fails", "holds", "It does not infer"),
        ("unclear", "unclear", "It may or may not infer"),
    }


@pytest.mark.parametrize("score", [0.02, 0.22, 0.7])
def test_no_score_both_gains_induction_and_does_not(score):
    gains = verdicts("icl", "heads", "weakest_last_induction", score, score)
    lacks = verdicts("regression", "heads", "max_induction", score, score)
    said = {gains["Every last-layer head gains induction"], lacks["No head gains induction"]}
    assert said == {"holds", "fails"}
    linear = verdicts("regression-linear", "heads", "max_induction", score, score)
    assert linear["No head gains induction"] == "no verdict"


def test_pc1_does_not_follow_distance_by_the_answers_sign_alone(icl):
    table = circuits.pca(icl.model, icl.episodes(84))
    noise = np.random.default_rng(0).normal(0, 0.01, len(table))
    by_sign = table.assign(PC1=np.sign(table.signed_distance) + noise)
    assert by_sign.query("group == 'inner'").corr(numeric_only=True).PC1["signed_distance"] > 0.95
    r = _pca_numbers(by_sign)["r_within_sign"]
    assert verdicts("iwl", "pca", "r_within_sign", r, r)["PC1 follows signed distance"] == "fails"
    squashed = table.assign(PC1=table.signed_distance + 9 * np.sign(table.signed_distance))
    assert _pca_numbers(squashed)["r_within_sign"] == pytest.approx(1)


@pytest.mark.parametrize(("start", "verdict"), [(1.0, "holds"), (1.35, "fails")])
def test_a_loss_that_falls_steadily_has_no_plateau(start, verdict):
    steps = np.arange(0, 1001, 10)
    numbers = loss_drop(pd.Series(np.interp(steps, [0, 800, 850], [start, 0.95, 0.1]), steps))
    assert numbers["plateau_over_drop"] > 2
    assert numbers["plateau_fall"] == pytest.approx((start - 0.95) / 2)
    said = verdicts("icl", "learning", "plateau_fall", *[numbers["plateau_fall"]] * 2)
    assert said["The loss is flat during that wait"] == verdict


def test_a_sentence_says_what_was_measured():
    row = {"value": 0.9, "low": 0.88, "high": 0.92}
    groups = pd.DataFrame(row, ["inner"])
    assert "On this task no head acts as an induction head" in sentence(groups, SCORES)
    assert "1 of its 2 heads acts" in sentence(groups, SCORES + 0.01)
    assert "infer" not in sentence(groups, SCORES, learned=False)


@pytest.mark.parametrize(
    ("values", "losses", "verdict"),
    [
        ([-0.1, 0.5], None, "unclear"),
        ([-0.5], None, "unclear"),
        ([-0.5, -0.51, 9], [0.1, 0.1, 1], "holds (1 of 3 seeds did not learn)"),
        ([-0.5, -0.51], [1, 1], "did not learn"),
    ],
)
def test_few_seeds_do_not_make_a_claim_of_no_effect_hold(values, losses, verdict):
    rows = by_seed("effect", "memorisation", values, losses)
    table = judge_seeds(tic.preset("iwl"), rows, len(values)).set_index("claim")
    assert table.verdict["No memorisation effect"] == verdict


@pytest.mark.parametrize(
    ("measure", "name", "low", "high"),
    [
        ("pca", "r_inner", -1, 1),
        ("pca", "pc1_variance", 0, 1),
        ("pair_accuracy", "AB", 0, 1),
        ("ablation", "essential_heads", 0, 5.5825),
        ("fit", "penalty", 0, 5.5825),
        ("fit", "conjunctivity", 0, 1),
        ("fit", "r2", -4.5825, 1),
        ("effect", "terminal", -4.5825, 5.5825),  # 0.5 ± 12.706 * 0.4
    ],
)
def test_an_interval_over_seeds_stays_in_its_range(measure, name, low, high):
    row = over_seeds(by_seed(measure, name, [0.1, 0.9])).iloc[0]
    assert (row.low, row.high) == pytest.approx((low, high), abs=1e-3)


def test_a_share_of_seeds_has_wilsons_interval():
    for measure, name in (("own", "infers"), ("ablation", "essential_heads")):
        row = over_seeds(by_seed(measure, name, [1] * 8 + [0] * 2)).iloc[0]
        expected = stats.binomtest(8, 10).proportion_ci(method="wilson")
        assert (row.low, row.high) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("is_antisymmetric", [False, True])
def test_fixed_answers_from_a_coin_seldom_infer_or_show_an_effect(is_antisymmetric):
    task, random = tic.preset("iwl").task.build(), np.random.default_rng(0)
    answers, holds = np.array([task.answer(pair) for pair in task.pairs]), []
    for _ in range(100):
        coins = random.normal(size=(7, 7))
        coins = coins - coins.T if is_antisymmetric else coins
        outputs = np.tile([coins[pair] for pair in task.pairs], (2, 1))
        intervals = over_pairs(tic.Evaluation(task, outputs, answers))
        lows = [intervals[key][1] for key in (("accuracy", "inner"), ("effect", "terminal"))]
        holds.append([lows[0] >= 0.55, lows[1] > 0])
    assert np.max(np.mean(holds, axis=0)) <= 0.06
    perfect = over_pairs(tic.Evaluation(task, np.tile(answers, (2, 1)) * 1.0, answers))
    assert perfect["accuracy", "inner"] == pytest.approx((1, 0.61, 1), abs=0.001)


def test_only_a_plain_run_on_the_papers_task_is_the_papers_kind():
    plain = Identity(tic.preset("icl"), "")
    assert departure(plain) is None
    others = [
        *(replace(plain, **{key: "x"}) for key in ("sampler", "start", "hooks", "edited")),
        *(Identity(tic.preset(name), "") for name in ("icl-far", "mixture")),
        Identity(tic.preset("icl", n_items=5), ""),
        Identity(tic.preset("iwl", block_steps=5), ""),
    ]
    assert len({departure(other) for other in others} - {None}) == len(others)


def numbers_of(measures):
    return measures.table().query("model == 'transformer'").set_index(["measure", "name"]).value


def test_figure_4s_numbers_count_heads_and_follow_from_its_tables():
    run = tic.load("icl", device="cpu")
    measures = measure_run(run)
    numbers, (ablated, kept) = numbers_of(measures), measures.ablations
    induction = measures.scores.induction[1].to_numpy()
    assert numbers["heads", "weakest_last_induction"] == np.sort(induction)[0]
    assert numbers["ablation", "worst_first_layer"] == np.sort(ablated.accuracy[0])[0]
    assert numbers["ablation", "worst_last_layer"] == np.sort(ablated.accuracy[1])[0]
    expected = np.corrcoef(kept.accuracy[1], induction)[0, 1]
    assert numbers["ablation", "r_induction"] == pytest.approx(expected)

    with_mlps = quick(mlp=True, n_items=3)
    essential = circuits.essential_set(with_mlps.model, with_mlps.episodes(240, "adjacent"))
    assert numbers_of(measure_run(with_mlps))["ablation", "essential_set_size"] == len(essential)


def test_one_huge_output_decides_no_number():
    run = quick("regression-linear", n_layers=1, n_items=5)
    before = numbers_of(measure_run(run))

    def blow_up(resid, hook):
        """In about one context of 300."""
        noise = resid[:, :4].sum(dim=(1, 2), keepdim=True).mul(1e4).abs()
        return resid * torch.where(noise % 300 < 1, 1e6, 1)

    run.model.add_hook("blocks.0.hook_resid_post", blow_up)
    measures = measure_run(run)
    after = numbers_of(measures)
    assert np.abs(tic.evaluate(run).outputs).max() > 1000 * measures.evaluation.limit
    assert np.allclose(after["effect"], before["effect"], atol=0.01 * measures.evaluation.limit)
    assert after["pca", "pc1_variance"] == pytest.approx(before["pca", "pc1_variance"], abs=0.02)
