"""Editing a cell and running it again: nothing stale is returned, and nothing is trained twice."""

import json
import shutil
from importlib.metadata import version

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import QUICK, ROOT, contents, quick, same_weights

import ticircuits as tic
from ticircuits import circuits
from ticircuits.tasks import SAMPLERS

Z = "blocks.0.attn.hook_z"
SHORT = {"steps": 2, "records": 1, "progress": False, "device": "cpu"}
VECTORS = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 6)) + 3).rename(
    index="item{}".format
)


def dropout(rate):
    return [(Z, lambda z, hook: F.dropout(z, rate))]


def sampler(world, n_contexts, generator):
    return SAMPLERS["icl"](world, n_contexts, generator)


def sweep(out, recipes="iwl", **options):
    usual = {**QUICK, **SHORT, "checkpoints": 0, "n_items": 3, "n_layers": 1, "seeds": 1, "jobs": 1}
    return tic.sweep(recipes, out=out, **usual | options)


def written(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("model.safetensors")}


USER_CODE = [{"sampler": sampler}, {"hooks": dropout(0.1)}, {"record": lambda run: 1}]


@pytest.mark.parametrize("code", USER_CODE, ids=lambda code: min(code))
def test_what_a_users_code_made_is_reused_only_when_they_say_so(code, tmp_path):
    first, before = quick(out=tmp_path, **code), contents(tmp_path)
    with pytest.raises(tic.RunFolderError, match=f"your {min(code)} changed.*resume=True"):
        quick(out=tmp_path, **code)
    assert same_weights(quick(out=tmp_path, resume=True, **code), first)
    assert contents(tmp_path) == before


def test_our_clamp_resumes_and_a_record_cannot_be_added_later(tmp_path):
    def clamped(head, **options):
        return quick(out=tmp_path, hooks=[circuits.clamp_to_previous_token(0, head)], **options)

    assert same_weights(clamped(0), clamped(0))
    with pytest.raises(tic.RunFolderError, match="hooks behave differently"):
        clamped(1)
    with pytest.raises(tic.RunFolderError, match="without a record"):
        clamped(0, record=lambda run: 1, resume=True)


def test_a_seed_fixes_a_run_with_random_hooks_and_leaves_the_global_stream():
    first = quick(hooks=dropout(0.5))
    torch.rand(3)
    assert same_weights(quick(hooks=dropout(0.5)), first)
    assert not same_weights(quick(hooks=dropout(0.1)), first)
    assert not torch.equal(*((quick(hooks=dropout(0.5)), torch.rand(3))[1] for _ in range(2)))


def test_a_folder_without_weights_is_trained_anew_and_more_steps_are_told_of_start(tmp_path):
    with pytest.raises(tic.DivergedError):
        quick(out=tmp_path, lr=1e30)
    assert same_weights(quick(out=tmp_path).at_step(0), quick().at_step(0))
    with pytest.raises(tic.RunFolderError, match="start="):
        quick(out=tmp_path, steps=12)


def test_items_whose_names_were_corrected_are_other_items(tmp_path):
    options = {"out": tmp_path, "ranking": list(VECTORS.index[:7])}
    quick("iwl", items=VECTORS[:7].set_axis(VECTORS.index[6::-1]), **options)
    with pytest.raises(tic.RunFolderError, match="other names"):
        quick("iwl", items=VECTORS[:7], **options)


def test_fine_tuning_keeps_frozen_weights_frozen(tmp_path):
    start = quick()
    start.model.blocks[0].requires_grad_(False)
    tic.train("icl", start=start, out=tmp_path, **SHORT)
    again = tic.train("regression", start=tmp_path, train_sizes=[], **SHORT)
    assert torch.equal(again.model.W_V[0], start.model.W_V[0])
    assert not torch.equal(again.model.W_V[1], start.model.W_V[1])
    start.model.requires_grad_(False)
    with pytest.raises(tic.InputError, match="is frozen"):
        tic.train("icl", start=start, **SHORT)


def test_fine_tuning_applies_a_hook_once():
    def scaling(factor):
        return [(Z, lambda z, hook: z * factor)]

    start = quick(hooks=scaling(0.5))
    inherited = tic.train("icl", start=start, **SHORT)
    assert same_weights(tic.train("icl", start=start, hooks=scaling(0.5), **SHORT), inherited)
    with pytest.raises(tic.InputError, match="keeps its own hook"):
        tic.train("icl", start=start, hooks=scaling(0.3), **SHORT)
    assert len(tic.train("icl", start=start, hooks=[*start.hooks, *scaling(2)], **SHORT).hooks) == 2


def test_a_random_hook_is_not_replaced_unseen(tmp_path):
    start, other = quick(hooks=dropout(0.5), out=tmp_path), [(Z, lambda z, hook: z * 0)]
    with pytest.raises(tic.RunFolderError, match="other hooks"):
        tic.load(tmp_path, hooks=other)
    for hooks in (other, dropout(0.9)):
        with pytest.raises(tic.InputError, match="keeps its own hook"):
            tic.train("icl", start=start, hooks=hooks, **SHORT)


