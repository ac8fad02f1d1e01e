from dataclasses import replace

import pytest
import torch
from helpers import untrained
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer_lens import HookedTransformer

import ticircuits as tic
from ticircuits import circuits
from ticircuits.config import SHIPPED
from ticircuits.config.layout import class_vectors
from ticircuits.model import choose_forward, fast_forward, hooked_forward, predict
from ticircuits.runtime import generator
from ticircuits.tasks import SAMPLERS, SamplerWorld, draw_batch

architectures = st.fixed_dictionaries(
    {
        "name": st.sampled_from(["iwl", "icl", "regression", "mixture", "classification"]),
        "random_offset": st.booleans(),
        "n_layers": st.integers(1, 3),
        "n_heads": st.integers(1, 3),
        "n_items": st.integers(3, 7),
        "queries": st.sampled_from([None, 1, 5, 30]),
        "attention": st.sampled_from(["softmax", "linear"]),
        "layout": st.sampled_from(["alternating", "joined"]),
        "mask": st.sampled_from(["causal", "context"]),
        "query_sees_itself": st.sampled_from([None, False, True]),
        "mlp": st.booleans(),
        "layer_norm": st.booleans(),
    }
).filter(lambda changes: (changes["name"], changes["layout"]) != ("classification", "joined"))


def batch_for(run):
    world = SamplerWorld(run.config, run.items)
    return draw_batch(SAMPLERS[run.config.regime], world, 3, generator(0, "test"))


def assert_passes_agree(model, batch, **tolerance):
    parameters, results = [p for p in model.parameters() if p.requires_grad], []
    for forward in (fast_forward, hooked_forward):
        outputs = forward(model, batch)
        loss = (outputs - batch.targets[..., None]).square().mean()
        results.append([outputs, *torch.autograd.grad(loss, parameters, materialize_grads=True)])
    torch.testing.assert_close(*results, **tolerance)


