"""What a request means: uneven prompts, a user's metric or hook, and what a circuit carries."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import stock
from random_cases import padded, text_pair
from tiny_language import save_language_model

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.circuits.subject import plain

pytestmark = pytest.mark.filterwarnings("ignore::ticircuits.circuits.NoGapWarning")
HEADS = [(layer, head) for layer in range(2) for head in range(4)]
PROMPTS = [" apple bag ball bed bell", " bell bird", " boat book box", " book box bread"]


def even_pair(count, seed=0):
    tokens = torch.randint(20, (2, count, 8), generator=torch.Generator().manual_seed(seed))
    targets = torch.arange(count) % 9
    return [tic.Episodes(each, targets, foils=targets + 9) for each in tokens]


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(plain, "_FLOATS_A_CHUNK", 1000)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    folder = save_language_model("gpt2", tmp_path_factory.mktemp("lm"))
    return tic.language_model(folder, device="cpu")


def from_text(lm):
    return tic.Episodes.from_text(lm, PROMPTS, [" bag", " bed", " box", " ball"], " bird")


# Prompts of unequal length


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_position_counts_within_each_prompt(side):
    tokens, mask = padded([torch.arange(1, 4), torch.arange(1, 7)], side)
    roles = {"second": 1, "last but one": -2}
    episodes = tic.Episodes(tokens, torch.ones(2), roles, attention_mask=mask)
    assert tokens[episodes.roles["second"]].tolist() == [2, 2]
    assert tokens[episodes.roles["last but one"]].tolist() == [2, 5]
    assert episodes.at_answer(tokens).tolist() == [3, 6]


def test_a_row_counts_the_episodes_that_have_it():
    clean, corrupt = text_pair(3, "left")
    lengths = clean.real_tokens.sum(dim=1)
    table = circuits.patch(stock(), clean, corrupt, "resid_pre", "position")
    assert table.n[0].tolist() == [(lengths > at).sum() for at in range(lengths.max())]
    assert table.n.nunique() > 1


@torch.no_grad()
def test_an_ablation_at_the_query_reaches_every_string(lm):
    episodes = from_text(lm)
    intact = episodes.at_answer(lm.model(PROMPTS))
    with circuits.ablate(lm.model, HEADS, role="query"):
        together = episodes.at_answer(lm.model(PROMPTS))
        apart = torch.stack([lm.model(prompt)[0, -1] for prompt in PROMPTS])
    assert torch.allclose(together, apart, atol=1e-4)
    assert ((together - intact).abs().amax(dim=1) > 0.1).all()


def test_the_longest_prompt_is_not_its_own_mean(lm):
    episodes = from_text(lm)
    own = circuits.activations(lm.model, episodes, "z", 0)[:, :, 0]
    with circuits.ablate(lm.model, [(0, 0)], "mean", episodes):
        means = circuits.activations(lm.model, episodes, "z", 0)[0, :, 0]
    assert torch.allclose(means[2], own[:, 2].mean(dim=0), atol=1e-5)
    last_shared = own[[0, 2, 3], 3].mean(dim=0)
    assert torch.allclose(means[3:], last_shared.expand(3, -1), atol=1e-5)


def test_a_role_that_stands_elsewhere_in_the_corrupt_prompts_is_refused():
    clean, corrupt = even_pair(4)
    with pytest.raises(tic.InputError, match="'name' stands elsewhere"):
        circuits.patch(stock(), clean.with_roles({"name": 1}), corrupt.with_roles({"name": 3}))


# Metrics and hooks


@torch.no_grad()
def kl_from(model, episodes):
    logs = model(episodes.tokens)[:, -1].log_softmax(dim=1)

    def kl(outputs, some):
        terms = F.kl_div(outputs.log_softmax(1), logs[some.rows], log_target=True, reduction="none")
        return terms.sum(dim=1)

    return kl


def test_a_metric_finds_its_rows_in_any_piece(small_chunks):
    model, (clean, _) = stock(), even_pair(30)
    assert circuits.per_episode(model, clean, kl_from(model, clean)).abs().max() < 1e-9


def test_a_metric_finds_its_rows_in_a_search_and_in_its_test():
    model, (clean, corrupt), fresh = stock(), even_pair(60), even_pair(30, seed=1)
    tokens = torch.cat([clean.tokens, fresh[0].tokens])

    def metric(outputs, episodes):
        assert torch.equal(tokens[episodes.rows], episodes.tokens)
        return circuits.margin(outputs, episodes) * episodes.rows

    options = {"corrupt": corrupt, "metric": metric, "budget": 2, "size": 5}
    found = circuits.find_circuit(model, clean, tuple(fresh), **options)
    expected = circuits.per_episode(model, fresh[0], "margin") * torch.arange(60, 90)
    assert found.performance["intact"] == pytest.approx(expected.mean().item())


@pytest.mark.parametrize("name", ["kl", "margin", "output"])
def test_r2_under_a_divergence_is_the_share_of_it_that_is_removed(name):
    model, (clean, corrupt) = stock(), even_pair(12)
    metric = kl_from(model, clean)
    metric.__name__ = name
    edges = [(["embed", *HEADS[:-1]], [*HEADS[:-1], "output"], [*"qkv", "readout"])]
    table = circuits.run_circuit(model, clean, edges, corrupt, metric)
    expected = 1 - (table.circuit**2).sum() / (table["empty"] ** 2).sum()
    assert 0 < circuits.circuit_agreement(table).r2 == pytest.approx(expected)


def test_an_undeclared_hook_sees_all_the_episodes_in_order(small_chunks):
    model, (clean, corrupt), seen = stock(), even_pair(30), []
    embedded = [model.embed(each.tokens) for each in (clean, corrupt)]
    model.add_hook("hook_embed", lambda values, hook: seen.append(values.clone()))
    circuits.ablate_each(model, clean, "mean")
    circuits.patch(model, clean, corrupt, by=None)
    circuits.score_edges(model, clean, corrupt, steps=1)
    circuits.attention(model, clean, episode=4)
    assert seen
    assert all(any(torch.equal(each, whole) for whole in embedded) for each in seen)
    with pytest.raises(tic.InputError, match="not declared"):
        circuits.find_circuit(model, clean)


@torch.no_grad()
def test_our_divergence_knows_an_episode_by_its_tokens(small_chunks):
    model, (clean, fresh) = stock(), even_pair(12)
    kl = circuits.kl_from(model, clean, fresh)
    by_hand = kl_from(model, fresh)
    with circuits.ablate(model, [(1, 0)]):
        expected = circuits.per_episode(model, fresh, by_hand)
        assert torch.allclose(circuits.per_episode(model, fresh[5:], kl), expected[5:])
    assert expected.min() > 1e-4
    with pytest.raises(tic.InputError, match="was not given"):
        circuits.measure(model, even_pair(2, seed=1)[0], kl)


@torch.no_grad()
def test_the_probability_difference_sums_each_set(built):
    model, tokens = stock(), even_pair(3)[0].tokens
    episodes = tic.Episodes(tokens, [[1, 2, 3]] * 3, foils=[[4, 5, -1]] * 3)
    shares = model(tokens)[:, -1].softmax(dim=1)
    ours = circuits.per_episode(model, episodes, "probability_difference")
    assert torch.allclose(ours, shares[:, 1:4].sum(dim=1) - shares[:, 4:6].sum(dim=1))
    with pytest.raises(tic.InputError, match="needs classes"):
        circuits.measure(built.model, built.episodes(2), circuits.probability_difference)


@torch.no_grad()
def test_the_logit_lens_of_a_few_prompts(lm):
    episodes = from_text(lm)
    table = circuits.running_answers(lm.model, episodes, top=2)
    assert list(table) == ["margin", "readout", "top"]
    resid = episodes.at_answer(lm.model.run_with_cache(PROMPTS)[1]["resid_post", 0])
    logits = lm.model.unembed(lm.model.ln_final(resid[:, None]))[:, 0]
    margins = circuits.margin(logits, episodes)
    assert np.allclose(table.margin[:, 0], margins, atol=1e-4)
    assert table.top[1, 0] == tuple(lm.model.to_str_tokens(logits[1].topk(2).indices))
    assert viz.plot(table).data[0].y[0] == pytest.approx(margins.mean().item(), abs=1e-4)
    classes = table.assign(top=[(7, 1) if episode else (3, 1) for episode, _ in table.index])
    assert viz.plot(classes).data[-1].text[0] == f"7 {1 - 1 / len(PROMPTS):.0%}"


def test_a_map_by_position_names_the_tokens_that_the_prompts_share(lm):
    def prompts(*texts):
        return tic.Episodes.from_text(lm, texts, [" bag", " bed"], " bird")

    clean = prompts(" boat book box", " boat bell box")
    corrupt = prompts(" boat bed box", " boat ball box")
    figure = viz.plot(circuits.patch(lm.model, clean, corrupt, "resid_pre", "position"))
    names = ["0 '&lt;s&gt;'", "1 ' boat'", "2", "3 ' box'"]
    assert list(figure.data[0].x) == names


def test_neurons_are_read_and_edited():
    model, episodes = stock(attn_only=False, act_fn="relu", d_mlp=6), even_pair(3)[0]
    neurons = model.run_with_cache(episodes.tokens)[1]["post", 0]
    assert torch.allclose(circuits.activations(model, episodes, "post", 0), neurons)
    edits = {("post", 0): lambda values: values.index_fill(2, torch.tensor([4]), 0)}
    outputs, _ = circuits.forward(model, episodes, edits)
    model.blocks[0].mlp.W_out.data[4] = 0
    assert torch.allclose(outputs, model(episodes.tokens)[:, -1])


@pytest.mark.parametrize("site", [("z", 0), ("pattern", 1), ("resid_pre", 0)])
def test_forward_keeps_a_graph_only_if_asked(icl, site):
    episodes = icl.episodes(400)  # which is several pieces
    outputs, kept = circuits.forward(icl.model, episodes, keep=[site])
    traced, at = circuits.forward(icl.model, episodes, keep=[site], gradients=True)
    assert not outputs.requires_grad and torch.allclose(outputs, traced, atol=1e-4)
    assert torch.allclose(kept[site], at[site], atol=1e-4)
    assert torch.autograd.grad(traced.sum(), at[site])[0].any()


# Baselines


def test_a_lopsided_reference_of_our_task_is_balanced(built):
    episodes = built.episodes(200, ["AB", "BC", "CD", "DE", "BA"])
    with circuits.keep_only(built.model, [], "mean", episodes):
        assert abs(circuits.measure(built.model, episodes, "output")) < 0.05


def test_a_users_reference_is_used_as_given_whatever_its_signs():
    model, tokens = stock(d_vocab_out=1), even_pair(12)[0].tokens
    episodes = tic.Episodes(tokens, 1 + torch.arange(12.0))
    expected = circuits.activations(model, episodes, "z", 1).mean(dim=0)
    with circuits.ablate(model, HEADS[4:], "mean", episodes):
        assert torch.allclose(circuits.activations(model, episodes, "z", 1), expected)


def test_an_ablation_can_be_entered_again():
    model, (episodes, _) = stock(), even_pair(6)
    ablated, results = circuits.ablate(model, [(0, 1)], "mean", episodes), []
    for _ in range(2):
        with ablated:
            results.append(circuits.measure(model, episodes, "margin"))
    assert results[0] == results[1] != circuits.measure(model, episodes, "margin")


@pytest.mark.parametrize("method", ["zero", "mean"])
def test_a_found_circuit_is_run_with_its_own_baseline(built, method, tmp_path):
    searched, fresh = (built.episodes(24, "adjacent", seed=seed) for seed in (0, 1))
    found = circuits.find_circuit(built.model, searched, fresh, method=method, size=4, budget=0)
    for circuit in (found, circuits.load_circuit(found.save(tmp_path / "circuit.json"))):
        table = circuits.run_circuit(built.model, fresh, circuit)
        assert np.allclose(table, circuits.run_circuit(built.model, fresh, circuit, method))
    assert not np.allclose(table, circuits.run_circuit(built.model, fresh, found, "resample"))


# Facts that are carried


def test_text_in_another_models_tokens_is_refused(lm, tmp_path):
    other = tic.language_model(save_language_model("gpt2", tmp_path, [" more"]), device="cpu")
    for episodes in (from_text(lm), from_text(lm)[:2].replace()):
        with pytest.raises(tic.InputError, match="tokens of another model"):
            circuits.measure(other.model, episodes)


def test_circuits_of_one_model_are_compared_by_their_heads_numbers():
    edges = [[("embed", (1, h), "v"), ((1, h), "output", "readout")] for h in (0, 3)]
    first, second = (circuits.make_circuit(stock(), each) for each in edges)
    assert not circuits.compare_circuits(first, second).both.any()
    of_another = circuits.make_circuit(stock(d_vocab=21), edges[1])
    assert circuits.compare_circuits(first, of_another).both.all()
    with pytest.raises(tic.InputError, match="two models"):
        first + of_another