@pytest.mark.parametrize("name", ["items", "sampler", "hooks", "start"])
def test_a_stored_config_asks_for_what_else_made_its_run(name, tmp_path):
    given = {"items": VECTORS, "sampler": sampler, "hooks": dropout(0.1), "start": quick()}
    first = quick(out=tmp_path, **{name: given[name]})
    with pytest.raises(tic.InputError, match=f"had its own {name}"):
        tic.train(tmp_path / "config.json", seed=1, progress=False)
    again = tic.train(tmp_path / "config.json", progress=False, device="cpu", **{name: given[name]})
    assert same_weights(again, first)


def test_items_for_a_test_are_prepared_as_the_training_items_were(tmp_path, icl):
    quick(items=VECTORS, out=tmp_path)
    run = tic.load(tmp_path)
    some = run.world(items=VECTORS.loc[list(run.items.names[:8])]).pool
    assert torch.cdist(some, run.items.train[:8]).amin(dim=1).max() < 1e-3
    with pytest.raises(tic.InputError, match="5 features, and the run's had 6"):
        run.world(items=VECTORS.iloc[:, :5])
    shown, given = icl.world(items=VECTORS).pool, torch.tensor(VECTORS.to_numpy()).float()
    cosines = [F.normalize(each) @ F.normalize(each).T for each in (shown, given)]
    assert torch.allclose(*(each.flatten().sort().values for each in cosines), atol=1e-5)


# Sweeps


def test_a_sweep_grows_and_keeps_what_is_finished(tmp_path):
    sweep(tmp_path, grid={"lr": [1e-3]})
    before = written(tmp_path)
    sweep(tmp_path, grid={"lr": [3e-3]}, seeds=[1])
    result = sweep(
        tmp_path, "icl", grid={"lr": [1e-3]}, measure=lambda run: {"cell": run.config.seed}
    )
    own = result.by_seed.query("measure == 'own'").set_index("cell").value
    assert own.to_dict() == {"iwl,lr=0.001": 0, "iwl,lr=0.003": 1, "icl,lr=0.001": 0}
    assert before.items() < written(tmp_path).items()
    assert "Your own measures" in tic.report(result).read_text("utf-8")
    with pytest.raises(tic.RunFolderError, match="steps is 2, not 3"):
        sweep(tmp_path, grid={"lr": [1e-2]}, steps=3)
    with pytest.raises(tic.RunFolderError, match="grid has the keys"):
        sweep(tmp_path)


def test_a_sweep_of_a_users_sampler_grows_only_with_resume(tmp_path):
    sweep(tmp_path, "icl", sampler=sampler)
    with pytest.raises(tic.RunFolderError, match="resume=True"):
        sweep(tmp_path, "icl", sampler=sampler, seeds=[1])
    assert sweep(tmp_path, "icl", sampler=sampler, seeds=[1], resume=True).table.seeds.max() == 2


def test_a_seed_fixes_a_sweeps_numbers_under_a_random_hook(tmp_path):
    first, second = (sweep(tmp_path / name, hooks=dropout(0.5)).table for name in "ab")
    assert first.equals(second)


def test_a_sweep_gives_the_share_of_a_group_that_was_trained(tmp_path):
    result = sweep(tmp_path, n_items=5, block_steps=2)
    assert result.select("trained").adjacent.item() == 0.25


def test_a_failed_run_is_warned_of_and_a_grid_value_that_never_trained_can_go(tmp_path):
    for call in (
        lambda: sweep(tmp_path, grid={"lr": [1e-3, 1e30]}),
        lambda: tic.load_sweep(tmp_path),
    ):
        with pytest.warns(UserWarning, match="lr=1e.30, seed 0: Training diverged"):
            call()
    assert sweep(tmp_path, grid={"lr": [1e-3]}).failures.empty


@pytest.mark.parametrize("stamp", ["measured_by", "weights"])
def test_a_measure_of_another_version_or_run_is_made_again(stamp, tmp_path):
    right = sweep(tmp_path, seeds=2).table
    path = tmp_path / "runs/iwl/seed_1/measures.json"
    stored = json.loads(path.read_text())
    rows = [row | {"value": 7} for row in stored["rows"]]
    path.write_text(json.dumps(stored | {stamp: "other", "rows": rows}))
    with pytest.warns(UserWarning, match="Not finished"):
        assert tic.load_sweep(tmp_path).table.seeds.max() == 1
    assert sweep(tmp_path, seeds=1).table.equals(right)


def test_a_setting_is_dealt_out_after_the_grid_is_applied(tmp_path):
    options = {"grid": {"max_distance": [3]}, "n_items": 5, "queries": 13}
    result = sweep(tmp_path, ["icl", "regression"], **options)
    assert [config.sampler.queries for config in result.configs.values()] == [13, 13]


def test_an_earlier_formats_sweep_is_measured_again_when_it_grows(tmp_path):
    folder = shutil.copytree(ROOT / "tests/data/format-3-sweep", tmp_path / "sweep")
    tic.sweep(tic.load_sweep(folder).configs, seeds=[1], out=folder, jobs=1, progress=False)
    stored = [json.loads(path.read_text()) for path in folder.rglob("measures.json")]
    assert [each["measured_by"] for each in stored] == [version("ticircuits")] * 2
