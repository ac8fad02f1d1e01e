"""Simulated subjects, whose learner and parameters are known."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers import in_browser
from scipy.optimize import differential_evolution, minimize
from scipy.special import expit, log_expit
from scipy.stats import ttest_rel
from typer.testing import CliRunner

import ticircuits as tic
from ticircuits import cli
from ticircuits.trials import fitting
from ticircuits.trials.comparison import _scores
from ticircuits.trials.macaques import macaques
from ticircuits.trials.models import MODELS, Sessions

PAIRS = list(combinations(range(7), 2))
COLUMNS = {"subject": "id", "first": "high", "second": "low", "correct": "ok"}
TRUTH = {
    "rl_elo": {"rate": 0.3},
    "value_transfer": {"rate": 0.08, "transfer": 0.05, "temperature": 0.4},
    "asymmetric_q": {"winner_rate": 0.1, "loser_rate": 0.02, "eta": 1.0, "temperature": 0.15},
}


def leads(name, pairs, p):
    """The papers' rules, one trial at a time."""
    v = np.zeros(7)
    for w, x in pairs:
        yield v[w] - v[x]
        if name == "rl_elo":
            step = p["rate"] * (1 - expit(v[w] - v[x]))
            v[w], v[x] = v[w] + step, v[x] - step
        elif name == "value_transfer":
            v[w], v[x] = (
                v[w] + p["rate"] * (1 - v[w]),
                v[x] + p["rate"] * (-1 - v[x]) + p["transfer"] * v[w],
            )
        else:
            d = p["eta"] * (v[w] - v[x])
            v[w], v[x] = (
                v[w] + p["winner_rate"] * (1 - d - v[w]),
                v[x] + p["loser_rate"] * (-1 + d - v[x]),
            )


def simulate(margins_of, n_subjects, n_sessions, n_trials, temperature=1.0, lapse=0.1):
    random, rows = np.random.default_rng(0), []
    for subject, session in np.ndindex(n_subjects, n_sessions):
        pairs = [PAIRS[n] for n in random.integers(21, size=n_trials)]
        chance = lapse / 2 + (1 - lapse) * expit(np.array(list(margins_of(pairs))) / temperature)
        choices = zip(pairs, random.random(n_trials) < chance, strict=True)
        rows += [(subject, session, *pair, right) for pair, right in choices]
    return pd.DataFrame(rows, columns=["id", "day", "high", "low", "ok"])


def by_distance(pairs):
    return [low - high for high, low in pairs]


@pytest.mark.parametrize("name", TRUTH)
def test_a_trial_by_trial_model_and_its_parameters_are_recovered(name):
    p = TRUTH[name]
    rows = simulate(lambda pairs: leads(name, pairs, p), 4, 30, 60, p.get("temperature", 1.0))
    result = tic.compare(tic.read_trials(rows, session="day", **COLUMNS), [name, "ridge"])
    assert result.winner == name
    sessions = (day for _, day in rows.groupby(["id", "day"]))
    gaps = np.concatenate([[*leads(name, day[["high", "low"]].to_numpy(), p)] for day in sessions])
    chance = 0.05 + 0.9 * expit(gaps / p.get("temperature", 1))
    truth = np.log(np.where(rows.ok, chance, 1 - chance)).reshape(4, -1).sum(axis=1)
    own = result.by_subject.loc[name]
    assert ((len(p) + 1) * np.log(1800) - own.bic > 2 * truth).all()  # as likely as the truth
    # Choices tell a rate from a temperature only weakly, so it is their ratio that is recovered.
    key, fitted = next(iter(p)), own.dropna(axis=1)
    ratio = fitted[key] / fitted.get("temperature", 1)
    assert ratio.median() == pytest.approx(p[key] / p.get("temperature", 1), rel=0.2)


@pytest.mark.parametrize("name", MODELS)
def test_each_models_values_equal_a_plain_loop(name):
    pairs = [PAIRS[n] for n in np.random.default_rng(0).integers(21, size=30)]
    winner, loser = np.array(pairs).T[:, :, None]
    p = TRUTH.get(name, {"prior_sd": 1.0})
    gaps = MODELS[name].prepare(Sessions(winner, loser, np.ones((30, 1), bool), 7))
    ours = gaps({key: np.full((1, 1), value) for key, value in p.items()}).ravel()
    if name in TRUTH:
        assert np.allclose(ours, list(leads(name, pairs, p)))
    else:
        best = minimize(
            lambda v: v @ v / 2 - log_expit(v[winner] - v[loser])[:-1].sum(), np.zeros(7)
        ).x
        assert ours[-1] == pytest.approx(best[pairs[-1][0]] - best[pairs[-1][1]], abs=1e-3)


