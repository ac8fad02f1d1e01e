"""Which route runs, and that no hook or ablation is lost on it."""

import logging
import pickle

import numpy as np
import pytest
import torch
from helpers import outputs, quick, stock, untrained
from random_cases import POINTS, hooks_of, squash, text_pair

import ticircuits as tic
from ticircuits import circuits

Z = "blocks.1.attn.hook_z"


@pytest.fixture
def routes(caplog):
    caplog.set_level(logging.INFO, "ticircuits")
    return caplog


def test_a_hook_on_the_last_tokens_gets_the_models_own_pass(icl, routes):
    def silence(z, hook):
        z[:, -3:] = 0

    with icl.model.hooks([(Z, silence)]):
        assert tic.evaluate(icl, 32).by_group().accuracy["adjacent"] == pytest.approx(0.5, abs=0.1)
    assert f"a hook on {Z} is not declared with tic.tokenwise" in routes.text


def test_the_log_says_which_route_ran_and_why(icl, routes):
    episodes = icl.episodes(8)
    with icl.model.hooks([(Z, tic.tokenwise(lambda z, hook: z / 2))]):
        tic.evaluate(icl, 2)
        with circuits.ablate(icl.model, [(0, 0)], "mean", episodes):
            circuits.measure(icl.model, episodes)
    assert all(message.startswith("Running") for message in routes.messages)
    routes.clear()
    with tic.plain_passes():
        tic.evaluate(icl, 2)
        circuits.ablate_each(icl.model, episodes)
    assert len(routes.messages) == 2
    assert all("plain_passes() is on" in message for message in routes.messages)


@pytest.mark.parametrize("point", [point for point in POINTS if "scores" not in point])
@pytest.mark.parametrize("layer", [0, 1])
def test_the_shared_pass_runs_a_declared_hook_at_any_point(point, layer, routes):
    run = untrained(mlp=True)
    bare = tic.evaluate(run, 2).outputs
    with run.model.hooks(hooks_of(run.model, [(layer, point, squash, True)])):
        ours = tic.evaluate(run, 2).outputs
        assert all(message.startswith("Running") for message in routes.messages)
        with tic.plain_passes():
            assert np.allclose(ours, tic.evaluate(run, 2).outputs, atol=1e-4)
    assert not np.array_equal(ours, bare)


def test_an_option_that_no_formula_covers_is_named(routes):
    circuits.measure(stock(clip_qkv=1e9), text_pair(0)[0])  # which no sample would notice
    assert "its option clip_qkv is set" in routes.text


@pytest.mark.parametrize("side", "qkv")
def test_no_edge_into_an_input_that_a_hook_fixes_can_matter(side):
    model, (clean, corrupt) = stock(normalization_type="LN"), text_pair(0)
    model.add_hook(f"blocks.1.attn.hook_{side}", lambda values, hook: torch.ones_like(values))
    for analysis in (circuits.patch_paths, circuits.score_edges):
        effects = analysis(model, clean, corrupt).effect.xs(1, level="receiver_layer")
        assert effects.xs(side, level="input").abs().max() < 1e-12
        assert effects.abs().max() > 1e-4 or side == "v"


def test_an_ablation_reaches_a_compiled_model_and_does_not_stay_in_it(icl):
    episodes, heads = icl.episodes(4), [(1, head) for head in range(8)]
    with circuits.ablate(icl.model, heads):
        expected = outputs(icl.model, episodes)
    compiled = torch.compile(icl.model.blocks[1].attn, backend="eager")
    icl.model.blocks[1].attn.compile(backend="eager")
    resid = torch.randn(2, 25, 128)
    intact, written = outputs(icl.model, episodes), compiled(resid, resid, resid)
    with circuits.ablate(icl.model, heads):
        assert torch.equal(outputs(icl.model, episodes), expected)
        assert not compiled(resid, resid, resid).any()
    assert torch.equal(outputs(icl.model, episodes), intact)
    assert torch.equal(compiled(resid, resid, resid), written)


def test_a_part_of_the_model_can_be_run_alone_inside_an_ablation(icl):
    episodes = icl.episodes(12)
    with circuits.ablate(icl.model, [(0, 1)]), tic.plain_passes():
        assert not circuits.contributions(icl.model, episodes)[0, 1].any()
        resid = circuits.activations(icl.model, episodes, "resid_pre", 1)
        resumed = icl.model(resid, start_at_layer=1)[:, -1, 0]
        assert torch.equal(resumed, outputs(icl.model, episodes))


def test_a_clamped_run_can_be_sent_to_a_worker():
    run = quick(hooks=[circuits.clamp_to_previous_token(0, 0)])
    copied = pickle.loads(pickle.dumps(run))
    assert circuits.head_scores(copied.model, run.episodes(4)).previous_token[0, 0] == 1


def test_what_other_families_cannot_give_is_refused_by_name():
    clean = text_pair(0)[0]
    later_norm = stock(normalization_type="RMS", use_normalization_before_and_after=True)
    refusals = {
        "a norm follows": lambda: circuits.written_by(later_norm, clean, (0, 0)),
        "norm follows each": lambda: circuits.ov_circuit(later_norm, (0, 0)),
        "caps its logits": lambda: circuits.contributions(stock(output_logits_soft_cap=99), clean),
        "clips": lambda: circuits.qk_circuit(stock(clip_qkv=99), (0, 0)),
        "only under causal": lambda: circuits.measure(stock(attention_dir="bidirectional"), clean),
    }
    for message, call in refusals.items():
        with pytest.raises(tic.InputError, match=message):
            call()


def test_a_capped_models_last_running_answer_is_its_output():
    model, clean = stock(output_logits_soft_cap=0.5), text_pair(0)[0]
    clean = clean[torch.arange(16) % 8]
    expected = circuits.per_episode(model, clean, "output")
    assert np.allclose(circuits.running_answers(model, clean).readout[:, 1], expected)


def test_slips_work_or_are_named(icl):
    model, some = icl.model, icl.episodes(8, "adjacent")
    assert circuits.measure(model, some, "margin") == circuits.measure(model, some, circuits.margin)
    assert len(circuits.patch_paths(model, some, "mean", positions=np.arange(3))) == 192
    slips = {
        "cannot take this Transformer as `run`": lambda: tic.evaluate(model),
        "cannot take this Run as `model`": lambda: circuits.measure(icl, some),
        "cannot take this Tensor as `episodes`": lambda: circuits.measure(model, some.tokens),
        "cannot take 'mean' as `corrupt`": lambda: circuits.patch(model, some, "mean"),
        "Did you mean 'margin'": lambda: circuits.measure(model, some, "margins"),
        "From `run.episodes`": lambda: circuits.flip_links(some.replace()),
        "missing a required argument": lambda: circuits.measure(model),
    }
    for message, slip in slips.items():
        with pytest.raises(tic.TicircuitsError, match=message):
            slip()
