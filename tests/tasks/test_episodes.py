import numpy as np
import pytest
import torch
from helpers import untrained

import ticircuits as tic
from ticircuits import circuits
from ticircuits.config.layout import class_vectors


@pytest.fixture
def episodes():
    return untrained().episodes(24, "adjacent")


def changed(first, second):
    return (first.tokens != second.tokens).any(dim=2)


def test_roles_point_at_the_right_tokens(episodes):
    tokens, roles, query = episodes.tokens, episodes.roles, episodes.tokens[:, -1]
    assert torch.equal(tokens[roles["matching_pair"]], query)
    assert torch.equal(tokens[roles["mirrored_pair"]], query.roll(4, dims=1))
    assert torch.equal(tokens[roles["matching_label"]][:, 0], 3 * episodes.targets)
    assert torch.equal(roles["mirrored_label"], roles["mirrored_pair"].roll(1, dims=1))
    assert (torch.stack(list(roles.values())).sum(dim=0) == 1).all()


def test_token_names(episodes):
    names = episodes.token_names(1)
    at = names.index("BA")
    assert (names[-1], names[at + 1]) == ("BA?", "-1")
    assert episodes.roles["matching_pair"][1, at]


def test_counterfactuals_change_only_what_they_name(episodes):
    roles, link = episodes.roles, episodes.by_link().roles["CD"]
    expected = {
        circuits.flip_matching_label: roles["matching_label"],
        circuits.flip_mirrored_label: roles["mirrored_label"],
        circuits.flip_links: roles["matching_label"] | roles["mirrored_label"],
        circuits.reverse_query: roles["query"],
        lambda e: circuits.flip_links(e, "CD"): link & episodes.is_label,
        lambda e: circuits.break_link(e, "DC"): link & ~episodes.is_label,
        lambda e: circuits.replace_item(e, "A"): episodes.by_link().roles["AB"]
        & ~episodes.is_label,
    }
    for counterfactual, where in expected.items():
        assert torch.equal(changed(episodes, counterfactual(episodes)), where)
    assert {"C*", "*C", "DE"} <= set(circuits.break_link(episodes, "CD").token_names())
    assert "*B" in circuits.replace_item(episodes).token_names(0)


def test_an_inner_pair_has_no_matching_label_to_flip():
    with pytest.raises(tic.InputError, match="do not show that pair"):
        circuits.flip_matching_label(untrained().episodes(4, "inner"))


def test_more_tokens_than_positions():
    assert untrained().episodes(2, n_items=5, extrapolate=True).tokens.shape[1] == 17
    with pytest.raises(tic.InputError, match="needs 41 tokens, but the model has 40"):
        untrained().episodes(2, n_items=11, extrapolate=True)


def test_a_class_stands_for_each_label():
    run = untrained("classification", random_offset=False)
    episodes = run.episodes(240, "adjacent")
    vectors = 2 * torch.tensor(class_vectors(32, 8))
    assert torch.equal(episodes.tokens[episodes.roles["matching_label"]], vectors[episodes.targets])
    assert torch.equal(episodes.tokens[episodes.roles["mirrored_label"]], vectors[episodes.foils])
    assert len(episodes.targets.unique()) == 32
    flipped = circuits.flip_matching_label(episodes)
    assert torch.equal(flipped.tokens[episodes.roles["matching_label"]], vectors[episodes.foils])
    assert torch.equal(circuits.reverse_query(episodes).targets, episodes.foils)


def test_the_margin_is_the_targets_logit_minus_the_foils():
    run = untrained("classification")
    ours = run.episodes(42)
    logits = run.model(ours.tokens)[:, -1].detach()
    expected = logits[range(42), ours.targets] - logits[range(42), ours.foils]
    for episodes in (ours, tic.Episodes(ours.tokens, ours.targets, foils=ours.foils)):
        assert circuits.measure(run.model, episodes, circuits.margin) == pytest.approx(
            expected.mean().item(), abs=1e-6
        )
        assert circuits.measure(run.model, episodes) == pytest.approx((expected > 0).sum() / 42)
    with pytest.raises(tic.InputError, match="never equal"):
        tic.Episodes(ours.tokens, ours.targets, foils=ours.targets)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(5, 3), torch.ones(5)), "even for one episode"),
        ((torch.ones(2, 5, 3), torch.ones(3)), r"shape \(2,\)"),
        ((torch.ones(2, 5, 3), torch.ones(2), {"cue": 5}), "role 'cue'"),
        ((torch.ones(2, 5, 3), torch.ones(2), {"cue": torch.ones(2, 5)}), "role 'cue'"),
    ],
)
def test_bad_tensors(arguments, message):
    with pytest.raises(tic.InputError, match=message):
        tic.Episodes(*arguments)


def test_roles_by_item_and_by_hops():
    episodes = untrained().episodes(1, "BD")
    names = np.array(episodes.token_names())

    def shown(divided, role):
        return set(names[divided.roles[f"{role}_pair"][0]])

    by_item, by_hops = episodes.by_item(), episodes.by_hops()
    assert shown(by_item, "first_left") == {"BA", "BC"}
    assert shown(by_item, "second_right") == {"CD", "ED"}
    assert shown(by_hops, "hop_0") == {"AB", "BA", "BC", "CB", "CD", "DC", "DE", "ED"}
    assert (shown(by_hops, "hop_1"), shown(by_hops, "hop_2")) == ({"EF", "FE"}, {"FG", "GF"})
    for divided in (by_item, by_hops):
        assert (torch.stack(list(divided.roles.values())).sum(dim=0) == 1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 1, 0]]), "answer_at": 2}, "does not reach"),
        ({"attention_mask": torch.tensor([[1, 1, 0]]), "answer_at": [2]}, "points at padding"),
        ({"attention_mask": torch.zeros(1, 3)}, "a token in every row"),
        ({"roles": {"query": 0}}, "Set it with answer_at"),
    ],
)
def test_bad_padding(options, message):
    with pytest.raises(tic.InputError, match=message):
        tic.Episodes(torch.ones(1, 3, dtype=torch.long), torch.ones(1), **options)
