"""What layers of linear attention can and cannot compute, with weights built by hand."""

import pytest
import torch
from helpers import untrained
from hypothesis import given, settings
from hypothesis import strategies as st

import ticircuits as tic

STEP = 0.2
INNER_LINKS = ["BC", "CD", "DE", "EF"]


@torch.no_grad()
def two_layers(shrink):
    """Layer 0 sends every x to (1 - shrink · XᵀX) x. Layer 1 writes query · Xᵀy, in those terms.

    Both layers also take a step of gradient descent on the labels.
    """
    sizes = {"n_layers": 2, "n_heads": 1, "d_head": 17, "item_width": 8, "n_positions": 0}
    run = untrained(
        "regression-linear", orthogonal_items=True, item_length=1, label_scale=1, **sizes
    )
    x_only = torch.diag(torch.tensor([1.0] * 16 + [0]))
    y_only = torch.eye(17) - x_only
    for block, taken in zip(run.model.blocks, (shrink, 0), strict=True):
        attn = block.attn
        attn.W_Q[0], attn.W_K[0], attn.W_V[0] = 17**0.5 * x_only, x_only, torch.eye(17)
        attn.W_O[0] = -12 * (taken * x_only + STEP * y_only)  # attention is a mean over 12
    run.model.W_U[:, 0] = -y_only[16]
    return run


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


def test_softmax_attention_is_not_bound_to_that_sum():
    found = margins(untrained("regression-linear", attention="softmax", init_scale=3))
    assert found["BF"] != pytest.approx(found[INNER_LINKS].sum(), abs=1e-2 * found.abs().max())
