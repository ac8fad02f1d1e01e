"""Faults that users of interpretability toolkits commonly meet."""

import copy

import pytest
import torch
from helpers import outputs, quick, stock, untrained
from transformer_lens import HookedTransformer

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


def test_an_ablation_reaches_a_replaced_hook_point_or_says_that_it_cannot(icl, clean):
    layer_0 = [(0, head) for head in range(8)]
    with circuits.ablate(icl.model, layer_0):
        expected = circuits.measure(icl.model, clean, circuits.margin)
    attn = icl.model.blocks[0].attn
    attn.hook_z = torch.nn.Identity()
    with circuits.ablate(icl.model, layer_0):
        assert circuits.measure(icl.model, clean, circuits.margin) == pytest.approx(
            expected, abs=1e-6
        )
    attn.calculate_z_scores = lambda v, pattern: torch.einsum("bkhe,bhqk->bqhe", v, pattern)
    with circuits.ablate(icl.model, layer_0), pytest.raises(tic.InputError, match="never fires"):
        icl.model(clean.tokens)


def test_an_ablation_stays_out_of_a_copy(icl, clean):
    expected = outputs(icl.model, clean)
    with circuits.ablate(icl.model, [(1, 0)]):
        copied = copy.deepcopy(icl.model)
    assert torch.equal(outputs(copied, clean), expected)


def test_dropout_is_off_and_other_randomness_is_refused():
    class WithDropout(HookedTransformer):
        def forward(self, tokens):
            dropped = torch.nn.functional.dropout(tokens, 0.5, self.training)
            return super().forward(dropped, start_at_layer=0)

    model = stock(WithDropout, d_vocab_out=1)
    clean, other = (tic.Episodes(t, torch.ones(9)) for t in torch.randn(2, 9, 5, 12))
    assert circuits.measure(model, clean, circuits.margin) == circuits.measure(
        model, clean, circuits.margin
    )
    assert model.training
    model.add_hook("blocks.0.attn.hook_z", lambda z, hook: z + torch.randn_like(z))
    with pytest.raises(tic.InputError, match="differently each time"):
        circuits.patch(model, clean, other)


def test_edges_are_refused_where_the_stream_is_no_sum(icl, clean):
    icl.model.add_hook("blocks.0.hook_resid_post", lambda resid, hook: resid.tanh())
    for analysis in (circuits.patch_paths, circuits.score_edges):
        with pytest.raises(tic.InputError, match="sum of what the heads"):
            analysis(icl.model, clean, "mean")


def test_episodes_of_another_run_are_refused_unless_the_model_can_read_them(icl):
    shipped, other = tic.load("iwl"), untrained("iwl", seed=2, item_width=32, n_positions=64)
    mismatches = {
        "another run learned": (other.model, shipped.episodes(4)),
        "item_length is 2": (icl.model, untrained(item_width=32, item_length=2).episodes(4)),
        "trained only on 12": (icl.model, untrained(item_width=32, n_items=5).episodes(4)),
    }
    for message, arguments in mismatches.items():
        with pytest.raises(tic.InputError, match=message):
            circuits.measure(*arguments)
    assert (
        circuits.measure(icl.model, untrained(item_width=32, seed=3).episodes(48, "adjacent")) > 0.9
    )


@pytest.mark.parametrize("options", [{"reference": "episodes"}, {"seed": 1}])
def test_an_argument_that_zero_ablation_would_ignore(icl, options):
    with pytest.raises(tic.InputError, match="resample"):
        circuits.ablate(icl.model, [(0, 0)], **options)


def test_gradients_in_inference_mode_are_refused_by_name(icl, clean):
    with torch.inference_mode(), pytest.raises(tic.InputError, match="inference_mode"):
        circuits.attribution_patch(icl.model, clean, circuits.flip_links(clean))


def of_lengths(lengths, seed=0):
    mask = torch.arange(8) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(20, mask.shape, generator=torch.Generator().manual_seed(seed))
    targets = torch.zeros(len(mask), dtype=torch.long)
    return tic.Episodes(tokens, targets, foils=targets + 1, attention_mask=mask)


@pytest.fixture
def windowed():
    return stock(use_local_attn=True, window_size=3, attn_types=["local", "local"])


def test_a_sliding_window_that_only_the_longest_prompt_passes(windowed):
    episodes = of_lengths([3] * 5 + [8] + [3] * 5)
    with circuits.ablate(windowed, [(0, 0)]):
        expected = circuits.measure(windowed, episodes, circuits.margin)
    table = circuits.ablate_each(windowed, episodes, metric=circuits.margin)
    assert table.margin[0, 0] == pytest.approx(expected)


def test_a_sliding_window_that_only_the_fresh_prompts_pass(windowed):
    short, long = of_lengths([3] * 96), of_lengths([8] * 24, seed=1)
    circuit = circuits.find_circuit(windowed, short, long, method="zero", budget=0, keep=1)
    assert circuit.r2 == pytest.approx(1)
