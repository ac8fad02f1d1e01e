"""Interchange, number lines and lenses, on weights whose algorithm is known."""

import numpy as np
import pytest
import torch
from helpers import untrained
from scipy import stats
from scipy.spatial.distance import pdist

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.items import Items
from ticircuits.model import Transformer

STEP = 0.4


@pytest.fixture
@torch.no_grad()
def descent():
    """Each layer is one exact step of gradient descent, kept as the examples' errors."""
    run = untrained(
        "regression-linear", n_layers=2, n_heads=1, d_head=25, n_positions=0, item_width=12
    )
    x_only, unit = torch.diag(torch.tensor([1.0] * 24 + [0])), 2 * run.config.stimuli.item_length**2
    for block in run.model.blocks:
        attn = block.attn
        attn.W_Q[0], attn.W_K[0], attn.W_V[0] = 5 * x_only, x_only, torch.eye(25) - x_only
        attn.W_O[0] = -12 * STEP / unit * torch.eye(25)
    run.model.W_U[:, 0] = -torch.eye(25)[24] / run.config.model.label_scale
    return run


@pytest.fixture
@torch.no_grad()
def ranker():
    """The readout is rank(first) - rank(second), for one-hot items. The heads are faint noise."""
    config = tic.preset("iwl", item_width=8, n_heads=2, n_positions=25, init_scale=0.01)
    model, ranks = Transformer(config), torch.arange(3.0, -4, -1)
    model.W_U.zero_()
    model.W_U[25:32, 0], model.W_U[33:40, 0] = ranks, -ranks
    return tic.Run(config, model, Items(torch.eye(8).repeat(3, 1), 16, (), "one-hot", "one-hot"))


def test_each_layers_running_answer_is_that_step_of_gradient_descent(descent):
    episodes = descent.episodes(84)
    answers = circuits.running_answers(descent.model, episodes).readout.unstack()
    for layer in (0, 1):
        expected = tic.reference.gradient_descent(layer + 1, STEP)(episodes.origin.batch)[:, 0]
        assert np.allclose(answers[layer], expected, atol=1e-4)
    table = tic.reference.by_layer(descent, 168, through="readout")
    assert table.r2[0, "gd_1"] == pytest.approx(1)
    assert table.r2[1].idxmax() == "gd_2"
    assert table.step_size[1, "gd_2"] == pytest.approx(STEP, rel=0.02)
    assert viz.plot(table).data


def test_the_lens_finds_an_answer_that_the_readout_misses():
    run = untrained()
    direction = torch.eye(48)[3]
    run.model.add_hook("blocks.1.hook_resid_post", lambda r, hook: r[..., 44:45] * direction)
    episodes = run.episodes(300)
    table = circuits.running_answers(run.model, episodes)
    final, early = table.readout.xs(1, level="layer"), table.xs(0, level="layer")
    assert early.lens.corr(final) > 0.9 > 0.5 > abs(early.readout.corr(final))
    assert viz.plot(table).data


def test_online_descent_and_newton_equal_their_definitions():
    batch = untrained().episodes(1).origin.batch
    x, query = (each[0].double() / 18**0.5 for each in (batch.examples, batch.queries[:, 0]))
    y, w = batch.labels[0].double(), torch.zeros(8).double()
    for example, label in zip(x, y, strict=True):
        w += 0.5 * (label - w @ example) * example
    assert tic.reference.online_descent(0.5)(batch).item() == pytest.approx(
        (w @ query).item(), abs=1e-5
    )
    least_squares = (torch.linalg.pinv(x) @ y @ query).item()
    assert tic.reference.newton(22)(batch).item() == pytest.approx(least_squares, abs=1e-3)


def test_no_learner_diverges_on_the_episodes_that_its_fit_left_out():
    r2 = tic.reference.by_layer(tic.load("regression")).r2
    assert r2.loc[2:].min() > 0  # the first two layers have no answer yet