def test_a_temperature_and_a_lapse_are_recovered_and_the_truth_reaches_the_ceiling():
    rows = simulate(by_distance, 6, 1, 5000, temperature=1.5, lapse=0.2)
    line = {"line": lambda batch: batch.asked.diff()[..., 0].float(), "icl": "icl"}
    result = tic.compare(tic.read_trials(rows, **COLUMNS), line)
    fitted = result.by_subject.loc["line"].mean(numeric_only=True)
    assert [fitted.temperature, fitted.lapse] == pytest.approx([1.5, 0.2], rel=0.12)
    chance = 0.1 + 0.8 * expit((rows.low - rows.high) / 1.5)
    expected = np.log(np.where(rows.ok, chance, 1 - chance)).mean()
    assert result.scores.log_likelihood["line"] == pytest.approx(expected, abs=0.002)
    assert result.scores.vs_ceiling_high["icl"] < -0.01 < result.scores.vs_ceiling["line"]
    assert (set(result.best), result.winner) == ({"line", "distance"}, None)
    assert not result.scores.beats_nulls.any()
    assert np.allclose(result.profile["line"], result.profile["data"], atol=0.04)
    effects = result.effects.value.xs("distance", level="effect")
    assert effects["line"] == pytest.approx(effects["data"], abs=0.01)


def test_no_learner_beats_guessing_on_choices_that_are_guesses():
    rows = simulate(lambda pairs: np.zeros(len(pairs)), 20, 1, 40)
    result = tic.compare(tic.read_trials(rows, **COLUMNS), ["ridge", "asymmetric_q"])
    assert (result.scores.log_likelihood.drop(["all subjects", "chance"]) < np.log(0.5)).all()
    assert result.scores.log_likelihood["chance"] == pytest.approx(np.log(0.5))
    assert result.winner is None
    assert result.verdict.startswith("No learner is clearly better than guessing")


def test_the_verdict_sees_a_steady_lead_over_guessing_behind_an_erratic_best():
    rows = simulate(by_distance, 4, 1, 40)
    result = tic.compare(tic.read_trials(rows, **COLUMNS), ["ridge"])
    fits = result.by_subject.assign(log_likelihood=np.log(0.5)).sort_index()
    fits.loc["ridge", "log_likelihood"] = [-0.1, -0.9, -0.1, -0.9]
    fits.loc["constant", "log_likelihood"] = [-0.60, -0.61, -0.62, -0.63]
    verdict = replace(result, by_subject=fits, scores=_scores(fits)).verdict
    assert verdict.startswith("No learner wins: ridge scores highest, but constant, chance and")


def test_the_constant_learner_and_paired_differences_have_their_closed_forms():
    rows = simulate(by_distance, 5, 1, 200, temperature=2)
    rows.loc[rows.id == 4, "ok"] = True
    result = tic.compare(tic.read_trials(rows, **COLUMNS), ["ridge"])
    own, accuracy = result.by_subject.loc["constant"], rows.groupby("id").ok.mean().to_numpy()
    assert own.lapse.to_numpy() == pytest.approx(np.maximum(2 - 2 * accuracy, 0.01), abs=0.003)
    assert list(own.at_bound) == ["", "", "", "", "lapse"]
    best = 200 * (accuracy[0] * np.log(accuracy[0]) + (1 - accuracy[0]) * np.log(1 - accuracy[0]))
    assert own.bic.iloc[0] == pytest.approx(np.log(200) - 2 * best, abs=0.01)
    paired = ttest_rel(result.by_subject.log_likelihood["ridge"], own.log_likelihood)
    row = result.versus("constant").loc["ridge"]
    assert [row.difference_low, row.difference_high] == pytest.approx(paired.confidence_interval())


