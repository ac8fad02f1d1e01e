import pytest
import torch
from helpers import batches_for, quick, untrained
from hypothesis import given
from hypothesis import strategies as st

import ticircuits as tic
from ticircuits.runtime import generator
from ticircuits.tasks import SAMPLERS, SamplerWorld


def draw(name, count=64, **changes):
    run = untrained(name, **changes)
    world = SamplerWorld(run.config, run.items)
    return run, SAMPLERS[run.config.regime](world, count, generator(0, "test"))


def item_numbers(run, tokens):
    """Which item each half of a token is, found from the vectors alone."""
    distance, number = torch.cdist(tokens.reshape(-1, 4).double(), run.items.vectors.double()).min(
        1
    )
    assert distance.max() < 1e-5
    return number.reshape(*tokens.shape[:2], 2)


@given(st.integers(3, 26), st.integers(0, 99))
def test_icl_shows_one_chain_and_asks_only_its_links(n_items, seed):
    run, batch = draw("icl", 3, n_items=n_items, n_positions=101, seed=seed)
    shown, asked = item_numbers(run, batch.examples), item_numbers(run, batch.queries)
    assert shown.max() < run.items.n_train
    for context in range(3):
        labels = dict(
            zip(map(tuple, shown[context].tolist()), batch.labels[context].tolist(), strict=True)
        )
        beats = dict(pair for pair, label in labels.items() if label == 1)
        [item], length = set(beats) - set(beats.values()), 1
        while item in beats:
            assert labels[beats[item], item] == -1
            item, length = beats[item], length + 1
        assert length == n_items
        assert [labels[tuple(pair)] for pair in asked[context].tolist()] == batch.targets[
            context
        ].tolist()


@pytest.mark.parametrize("changes", [{}, {"queries": 1}, {"both_orders": False}])
def test_iwl_never_sees_a_non_adjacent_pair(changes):
    run, batch = draw("iwl", **changes)
    asked = item_numbers(run, batch.queries)
    assert asked.max() < 7 <= item_numbers(run, batch.examples).min()
    assert torch.equal((asked[..., 1] - asked[..., 0]).float(), batch.targets)
    assert set(batch.targets.flatten().tolist()) == {-1, 1}


def test_evaluation_uses_held_out_items():
    run = untrained()
    assert item_numbers(run, run.episodes(64).origin.batch.examples).min() >= run.items.n_train


def test_contexts_are_shuffled():
    assert len(draw("icl", 400)[1].shown[:, 0].unique(dim=0)) == 12


def test_regression_is_linear_with_the_stated_noise():
    _, batch = draw("regression", 2000, queries=24, x_rank=None)
    w = torch.linalg.lstsq(
        batch.queries.double(), batch.targets.double()[..., None]
    ).solution.float()
    assert torch.allclose((batch.queries @ w)[..., 0], batch.targets, atol=1e-3)
    assert ((batch.examples @ w)[..., 0] - batch.labels).std() == pytest.approx(0.1, abs=0.005)
    assert batch.targets.var() == pytest.approx(1, abs=0.08)


def test_the_nonlinear_control_has_no_linear_part():
    _, batch = draw("nonlinear", 200, queries=400, x_rank=None)
    fitted = batch.queries @ torch.linalg.lstsq(batch.queries, batch.targets[..., None]).solution
    assert fitted.var() < 0.05 * batch.targets.var()


def test_max_distance_bounds_what_is_shown_and_asked():
    _, batch = draw("icl", max_distance=2, n_positions=45)
    assert {int(pairs.diff().abs().max()) for pairs in (batch.shown, batch.asked)} == {2}


def test_a_held_out_query_is_absent_but_implied():
    run, batch = draw("icl", max_distance=2, n_positions=45, hold_out_query=True)
    assert not (batch.shown[:, :, None] == batch.asked[:, None]).all(dim=3).any()
    assert set(batch.asked.diff().abs().flatten().tolist()) == {2}
    assert batch.targets.all()
    assert not run.episodes(12, "adjacent").targets.any()


def test_one_order_and_label_noise():
    _, batch = draw("icl", 2000, both_orders=False, label_noise=0.2)
    assert batch.shown.shape[1] == 6
    assert (batch.shown.diff() > 0).float().mean() == pytest.approx(0.5, abs=0.02)
    assert (batch.labels != batch.shown.diff()[..., 0]).float().mean() == pytest.approx(
        0.2, abs=0.02
    )


def test_linked_lists_show_the_link_last_or_train_on_it_alone():
    assert set(draw("icl", paradigm="linked_lists")[1].shown[:, -2:].flatten().tolist()) == {2, 3}
    assert set(
        draw("iwl", paradigm="linked_lists", link_only=True)[1].asked.flatten().tolist()
    ) == {2, 3}


def test_the_mixture_and_its_conflict_probe():
    run, batch = draw("mixture", 1000, in_weights_share=0.3)
    in_weights = item_numbers(run, batch.queries).amax(dim=(1, 2)) < 7
    assert in_weights.float().mean() == pytest.approx(0.3, abs=0.05)
    probe = run.episodes(4, "AB", source="conflict")
    assert item_numbers(run, probe.tokens[:, -1:]).tolist() == [[[0, 1]]] * 4
    assert probe.tokens[probe.roles["matching_label"]][:, 0].tolist() == [-3] * 4
    assert probe.targets.tolist() == [-1] * 4