@settings(max_examples=80)
@given(architectures)
def test_the_fast_pass_is_the_hooked_one_in_outputs_and_gradients(changes):
    run = untrained(**changes)
    model = run.model.to(torch.float64, print_details=False)
    batch = batch_for(run).to("cpu", torch.float64)
    assert_passes_agree(model, batch, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", SHIPPED)
def test_they_agree_in_single_precision_on_trained_models(name):
    run = tic.load(name, device="cpu")
    assert_passes_agree(run.model, batch_for(run), rtol=1e-3, atol=2e-4)


def test_content_and_position_enter_through_their_hooks():
    run = untrained()
    tokens = run.episodes(2).tokens
    _, cache = run.model.run_with_cache(tokens)
    assert isinstance(run.model, HookedTransformer)
    assert torch.equal(cache["hook_embed"], torch.cat([torch.zeros(2, 25, 40), tokens], dim=2))
    assert torch.equal(cache["hook_pos_embed"][1], 3 * torch.eye(25, 48))
    assert torch.allclose(cache.decompose_resid().sum(dim=0), cache["resid_post", -1], atol=1e-5)


@torch.no_grad()
def test_linear_attention_can_be_one_step_of_gradient_descent():
    run = untrained(
        "regression-linear", n_layers=1, n_heads=1, d_head=9, n_positions=0, label_scale=1
    )
    attn, x_only = run.model.blocks[0].attn, torch.diag(torch.tensor([1.0] * 8 + [0]))
    attn.W_Q[0], attn.W_K[0], attn.W_V[0], attn.W_O[0] = (
        3 * x_only,
        x_only,
        torch.eye(9),
        torch.eye(9),
    )
    run.model.W_U[:, 0] = torch.eye(9)[8]
    batch = batch_for(run)
    w = batch.examples.mT @ batch.labels[..., None] / 12
    assert torch.allclose(hooked_forward(run.model, batch), batch.queries @ w, atol=1e-5)


@pytest.mark.parametrize("attention", ["softmax", "linear"])
@pytest.mark.parametrize("sees_itself", [False, True])
def test_the_query_is_among_its_own_keys_only_if_asked(attention, sees_itself):
    run = untrained(attention=attention, query_sees_itself=sees_itself)
    _, cache = run.model.run_with_cache(run.episodes(2).tokens)
    assert (cache["pattern", 1][..., -1, -1] != 0).unique().tolist() == [sees_itself]


def test_the_context_mask_looks_ahead_but_never_at_the_query():
    run = untrained(mask="context")
    pattern = run.model.run_with_cache(run.episodes(2).tokens)[1]["pattern", 0]
    assert (pattern[:, :, 0, :-1] > 0).all()
    assert (pattern[:, :, :-1, -1] == 0).all()


EDITS = {
    "bias": lambda model: model.blocks[0].attn.b_O.add_(1),
    "scale": lambda model: setattr(model.blocks[1].attn, "attn_scale", 400.0),
    "mask": lambda model: setattr(model.blocks[0].attn, "apply_causal_mask", lambda s, *_: s),
    "module": lambda model: setattr(model.blocks[1], "hook_attn_out", torch.nn.Tanh()),
    "depth": lambda model: model.blocks.__delitem__(0),
    "positions": lambda model: setattr(
        model.pos_embed, "layout", replace(model.layout, position_scale=0)
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_predict_answers_for_the_model_as_it_is(edit):
    run = untrained()
    batch = batch_for(run)
    before = predict(run.model, batch)
    assert choose_forward(run.model, batch) is fast_forward
    EDITS[edit](run.model)
    own = hooked_forward(run.model, batch)[..., 0]
    assert torch.equal(predict(run.model, batch), own)
    assert not torch.allclose(own, before, atol=1e-3)


def test_a_random_offset_moves_the_one_hot_and_nothing_else():
    run = untrained(random_offset=True)
    episodes = run.episodes(400)
    embedded = run.model.run_with_cache(episodes.tokens)[1]["resid_pre", 0]
    positions = embedded[..., :40].argmax(dim=2)
    assert (positions.diff() == 1).all()
    assert set(positions[:, 0].tolist()) == set(range(16))
    assert torch.equal(embedded[..., :40].sum(dim=2), torch.full((400, 25), 3.0))
    assert torch.equal(embedded[:, -1, 40:], episodes.origin.batch.queries[:, 0])


def test_class_vectors_never_change():
    """Run folders do not store them."""
    vectors = torch.tensor(class_vectors(32, 64))
    assert torch.allclose(vectors.norm(dim=1), torch.tensor(1.0))
    assert [vectors[0, 0].item(), vectors.sum().item()] == pytest.approx(
        [0.12942, 1.70603], abs=1e-4
    )


def test_weights_that_do_not_fit_are_refused_whole():
    model = untrained().model
    before = model.weights()
    for weights in (
        {},
        untrained(n_layers=3, seed=1).model.weights(),
        untrained(d_head=5).model.weights(),
    ):
        with pytest.raises(tic.InputError, match="do not fit"):
            model.load_weights(weights)
    torch.testing.assert_close(model.weights(), before)


def scale_head(z, hook):
    z[:, :, 0] *= 3


def scale_last_token(z, hook):
    z[:, -1] *= 3


def to_first_token(pattern, hook):
    return torch.zeros_like(pattern).index_fill(3, torch.tensor(0), 1)


@pytest.mark.parametrize(
    ("hook", "is_shared"),
    [
        (("blocks.0.attn.hook_z", tic.tokenwise(scale_head)), True),
        (("blocks.1.attn.hook_v", tic.tokenwise(scale_head)), True),
        (("blocks.0.hook_resid_pre", tic.tokenwise(lambda resid, hook: resid.tanh())), True),
        (("hook_embed", tic.tokenwise(lambda embedded, hook: embedded.tanh())), True),
        (("blocks.0.attn.hook_z", scale_head), False),
        (("blocks.0.attn.hook_z", tic.tokenwise(scale_last_token)), False),  # by the backstop
        (("blocks.1.attn.hook_pattern", tic.tokenwise(to_first_token)), True),
        (circuits.clamp_to_previous_token(0, 1), True),
        (circuits.clamp_to_previous_token(1, 0), True),
        (("blocks.0.attn.hook_z", scale_last_token), False),
        (("blocks.0.attn.hook_z", lambda z, hook: z * torch.arange(25)[:, None, None]), False),
        (("blocks.0.attn.hook_z", lambda z, hook: z - z.mean(dim=1, keepdim=True)), False),
        (("blocks.0.attn.hook_attn_scores", lambda scores, hook: 2 * scores), False),
        (("blocks.0.attn.hook_z", lambda z, hook: None), False),
    ],
)
def test_a_hook_shares_a_context_only_if_it_is_declared(hook, is_shared):
    run = untrained()
    run.model.to(torch.float64, print_details=False).add_hook(*hook)
    batch = batch_for(run).to("cpu", torch.float64)
    assert choose_forward(run.model, batch) is (fast_forward if is_shared else hooked_forward)
    if is_shared:
        assert_passes_agree(run.model, batch, rtol=1e-8, atol=1e-10)
