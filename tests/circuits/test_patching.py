from itertools import product

import numpy as np
import pytest
import torch
from helpers import outputs, untrained
from transformer_lens import HookedTransformer, HookedTransformerConfig, patching

import ticircuits as tic
from ticircuits import circuits
from ticircuits.circuits.subject import Anatomy, plain
from ticircuits.circuits.subject.cache import HEAD_SITES

pytestmark = pytest.mark.filterwarnings(
    "ignore::ticircuits.circuits.NoGapWarning", "ignore:HookedT"
)
SITES = (*HEAD_SITES, "resid_pre", "attn_out", "resid_post")
VARIANTS = [
    {},
    {"n_layers": 3},
    {"mlp": True, "layer_norm": True},
    {"attention": "linear"},
    {"mask": "context"},
]


def setting(count=6, **changes):
    run = untrained(n_items=3, **changes)
    clean = run.episodes(count, "adjacent")
    return run.model, clean, circuits.reverse_query(circuits.flip_matching_label(clean))


def by_hand(model, clean, corrupt, name, index):
    cache = model.run_with_cache(clean.tokens)[1]

    def hook(activation, hook):
        activation[index] = cache[name][index]

    with model.hooks([(name, hook)]):
        patched = outputs(model, corrupt)
    return ((patched - outputs(model, corrupt)) * clean.targets).mean().item()


@pytest.mark.parametrize(("site", "changes"), list(product(SITES, VARIANTS)))
def test_every_cell_equals_a_plain_hook(site, changes):
    model, clean, corrupt = setting(**changes)
    table = circuits.patch(model, clean, corrupt, site, by="position")
    for (layer, *head, position), effect in table.effect.items():
        index = (slice(None), *((*head, position) if site == "pattern" else (position, *head)))
        name = Anatomy(model).hook_name((site, layer))
        assert effect == pytest.approx(
            by_hand(model, clean, corrupt, name, index), rel=1e-3, abs=1e-5
        )


@pytest.mark.parametrize("site", ["z", "attn_out", "resid_pre"])
def test_patching_everything_restores_the_clean_output(icl, site):
    clean = icl.episodes(48, "adjacent")
    table = circuits.patch_together(icl.model, clean, circuits.flip_links(clean), site)
    assert table.normalised.item() == pytest.approx(1, abs=1e-5)


def test_one_place_together_is_one_cell_of_the_map():
    model, clean, corrupt = setting()
    alone = circuits.patch_together(model, clean, corrupt, "v", heads=[(1, 0)], roles=["query"])
    cell = circuits.patch(model, clean, corrupt, "v").loc[1, 0, "query"]
    assert alone.iloc[0, :2].tolist() == pytest.approx(cell[:2].tolist(), abs=1e-6)


@pytest.mark.parametrize("site", ["z", "q", "k", "v", "pattern"])
def test_agreement_with_transformer_lens(site):
    model, clean, corrupt = setting()
    theirs = getattr(patching, f"get_act_patch_attn_head_{'out' if site == 'z' else site}_all_pos")
    cache = model.run_with_cache(clean.tokens)[1]
    expected = theirs(
        model, corrupt.tokens, cache, lambda out: (out[:, -1, 0] * clean.targets).mean()
    )
    table = circuits.patch(model, clean, corrupt, site, by=None)
    assert np.allclose(
        table.effect + table.attrs["corrupt"], expected.flatten().detach(), atol=1e-5
    )


@pytest.mark.parametrize("side", "qkv")
def test_a_path_equals_editing_one_heads_split_input(side):
    model, clean, corrupt = setting(n_layers=3)
    table = circuits.patch_paths(model, clean, corrupt)
    z = [model.run_with_cache(e.tokens)[1]["z", 0][:, :, 1] for e in (clean, corrupt)]
    before = outputs(model, clean)
    model.set_use_split_qkv_input(True)

    def hook(inputs, hook):
        inputs = inputs.clone()
        inputs[:, :, 0] += (z[1] - z[0]) @ model.W_O[0, 1]
        return inputs

    with model.hooks([(f"blocks.2.hook_{side}_input", hook)]):
        expected = ((outputs(model, clean) - before) * clean.targets).mean().item()
    assert table.effect[0, 1, 2, 0, side] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("site", SITES)
