import os
import signal
import subprocess
import time

import pytest
import torch
from helpers import QUICK, command, flags, quick, same_weights, write_pictures
from typer.testing import CliRunner

import ticircuits as tic
from ticircuits import cli


def invoke(*arguments):
    return CliRunner().invoke(cli.app, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "regresion"], "Did you mean 'regression'"),
        (["train", "icl", "--set", "stpes=3"], "Did you mean 'steps'"),
        (["train", "icl", "--set", "out=x"], "Unknown setting"),
        (["train", "icl", "--set", "steps"], "KEY=VALUE"),
        (["train", "icl", "--steps", "0"], "steps=0"),
        (["train", "icl", "--items", "absent.zip"], "absent.zip does not exist"),
        (["train", "icl", "--device", f"cuda:{torch.cuda.device_count()}"], "not available"),
        (["train", "icl", "--device", "tpu"], "Unknown device"),
        (["train", "absent.toml"], "Cannot read absent.toml"),
        (["reproduce", "--seed", "-1"], "seed=-1"),
        (["reproduce", "--items", "."], "holds no images"),
        (["reproduce", "--set", "in_weights_share=0.1"], "would do nothing"),
        (["report", "absent"], "does not exist"),
        (["sweep", "icl", "--grid", "n_items=5,40", "--out", "s"], "n_items=40"),
        (["sweep", "icl", "--gpus", "1", "--out", "s"], "need --slurm"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = invoke(*arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert result.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_train_from_a_toml_file_with_pictures(tmp_path, encoded):
    write_pictures(tmp_path / "pictures")
    (tmp_path / "e.toml").write_text('preset = "iwl"\nitems = ["pictures"]\nn_items = 4\n')
    assert (
        invoke("train", tmp_path / "e.toml", "--out", tmp_path / "run", *flags(QUICK)).exit_code
        == 0
    )
    assert len(tic.load(tmp_path / "run").item_names) == 4


def test_a_shell_glob_after_items(monkeypatch):
    seen = []
    monkeypatch.setattr(cli, "app", lambda arguments, **_: seen.extend(arguments))
    monkeypatch.setattr("sys.argv", ["ticircuits", "train", "--items", "a.zip", "b.ZIP", "icl"])
    cli.main()
    assert seen == ["train", "--items", "a.zip", "--items", "b.ZIP", "icl"]


def test_a_sweep_survives_ctrl_c_and_a_kill(tmp_path):
    # Progress is saved every two seconds, so on any machine the run must outlast two saves.
    quick()  # pays for the imports
    began = time.process_time()
    quick(steps=1000, n_items=3)
    settings = {**QUICK, "steps": round(10_000 / (time.process_time() - began)), "n_items": 3}
    options = ("--seeds", 2, "--jobs", 2, "--device", "cpu", "--out", tmp_path)
    arguments = command("sweep", "icl", *options, *flags(settings))
    resume, last_saved = tmp_path / "runs/icl/seed_0/resume.safetensors", 0
    for send, number, code in ((os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)):
        process = subprocess.Popen(
            arguments, stderr=subprocess.PIPE, text=True, start_new_session=True
        )
        while not (resume.exists() and resume.stat().st_mtime_ns > last_saved):
            assert process.poll() is None
            time.sleep(0.05)
        send(process.pid, number)
        errors = process.communicate(timeout=60)[1]  # returns only once the workers are gone too
        assert process.returncode == code
        assert "Traceback" not in errors
        last_saved = resume.stat().st_mtime_ns
    subprocess.run([*arguments, "--jobs", "1"], check=True, capture_output=True)
    assert same_weights(tic.load(resume.parent), quick(**settings))
