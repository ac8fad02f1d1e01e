import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import quick, same_weights, stepper_for, untrained
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ticircuits as tic
from ticircuits import circuits
from ticircuits.model import fast_forward, hooked_forward
from ticircuits.training.optimiser import learning_rate, orthogonalise


def test_steps_equal_a_plain_pytorch_loop():
    changes = {"steps": 8, "warmup_steps": 2, "clip": 0.5, "weight_decay": 0.01}
    ours, plain = untrained(**changes), untrained(**changes)
    stepper = stepper_for(ours)
    adam = torch.optim.Adam(plain.model.parameters(), weight_decay=0.01)
    for step in range(8):
        stepper(step)
        batch, adam.param_groups[0]["lr"] = (
            stepper.batches[step],
            learning_rate(ours.config.training, step),
        )
        adam.zero_grad()
        F.mse_loss(hooked_forward(plain.model, batch)[..., 0], batch.targets).backward()
        torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.5)
        adam.step()
    torch.testing.assert_close(ours.model.weights(), plain.model.weights(), atol=2e-5, rtol=0)


@pytest.mark.parametrize("shape", [(2, 8, 20), (2, 20, 8)])
def test_orthogonalise_keeps_directions_and_evens_their_sizes(shape):
    matrices = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrices, full_matrices=False)
    inner = u.mT @ orthogonalise(matrices) @ vh.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    assert torch.allclose(inner, torch.diag_embed(sizes), atol=1e-4)
    assert 0.6 < sizes.min() < sizes.max() < 1.3


@pytest.mark.parametrize("name", ["iwl", "regression"])
def test_nothing_escapes_the_seed_or_touches_the_global_generators(name):
    runs = []
    for global_seed in (1, 2):
        for seeder in (torch.manual_seed, np.random.seed, random.seed):
            seeder(global_seed)
        state = torch.get_rng_state()
        runs.append(quick(name))
        assert torch.equal(torch.get_rng_state(), state)
    assert same_weights(*runs)
    assert runs[0].history.equals(runs[1].history)
    assert not same_weights(runs[0], quick(name, seed=1))


def test_every_step_has_a_batch_of_its_own():
    batches = stepper_for(untrained()).batches
    assert len({batches[step].vectors.sum().item() for step in range(200)}) == 200


