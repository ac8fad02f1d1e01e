import os
import shutil

import pandas as pd
import pytest
from helpers import QUICK, contents, in_browser
from scipy import stats

import ticircuits as tic
from ticircuits import files
from ticircuits.tasks import SAMPLERS

SMALL = {**QUICK, "n_items": 4, "progress": False, "device": "cpu", "jobs": 1}


def test_a_sweep_from_start_to_report(tmp_path):
    def sweep(seeds=2, **changes):
        return tic.sweep(
            "icl", seeds=seeds, grid={"lr": [0.01, 1e30]}, out=tmp_path, **SMALL | changes
        )

    result = sweep(jobs=2)
    assert result.failures.error.str.contains("diverged").tolist() == [True, True]
    runs = [tic.load(path, device="cpu") for path in sorted(tmp_path.glob("runs/*0.01/seed_*"))]
    values = [tic.evaluate(run).by_group().margin["adjacent"] for run in runs]
    stored = pd.read_csv(tmp_path / "results.csv")
    row = stored.query(
        "model == 'transformer' and measure == 'margin' and name == 'adjacent'"
    ).iloc[0]
    assert (row.lr, row.seeds) == (0.01, 2)
    assert (row.low, row.high) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval(), abs=1e-4
    )
    assert {"gd_2", "ridge", "kernel"} <= set(stored.model)

    finished = {path: path.stat().st_mtime_ns for path in runs[0].folder.rglob("*.*")}
    shutil.rmtree(runs[1].folder)
    assert sweep().table.value.tolist() == pytest.approx(result.table.value.tolist(), abs=2e-3)
    assert set(sweep(seeds=3).by_seed.seed) == {0, 1, 2}
    assert finished == {path: path.stat().st_mtime_ns for path in finished}

    before = contents(tmp_path)
    for changes in ({"seeds": 1}, {"seeds": 3, "steps": 7}):
        with pytest.raises(tic.RunFolderError, match="different sweep"):
            sweep(**changes)
    with files.locked(tmp_path), pytest.raises(tic.RunFolderError, match="in use"):
        sweep(seeds=3)
    assert contents(tmp_path) == before

    page = in_browser(tic.report(tmp_path))
    assert page.count('class="plotly-graph-div js-plotly-plot"') == 3
    assert "3 runs finished and 3 did not" in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"n_layer": [1]}}, "Did you mean 'n_layers'"),
        ({"grid": {"n_layers": [1, 0]}}, "In icl,n_layers=0"),
        ({"grid": {"lr": ["0.1", "1e-1"]}}, "twice"),
        ({"grid": {"lr": 0.1}}, "list of values"),
        ({"seeds": 0}, "1 to 10,000 runs"),
        ({"items": "missing.zip"}, "does not exist"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(tmp_path, options, message):
    with pytest.raises(tic.InputError, match=message):
        tic.sweep("icl", out=tmp_path / "sweep", **SMALL | options)
    assert not (tmp_path / "sweep").exists()


def test_a_users_sampler_and_fine_tuning_in_a_sweep(tmp_path):
    def mine(world, n_contexts, generator):
        return SAMPLERS["regression"](world, n_contexts, generator)

    first = tic.sweep("icl", seeds=1, sampler=mine, out=tmp_path / "a", **SMALL)
    assert (first.sampler_name, len(first.failures)) == ("mine", 0)
    start = tmp_path / "a/runs/icl/seed_0"
    assert tic.sweep("icl", seeds=1, start=start, out=tmp_path / "b", **SMALL).failures.empty


def test_through_submitit(tmp_path):
    pytest.importorskip("submitit")
    result = tic.sweep("iwl", seeds=1, slurm=tic.Slurm(cluster="local"), out=tmp_path, **SMALL)
    assert result.failures.empty
    assert list((tmp_path / "slurm").glob("*log.out"))


def test_the_options_reach_sbatch_and_its_refusal_reaches_the_user(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(
            f'#!/bin/sh\ncp "$1" "{tmp_path}/script"\necho no such partition >&2\nexit 1\n'
        )
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with pytest.raises(tic.TicircuitsError, match="no such partition"):
        tic.sweep("iwl", seeds=2, slurm=tic.Slurm("gpu", 90, 1), out=tmp_path / "sweep", **SMALL)
    script = (tmp_path / "script").read_text()
    assert all(
        f"#SBATCH --{o}" in script
        for o in ("partition=gpu", "time=90", "gpus-per-node=1", "array=0-1")
    )
