"""These run wherever there is a GPU."""

import numpy as np
import pytest
import torch
from helpers import quick, same_weights, stepper_for, untrained

import ticircuits as tic
from ticircuits import circuits
from ticircuits.model import fast_forward, hooked_forward
from ticircuits.training import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
PRESETS = ["iwl", "icl", "regression", "regression-linear", "mixture", "classification", "icl-far"]


@pytest.mark.parametrize("name", PRESETS)
def test_steps_never_wait_for_the_device_and_match_the_hooked_model(name):
    stepper = stepper_for(untrained(name, device="cuda"))
    for step in range(7):  # each length is captured on first use
        stepper(step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(7, 140):
            stepper(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    results = [
        forward(stepper.model, stepper.batches[0]) for forward in (fast_forward, hooked_forward)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", PRESETS)
def test_the_same_seed_gives_the_same_run_even_if_resumed(name, tmp_path, monkeypatch):
    whole, original = quick(name, device="cuda"), loop.Stepper.__call__
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
        patch.setattr(loop, "_TRAINING_PER_SAVE", -1)
        patch.setattr(
            loop.Stepper, "__call__", lambda self, n: original(self, n) if n < 4 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            quick(name, device="cuda", out=tmp_path)
    assert same_weights(quick(name, device="cuda", out=tmp_path), whole)


def test_analyses_agree_with_the_cpu_and_follow_a_moved_model():
    run = tic.load("icl", device="cpu")
    clean = run.episodes(96, "adjacent")
    corrupt = circuits.flip_links(clean)

    def results():
        return [
            tic.evaluate(run, 16).outputs,
            circuits.head_scores(run.model, clean),
            circuits.patch(run.model, clean, corrupt, "v"),
            circuits.patch_paths(run.model, clean, corrupt),
            circuits.attribution_patch(run.model, clean, corrupt),
            circuits.shapley_values(run.model, clean, 0, "resample", circuits.margin),
            circuits.steer(run.model, clean, circuits.find_direction(run.model, clean)),
            circuits.find_circuit(run.model, clean).performance,
        ]

    on_cpu = results()
    run.model.to("cuda", print_details=False)
    for theirs, ours in zip(on_cpu, results(), strict=True):
        assert np.allclose(theirs, ours, atol=2e-3)


@pytest.mark.parametrize("name", PRESETS)
def test_a_replayed_graph_takes_the_same_steps_as_plain_pytorch(name):
    replayed, plain = (
        stepper_for(untrained(name, device="cuda")),
        stepper_for(untrained(name, device="cuda")),
    )
    plain._use_graph = False
    for step in range(20):
        torch.testing.assert_close(replayed(step), plain(step), atol=1e-4, rtol=1e-4)
    assert replayed._replays
    for ours, theirs in zip(replayed.model.parameters(), plain.model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "hooks"),
    [
        *((name, ()) for name in ("iwl", "icl", "classification", "regression")),
        ("icl", [circuits.clamp_to_previous_token(0, 0)]),
    ],
)
def test_runs_that_share_the_gpu_equal_those_trained_alone(name, hooks, tmp_path):
    settings = {"steps": 100, "records": 1, "checkpoints": 0, "hooks": hooks, "progress": False}
    assert tic.sweep(name, seeds=5, jobs=4, out=tmp_path, **settings).failures.empty
    for seed in range(5):
        shared = tic.load(tmp_path / f"runs/{name}/seed_{seed}", hooks=hooks)
        assert same_weights(shared, tic.train(name, seed=seed, **settings))
