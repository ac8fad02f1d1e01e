"""The folders in tests/data were stored by the first release of each format."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT

import ticircuits as tic
from ticircuits import files

DATA = ROOT / "tests/data"
HOOKS = [("blocks.0.attn.hook_z", lambda z, hook: z / 2)]
ITEMS = {1: None, 3: None, 2: np.random.default_rng(0).normal(size=(30, 2))}
QUIET = {"device": "cpu", "progress": False}


@pytest.mark.parametrize(
    ("version", "hooks", "n_train"), [(1, [], 819), (2, HOOKS, 24), (3, HOOKS, 24)]
)
def test_a_run_opens_whole_and_answers_alike(tmp_path, version, hooks, n_train):
    folder = DATA / f"format-{version}"
    stored = files.read_tensors(folder / "answers.safetensors")
    history = files.read_json(folder / "history.json")
    opened = tic.load(folder, device="cpu", hooks=hooks)
    for run in (opened, tic.load(opened.save(tmp_path).folder, device="cpu", hooks=hooks)):
        assert run.at_step(6).model(stored["tokens"]).allclose(stored["outputs"], atol=1e-5)
        assert run.model(stored["tokens"]).allclose(stored["outputs"], atol=1e-5)
        assert (list(run.checkpoints), run.items.n_train) == ([0, 3, 6], n_train)
        assert run.history.equals(pd.DataFrame(history["curves"]).set_index("step"))
        assert len(run.head_history) == len(history["heads"])
        assert len(run.pair_history) == len(history.get("pairs", []))
        assert not run.is_edited and len(tic.evaluate(run, 2).by_group())


@pytest.mark.parametrize("version", [2, 3])
def test_a_run_still_knows_its_hooks(version):
    with pytest.raises(tic.RunFolderError, match="other hooks"):
        tic.load(DATA / f"format-{version}", hooks=[(HOOKS[0][0], lambda z, hook: z * 0)])


@pytest.mark.parametrize(("version", "name"), [(1, "regression"), (2, "iwl")])
def test_an_unfinished_run_resumes_from_its_own_settings(tmp_path, version, name):
    folder = shutil.copytree(DATA / f"format-{version}-unfinished", tmp_path / "run")
    with pytest.raises(tic.RunFolderError, match=r"give its config\.json as the recipe"):
        tic.train(name, out=folder)
    resumed = tic.train(folder / "config.json", items=ITEMS[version], out=folder, **QUIET)
    # The same run, which that release trained without a break.
    whole = tic.load(DATA / f"format-{version}-sweep/runs/{name}/seed_0", device="cpu")
    torch.testing.assert_close(resumed.model.weights(), whole.model.weights(), atol=1e-4, rtol=0)
    assert list(tic.load(folder).history.index) == [0, 3, 6]
    if name == "iwl":
        assert resumed.experience.first_asked == (((0, 1), 0), ((1, 2), 2), ((2, 3), 4))
    else:
        assert tic.report(folder).exists()


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_sweep_opens_reports_and_takes_another_seed(tmp_path, version):
    folder = shutil.copytree(DATA / f"format-{version}-sweep", tmp_path / "sweep")
    stored, sweep = pd.read_csv(folder / "results.csv"), tic.load_sweep(folder)
    values = sweep.table.value.tolist()
    assert values[: len(stored)] == pytest.approx(stored.value.tolist(), rel=1e-5, abs=1e-4)
    assert "final_loss" in sweep.table.name.tolist()
    assert tic.report(folder).exists()
    more = tic.sweep(sweep.configs, seeds=2, items=ITEMS[version], out=folder, jobs=1, **QUIET)
    assert set(more.by_seed.seed) == {0, 1}
    assert pd.read_csv(folder / "results.earlier-1.csv").equals(stored)
