"""Means and donors."""

import pytest
import torch
from helpers import stock
from random_cases import padded, text_pair

import ticircuits as tic
from ticircuits import circuits


def stand_ins(model, episodes, method, reference):
    with circuits.ablate(model, [(1, 0)], method, reference):
        return circuits.activations(model, episodes, "z", 1)[:, :, 0]


def of_lengths(*lengths):
    tokens, mask = padded([torch.arange(n) + row for row, n in enumerate(lengths)], "left")
    targets = torch.arange(len(lengths))
    return tic.Episodes(tokens, targets, foils=targets + 1, attention_mask=mask)


def test_a_donor_is_another_episode_of_the_same_length():
    model, episodes = stock(), of_lengths(3, 8, 8, 3)
    own, real = circuits.activations(model, episodes, "z", 1)[:, :, 0], episodes.real_tokens
    assert torch.allclose(stand_ins(model, episodes, "resample", episodes)[real], own.flip(0)[real])


def test_the_longest_episode_takes_the_next_longest_and_a_short_one_any():
    model, episodes = stock(), of_lengths(8, 6, 4)
    own = circuits.activations(model, episodes, "z", 1)[:, :, 0]
    given = stand_ins(model, episodes, "resample", episodes)
    assert torch.allclose(given[0], own[1, [2, 3, 4, 5, 6, 7, 7, 7]])
    short = stand_ins(model, of_lengths(2, 2), "mean", episodes)[0, -2:]
    assert torch.allclose(short, (own[0, :2] + own[1, 2:4] + own[2, 4:6]) / 3)


def test_many_copies_of_one_episode_do_not_crowd_out_the_other_donors():
    model, two = stock(), of_lengths(8, 8)
    own = circuits.activations(model, two, "z", 1)[:, :, 0]
    assert torch.allclose(
        stand_ins(model, two, "resample", two[torch.arange(2200) % 2]), own.flip(0)
    )


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_a_position_that_no_reference_reaches_is_refused(method):
    with pytest.raises(tic.InputError, match="have at most 5 tokens, and one here 8"):
        stand_ins(stock(), of_lengths(8, 3), method, of_lengths(3, 5, 5, 3))


@pytest.mark.parametrize("method", ["mean", "resample"])
@torch.no_grad()
def test_a_call_on_the_model_itself_gets_the_same_stand_ins(method):
    model, episodes = stock(), text_pair(0, "left")[0]
    with circuits.ablate(model, [(0, 0), (1, 2)], method, episodes):
        logits = model(episodes.tokens, attention_mask=episodes.attention_mask)
        expected = circuits.per_episode(model, episodes, "margin")
    assert torch.allclose(circuits.margin(episodes.at_answer(logits), episodes), expected)


def test_donors_come_from_the_whole_of_a_large_sorted_reference(built):
    reference = built.episodes(2400, "adjacent")
    with circuits.keep_only(built.model, [], "resample", reference[reference.targets.argsort()]):
        assert abs(circuits.measure(built.model, reference[:400], "output")) < 0.15


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_a_reference_with_one_answer_does_not_hand_it_back(built, method):
    episodes = built.episodes(200, "BC")
    assert circuits.measure(built.model, episodes, "margin") > 0.9
    with circuits.keep_only(built.model, [], method, episodes):
        assert abs(circuits.measure(built.model, episodes, "margin")) < 0.2
    with pytest.raises(tic.InputError, match="same answer"):
        circuits.keep_only(built.model, [], method, episodes.replace())


def test_nothing_is_essential_at_chance(built):
    assert circuits.essential_set(built.model, built.episodes(200, "inner")) == []
    assert circuits.essential_set(built.model, built.episodes(48, "adjacent")) == [(0, 1)]
