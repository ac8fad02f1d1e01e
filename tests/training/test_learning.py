"""The presets really learn. The seed is none of those that they were tuned on."""

import pytest

import ticircuits as tic
from ticircuits import circuits
from ticircuits.study.measures import loss_drop


def test_iwl_infers_transitively():
    run = tic.train("iwl", seed=7, progress=False)
    evaluation = tic.evaluate(run)
    assert evaluation.by_group().accuracy[["adjacent", "inner"]].min() >= 0.95
    assert evaluation.by_distance().margin.is_monotonic_increasing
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


def test_the_shipped_regression_model_infers_without_induction():
    run = tic.load("regression")
    assert tic.evaluate(run).by_group().accuracy["inner"] >= 0.62
    assert (
        circuits.induction_scores(run.model, run.episodes(256, "adjacent")).induction.max() <= 0.15
    )


@pytest.mark.parametrize("name", ["iwl", "icl", "regression"])
def test_shipped_models_have_the_default_settings(name):
    assert tic.load(name).config == tic.preset(name, checkpoints=0)
