"""The measures behind docs/mechanisms.md, on weights whose mechanism is known."""

import importlib

import pytest
import torch
from helpers import PREVIOUS, ROOT, outputs

import ticircuits as tic
from ticircuits.items import Items
from ticircuits.model import Transformer

NUMBERS = {"guess": 0.7, "shrink": 0.4, "subtract": 0.6, "correct": 3.0}
WIDTH, EXAMPLES = 10, 12


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/studies")
    return importlib.import_module


@torch.no_grad()
def descending(guess, shrink, subtract, correct):
    """Two linear layers that take those steps, on one-hot items.

    The items leave the first coordinate free, and layer 0 keeps its guess there.
    """
    config = tic.preset("regression-linear", n_layers=2, item_width=WIDTH + 1)
    model, scale = Transformer(config), config.layout.label_scale
    size, spare, label = model.cfg.d_model, 0, -1
    x = torch.eye(size)
    x[spare, spare] = x[label, label] = 0
    # The factors of 2, 4 and 5 cancel in the output, so a reading must not depend on them.
    first, second = -shrink * x / 2, torch.zeros(size, size)
    first[label, spare] = 1 / (2 * scale)
    second[label, label], second[spare, label] = 1 / scale, -subtract
    layers = zip(model.blocks, (2 * x, -4 * x), (first, second * -correct / 20), strict=True)
    for block, qk, ov in layers:
        block.attn.W_Q[0], block.attn.W_K[0] = qk * size**0.5, torch.eye(size)
        block.attn.W_V[0], block.attn.W_O[0] = torch.eye(size), ov
    model.W_U.zero_()
    model.W_U[spare], model.W_U[label] = guess, 5
    one_hots = torch.eye(WIDTH + 1)[1:]
    return tic.Run(config, model, Items(one_hots.repeat(3, 1), 20, (), "one-hot", "one-hot items"))


def test_the_numbers_are_read_from_the_weights(script):
    linear, model = script("linear_program"), descending(**NUMBERS).model
    used = 21 / 22  # of x's coordinates, and a multiple of the identity is a mean over all
    assert linear.multiple_of_identity(linear.matrices(model)[0][0]) == pytest.approx(
        (2 * used, used)
    )
    expected = {name: number * used for name, number in NUMBERS.items()}
    expected["shrink"] *= used
    assert linear.read_numbers(model) == pytest.approx(expected)


def test_the_program_is_the_model_and_each_cut_is_its_own_step(script):
    linear, run = script("linear_program"), descending(**NUMBERS)
    episodes = run.episodes(42)
    predicted = linear.program(episodes.origin.batch, **NUMBERS)
    torch.testing.assert_close(predicted, outputs(run.model, episodes))
    found = linear.causal_test(run.model, episodes, NUMBERS)
    assert found["that step", "cut_r2"] == pytest.approx(dict.fromkeys(NUMBERS, 1))
    assert max(found["best other step", "cut_r2"].values()) < 0.99


def test_r2_counts_an_offset_as_an_error(script):
    r2 = script("linear_program").r2
    assert r2(torch.tensor([2.0, 4.0]), torch.tensor([1.0, 3.0])) == pytest.approx(1 - 2 / 10)


def test_the_rule_finds_the_copier_and_the_circuit_needs_it(script, built):
    far, episodes = script("far_circuit"), built.episodes(48, "adjacent")
    assert far.heads_that_matter(built.model, episodes, "label") == [PREVIOUS]
    assert far.heads_that_matter(built.model, episodes, "query") == []
    r2 = far.check_statements(built.model, episodes, [PREVIOUS], [], seed=0)["circuit", "r2"]
    assert [name for name in r2 if r2[name] > 0.95] == ["as stated", "no gather"]


def test_an_induction_head_gives_the_asked_link_the_whole_vote(script, built):
    far = script("far_circuit")
    votes = far.votes(built.model, built.episodes(8, ["CD", "DC"]))
    assert votes == pytest.approx(dict.fromkeys(far.LINKS, 0) | {"CD": 1}, abs=0.05)


@pytest.mark.parametrize(
    ("pair", "items", "lost"),
    [("BF", "AG", 22), ("BF", "CE", 0), ("BE", "A", 11), ("CE", "BF", 2), ("CE", "D", 0)],
)
def test_hiding_from_a_query_that_gathers_linearly(script, pair, items, lost):
    """The query gathers a twelfth of each neighbour, and layer 1 sums that neighbour's labels.

    They cancel for all but the end items, which get 1 / 12. Shrinking the keys passes a twelfth of
    that on to B and F. So a model that only adds has no use for D.
    """
    run = descending(guess=0, shrink=1, subtract=0, correct=1)
    episodes = run.episodes(4, [pair, pair[::-1]])
    found = script("far_circuit").lost_by_hiding(run.model, episodes, [(0, 0)], items)
    assert found == pytest.approx(lost / EXAMPLES**3, abs=1e-6)


def test_the_induction_score_of_a_hand_built_head_needs_its_copier(script, built):
    scores = script("regression_program").matching_head(built.model, built.episodes(48, "adjacent"))
    assert list(scores.values()) == pytest.approx([1, 0], abs=0.1)


def test_the_fitted_program_is_gradient_descent_when_its_numbers_are_equal(script):
    batch = descending(**NUMBERS).episodes(42).origin.batch
    predicted = script("regression_program").program(batch, torch.full((3, 2), 0.3))
    x, y = batch.examples, batch.labels[..., None]
    weights = torch.zeros(len(x), x.shape[2], 1)
    for _ in range(3):
        weights += 0.3 * x.mT @ (y - x @ weights) / 2  # a pair's squared length is 2
    torch.testing.assert_close(predicted, (batch.queries @ weights)[:, 0, 0])


def test_silencing_a_layer_that_descends_is_skipping_its_step(script):
    run = descending(guess=1, shrink=0, subtract=1, correct=6)
    episodes = run.episodes(42)
    step_sizes = torch.tensor([[1, 1], [6, 6]]) * 2 / EXAMPLES  # equal ones could be swapped
    found = script("regression_program").skipping(run.model, episodes, step_sizes, episodes)
    assert found == pytest.approx({1: 1})
