"""Faults that users of interpretability toolkits commonly meet."""

import pytest
import torch
from helpers import outputs, quick, untrained

import ticircuits as tic
from ticircuits import circuits
from ticircuits.model import has_hooks


@pytest.fixture
def clean(icl):
    return icl.episodes(24, "adjacent")


def test_no_hook_stays_on_after_an_exception(icl, clean):
    with pytest.raises(ZeroDivisionError), circuits.ablate(icl.model, [(0, 0)]):
        circuits.find_circuit(icl.model, clean, metric=lambda *_: 1 / 0)
    assert not has_hooks(icl.model)


def test_the_users_own_hooks_survive_and_apply(icl, clean):
    plain = circuits.patch(icl.model, clean, circuits.flip_links(clean))
    icl.model.add_hook("blocks.1.hook_resid_post", lambda resid, hook: 2 * resid)
    before = outputs(icl.model, clean)
    doubled = circuits.patch(icl.model, clean, circuits.flip_links(clean))
    circuits.ablate_each(icl.model, clean)
    assert torch.equal(outputs(icl.model, clean), before)
    assert doubled.effect.tolist() == pytest.approx((2 * plain.effect).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "name", ["blocks.0.attn.hook_result", "blocks.0.hook_mlp_out", "blocks.9.hook_z"]
)
def test_a_hook_that_would_never_fire_is_refused(name):
    with pytest.raises(tic.InputError, match="hook"):
        quick(hooks=[(name, lambda activation, hook: activation)])


def test_in_place_edits_reach_neither_the_cache_nor_the_episodes(icl, clean):
    tokens = clean.tokens.clone()
    before = circuits.activations(icl.model, clean, "resid_post", 0)
    with icl.model.hooks([("blocks.1.hook_resid_pre", lambda resid, hook: resid.zero_())]):
        assert torch.equal(circuits.activations(icl.model, clean, "resid_post", 0), before)
    circuits.patch(icl.model, clean, circuits.flip_links(clean), "resid_pre")
    assert torch.equal(clean.tokens, tokens)


def test_a_batch_of_one_is_not_a_position_axis(icl, clean):
    def effects(episodes):
        return circuits.patch(
            icl.model, episodes, circuits.flip_links(episodes), by="position"
        ).effect

    assert clean[0].tokens.shape == (1, 25, 64)
    assert ((effects(clean[0]) + effects(clean[1])) / 2).tolist() == pytest.approx(
        effects(clean[:2]).tolist(), abs=1e-5
    )
    with pytest.raises(tic.InputError, match=r"\(batch, pos, 64\)"):
        icl.model(clean.tokens[0])


def test_no_stale_device_after_moving_the_model():
    run = untrained()
    tokens = run.episodes(2).tokens
    run.model.to("meta", print_details=False)
    _, cache = run.model.run_with_cache(tokens)
    assert {activation.device.type for activation in cache.values()} == {"meta"}


def test_nothing_keeps_gradients(icl, clean):
    circuits.attribution_patch(icl.model, clean, circuits.flip_links(clean))
    assert all(parameter.grad is None for parameter in icl.model.parameters())
    assert not circuits.activations(icl.model, clean, "z", 0).requires_grad
    assert not circuits.qk_circuit(icl.model, (1, 0)).requires_grad


def test_a_gap_near_zero_is_not_divided_by(icl):
    inner = icl.episodes(512, "inner")
    with pytest.warns(circuits.NoGapWarning, match="hardly differ"):
        table = circuits.patch(icl.model, inner, circuits.reverse_query(inner))
    assert table.normalised.isna().all()
    assert table.effect.notna().all()