class OnlyMeta(TorchDispatchMode):
    """Meta tensors hold no values, so waiting for one fails too."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert not [t for t in tensors if t.is_cpu and t.ndim], operation
        if "_fused_adam_" in str(operation):  # it has no meta kernel, and returns nothing
            return None
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(
            (name, {})
            for name in ("iwl", "icl", "regression", "mixture", "nonlinear", "regression-linear")
        ),
        ("classification", {"queries": 3}),
        ("icl", {"far_share": 0.2}),
        ("mixture", {"both_orders": False}),
        (
            "icl",
            {"max_distance": 2, "hold_out_query": True, "both_orders": False, "label_noise": 0.1},
        ),
    ],
)
def test_no_cpu_tensor_or_host_read_in_a_step(name, changes, monkeypatch):
    run = untrained(name, device="meta", **changes)
    monkeypatch.setattr("ticircuits.training.step.generator", lambda *_: torch.Generator())
    monkeypatch.setattr("ticircuits.training.step.choose_forward", lambda *_: fast_forward)
    stepper = stepper_for(run)
    fast_forward(run.model, stepper.batches[0])  # makes the table of class vectors
    with OnlyMeta():
        assert stepper(1001).device.type == "meta"


@pytest.mark.parametrize("lr", [1e3, 1e30])
def test_divergence_is_an_error_and_leaves_no_model(tmp_path, lr):
    with pytest.raises(tic.DivergedError, match="diverged by step"):
        quick(lr=lr, out=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_analyses_over_checkpoints():
    run = quick()
    episodes, final = run.episodes(12, "adjacent"), run.model.weights()
    table = run.over_checkpoints(lambda at: circuits.head_scores(at.model, episodes))
    assert list(table.index.unique("step")) == [0, 3, 6]
    assert table.loc[6].equals(circuits.head_scores(run.model, episodes))
    assert same_weights(run.at_step(0), untrained(init="uniform"))
    torch.testing.assert_close(run.model.weights(), final)


def test_training_with_a_clamped_head(tmp_path):
    hooks = [circuits.clamp_to_previous_token(0, 1)]
    run = quick(hooks=hooks, out=tmp_path, weight_decay=0)
    assert (run.head_history.previous_token[:, 0, 1] == 1).all()
    moved = (run.model.W_Q[0] != run.at_step(0).model.W_Q[0]).flatten(1).any(dim=1)
    assert moved.tolist() == [True, False]
    with pytest.raises(tic.RunFolderError, match="trained with a hook"):
        tic.load(tmp_path)
    reloaded = tic.load(tmp_path, hooks=hooks, device="cpu")
    assert np.array_equal(tic.evaluate(reloaded, 4).outputs, tic.evaluate(run, 4).outputs)
    with pytest.raises(tic.RunFolderError, match="behave differently"):
        quick(hooks=[circuits.clamp_to_previous_token(0, 0)], out=tmp_path, weight_decay=0)


def test_fine_tuning_starts_from_the_saved_run(tmp_path):
    first = quick("regression", out=tmp_path / "first")
    second = tic.train("icl", start=tmp_path / "first", steps=2, seed=3, progress=False)
    assert same_weights(second.at_step(0), first)
    assert torch.equal(second.items.vectors, first.items.vectors)
    assert (second.config.regime, second.config.model) == ("icl", first.config.model)
    with pytest.raises(tic.InputError, match="n_layers cannot change"):
        tic.train("icl", start=first, n_layers=2)


def always_one(world, n_contexts, generator):
    x = world.normal(generator, n_contexts, 14, 8)
    ones = torch.ones(n_contexts, 14, device=world.device)
    return tic.Batch(x[:, :12], ones[:, :12], x[:, 12:], ones[:, 12:])


def test_a_users_sampler_trains_and_saves(tmp_path):
    run = quick(sampler=always_one, steps=60, lr=0.01, out=tmp_path)
    assert run.history.train_accuracy.iloc[-1] == 1
    assert tic.load(tmp_path).name == "always_one"
    with pytest.raises(tic.InputError, match=r"examples should be \(\d+, 12, 6\)"):
        quick(sampler=always_one, item_width=3)
    with pytest.raises(tic.InputError, match="not tuple"):
        quick(sampler=lambda *_: (1, 2))


def test_cross_entropy_steps_equal_a_plain_pytorch_loop():
    ours, plain = (untrained("classification", clip=None, decay_share=0) for _ in range(2))
    stepper, adam = (
        stepper_for(ours),
        torch.optim.Adam(plain.model.parameters(), 5e-3, weight_decay=1e-7),
    )
    for step in range(4):
        (loss, accuracy), batch = stepper(step), stepper.batches[step]
        logits = hooked_forward(plain.model, batch)
        expected = -logits.log_softmax(dim=2).gather(2, batch.targets[..., None]).mean()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-4)
        assert accuracy == (logits.argmax(dim=2) == batch.targets).float().mean()
        adam.zero_grad()
        expected.backward()
        adam.step()


def test_a_muon_step_goes_down_the_gradients_orthogonal_factor():
    run = untrained(optimizer="muon", clip=None, weight_decay=0, lr=0.01)
    stepper, weight = stepper_for(run), run.model.blocks[1].attn.W_O
    batch, before = stepper.batches[0], weight.detach().clone()
    loss = F.mse_loss(hooked_forward(run.model, batch)[..., 0], batch.targets)
    gradient = torch.autograd.grad(loss, weight)[0].flatten(0, 1)
    stepper(0)
    u, _, vh = torch.linalg.svd(gradient, full_matrices=False)
    along_the_largest = u[:, 0] @ (weight - before).flatten(0, 1) @ vh[0]
    assert -1.3 * 0.01 < along_the_largest < -0.6 * 0.01


def test_a_run_keeps_its_training_hooks_on_every_route(tmp_path):
    hooks = [circuits.clamp_to_previous_token(0, 1)]
    run = quick(hooks=hooks, out=tmp_path / "first")
    tuning = {"steps": 2, "records": 1, "progress": False}
    routes = [
        run.at_step(3),
        tic.train("icl", start=run, **tuning),
        tic.train("icl", start=run, hooks=hooks, **tuning),
        tic.train("icl", start=tmp_path / "first", hooks=hooks, **tuning),
    ]
    for each in routes:
        scores = circuits.previous_token_scores(each.model, each.episodes(4, "adjacent"))
        assert (scores.previous_token[0, 1], len(each.hooks)) == (1, 1)
    with pytest.raises(tic.RunFolderError, match="other hooks"):
        tic.load(tmp_path / "first", hooks=[circuits.clamp_to_previous_token(0, 0)])
    with pytest.raises(tic.RunFolderError, match="trained with a hook"):
        tic.train("icl", start=tmp_path / "first", **tuning)


def test_an_ablation_is_never_lost_in_a_checkpoint_or_a_fine_tuned_run():
    run = quick()
    expected = tic.evaluate(run, 2).outputs
    with circuits.ablate(run.model, [(0, 0)]):
        with pytest.raises(tic.InputError, match="such as an ablation"):
            run.over_checkpoints(lambda at: 0)
        with pytest.raises(tic.InputError, match="such as an ablation"):
            tic.train("icl", start=run, steps=1)
    assert np.array_equal(tic.evaluate(run.at_step(6), 2).outputs, expected)


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        (tic.preset("icl", n_layers=3), {}, "n_layers cannot change"),
        ("icl", {"init_scale": 2}, "init_scale would do nothing"),
        ("classification", {}, "cannot be fine-tuned on classification"),
        ("icl", {"items": []}, "empty list"),
    ],
)
def test_fine_tuning_drops_nothing_that_was_asked_for(recipe, changes, message):
    with pytest.raises(tic.InputError, match=message):
        tic.train(recipe, start="icl", **changes)


def test_fine_tuning_never_holds_out_what_was_trained_on():
    vectors = np.random.default_rng(0).normal(size=(150, 6))
    first = quick("iwl", items=vectors[:100], seed=3)
    tuning = {"steps": 1, "records": 1, "progress": False}
    same = tic.train("iwl", start=first, items=vectors[:100], **tuning)
    assert (same.items.names, same.item_names) == (first.items.names, first.item_names)
    between = tic.train("icl", start=first, items="gaussian", **tuning)
    more = tic.train("icl", start=between, items=vectors, **tuning)
    assert len(more.items.held_out) == 30
    assert not set(more.items.names[120:]) & set(first.items.names[:80])