def test_answers_that_are_fitted_together_get_the_fits_that_they_get_alone():
    choices = fitting.Choices(tic.read_trials(simulate(by_distance, 3, 1, 40), **COLUMNS))
    candidate = fitting.trial_by_trial(choices, MODELS["value_transfer"])
    answers = np.random.default_rng(0).binomial(1, np.linspace(0.55, 0.95, 9), (120, 9))
    for right, together in zip(
        answers.T, fitting.fit_each(candidate, choices, answers), strict=True
    ):
        assert together.bic == pytest.approx(fitting.fit(candidate, choices, right).bic, abs=1e-4)


def test_a_fit_is_the_maximum_whatever_the_seed():
    def late(pairs):
        return np.array(by_distance(pairs)) * np.clip(np.arange(len(pairs)) / 10 - 1, 0, 1)

    rows = simulate(late, 1, 1, 120, temperature=2, lapse=0.2)
    trials = tic.read_trials(rows, **COLUMNS)
    pairs, sign = rows[["high", "low"]].to_numpy().tolist(), 2 * rows.ok.to_numpy() - 1
    bounds = {
        "winner_rate": (0, 0.2),
        "loser_rate": (0, 0.2),
        "eta": (0, 10),
        "temperature": (0.003, 1),
        "lapse": (0.01, 1),
    }

    def deviance(values):
        p = dict(zip(bounds, values, strict=True))
        gaps = sign * np.array([*leads("asymmetric_q", pairs, p)]) / p["temperature"]
        return -2 * np.log(p["lapse"] / 2 + (1 - p["lapse"]) * expit(gaps)).sum()

    # Where this search ends depends on the processor's rounding, so it is only a score to beat.
    rival = differential_evolution(deviance, [*bounds.values()], seed=0, popsize=8, maxiter=40)
    lowest, highest = np.transpose([*bounds.values()])
    own, again = (
        tic.compare(trials, ["asymmetric_q"], seed).by_subject.loc["asymmetric_q"].iloc[0]
        for seed in (0, 1)
    )
    fitted = own[list(bounds)].to_numpy(float)
    assert own.bic == pytest.approx(again.bic, abs=0.01)
    assert fitted == pytest.approx(fitted.clip(lowest, highest))
    assert own.bic - 5 * np.log(120) == pytest.approx(deviance(fitted))
    assert deviance(fitted) < rival.fun + 0.05
    assert deviance(fitted) < minimize(deviance, fitted, bounds=[*bounds.values()]).fun + 0.01


def test_a_learner_is_taught_by_the_feedback_that_was_shown():
    rows = simulate(by_distance, 1, 1, 40)
    is_false = np.arange(40) % 4 == 0
    trials = tic.read_trials(rows.assign(said=rows.ok != is_false), outcome="said", **COLUMNS)
    own = tic.compare(trials, ["rl_elo"]).by_subject.loc["rl_elo"].iloc[0]
    told = np.where(is_false[:, None], rows[["low", "high"]], rows[["high", "low"]])
    gaps = np.array([*leads("rl_elo", told, own)]) * np.where(rows.ok == is_false, -1, 1)
    likelihood = np.log(own.lapse / 2 + (1 - own.lapse) * expit(gaps)).sum()
    assert own.bic == pytest.approx(2 * np.log(40) - 2 * likelihood)


def test_recovery_finds_known_parameters_and_the_learners_that_are_alike():
    rates = [0.1, 0.2, 0.4, 0.8, 1.6]
    each = [simulate(partial(leads, "rl_elo", p={"rate": r}), 1, 80, 60) for r in rates]
    rows = pd.concat(part.assign(id=number) for number, part in enumerate(each))
    twin = {"twin": lambda batch: batch.asked.diff()[..., 0].float(), "rl_elo": "rl_elo"}
    recovery = tic.compare(tic.read_trials(rows, session="day", **COLUMNS), twin).recovery(1)
    assert np.allclose(np.log(recovery.values.fitted["rl_elo", "rate"] / rates), 0, atol=0.8)
    assert recovery.parameters.correlation["rl_elo", "rate"] > 0.9
    assert recovery.told_apart.loc["rl_elo", "constant"] == 1
    assert recovery.told_apart.loc["twin", "distance"] == 0
    assert recovery.confusion.loc["chance", "chance"] > 0.8
    assert np.allclose(recovery.confusion.sum(axis=1), 1)


