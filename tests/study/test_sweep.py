import json
import os
import pickle
import shutil

import pandas as pd
import pytest
from helpers import QUICK, contents, in_browser
from scipy import stats

import ticircuits as tic
from ticircuits import files
from ticircuits.model.shortcuts import passes_are_plain
from ticircuits.spreadsheets import to_csv
from ticircuits.tasks import SAMPLERS
from ticircuits.training.jobs import Job, portable
from ticircuits.training.slurm import _Resumable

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
    assert set(sweep(seeds=1).by_seed.seed) == {0, 1}
    assert set(sweep(seeds=3).by_seed.seed) == {0, 1, 2}
    assert finished == {path: path.stat().st_mtime_ns for path in finished}

    before = contents(tmp_path)
    with pytest.raises(tic.RunFolderError, match=r"different sweep .*steps is 6, not 7"):
        sweep(seeds=3, steps=7)
    with files.locked(tmp_path), pytest.raises(tic.RunFolderError, match="in use"):
        sweep(seeds=3)
    assert contents(tmp_path) == before

    page = in_browser(tic.report(tmp_path))
    assert page.count('class="plot js-plotly-plot"') == 3  # one lr is left, so none is across lr
    assert "3 of 6 runs finished" in page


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
    assert first.failures.empty
    assert first.claims().empty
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
    slurm = tic.Slurm("gpu", 90, 1, account="lab", qos="long", array_size=2)
    with pytest.raises(tic.TicircuitsError, match="no such partition"):
        tic.sweep("iwl", seeds=5, slurm=slurm, out=tmp_path / "sweep", **SMALL)
    script = (tmp_path / "script").read_text()
    assert all(
        f"#SBATCH --{o}" in script
        for o in (
            "partition=gpu",
            "time=90",
            "gpus-per-node=1",
            "array=0-1",
            "account=lab",
            "qos=long",
        )
    )


def test_a_run_that_times_out_is_queued_again_as_it_was():
    pytest.importorskip("submitit")
    assert _Resumable(lambda failures: "done", 1).checkpoint().function() == "done"


def test_plain_passes_go_with_a_job_to_another_process(tmp_path):
    config = tic.preset("iwl", **QUICK)
    with tic.plain_passes():
        sent = pickle.dumps(Job("iwl", config, tmp_path, {}, are_plain))
    assert pickle.loads(sent)() is True
    assert Job("iwl", config, tmp_path, {}, are_plain)() is False


def are_plain(run):
    return passes_are_plain()


class BadDraw(Exception):
    def __init__(self, seed, why):
        super().__init__(f"seed {seed}: {why}")


def test_one_runs_exception_stops_no_other(tmp_path):
    def unlucky(world, n_contexts, generator):
        if world.config.seed == 1:
            raise BadDraw(1, "no luck")
        return SAMPLERS["icl"](world, n_contexts, generator)

    result = tic.sweep("icl", seeds=2, sampler=unlucky, out=tmp_path, **SMALL)
    assert result.failures.error.tolist() == ["BadDraw: seed 1: no luck"]
    assert set(result.by_seed.seed) == {0}
    assert "no luck" in str(pickle.loads(pickle.dumps(portable(BadDraw(1, "no luck")))))


def test_a_verdict_rests_on_the_seeds_that_learned_and_counts_the_others(tmp_path):
    def verdict():
        claims = tic.load_sweep(tmp_path).claims().set_index("claim")
        return claims.loc["Recalls shown pairs", ["measured", "verdict"]].tolist()

    tic.sweep("icl", seeds=2, out=tmp_path, **SMALL | {"n_items": 7})
    assert verdict()[1] == "did not learn"
    path = tmp_path / "runs/icl/seed_0/measures.json"
    learned = {"final_loss": 0.01, "adjacent": 0.99}
    stored = json.loads(path.read_text())
    rows = [row | {"value": learned.get(row["name"], row["value"])} for row in stored["rows"]]
    path.write_text(json.dumps(stored | {"rows": rows}))
    assert verdict() == ["0.990", "unclear (1 of 2 seeds did not learn)"]


def test_text_that_starts_like_a_formula_stays_text():
    table = pd.DataFrame({"=name": ["=1+1", " @x", "plain"], "value": [-1.5, 0, 2]})
    assert to_csv(table) == "'=name,value\n'=1+1,-1.5\n' @x,0\nplain,2\n"
