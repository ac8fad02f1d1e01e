"""Simulated subjects, whose learner and parameters are known."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers import in_browser
from scipy.optimize import minimize
from scipy.special import expit, log_expit
from typer.testing import CliRunner

import ticircuits as tic
from ticircuits import cli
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
    rows = simulate(lambda pairs: leads(name, pairs, p), 3, 60, 60, p.get("temperature", 1.0))
    result = tic.compare(tic.read_trials(rows, session="day", **COLUMNS), [name, "ridge"])
    assert result.scores.index[0] == name
    sessions = (day for _, day in rows.groupby(["id", "day"]))
    gaps = np.concatenate([[*leads(name, day[["high", "low"]].to_numpy(), p)] for day in sessions])
    chance = 0.05 + 0.9 * expit(gaps / p.get("temperature", 1))
    truth = np.log(np.where(rows.ok, chance, 1 - chance)).reshape(3, -1).sum(axis=1)
    own = result.by_subject.loc[name]
    assert ((len(p) + 1) * np.log(3600) - own.bic > 2 * truth).all()  # as likely as the truth
    # Choices tell a rate from a temperature only weakly, so it is their ratio that is recovered.
    key, fitted = next(iter(p)), own.fillna({"temperature": 1})
    ratio = fitted[key] / fitted.get("temperature", 1)
    assert ratio.median() == pytest.approx(p[key] / p.get("temperature", 1), rel=0.2)


@pytest.mark.parametrize("name", MODELS)
def test_each_models_values_equal_a_plain_loop(name):
    pairs = [PAIRS[n] for n in np.random.default_rng(0).integers(21, size=30)]
    winner, loser = np.array(pairs).T[:, :, None]
    p = TRUTH.get(name, {"prior_sd": 1.0})
    gaps = MODELS[name].prepare(Sessions(winner, loser, np.ones((30, 1), bool), 7))
    ours = np.ravel(list(gaps({key: np.full((1, 1), value) for key, value in p.items()})))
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
    fitted = result.by_subject.loc["line"].mean()
    assert [fitted.temperature, fitted.lapse] == pytest.approx([1.5, 0.2], rel=0.12)
    chance = 0.1 + 0.8 * expit((rows.low - rows.high) / 1.5)
    expected = np.log(np.where(rows.ok, chance, 1 - chance)).mean()
    assert result.scores.log_likelihood["line"] == pytest.approx(expected, abs=0.002)
    assert result.scores.vs_ceiling_high["icl"] < -0.01 < result.scores.vs_ceiling["line"]
    assert np.allclose(result.profile["line"], result.profile["data"], atol=0.04)
    effects = result.effects.value.xs("distance", level="effect")
    assert effects["line"] == pytest.approx(effects["data"], abs=0.01)


def test_no_learner_beats_guessing_on_choices_that_are_guesses():
    rows = simulate(lambda pairs: np.zeros(len(pairs)), 20, 1, 40)
    result = tic.compare(tic.read_trials(rows, **COLUMNS), ["ridge", "asymmetric_q"])
    assert (result.scores.log_likelihood.drop("all subjects") < np.log(0.5)).all()


def test_a_learner_that_does_not_apply_is_named():
    rows = simulate(by_distance, 2, 1, 200).query("low < 5")
    trials = tic.read_trials(rows.groupby(["id", "high", "low"]).ok.mean().to_frame(), **COLUMNS)
    left_out = tic.compare(trials).left_out
    assert set(left_out) == {"icl", "classification", "icl-far", *MODELS}
    with pytest.raises(tic.InputError, match=r"Cannot compare icl\. .* trained only on 12"):
        tic.compare(trials, ["icl"])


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
    page = in_browser(tmp_path / "report.html")
    assert page.count('class="plot js-plotly-plot"') == 14
    assert "<b>A</b> = &lt;b&gt;x&lt;/b&gt;" in page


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
    trials = tic.read_trials(simulate(by_distance, 2, 1, 50), feedback="day == 9", **COLUMNS)
    with pytest.raises(tic.InputError, match="no trial here gave any"):
        tic.compare(trials, ["rl_elo"])
