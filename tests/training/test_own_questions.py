"""A user's own measure, over time and over seeds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import QUICK, batches_for, quick, same_weights, untrained

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.tasks import SAMPLERS
from ticircuits.training.step import Batches


def size(run):
    return run.model.W_U.norm()


def test_what_is_recorded_equals_the_same_measure_at_checkpoints(tmp_path):
    run = quick(record=lambda at: {"size": size(at)}, out=tmp_path)
    later = run.over_checkpoints(size)
    assert run.history["size"].tolist() == later.value.tolist()
    assert later.value.nunique() == 3
    assert tic.load(tmp_path).history.equals(run.history)
    assert list(viz.plot(run.history, "size").data[0].y) == later.value.tolist()
    with pytest.raises(tic.InputError, match="already has 'loss'"):
        quick(record=lambda at: {"loss": 1})


def test_history_by_pair_and_chosen_checkpoints():
    run = quick("iwl", checkpoints="1,6")
    assert list(run.checkpoints) == [1, 6]
    pairs, evaluation = run.pair_history.loc[6], tic.evaluate(run, 24)
    assert np.allclose(pairs, evaluation.by_pair(ordered=False)[pairs.columns], atol=1e-4)
    inner = evaluation.by_group().loc["inner"].filter(like="accuracy").astype(float)
    assert np.allclose(run.history.loc[6, ["inner", "inner_low", "inner_high"]], inner, atol=1e-4)
    with pytest.raises(tic.InputError, match="past the last"):
        quick(checkpoints=[7])


def test_a_sweeps_own_measure_is_taken_anew_without_training(tmp_path):
    options = {**QUICK, "n_items": 3, "seeds": 2, "jobs": 1, "progress": False, "out": tmp_path}
    first = tic.sweep("icl", measure=size, **options).select("own")
    runs = [tic.load(path) for path in tmp_path.glob("runs/icl/seed_*")]
    assert first.value.item() == pytest.approx(np.mean([size(run).item() for run in runs]))
    both = tic.sweep("icl", measure=lambda run: {"tiny": 3e-22}, **options).select("own")
    assert both.to_dict("list") == {"tiny": [3e-22]}
    tic.sweep("icl", measure=size, **options)
    # Seed 0 fails, and its number from the first measure must not be pooled with the new one's.
    with pytest.raises(tic.InputError, match=r"failed on icl/0\. ZeroDivisionError"):
        tic.sweep("icl", measure=lambda run: 1 / run.config.seed, **options)
    half = tic.load_sweep(tmp_path)
    assert half.by_seed.query("name == 'value'")[["seed", "value"]].values.tolist() == [[1, 1]]


def test_a_run_is_saved_as_it_is(tmp_path):
    run = quick()
    whole = tic.load(run.save(tmp_path / "plain").folder, device="cpu")
    assert same_weights(whole, run) and same_weights(whole.at_step(3), run.at_step(3))
    assert np.allclose(whole.history, run.history, equal_nan=True)
    assert same_weights(quick(out=tmp_path / "plain"), run)

    run.model.W_U.data *= 2
    with pytest.raises(tic.RunFolderError, match="edited"):
        run.save(tmp_path / "plain")
    edited = tic.load(run.save(tmp_path / "edited").folder)
    assert same_weights(edited, run) and edited.is_edited and not whole.is_edited
    with pytest.raises(tic.RunFolderError, match="edited"):
        quick(out=tmp_path / "edited")
    with circuits.ablate(run.model, [(0, 0)]), pytest.raises(tic.InputError, match="ablation"):
        run.save(tmp_path / "ablated")


def test_blocked_training_asks_one_relation_at_a_time():
    batches = batches_for(untrained("iwl", block_steps=30))
    asked = [set(batches[step].asked.flatten().tolist()) for step in (0, 29, 30, 70, 179, 180)]
    assert asked == [{0, 1}, {0, 1}, {1, 2}, {2, 3}, {5, 6}, {0, 1}]


def test_a_sampler_knows_the_step_of_each_context():
    def stamped(world, n_contexts, generator):
        batch = SAMPLERS["regression"](world, n_contexts, generator)
        batch.targets[:] = world.steps(n_contexts)[:, None]
        return batch

    batches = Batches(untrained("regression"), stamped)
    assert all((batches[step].targets == step).all() for step in (150, *range(200)))


def test_what_is_saved_opens(tmp_path):
    hooks = [circuits.clamp_to_previous_token(1, 0)]
    run = tic.load(quick(out=tmp_path / "plain").folder, device="cpu", hooks=hooks)
    run.history["condition"], run.history["tiny"] = "control", 3e-22
    run.save(tmp_path / "copy")
    assert tic.load(tmp_path / "copy", hooks=hooks).history.equals(run.history)
    with pytest.raises(tic.RunFolderError, match="with a hook"):
        tic.load(tmp_path / "copy")
    run.history["later"] = 1
    with pytest.raises(tic.RunFolderError, match="another history"):
        run.save(tmp_path / "copy")
    with pytest.raises(tic.InputError, match="lost its index"):
        replace(run, history=run.history.reset_index(drop=True)).save(tmp_path / "other")


def test_a_run_with_a_random_hook_or_record_opens_with_the_same_call(tmp_path):
    hooks = [("blocks.0.attn.hook_z", lambda z, hook: torch.nn.functional.dropout(z, 0.1))]
    options = {"hooks": hooks, "record": lambda run: torch.rand(()), "out": tmp_path}
    assert same_weights(quick(**options), quick(**options, resume=True))


def test_a_hook_that_follows_a_schedule_is_known_as_it_ended(tmp_path):
    scales = []
    hooks = [("blocks.0.attn.hook_z", lambda z, hook: z / (1 + len(scales)))]
    run = quick(hooks=hooks, record=lambda run: scales.append(1) or 0, out=tmp_path)
    assert same_weights(tic.load(tmp_path, hooks=hooks, device="cpu"), run)
    scales.clear()
    with pytest.raises(tic.RunFolderError, match="other hooks"):
        tic.load(tmp_path, hooks=hooks)


def test_large_targets_are_not_taken_for_divergence():
    def large(world, n_contexts, generator):
        batch = SAMPLERS["regression"](world, n_contexts, generator)
        return replace(batch, targets=1000 * batch.targets)

    assert quick("regression", sampler=large).history.loss.iloc[-1] > 1e5