def test_low_rank_x_spans_a_new_subspace_in_each_context_and_y_is_linear_in_it():
    run, batch = draw("regression", 500, item_width=12, x_rank=5)
    x = torch.cat([batch.examples, batch.queries], dim=1)
    assert set(torch.linalg.matrix_rank(x, atol=1e-4).tolist()) == {5}
    assert torch.linalg.matrix_rank(x[:2].flatten(0, 1), atol=1e-4) == 10
    pair_length = 2**0.5 * run.config.stimuli.item_length
    assert x.square().sum(dim=2).mean().sqrt() == pytest.approx(pair_length, rel=0.02)
    w = torch.linalg.pinv(batch.queries, atol=1e-4) @ batch.targets[..., None]
    assert ((batch.examples @ w)[..., 0] - batch.labels).std() == pytest.approx(0.1, abs=0.005)
    assert batch.targets.var() == pytest.approx(1, abs=0.1)


def test_classification_asks_for_the_class_that_each_x_was_shown_with():
    run, batch = draw("classification", 200, queries=5)
    same = (batch.queries[:, :, None] == batch.examples[:, None]).all(dim=3)
    assert (same.sum(dim=2) == 1).all()
    assert torch.equal((same * batch.labels[:, None]).sum(dim=2), batch.targets)
    assert set(batch.labels.flatten().tolist()) == set(range(32))
    items = item_numbers(run, batch.examples)
    assert items.max() < run.items.n_train
    assert len(items[0].unique()) > 20  # a hierarchy would have 7


@pytest.mark.parametrize(("share", "expected"), [(0, 0), (0.25, 0.25), (1, 1), ("all", 30 / 42)])
def test_far_share_changes_the_queries_and_never_the_context(share, expected):
    _, batch = draw("icl", 1000, far_share=share)
    distance = batch.asked.diff()[..., 0]
    assert (distance.abs() > 1).float().mean() == pytest.approx(expected, abs=0.015)
    assert torch.equal(batch.targets, distance.sign().float())
    assert batch.shown.diff().abs().max() == 1


@pytest.mark.parametrize("name", ["icl", "regression", "classification"])
def test_steps_go_round_the_sizes(name):
    batches = batches_for(untrained(name, train_sizes="4-6+9"))
    assert [batches[step].labels.shape[1] for step in range(10)] == [12, 6, 8, 10, 16] * 2
    assert len({batches[step].examples.sum().item() for step in range(200)}) == 200


def test_a_mixture_in_one_order_never_teaches_the_weights_the_other():
    _, batch = draw("mixture", 200, both_orders=False)
    asked = {tuple(pair) for pair in batch.asked.flatten(0, 1).tolist()}
    assert {pair for pair in asked if max(pair) < 7} == {
        *((0, 1), (2, 1), (2, 3), (4, 3), (4, 5), (6, 5))
    }
    assert len(asked) == 6 + 12
    assert torch.equal(batch.targets, batch.asked.diff()[..., 0].float())


@pytest.mark.parametrize("rank", [None, 5, 99])
def test_bounded_regression_has_no_large_point_context_or_label(rank):
    run, batch = draw("regression-linear", 2000, x_rank=rank, y_noise=0)
    pair_length = 2**0.5 * run.config.stimuli.item_length
    lengths = batch.examples.norm(dim=2) / pair_length
    assert lengths.square().mean() == pytest.approx(1, abs=0.02)
    assert lengths.max() <= 3**0.5  # a corner of the box
    rank = min(rank or 8, 8)
    assert torch.linalg.matrix_rank(batch.examples[0], atol=1e-4) == rank
    largest = torch.linalg.matrix_norm(batch.examples / pair_length, ord=2).max()
    assert largest == pytest.approx(1 + (12 / rank) ** 0.5, abs=0.01)
    assert batch.targets.var() == pytest.approx(1, abs=0.06)
    assert batch.labels.square().mean(dim=1).sqrt().max() == pytest.approx(1.15)
    w = torch.linalg.pinv(batch.examples, atol=1e-4) @ batch.labels[..., None]
    assert torch.allclose((batch.queries @ w)[..., 0], batch.targets, atol=1e-2)


def test_orthogonal_items_are_new_in_each_context_and_favour_no_direction():
    run, batch = draw("icl", 2000, orthogonal_items=True, item_width=7)
    unit = batch.vectors / run.config.stimuli.item_length
    assert torch.allclose(unit @ unit.mT, torch.eye(7), atol=1e-5)
    assert unit.mean(dim=0).abs().max() < 0.04
    assert (unit.square().mean(dim=0) - 1 / 7).abs().max() < 0.02
    with pytest.raises(tic.InputError, match="larger item_width"):
        draw("icl", orthogonal_items=True, item_width=6)


def test_a_sampler_that_gives_arrays_is_told_so():
    def sample_arrays(world, n_contexts, generator):
        return SAMPLERS["regression"](world, n_contexts, generator).map(torch.Tensor.numpy)

    with pytest.raises(tic.InputError, match="examples should be a tensor, not ndarray"):
        quick("regression", sampler=sample_arrays)
