import copy
from itertools import permutations

import numpy as np
import pytest
import torch
from helpers import outputs, untrained
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ticircuits as tic
from ticircuits import circuits
from ticircuits.model import choose_forward, fast_forward, hooked_forward

HEADS = [(layer, head) for layer in range(2) for head in range(3)]


@given(st.sets(st.sampled_from(HEADS)))
def test_ablation_equals_zeroing_the_heads_weights(heads):
    run = untrained(n_heads=3)
    episodes, zeroed = run.episodes(4), copy.deepcopy(run.model)
    for layer, head in heads:
        zeroed.blocks[layer].attn.W_O.data[head] = 0
    for context in (
        circuits.ablate(run.model, heads),
        circuits.keep_only(run.model, set(HEADS) - heads),
    ):
        with context:
            assert torch.allclose(
                outputs(run.model, episodes), outputs(zeroed, episodes), atol=1e-6
            )


def test_mean_and_resample_take_their_values_from_the_reference():
    run = untrained()
    reference, episodes = run.episodes(50, seed=1), run.episodes(20)
    donors = circuits.activations(run.model, reference, "z", 1)[:, :, 0]
    with circuits.ablate(run.model, [(1, 0)], "mean", reference):
        z = circuits.activations(run.model, episodes, "z", 1)[:, :, 0]
        assert torch.allclose(z, donors.mean(dim=0), atol=1e-5)
    with circuits.ablate(run.model, [(1, 0)], "resample", reference):
        z = circuits.activations(run.model, episodes, "z", 1)[:, :, 0]
        assert torch.equal(circuits.activations(run.model, episodes[7], "z", 1)[0, :, 0], z[7])
    assert (z[:, None] == donors).flatten(2).all(dim=2).any(dim=1).all()
    assert len(z.unique(dim=0)) > 10


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
def test_shapley_values_equal_brute_force(layer, method):
    run = untrained(n_heads=3)
    episodes, gains = run.episodes(8), np.zeros(3)

    def squared(outputs, _):
        return outputs[:, 0] ** 2

    def worth(absent):
        reference = None if method == "zero" else episodes
        with circuits.ablate(run.model, [(layer, head) for head in absent], method, reference):
            return circuits.measure(run.model, episodes, squared)

    for order in permutations(range(3)):
        for place, head in enumerate(order):
            gains[head] += (worth(order[place + 1 :]) - worth(order[place:])) / 6
    table = circuits.shapley_values(run.model, episodes, layer, method, squared)
    assert np.allclose(table.shapley, gains, atol=1e-5)


def test_the_last_layers_subsets_take_no_forward_pass_each(icl, monkeypatch):
    passes, original = [], type(icl.model).forward
    monkeypatch.setattr(
        type(icl.model), "forward", lambda *a, **k: passes.append(1) or original(*a, **k)
    )
    circuits.shapley_values(icl.model, icl.episodes(12, "adjacent"))
    assert len(passes) == 1  # the backstop's


@pytest.mark.parametrize("changes", [{}, {"mlp": True}, {"attention": "linear"}])
def test_contributions_sum_to_the_output(changes):
    run = untrained(**changes)
    episodes = run.episodes(6)
    total = circuits.contributions(run.model, episodes).sum(axis=1)
    assert np.allclose(total, outputs(run.model, episodes), atol=1e-5)


def test_an_episode_and_its_counterfactual_get_the_same_donor(icl):
    clean, reference = icl.episodes(24, "adjacent"), icl.episodes(64, seed=1)

    def stand_ins(episodes, seed=0):
        with circuits.ablate(icl.model, [(1, 0)], "resample", reference, seed):
            return circuits.activations(icl.model, episodes, "z", 1)[:, :, 0]

    assert torch.equal(stand_ins(clean), stand_ins(circuits.flip_links(clean)))
    assert torch.equal(stand_ins(clean)[5:], stand_ins(circuits.reverse_query(clean[5:])))
    assert not torch.equal(stand_ins(clean), stand_ins(clean, seed=1))


@pytest.mark.parametrize("role", [None, "query", "matching_label"])
@pytest.mark.parametrize("method", ["zero", "mean", "resample"])
def test_evaluate_under_ablation_is_the_models_own_answer(icl, method, role):
    reference = None if method == "zero" else icl.episodes(16)
    intact, routes = tic.evaluate(icl, 6).outputs, []

    def own(batch):
        routes.append(choose_forward(icl.model, batch))
        return hooked_forward(icl.model, batch)[..., 0]

    with circuits.ablate(icl.model, [(0, 1), (1, 0), (1, 5)], method, reference, role=role):
        ours, expected = (tic.evaluate(icl, 6, predictor=p).outputs for p in (None, own))
    assert np.allclose(ours, expected, atol=1e-4)
    assert not np.allclose(ours, intact, atol=0.01)
    assert routes == [hooked_forward if role == "matching_label" else fast_forward]


def test_intervals_are_over_episodes(icl):
    episodes = icl.episodes(60, "adjacent")
    with circuits.ablate(icl.model, [(1, 0)]):
        margins = circuits.per_episode(icl.model, episodes, circuits.margin)
    row = circuits.ablate_each(icl.model, episodes, metric=circuits.margin).loc[1, 0]
    expected = stats.ttest_1samp(margins, 0).confidence_interval()
    assert [row.margin_low, row.margin_high] == pytest.approx(list(expected), abs=1e-4)
