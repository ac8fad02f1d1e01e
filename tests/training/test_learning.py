"""The presets really learn. The seed is none of those that they were tuned on."""

import pandas as pd
import pytest
from helpers import ROOT

import ticircuits as tic
from ticircuits import circuits
from ticircuits.config import SHIPPED
from ticircuits.study.measures import loss_drop


def test_iwl_infers_transitively():
    run = tic.train("iwl", seed=7, progress=False)
    evaluation = tic.evaluate(run)
    assert evaluation.by_group().accuracy[["adjacent", "inner"]].min() >= 0.95
    assert evaluation.effects().low["distance_inner"] > 0.05
    pca = circuits.pca(run.model, run.episodes(420))
    assert min(pca.attrs["r"], pca.attrs["r_inner"]) > 0.9


def test_icl_recalls_by_induction_and_does_not_infer():
    run = tic.train("icl", seed=7, progress=False)
    accuracy = tic.evaluate(run).by_group().accuracy
    assert accuracy["adjacent"] >= 0.98
    assert 0.42 <= accuracy["inner"] <= 0.58
    assert accuracy["both_terminal"] >= 0.85
    assert loss_drop(run.history.loss.dropna())["plateau_over_drop"] >= 2
    best = circuits.head_scores(run.model, run.episodes(256, "adjacent")).max()
    assert best.previous_token >= 0.8
    assert best.induction >= 0.7


def test_classification_learns_induction_in_every_last_layer_head():
    run = tic.train("classification", seed=7, records=5, progress=False)
    accuracy = tic.evaluate(run).by_group().accuracy
    assert accuracy["adjacent"] >= 0.93
    assert 0.45 <= accuracy["inner"] <= 0.55
    episodes = run.episodes(256, "adjacent")
    assert circuits.head_scores(run.model, episodes).induction[1].min() >= 0.2
    assert circuits.head_scores(run.at_step(0).model, episodes).induction.max() < 0.02


def test_the_shipped_classification_has_one_essential_previous_token_head():
    run = tic.load("classification")
    episodes = run.episodes(480, "adjacent")
    [essential] = circuits.essential_heads(circuits.ablate_each(run.model, episodes))
    assert circuits.head_scores(run.model, episodes).previous_token[essential] > 0.8


def test_the_shipped_linear_model_has_the_papers_profile_and_no_spike():
    run = tic.load("regression-linear")
    evaluation, losses = tic.evaluate(run, 256), run.history.loss.dropna()
    paper = pd.read_csv(ROOT / "examples/paper_figure5.csv", index_col="pair", comment="#")
    assert evaluation.by_pair(ordered=False).margin.corr(paper.margin) > 0.97
    assert evaluation.by_group().accuracy["inner"] > 0.8
    assert (abs(evaluation.outputs).max(axis=1) > 10).mean() < 0.01  # nothing bounds them
    assert (losses / losses.cummin()).max() < 1.2


def test_a_short_regression_learns_and_carries_over_to_hierarchies():
    run = tic.train("regression", seed=7, steps=900, train_sizes=(), records=5, progress=False)
    assert run.history.loss.iloc[-1] < 0.7
    assert tic.evaluate(run, 256).by_group().accuracy["one_terminal"] > 0.8
    assert tic.reference.fit(run).r2["ridge"] > 0.4 > tic.reference.fit(run.at_step(0)).r2["ridge"]


def test_the_shipped_models_that_infer():
    regression = tic.load("regression")
    for n_items, least in ((5, 0.95), (7, 0.85), (9, 0.7)):
        assert tic.evaluate(regression, 256, n_items=n_items).by_group().accuracy["inner"] >= least
    assert tic.evaluate(tic.load("icl-far"), 256).by_group().accuracy["inner"] >= 0.9


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_models_have_the_default_settings(name):
    assert tic.load(name).config == tic.preset(name, checkpoints=0)
