"""What layers of linear attention can and cannot compute, with weights built by hand."""

import pytest
import torch
from helpers import untrained
from hypothesis import given, settings
from hypothesis import strategies as st

import ticircuits as tic
from ticircuits.model.fast import fast_forward

STEP = 0.2
INNER_LINKS = ["BC", "CD", "DE", "EF"]


@torch.no_grad()
def descending(shrinks, steps, n_items=7):
    """Each layer sends every x to (1 - shrink · XᵀX) x, and takes a step of gradient descent."""
    width = 2 * (n_items + 1)
    sizes = {"n_layers": len(steps), "n_heads": 1, "d_head": width + 1, "item_width": width // 2}
    plain = {"orthogonal_items": True, "item_length": 1, "label_scale": 1, "n_positions": 0}
    run = untrained("regression-linear", n_items=n_items, **sizes, **plain)
    x_only = torch.diag(torch.tensor([1.0] * width + [0]))
    y_only = torch.eye(width + 1) - x_only
    for block, shrink, step in zip(run.model.blocks, shrinks, steps, strict=True):
        attn = block.attn
        attn.W_Q[0], attn.W_K[0] = (width + 1) ** 0.5 * x_only, x_only
        attn.W_V[0] = torch.eye(width + 1)
        attn.W_O[0] = -run.config.n_examples * (shrink * x_only + step * y_only)  # undoes a mean
    run.model.W_U[:, 0] = -y_only[width]
    return run


def two_layers(shrink):
    return descending([shrink, 0], [STEP, STEP])


def margins(run):
    return tic.evaluate(run, 4).by_pair(ordered=False).margin


def test_two_steps_of_gradient_descent_order_b_and_f_but_not_c_and_e():
    found = margins(two_layers(shrink=0))
    assert found["BF"] == pytest.approx(2 * STEP**2, abs=1e-5)
    assert found["CE"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("shrink", [0.1, 0.25])
def test_two_layers_that_also_transform_x_order_c_and_e(shrink):
    """On a chain of orthonormal items XᵀX is its Laplacian, and Xᵀy is +1 at A and -1 at G."""
    one = torch.eye(7)
    links = one[:-1] - one[1:]
    laplacian, wins = links.T @ links, links.sum(dim=0)
    shrunk = one - shrink * laplacian
    ranks = STEP * (one + shrunk @ shrunk @ (one - STEP * laplacian)) @ wins
    found = margins(two_layers(shrink))
    for pair, margin in found.items():
        first, second = map("ABCDEFG".index, pair)
        assert margin == pytest.approx((ranks[first] - ranks[second]).item(), abs=1e-5)
    assert found["CE"] > 0.005


@settings(max_examples=8)
@given(st.integers(1, 3), st.sampled_from(["causal", "context"]), st.integers(0, 99))
def test_whatever_the_weights_a_pairs_margin_is_the_sum_of_its_links(n_layers, mask, seed):
    """The output is affine in the query, so linear attention cannot recall without inferring."""
    run = untrained("regression-linear", n_layers=n_layers, mask=mask, init_scale=1, seed=seed)
    found = margins(run)
    assert found["BF"] == pytest.approx(found[INNER_LINKS].sum(), abs=1e-4 * found.abs().max())


def widest(n_layers, n_items):
    """These steps make layer l average each link with its 3^l nearest."""
    steps = [9**layer / 3 for layer in range(n_layers)]
    pairs = tic.evaluate(descending(steps, steps, n_items), 2).by_pair(ordered=False)
    return pairs.query("distance == 1").margin.to_numpy()


@pytest.mark.parametrize(("n_layers", "n_items"), [(1, 3), (2, 9), (3, 26)])
def test_l_layers_can_order_three_to_the_l_items(n_layers, n_items):
    assert widest(n_layers, n_items).min() > 0.01  # a task has 26 items at most


@pytest.mark.parametrize(("n_layers", "n_items"), [(1, 4), (2, 10)])
def test_those_weights_tie_the_middle_pair_of_one_more(n_layers, n_items):
    found = widest(n_layers, n_items)
    assert found[n_items // 2 - 1] == pytest.approx(0, abs=1e-5)
    assert found[n_items // 2 - 2] > 0.01


@pytest.mark.parametrize(("n_layers", "n_items"), [(1, 4), (2, 10)])
def test_any_weights_tie_that_pair_in_the_mean_over_contexts(n_layers, n_items):
    """Here the mean is exact: with each item one of two vectors, there are only 2^n contexts."""
    sizes = {"n_layers": n_layers, "n_items": n_items, "item_width": 2, "label_scale": 1}
    run = untrained("regression-linear", init_scale=1, n_positions=0, **sizes)
    two = torch.randn(2, 2, generator=torch.Generator().manual_seed(0))
    vectors = two[torch.cartesian_prod(*[torch.arange(2)] * n_items)]
    links = torch.tensor(run.task.shown)
    shown = torch.cat([links, links.flip(1)]).expand(len(vectors), -1, -1)
    labels = (shown[..., 1] - shown[..., 0]).float()
    batch = tic.PairBatch(vectors, shown, labels, shown, labels).to("cpu", torch.float64)
    outputs = fast_forward(run.model.double(), batch)[..., 0]
    found = (outputs * labels).mean(dim=0).view(2, -1).mean(dim=0).abs()
    assert found[n_items // 2 - 1] < 1e-10 < 1e-7 < found[n_items // 2 - 2]


def test_a_query_that_sees_itself_is_not_bound_to_that_sum():
    found = margins(untrained("regression-linear", query_sees_itself=True, init_scale=1))
    assert found["BF"] != pytest.approx(found[INNER_LINKS].sum(), abs=1e-3 * found.abs().max())


def test_softmax_attention_is_not_bound_to_that_sum():
    found = margins(untrained("regression-linear", attention="softmax", init_scale=3))
    assert found["BF"] != pytest.approx(found[INNER_LINKS].sum(), abs=1e-2 * found.abs().max())
