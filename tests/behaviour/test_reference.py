import numpy as np
import pytest
import torch
from helpers import untrained
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

import ticircuits as tic
from ticircuits.behaviour import reference


@given(st.integers(4, 7), st.floats(0.05, 0.9), st.floats(0.5, 50))
def test_the_kernel_model_has_its_closed_form(n, a, c):
    table = tic.evaluate(untrained(n_items=n), 1, predictor=reference.kernel_model(a, c)).by_pair()
    rate, kept = np.arccosh((1 + 1 / c) / (1 - a)), a / (a + 1 / c)
    rank = np.sinh((np.arange(n) - (n - 1) / 2) * rate)
    rank /= np.sinh((n + 1) * rate / 2) - np.sinh((n - 1) * rate / 2)
    for name, row in table.iterrows():
        gap = abs(rank[ord(name[0]) - 65] - rank[ord(name[1]) - 65])
        assert row.margin == pytest.approx(kept + (1 - kept) * gap if row.distance == 1 else gap)


def test_each_step_of_gradient_descent_ranks_one_more_item(built):
    def margins(steps):
        return tic.evaluate(built, 2, predictor=reference.gradient_descent(steps)).by_pair().margin

    ranked = [(margins(steps)[["AD", "BD", "CD"]] > 0).tolist() for steps in (1, 2, 3)]
    assert ranked == [[True, False, False], [True, True, False], [True, True, True]]


def test_ridge_matches_scikit_learn():
    batch = untrained().episodes(1).origin.batch
    fitted = Ridge(0.2 * 18, fit_intercept=False).fit(batch.examples[0], batch.labels[0])
    assert reference.ridge(0.2)(batch)[0].numpy() == pytest.approx(
        fitted.predict(batch.queries[0]), abs=1e-4
    )


@pytest.mark.parametrize(
    ("name", "truth", "parameter", "value"),
    [
        ("kernel", reference.kernel_model(0.3, 5), "conjunctivity", 0.3),
        ("gd_3", reference.gradient_descent(3, 0.2), "step_size", 0.2),
        ("ridge", reference.ridge(0.5), "penalty", 0.5),
    ],
)
def test_fit_recovers_a_known_learner(monkeypatch, name, truth, parameter, value):
    monkeypatch.setattr(reference, "predict", lambda _, batch, forward: 2 * truth(batch))
    fits = reference.fit(untrained())
    assert fits.r2.idxmax() == name
    assert fits.loc[name, [parameter, "gain"]].tolist() == pytest.approx([value, 2], rel=0.03)


def test_a_learner_stays_right_beside_a_model_that_is_wrong(monkeypatch):
    monkeypatch.setattr(
        reference, "predict", lambda _, batch, forward: -reference.kernel_model()(batch)
    )
    kernel = reference.compare(untrained(), contexts=4)["kernel"]
    assert kernel.by_group().accuracy["adjacent"] == 1


def test_compare_asks_the_same_episodes(monkeypatch):
    def truth(_, batch, forward):
        return reference.ridge(0.5)(batch).to(torch.float32)

    monkeypatch.setattr(reference, "predict", truth)
    monkeypatch.setattr("ticircuits.run.answering.predict", truth)
    evaluations = reference.compare(untrained(), contexts=8)
    assert np.allclose(evaluations["ridge"].outputs, evaluations["transformer"].outputs, atol=0.01)