def test_attribution_patching_is_exact_for_small_changes(site):
    model, clean, corrupt = setting()
    near = tic.Episodes(clean.tokens.lerp(corrupt.tokens, 0.01), clean.targets)
    table = circuits.attribution_agreement(model, clean, near, site=site)
    assert table.attrs["correlation"] > 0.999
    assert table.attrs["worst_error"] < 0.03 * table.exact.abs().max()


def test_chunks_change_nothing(monkeypatch):
    arguments = setting(count=10)
    whole = circuits.patch(*arguments)
    monkeypatch.setattr(plain, "_FLOATS_A_CHUNK", 1000)
    assert np.allclose(circuits.patch(*arguments), whole, atol=1e-5, equal_nan=True)


def test_someone_elses_model_episodes_and_metric():
    cfg = HookedTransformerConfig(
        n_layers=3, d_model=12, n_ctx=6, d_head=4, n_heads=3, d_vocab=5, attn_only=True,
        normalization_type=None, device="cpu",
    )  # fmt: skip
    model, random = HookedTransformer(cfg), torch.Generator().manual_seed(0)
    for parameter in model.parameters():  # biases too
        parameter.data.normal_(0, 0.3, generator=random)
    tokens, classes = torch.randn(2, 40, 6, 12, generator=random), torch.arange(40) % 5
    clean, corrupt = (tic.Episodes(each, classes, {"matching_label": 2}) for each in tokens)

    def logit(logits, episodes):
        return logits.gather(1, episodes.targets[:, None])[:, 0]

    source = model.run_with_cache(tokens[0], start_at_layer=0)[1]["z", 1]

    def hook(z, hook):
        z[:, 2, 1] = source[:, 2, 1]

    plain = model(tokens[1], start_at_layer=0)[:, -1]
    patched = model.run_with_hooks(
        tokens[1], start_at_layer=0, fwd_hooks=[("blocks.1.attn.hook_z", hook)]
    )
    table = circuits.patch(model, clean, corrupt, metric=logit)
    assert table.effect[1, 1, "matching_label"] == pytest.approx(
        logit(patched[:, -1] - plain, clean).mean().item(), abs=1e-5
    )
    assert np.allclose(
        circuits.contributions(model, corrupt, 3).sum(axis=1), plain[:, 3].detach(), atol=1e-4
    )
    assert circuits.head_scores(model, clean).mirror.isna().all()
    assert len(circuits.pca(model, clean)) == 40
    with pytest.raises(tic.InputError, match="metric of your own"):
        circuits.patch(model, clean, corrupt)


def test_mistakes_get_clear_errors():
    model, clean, corrupt = setting()
    other = untrained(n_items=3).episodes(6, "adjacent", seed=1)
    mistakes = {
        "Did you mean 'pattern'": lambda: circuits.patch(model, clean, corrupt, "patern"),
        "misaligned: the clean": lambda: circuits.patch(model, clean, corrupt[:3]),
        "misaligned: their contexts": lambda: circuits.patch(model, clean, other),
        r"No head \(2, 0\)": lambda: circuits.ablate(model, [(2, 0)]),
        "as `heads`": lambda: circuits.ablate(model, (0, 1)),
        "No layer 5": lambda: circuits.shapley_values(model, clean, 5),
        "one value for each": lambda: circuits.patch(
            model, clean, corrupt, metric=lambda o, e: o.mean()
        ),
        "with a gradient": lambda: circuits.attribution_patch(
            model, clean, corrupt, metric=circuits.accuracy
        ),
        "needs reference": lambda: circuits.ablate(model, [(0, 0)], "mean"),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tic.InputError, match=message):
            mistake()