def test_the_true_subspace_passes_an_interchange_and_another_fails(ranker):
    episodes, readout = ranker.episodes(336), ranker.model.W_U[:, 0].detach()
    first, second = readout * (torch.arange(41) < 33), readout * (torch.arange(41) >= 33)

    def swapped(variable, subspace):
        return circuits.interchange(
            ranker.model, episodes, variable, "resid_pre", 0, subspace=subspace
        )

    table = swapped("first", first)
    assert table.loc["given", ["accuracy", "when_changed", "r"]].tolist() == pytest.approx(
        [1, 1, 1], abs=1e-3
    )
    assert table.when_changed[["random", "none"]].max() < 0.1
    assert table.r["untrained"] < 0.7
    assert swapped("first", second).when_changed["given"] < 0.4
    assert swapped("second", second).r["given"] > 0.999
    assert swapped("difference", torch.stack([first, second])).r["given"] > 0.999
    learned = swapped("first", 1)
    assert learned.accuracy["learned"] > 0.97
    assert abs(torch.tensor(learned.attrs["subspace"][0]) @ first / first.norm()) > 0.8
    assert viz.plot(learned).data


def test_a_subspace_learned_for_coin_flips_is_at_chance_on_the_episodes_that_score_it():
    run, random = untrained("icl", item_width=32), torch.Generator().manual_seed(0)
    episodes = run.episodes(84)

    def coin_flips(base, _):
        return torch.randn(len(base), generator=random)

    table = circuits.interchange(run.model, episodes, coin_flips, "resid_pre", 0, subspace=4)
    assert table.accuracy["learned"] < 0.75


def test_a_causal_model_of_ones_own(built):
    """The hand-built circuit copies an answer, so swapping its answer gives the source's."""
    episodes, answer = built.episodes(96, "adjacent"), torch.eye(82)[60]
    table = circuits.interchange(
        built.model, episodes, lambda _, source: source.targets, subspace=answer
    )
    assert table.accuracy["given"] == 1


def test_a_number_line_is_found_where_one_is_written_and_not_between_the_ends_alone(
    ranker, descent
):
    readout = ranker.model.W_U.detach()
    ranker.model.add_hook(
        "blocks.1.hook_resid_post", lambda resid, hook: resid @ readout @ readout.T
    )
    line = circuits.item_ranks(ranker.model, ranker.episodes(168))
    assert line.position.tolist() == pytest.approx(np.linspace(0.5, -0.5, 7), abs=0.01)
    assert line.attrs == pytest.approx({"explained": 1, "inner_span": 2 / 3}, abs=0.01)
    # One step of gradient descent ranks the ends, and the second their neighbours.
    episodes = descent.episodes(4200)
    first, second = (circuits.item_ranks(descent.model, episodes, "attn_out", n) for n in (0, 1))
    assert first.position[1:-1].abs().max() < 0.06
    assert second.position["B"] > 0.15 > 0.08 > abs(second.position["C"])


def test_similarity_equals_its_definitions():
    runs = {"a": untrained(), "b": untrained(seed=1, n_layers=1, item_width=6)}
    given = {name: (run.model, run.episodes(84)) for name, run in runs.items()}
    a, b = (
        circuits.site_vectors(*each, layer=0).reshape(2, 42, -1).mean(0) for each in given.values()
    )
    a, b = a - a.mean(0), b - b.mean(0)
    cka = np.linalg.norm(a.T @ b) ** 2 / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)
    table = circuits.similarity(given)
    assert table.loc["a", 0, "b", 0].tolist() == pytest.approx(
        [cka, stats.spearmanr(pdist(a), pdist(b))[0]], abs=1e-5
    )
    assert viz.plot(table).data[0].z.shape == (3, 3)


def test_classes_that_differ_by_episode_do_not_pass_for_no_causal_variable():
    run = tic.load("classification")
    episodes = run.episodes(240, "adjacent")
    table = circuits.interchange(run.model, episodes, "difference")
    assert table.when_changed["learned"] > 0.85 > 0.2 > table.when_changed["random"]
    as_function = circuits.interchange(run.model, episodes, lambda _, s: s.signed_distances)
    assert as_function.accuracy.tolist() == table.accuracy.tolist()
    direction = circuits.find_direction(run.model, episodes)
    pushed = circuits.steer(run.model, episodes, direction, strengths=[-2, 2])
    assert pushed.steered.diff().iloc[1] > 10 * pushed.random.diff().abs().iloc[1]
    spelled_out = circuits.probe(run.model, episodes, values=episodes.signed_distances)
    assert spelled_out.equals(circuits.probe(run.model, episodes))
