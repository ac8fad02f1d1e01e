"""Random models, episodes, hooks and analyses: shortcuts, padding and order change no number.

`make test-long` draws many more of them, from a new seed each time.
"""

import os
from collections import defaultdict

import numpy as np
import pytest
import random_cases as cases
import torch
from helpers import QUICK, stock
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ticircuits as tic
from ticircuits import circuits
from ticircuits.circuits.subject import Anatomy, FastSubject, plain, subject_for
from ticircuits.circuits.subject.cache import SITES

pytestmark = pytest.mark.filterwarnings("ignore::ticircuits.circuits.NoGapWarning")
EXAMPLES = int(os.environ.get("TICIRCUITS_EXAMPLES", 80))
METHODS = ["zero", "mean", "resample"]


def share_of_examples(share):
    count = max(3, int(EXAMPLES * share))
    is_long = "TICIRCUITS_EXAMPLES" in os.environ
    return settings(
        max_examples=count, suppress_health_check=list(HealthCheck), derandomize=not is_long
    )


@pytest.fixture(autouse=True, scope="module")
def unset_memory_is_nan():
    """So that a value which nothing computed cannot pass for a number."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(3).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


def own_metric(outputs, episodes):
    """It reads every output."""
    return outputs.softmax(dim=1).square().sum(dim=1) + circuits.margin(outputs, episodes).tanh()


def some_edges(model, seed):
    graph, random = Anatomy(model).graph, np.random.default_rng(seed)
    return [
        (sender, node, side, random.choice([None, None, "query", "other", "matching_label"]))
        for sender in graph.senders
        for node, side in graph.readers
        if graph.depth(sender) < graph.depth(node) and random.random() < 0.6
    ]


def analyses(site, method, seed):
    """By name: a function of a model, clean episodes and corrupt ones."""
    margin = [circuits.margin, own_metric][seed % 3 == 0]
    direction = ["noise", "denoise"][seed % 2]
    ends = {"senders": ["embed", (0, 1)], "receivers": [(0, 0), "output"], "by": "role"}
    return {
        "measure": lambda m, a, b: circuits.measure(m, a, margin),
        "head_scores": lambda m, a, b: circuits.head_scores(m, a),
        "attention_by_role": lambda m, a, b: circuits.attention_by_role(m, a),
        "vectors": lambda m, a, b: circuits.site_vectors(m, a, "resid_post", -(seed % 2)).sum(0),
        "direct_attribution": lambda m, a, b: circuits.direct_attribution(m, a),
        "ablate_each": lambda m, a, b: circuits.ablate_each(m, a, method, margin),
        "by_index": lambda m, a, b: circuits.ablate_each_index(m, a, method, margin),
        "shapley_values": lambda m, a, b: circuits.shapley_values(
            m, a, -(seed % 2), method, margin
        ),
        "patch": lambda m, a, b: circuits.patch(m, a, b, site, "role", direction, margin).effect,
        "by_position": lambda m, a, b: circuits.patch(m, a, b, site, "position").effect,
        "activations": lambda m, a, b: circuits.site_vectors(m, a, site, 0, "other").sum(0),
        "kl": lambda m, a, b: circuits.patch(m, a, b, site, metric=circuits.kl_from(m, a)).effect,
        "probability": lambda m, a, b: circuits.ablate_each(m, a, method, "probability_difference"),
        "logit_lens": lambda m, a, b: circuits.running_answers(m, a).margin.groupby("layer").mean(),
        "together": lambda m, a, b: circuits.patch_together(m, a, b, site, roles=["other"]).effect,
        "attribution_patch": lambda m, a, b: circuits.attribution_patch(m, a, b, site).effect,
        "patch_paths": lambda m, a, b: circuits.patch_paths(m, a, b).effect,
        "ablate_paths": lambda m, a, b: circuits.patch_paths(m, a, method, **ends).effect,
        "score_edges": lambda m, a, b: circuits.score_edges(m, a, b, steps=2, by="role"),
        "score_ablated": lambda m, a, b: circuits.score_edges(m, a, method, steps=1),
        "run_circuit": lambda m, a, b: circuits.run_circuit(m, a, some_edges(m, seed), b).mean(),
        "run_ablated": lambda m, a, b: circuits.run_circuit(
            m, a, some_edges(m, seed), method
        ).mean(),
        "steer": lambda m, a, b: circuits.steer(m, a, torch.ones(m.cfg.d_model), "attn_out", 0),
    }


@st.composite
def an_analysis(draw):
    every = analyses(*map(draw, (st.sampled_from(SITES), st.sampled_from(METHODS), cases.seeds)))
    return every[draw(st.sampled_from(sorted(every)))]


def outcome(analysis, *arguments):
    try:
        return np.asarray(analysis(*arguments), float)
    except tic.InputError as refusal:
        return str(refusal)


def assert_same(first, second, tolerance=1e-5):
    if isinstance(first, str) or isinstance(second, str):
        assert str(first) == str(second)
    else:  # TransformerLens takes its norms and rotations partly in float32
        np.testing.assert_allclose(first, second, rtol=tolerance, atol=tolerance)


any_case = cases.stock_cases() | cases.task_cases() | cases.learner_cases()


@share_of_examples(1)
@given(any_case, cases.hook_plans(), cases.ablations, an_analysis())
def test_shortcuts_change_no_analysis(case, plans, ablation, analysis):
    with cases.changed(case[0], plans, ablation, [case[1]]):
        ours = outcome(analysis, *case)
        with tic.plain_passes():
            assert_same(ours, outcome(analysis, *case))


@share_of_examples(1)
@given(
    cases.stock_cases(cases.COVERED),
    cases.hook_plans([p for p in cases.POINTS if "scores" not in p], cases.TOKENWISE, [True]),
    an_analysis(),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_the_fast_route_is_taken_and_changes_nothing(case, plans, analysis, dtype):
    model = case[0].to(dtype, print_details=False)
    with model.hooks(cases.hooks_of(model, plans)):
        assert type(subject_for(*case)) is FastSubject
        ours = outcome(analysis, *case)
        with tic.plain_passes():
            assert_same(ours, outcome(analysis, *case), 2e-3 if dtype == torch.float32 else 1e-5)


def alone(episodes, row):
    """With no padding, and in no batch."""
    real = episodes.real_tokens[row]
    roles = {"matching_label": episodes.roles["matching_label"][row, real]}
    tokens, right, wrong = episodes.tokens[row, real], episodes.targets, episodes.foils
    return tic.Episodes(tokens[None], right[[row]], roles, foils=wrong[[row]])


def by_episode_analyses(site):
    """Each row of their tables is a mean over the episodes that have it."""
    ends = {"senders": ["embed", (0, 1)], "receivers": ["output"], "by": "position"}
    last_two = {"senders": ["embed"], "receivers": [(0, 0)], "positions": [-2, -1], "by": None}
    return [
        lambda m, a, b: circuits.patch(m, a, b, site, "position").effect,
        lambda m, a, b: circuits.patch(m, a, b, site, metric=own_metric).effect,
        lambda m, a, b: circuits.attribution_patch(m, a, b, site, "position").effect,
        lambda m, a, b: circuits.patch_paths(m, a, b, **ends).effect,
        lambda m, a, b: circuits.patch_paths(m, a, b, **ends | last_two).effect,
        lambda m, a, b: circuits.score_edges(m, a, b, steps=1, by="role").effect,
        lambda m, a, b: circuits.ablate_each(m, a, metric="margin").margin,
        lambda m, a, b: circuits.attention_by_role(m, a).attention,
        lambda m, a, b: circuits.head_scores(m, a).previous_token,
        lambda m, a, b: circuits.direct_attribution(m, a).margin,
        lambda m, a, b: circuits.run_circuit(m, a, some_edges(m, 0), b).mean(),
    ]


@share_of_examples(0.4)
@given(st.sampled_from(cases.COVERED), cases.seeds, st.sampled_from(["left", "right"]), st.data())
def test_a_batch_equals_its_episodes_one_at_a_time(family, seed, side, data):
    model, pair = stock(**family), [each[:4] for each in cases.text_pair(seed, side)]
    site = data.draw(st.sampled_from([s for s in SITES if Anatomy(model).has_site(s)]))
    analysis = data.draw(st.sampled_from(by_episode_analyses(site)))
    rows = defaultdict(list)
    for row in range(4):
        single = [alone(each, row) for each in pair]
        for key, value in analysis(model, *single).items():
            rows[key].append(value)
    table = analysis(model, *pair)
    assert set(table.index) == set(rows)
    assert_same(table.to_numpy(), [np.mean(rows[key]) for key in table.index])


@share_of_examples(0.4)
@given(any_case, cases.hook_plans(), st.sampled_from(SITES), cases.seeds)
@torch.no_grad()
def test_patching_equals_plain_hooks(case, plans, site, seed):
    model, clean, corrupt = case
    options = {"attention_mask": clean.attention_mask}
    if not Anatomy(model).has_site(site):
        site = "z"
    if site in ("k", "v") and model.cfg.n_key_value_heads:
        site = "q"  # one head's view of a shared key has no hook of its own

    def margin(hooks):
        logits = model.run_with_hooks(corrupt.tokens.to(dtype), fwd_hooks=hooks, **options)
        return clean.answers.margin(clean.at_answer(logits)).mean().item()

    dtype = torch.float64 if clean.tokens.is_floating_point() else torch.long
    with model.hooks(cases.hooks_of(model, plans)):
        table = circuits.patch(model, clean, corrupt, site).effect
        (layer, *head, role), effect = list(table.items())[seed % len(table)]
        name, source = Anatomy(model).hook_name((site, layer)), []
        keep = [(name, lambda values, hook: source.append(values.clone()))]
        model.run_with_hooks(clean.tokens.to(dtype), fwd_hooks=keep, **options)

        def swap(values, hook):
            values = values.clone()
            for episode, at in clean.roles[role].nonzero().tolist():
                index = (episode, *head, at) if site == "pattern" else (episode, at, *head)
                values[index] = source[0][index]
            return values

        assert_same(effect, margin([(name, swap)]) - margin([]))


@share_of_examples(0.3)
@given(cases.runs(), cases.hook_plans(), cases.ablations)
def test_shortcuts_change_no_evaluation(run, plans, ablation):
    with cases.changed(run.model, plans, ablation, [run.episodes(8)]):
        ours = tic.evaluate(run, 5).outputs
        with tic.plain_passes():
            assert_same(ours, tic.evaluate(run, 5).outputs)


@share_of_examples(0.05)
@given(cases.hook_plans(), st.integers(0, 3), st.booleans())
def test_shortcuts_change_no_training(plans, first_record, adds_it_later):
    """One hook starts to act at a later step, or is only then put on the model."""

    def losses():
        records = []

        def later(z, hook):
            return cases.last_three_tokens(z, hook) if len(records) > first_record else z

        def record(run):
            if adds_it_later and run.history.empty and len(records) == first_record:
                run.model.add_hook("blocks.1.attn.hook_z", later)
            records.append(0)
            return 0

        hooks = cases.hooks_of(stock(), plans) + [("blocks.1.attn.hook_z", later)][adds_it_later:]
        options = {**QUICK, "records": 3, "progress": False, "device": "cpu", "lr": 1e-5}
        return tic.train("icl", hooks=hooks, record=record, **options).history.loss.dropna()

    ours = losses()
    with tic.plain_passes():
        np.testing.assert_allclose(ours, losses(), rtol=1e-3)


@share_of_examples(0.4)
@given(st.sampled_from(cases.FAMILIES), cases.seeds, an_analysis())
def test_the_side_of_the_padding_changes_nothing(family, seed, analysis):
    model = stock(**family)
    assert_same(*(outcome(analysis, model, *cases.text_pair(seed, s)) for s in ("left", "right")))


@share_of_examples(0.4)
@given(any_case, cases.seeds, an_analysis())
def test_order_and_batching_change_nothing(case, seed, analysis):
    model, *pair = case
    order = torch.randperm(len(pair[0]), generator=torch.Generator().manual_seed(seed))
    expected = outcome(analysis, *case)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "_FLOATS_A_CHUNK", 1 + seed % 8 * 250)
        assert_same(outcome(analysis, model, *(each[order] for each in pair)), expected)


@share_of_examples(0.2)
@given(cases.seeds, an_analysis())
def test_a_default_may_be_spelled_out(seed, analysis):
    model, pair = stock(), cases.text_pair(seed, are_even=True)
    roles = {"matching_label": 2}
    bare = [tic.Episodes(each.tokens, each.targets, roles, foils=each.foils) for each in pair]
    spelled = [each.replace(answer_at=-1, roles=each.roles) for each in pair]
    assert_same(outcome(analysis, model, *bare), outcome(analysis, model, *spelled))
