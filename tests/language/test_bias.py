"""Analyses see a language model's own outputs, and `evaluate` alone removes its bias."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tiny_language import save_language_model

import ticircuits as tic
from ticircuits import circuits


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return tic.language_model(
        save_language_model("gpt2", tmp_path_factory.mktemp("lm")), device="cpu"
    )


@torch.no_grad()
def said(lm, episodes, hooks=()):
    logits = lm.model.run_with_hooks(episodes.tokens, fwd_hooks=list(hooks))[:, -1]
    yes, no = map(lm.model.to_single_token, (" yes", " no"))
    return logits[:, yes] - logits[:, no]


def test_an_analysis_gives_the_models_own_outputs(lm):
    episodes = lm.episodes(6, "adjacent")
    expected = said(lm, episodes)
    assert np.allclose(circuits.per_episode(lm.model, episodes, "output"), expected, atol=1e-4)
    assert np.allclose(circuits.contributions(lm.model, episodes).sum(axis=1), expected, atol=1e-4)


def test_steering_shows_how_far_the_answer_moves(lm):
    episodes, direction = lm.episodes(6, "adjacent"), torch.linspace(-4, 4, 16)
    push = "blocks.1.hook_resid_post", lambda resid, hook: resid + 2 * direction
    expected = [said(lm, episodes, hooks).mean().item() for hooks in ([], [push])]
    table = circuits.steer(lm.model, episodes, direction, strengths=[0, 2])
    assert table.steered.tolist() == pytest.approx(expected, abs=1e-4)
    assert abs(expected[1] - expected[0]) > 0.1


def test_the_two_orders_of_a_pair_share_a_context(lm):
    episodes = lm.episodes(7, ["BD", "AB", "DB"])
    contexts = [tuple(row[:-3]) for row in episodes.tokens.tolist()]
    assert [contexts.index(context) for context in contexts] == [0, 1, 0, 3, 4, 3, 6]


def test_with_every_head_resampled_no_pair_has_a_margin(lm):
    with circuits.keep_only(lm.model, [], "resample", lm.episodes(8)):
        assert np.abs(tic.evaluate(lm, 2).outputs).max() < 1e-5


def test_episodes_are_copied_without_their_model(lm):
    episodes = lm.episodes(4)
    expected = circuits.per_episode(lm.model, episodes, "margin")
    stored = pickle.dumps(episodes)
    assert b"HookedTransformer" not in stored
    for copied in (pickle.loads(stored), copy.deepcopy(episodes)):
        assert torch.equal(circuits.per_episode(lm.model, copied, "margin"), expected)


def test_padding_without_a_mask_is_refused(lm):
    tokens = lm.model.to_tokens([" apple bag ball", " bed"])
    with pytest.raises(tic.InputError, match="no attention_mask"):
        circuits.measure(lm.model, tic.Episodes(tokens, [5, 6], foils=[7, 8]))