def test_every_shipped_model_takes_five_items_and_a_learner_that_does_not_apply_is_named():
    rows = simulate(by_distance, 2, 1, 200).query("low < 5")
    trials = tic.read_trials(rows.groupby(["id", "high", "low"]).ok.mean().to_frame(), **COLUMNS)
    result = tic.compare(trials)
    assert set(result.left_out) == set(MODELS)
    assert result.profile["icl"]["BD"] < 0.6 < result.profile["icl-far"]["BD"]  # icl only copies
    with pytest.raises(tic.InputError, match=r"Cannot compare rl_elo\. .* summaries"):
        tic.compare(trials, ["rl_elo"])


def test_the_command_writes_a_page_and_keeps_names_as_text(tmp_path):
    names = dict(enumerate(["<b>x</b>", *"bcdefg"]))
    rows = simulate(by_distance, 3, 1, 80).replace({"high": names, "low": names})
    rows.to_csv(tmp_path / "lab.csv", index=False)
    options = [word for key, value in COLUMNS.items() for word in (f"--{key}", value)]
    arguments = ["compare", str(tmp_path / "lab.csv"), "--out", str(tmp_path), *options]
    result = CliRunner().invoke(
        cli.app, [*arguments, "--ranking", ",".join(names.values()), "--run", "iwl"]
    )
    assert "240 trials of 3 subjects" in result.stdout
    assert {"iwl", "rl_elo", "other subjects"} <= set(pd.read_csv(tmp_path / "scores.csv").learner)
    inner = simulate(by_distance, 3, 1, 80).query("high > 0 and low < 6 and low > high + 1")
    accuracy = pd.read_csv(tmp_path / "subjects.csv").accuracy_inner
    assert np.allclose(accuracy, inner.groupby("id").ok.mean())
    assert len(pd.read_csv(tmp_path / "fits.csv").query("learner == 'rl_elo'")) == 3
    page = in_browser(tmp_path / "report.html")
    assert page.count('js-plotly-plot"') == page.count("data-figure=") > 10
    assert "<b>A</b> = &lt;b&gt;x&lt;/b&gt;" in page
    assert 'download="fits.csv"' in page

    (tmp_path / "scores.csv").write_text("my notes")
    again = CliRunner().invoke(cli.app, [*arguments, "--ranking", ",".join(names.values())])
    assert (again.exit_code, (tmp_path / "scores.csv").read_text()) == (1, "my notes")


def test_trials_have_a_page_without_a_comparison(tmp_path):
    rows = simulate(by_distance, 4, 1, 80).query("id < 2 or low < 5").assign(ms=500)
    trials = tic.read_trials(rows, ranking_by="id", rt="ms", **COLUMNS)
    page = tic.report(trials, tmp_path / "trials.html").read_text(encoding="utf-8")
    assert "in lists of 5" in page and "Reaction time by distance" in page
    with pytest.raises(tic.InputError, match="5 and 7 items"):
        tic.compare(trials)


def test_the_macaques_means_give_their_published_groups():
    means = macaques().groupby("group", sort=False).accuracy.mean().round(3).to_dict()
    assert means == {
        "adjacent": 0.648,
        "one_terminal": 0.848,
        "inner": 0.751,
        "both_terminal": 0.931,
    }


def test_the_top_of_a_longer_hierarchy_does_not_stand_for_a_shorter_one():
    rows = simulate(by_distance, 2, 1, 200).query("low < 5")
    trials, five = tic.read_trials(rows, **COLUMNS), tic.train("iwl", n_items=5, progress=False)
    profile = tic.compare(trials, {"by name": "iwl", "trained on five": five}).profile
    assert profile["by name"].tolist() == pytest.approx(profile["trained on five"].tolist())
    with pytest.raises(tic.InputError, match="7 items in its weights"):
        tic.compare(trials, [tic.load("iwl")])


def test_a_model_that_learns_from_feedback_needs_some():
    days = {"session": "day", "where": "day == 1", "feedback": "day == 0"}
    trials = tic.read_trials(simulate(by_distance, 2, 2, 50), **days, **COLUMNS)
    with pytest.raises(tic.InputError, match="no trial here gave any"):
        tic.compare(trials, ["rl_elo"])
