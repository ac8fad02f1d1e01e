"""Both subjects, on every kind of model, against brute force with TransformerLens's hooks."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import stock
from random_cases import POINTS, hooks_of, squash

import ticircuits as tic
from ticircuits import circuits
from ticircuits.circuits.edges.masks import EdgeSpace
from ticircuits.circuits.nodes import INPUTS, MLP, Head
from ticircuits.circuits.subject import Anatomy, FastSubject, Subject, subject_for
from ticircuits.circuits.subject.cache import SITES

pytestmark = pytest.mark.filterwarnings("ignore::ticircuits.circuits.NoGapWarning")
MLPS = {"attn_only": False, "act_fn": "gelu", "d_mlp": 10}
KINDS = {
    "attention only": {},
    "layer norm": {**MLPS, "normalization_type": "LN"},
    "shortformer": {"positional_embedding_type": "shortformer", "normalization_type": "LNPre"},
    "rotary, shared keys": {
        **MLPS,
        "normalization_type": "RMS",
        "positional_embedding_type": "rotary",
        "n_key_value_heads": 2,
        "gated_mlp": True,
    },
    "parallel, large vocabulary": {
        **MLPS,
        "normalization_type": "LN",
        "parallel_attn_mlp": True,
        "d_vocab": 400,
    },
}
N, LENGTH = 6, 7


@pytest.fixture(params=KINDS)
def model(request):
    return stock(**KINDS[request.param])


@pytest.fixture(params=[FastSubject, Subject], ids=["fast", "plain"], autouse=True)
def implementation(request):
    with tic.plain_passes() if request.param is Subject else nullcontext():
        yield request.param


@pytest.fixture
def pair():
    """Padded on either side, and answering before the end."""
    tokens = torch.randint(20, (2, N, LENGTH), generator=torch.Generator().manual_seed(0))
    tokens[1, :, :2] = tokens[0, :, :2]  # so that there is an opening to borrow
    mask = torch.ones(N, LENGTH)
    mask[0, :2] = mask[1, -2:] = mask[2, 0] = 0
    options = {"foils": torch.arange(N) + 7, "attention_mask": mask}
    options["answer_at"] = torch.tensor([6, 4, 5, 6, 4, 6])
    roles = {"matching_label": torch.full((N,), 3)}
    clean = tic.Episodes(tokens[0], torch.arange(N), roles, **options)
    return clean, clean.replace(tokens=tokens[1])


def all_edges(graph, roles=None):
    space = EdgeSpace(graph, roles)
    return space.links(torch.arange(len(space)))


def cache_of(model, episodes):
    return model.run_with_cache(episodes.tokens, attention_mask=episodes.attention_mask)[1]


@torch.no_grad()
def margins(model, episodes, hooks=()):
    logits = model.run_with_hooks(
        episodes.tokens, attention_mask=episodes.attention_mask, fwd_hooks=list(hooks)
    )[range(N), episodes.answer_at]
    return logits[range(N), episodes.targets] - logits[range(N), episodes.foils]


def with_split_inputs(model):
    split = copy.deepcopy(model)
    split.set_ungroup_grouped_query_attention(True)
    split.set_use_split_qkv_input(True)
    split.set_use_attn_result(True)
    if not split.cfg.attn_only:
        split.set_use_hook_mlp_in(True)
    return split


def written(cache, node):
    if isinstance(node, MLP):
        return cache["mlp_out", node.layer]
    return cache["resid_pre", 0] if node == "embed" else cache["result", node[0]][:, :, node[1]]


def adding(model, reader, change):
    """A hook that adds `change()` to what one reader reads."""
    node, side = reader
    if isinstance(node, Head):
        name, index = f"blocks.{node.layer}.hook_{side}_input", (..., node.head, slice(None))
    elif isinstance(node, MLP):
        name, index = f"blocks.{node.layer}.hook_mlp_in", ...
    else:
        name, index = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post", ...

    def hook(values, hook):
        values = values.clone()
        values[index] += change()
        return values

    return name, hook


def test_the_intended_implementation_is_the_one_under_test(model, pair, implementation):
    assert type(subject_for(model, pair[0])) is implementation


def test_padding_changes_no_answer(model, pair):
    clean = pair[0]
    for row, margin in enumerate(circuits.per_episode(model, clean, circuits.margin)):
        real = clean.tokens[row, : clean.answer_at[row] + 1][
            clean.real_tokens[row, : clean.answer_at[row] + 1]
        ]
        logits = model(real[None])[0, -1]
        assert margin.item() == pytest.approx((logits[row] - logits[row + 7]).item(), abs=1e-8)


def test_equal_tokens_that_are_padded_otherwise_share_no_opening(model, pair):
    mask = torch.ones(N, LENGTH)
    mask[1:, 0] = 0
    same = pair[0].replace(tokens=pair[0].tokens[[0] * N], attention_mask=mask, answer_at=-1)
    assert torch.allclose(circuits.per_episode(model, same, "margin"), margins(model, same))


@pytest.mark.parametrize("site", SITES)
def test_patching(model, pair, site):
    clean, corrupt = pair
    is_beside = site == "resid_mid" and model.cfg.parallel_attn_mlp
    if is_beside or (site in ("resid_mid", "post", "mlp_out") and model.cfg.attn_only):
        with pytest.raises(tic.InputError, match="MLPs"):
            circuits.patch(model, clean, corrupt, site)
        return
    table, split = circuits.patch(model, clean, corrupt, site), with_split_inputs(model)
    source, before = cache_of(split, clean), margins(split, corrupt)
    for (layer, *head, role), row in table.iloc[::2].iterrows():

        def hook(values, hook, head=head, role=role):
            values, theirs = values.clone(), source[hook.name]
            for episode, position in clean.roles[role].nonzero().tolist():
                at = (episode, *head, position) if site == "pattern" else (episode, position, *head)
                values[at] = theirs[at]
            return values

        name = f"blocks.{layer}.{'attn.' if head else 'mlp.' * (site == 'post')}hook_{site}"
        changes = margins(split, corrupt, [(name, hook)]) - before
        assert row.effect == pytest.approx(changes.mean().item(), abs=1e-8)
        assert row.stderr == pytest.approx(changes.std().item() / N**0.5, abs=1e-7)
    estimates = circuits.attribution_patch(model, clean, corrupt, site)
    assert estimates.index.equals(table.index)


@pytest.mark.parametrize("point", [p for p in POINTS if "scores" not in p])
def test_a_declared_hook_acts_at_any_point(model, pair, point, implementation):
    for layer in range(2):
        hooks = hooks_of(model, [(layer, point, squash, True)])
        with model.hooks(hooks):
            assert type(subject_for(model, pair[0])) is implementation
            ours = circuits.per_episode(model, pair[0], "margin")
        assert torch.allclose(ours, margins(model, pair[0], hooks), atol=1e-6)


def test_the_corrupt_episodes_own_answers_change_nothing(model, pair):
    clean, corrupt = pair
    other = corrupt.replace(targets=clean.targets + 13, foils=clean.targets + 14)
    edges = [("embed", (1, 0), "v"), ((1, 0), "output", "readout")]
    for analysis in (circuits.patch, circuits.attribution_patch, circuits.patch_paths):
        assert analysis(model, clean, other).equals(analysis(model, clean, corrupt))
    table = circuits.run_circuit(model, clean, edges, other)
    assert np.allclose(table["empty"], margins(model, corrupt), atol=1e-8)


def test_every_path(model, pair):
    (clean, corrupt), split = pair, with_split_inputs(model)
    graph = Anatomy(model).graph
    table = circuits.patch_paths(
        model, clean, corrupt, graph.senders, receivers=[*graph.parts, "output"], roles=["other"]
    )
    effects, edges = table.effect.to_dict(), all_edges(graph)
    assert len(effects) == len(edges)
    caches, before = [cache_of(split, each) for each in pair], margins(model, clean)
    for edge in edges[::5]:
        change = written(caches[1], edge.sender) - written(caches[0], edge.sender)
        hook = adding(split, edge[1:3], lambda c=change: c * clean.roles["other"][..., None])
        expected = (margins(split, clean, [hook]) - before).mean().item()
        assert effects[
            *graph.levels(edge.sender), *graph.levels(edge.receiver), edge.input
        ] == pytest.approx(expected, abs=1e-8)


def test_senders_together_and_mean_ablated(model, pair):
    clean, split, senders = pair[0], with_split_inputs(model), [(0, 1), (0, 2), "embed"]
    cache, real = cache_of(split, clean), clean.real_tokens[..., None]
    together = sum(written(cache, node) for node in senders)
    change = torch.zeros_like(together)
    for place in range(LENGTH):  # counted from each episode's first real token
        here = real[..., 0] & (real[..., 0].cumsum(dim=1) == place + 1)
        change[here] = together[here].mean(dim=0) - together[here]
    hook = adding(split, (Head(1, 3), "k"), lambda: change)
    expected = (margins(split, clean, [hook]) - margins(split, clean)).mean().item()
    table = circuits.patch_paths(
        model, clean, "mean", senders, "k", receivers=[(1, 3)], together=True
    )
    assert table.effect.item() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("baseline", ["corrupt", "zero", "mean"])
@torch.no_grad()
def test_any_circuit(model, pair, baseline):
    (clean, corrupt), split, graph = pair, with_split_inputs(model), Anatomy(model).graph
    random, roles = np.random.default_rng(0), [None, None, "matching_label", "query", "other"]
    kept = {e[:3]: roles[random.integers(5)] for e in all_edges(graph) if random.random() < 0.7}
    source, now, real = (
        cache_of(split, corrupt if baseline == "corrupt" else clean),
        {},
        clean.real_tokens,
    )

    def carried(node):
        values = written(source, node).clone()
        for place in range(LENGTH if baseline == "mean" else 0):
            here = real & (real.cumsum(dim=1) == place + 1)
            values[here] = values[here].mean(dim=0)
        return values * (baseline != "zero")

    def keeper(node):
        site = "hook_mlp_out" if isinstance(node, MLP) else "attn.hook_result"
        name = "blocks.0.hook_resid_pre" if node == "embed" else f"blocks.{node.layer}.{site}"
        part = (lambda v: v[:, :, node.head]) if isinstance(node, Head) else (lambda v: v)
        return name, lambda values, hook: now.update({node: part(values)})

    def cutting(edges):
        hooks, stand_ins = (
            [keeper(node) for node in graph.senders],
            {n: carried(n) for n in graph.senders},
        )
        for sender, *reader, _ in all_edges(graph):
            role = edges.get((sender, *reader), "nowhere")
            if role is not None:
                cut = ~clean.roles.get(role, torch.zeros_like(real))[..., None]
                hooks.append(
                    adding(split, reader, lambda s=sender, c=cut: c * (stand_ins[s] - now[s]))
                )
        return margins(split, clean, hooks)

    edges = [(*edge, role) for edge, role in kept.items()]
    table = circuits.run_circuit(
        model, clean, edges, corrupt if baseline == "corrupt" else baseline
    )
    assert np.allclose(table.circuit, cutting(kept), atol=1e-8)
    assert np.allclose(table["empty"], cutting({}), atol=1e-8)
    assert np.allclose(table.model, margins(model, clean), atol=1e-8)


def test_edge_scores_by_role_sum_to_the_whole_edges(model, pair):
    whole, parts = (circuits.score_edges(model, *pair, by=by).effect for by in (None, "role"))
    summed = parts.groupby(whole.index.names, sort=False).sum()
    assert np.allclose(summed, whole, atol=1e-9)


def test_edge_scores_are_exact_for_a_small_change(model, pair):
    resid = cache_of(model, pair[0])["resid_pre", 0]
    noise = torch.randn(resid.shape, generator=torch.Generator().manual_seed(0))
    clean, near = (
        tic.Episodes(t, pair[0].targets, foils=pair[0].foils) for t in (resid, resid + 1e-5 * noise)
    )
    table = circuits.edge_agreement(model, clean, near, steps=2, top=40)
    assert np.allclose(table.estimate, table.exact, rtol=0.01)


def test_integrated_gradients_from_the_embedding_sum_to_the_whole_gap(model, pair):
    effects = circuits.score_edges(model, *pair, steps=60).effect
    gap = (margins(model, pair[1]) - margins(model, pair[0])).mean().item()
    from_embedding = effects[effects.index.get_level_values("sender_head") == "embed"]
    assert from_embedding.sum() == pytest.approx(gap, abs=0.01)


def test_ablation(model, pair):
    clean = pair[0]

    def without(*nodes, where=clean.real_tokens):
        def zero(node):
            def hook(values, hook):
                values = values.clone()
                (values if isinstance(node, MLP) else values[:, :, node[1]])[where] = 0
                return values

            site = "hook_mlp_out" if isinstance(node, MLP) else "attn.hook_z"
            return f"blocks.{node.layer}.{site}", hook

        return margins(model, clean, map(zero, nodes)).mean().item()

    graph = Anatomy(model).graph
    table = circuits.ablate_each(model, clean, metric=circuits.margin)
    assert table.margin.tolist() == pytest.approx([without(n) for n in graph.parts], abs=1e-8)
    others = graph.heads[1:]
    kept = circuits.keep_each(model, clean, [(0, 0)], metric=circuits.margin).margin
    expected = [without(*(head for head in others if head != spared)) for spared in others]
    assert kept.tolist() == pytest.approx(expected, abs=1e-8)
    by_index = circuits.ablate_each_index(model, clean, metric=circuits.margin).margin
    assert by_index[2] == pytest.approx(without(Head(0, 2), Head(1, 2)), abs=1e-8)
    nodes, where = graph.parts[3:6], clean.roles["matching_label"]
    with circuits.ablate(model, nodes, role="matching_label"):
        limited = circuits.measure(model, clean, circuits.margin)
    assert limited == pytest.approx(without(*nodes, where=where), abs=1e-8)


def test_direct_attribution_uses_the_norms_own_scale(model, pair):
    clean, cache = pair[0], cache_of(with_split_inputs(model), pair[0])
    parts = circuits.contributions(model, clean)
    assert np.allclose(parts.sum(axis=1), margins(model, clean), atol=1e-6)
    if model.cfg.normalization_type:
        scale = cache["ln_final.hook_scale"]
        frozen = [("ln_final.hook_scale", lambda _, hook: scale)]
        removed = adding(model, ("output", "readout"), lambda: -written(cache, (0, 1)))
        expected = margins(model, clean) - margins(model, clean, [removed, *frozen])
        assert np.allclose(parts[0, 1], expected, atol=1e-6)


@pytest.mark.parametrize("site", ["resid_pre", "resid_post"])
def test_the_stream_at_the_answer(model, pair, site):
    cache = cache_of(model, pair[0])
    for layer in range(model.cfg.n_layers):
        expected = cache[site, layer][range(N), pair[0].answer_at]
        assert np.allclose(circuits.site_vectors(model, pair[0], site, layer), expected, atol=1e-6)


def test_scores_leave_out_padding(model, pair):
    clean = pair[0]
    patterns, previous, induction = cache_of(model, clean)["pattern", 1][:, 2], [], []
    for pattern, real, query in zip(patterns, clean.real_tokens, clean.answer_at, strict=True):
        previous.append(pattern[real][:, real].diagonal(-1).mean())
        rest = [at for at in range(query) if real[at] and at != 3]
        induction.append(pattern[query, 3] - pattern[query, rest].mean())
    scores = circuits.head_scores(model, clean).loc[1, 2]
    assert scores[["previous_token", "induction"]].tolist() == pytest.approx(
        [np.mean(previous), np.mean(induction)]
    )
    assert circuits.attention(model, clean, [(1, 2)]).shape == (5, 5)


@torch.no_grad()
def test_weights(model, pair):
    if model.cfg.positional_embedding_type == "rotary":
        for analysis in (circuits.composition_scores, lambda m: circuits.qk_circuit(m, (1, 0))):
            with pytest.raises(tic.InputError, match="rotary"):
                analysis(model)
    for name, bias in model.named_parameters():
        if name.rsplit(".")[-1].lstrip("_")[0] == "b":
            bias.zero_()
    cache = cache_of(model, pair[0])
    resid = cache["resid_pre", 1] / (
        cache["scale", 1, "ln1"] if model.cfg.normalization_type else 1
    )
    values = cache["v", 1][:, :, -1] @ model.W_O[1, 3]
    assert torch.allclose(resid @ circuits.ov_circuit(model, (1, 3)), values, atol=1e-6)
    first, second = circuits.ov_circuit(model, (0, 1)), circuits.ov_circuit(model, (1, 3))
    expected = (first @ second).norm() / first.norm() / second.norm()
    table = circuits.composition_scores(model, "v").composition
    assert table[0, 1, 1, 3, "v"] == pytest.approx(expected.item())
    if model.cfg.positional_embedding_type == "standard":
        qk = circuits.qk_circuit(model, (1, 3))
        scores = (resid @ qk @ resid.mT)[3].tril()
        assert torch.allclose(scores, cache["attn_scores", 1][3, 3].tril(), atol=1e-6)
        table = circuits.composition_scores(model).composition
        for side, matrix in zip(INPUTS, (qk, qk.T), strict=False):
            expected = (first @ matrix).norm() / first.norm() / qk.norm()
            assert table[0, 1, 1, 3, side] == pytest.approx(expected.item())
