"""An edit to episodes is honoured or refused, and counterfactuals keep what they were given."""

import copy
from dataclasses import FrozenInstanceError

import pytest
import torch
from helpers import outputs, stock

import ticircuits as tic
from ticircuits import circuits


def test_assignment_is_refused_and_a_changed_copy_is_scored(built):
    episodes = built.episodes(12, "adjacent")
    with pytest.raises(FrozenInstanceError):
        episodes.targets = -episodes.targets
    with pytest.raises(TypeError):
        episodes.roles["mine"] = episodes.roles["query"]
    assert circuits.measure(built.model, episodes.replace(targets=-episodes.targets)) == 0


@pytest.mark.parametrize("name", ["tokens", "targets"])
def test_an_edit_in_place_is_scored_and_no_counterfactual_drops_it(built, name):
    edited = copy.deepcopy(built.episodes(12, "adjacent"))
    getattr(edited, name).neg_()
    expected = outputs(built.model, edited) * edited.targets
    assert torch.allclose(circuits.per_episode(built.model, edited, "margin"), expected, atol=1e-4)
    with pytest.raises(tic.InputError, match=f"{name} of these episodes were edited"):
        circuits.flip_links(edited[:3])


def test_counterfactuals_keep_roles_and_those_of_the_query_follow_it(icl):
    episodes = icl.episodes(6, "BC")
    for divided in (episodes.by_link(), episodes.by_hops(), episodes.with_roles({"mine": 3})):
        for changed in (circuits.break_link(divided, "CD"), circuits.reverse_query(divided)):
            assert list(changed.roles) == list(divided.roles)
            assert all(torch.equal(changed.roles[n], mask) for n, mask in divided.roles.items())
    turned = circuits.reverse_query(episodes)
    assert torch.equal(turned.roles["matching_label"], episodes.roles["mirrored_label"])


def test_each_stranger_is_new(icl):
    episodes = icl.episodes(20, "AG")
    for item in "BDF":
        episodes = circuits.replace_item(episodes, item)
    for tokens in episodes.tokens:
        assert len(tokens[::2].reshape(-1, 32).unique(dim=0)) == 7


def test_the_name_other_is_not_silently_taken(icl):
    with pytest.raises(tic.InputError, match="'other' is the tokens that are left"):
        icl.episodes(2).with_roles({"other": 3})


def test_a_set_of_answers_has_their_summed_probability():
    model, tokens = stock(), torch.arange(12).view(2, 6)
    episodes = tic.Episodes(tokens, [[1, 2], [3, -1]], foils=[4, 5])
    p = model(tokens)[:, -1].softmax(dim=1).detach()
    expected = torch.stack([(p[0, 1] + p[0, 2]) / p[0, 4], p[1, 3] / p[1, 5]]).log()
    assert torch.allclose(circuits.per_episode(model, episodes, "margin"), expected)
