import errno
import json
import os
import shutil
from itertools import count

import numpy as np
import pytest
from helpers import contents, quick, same_weights, write_pictures

import ticircuits as tic
from ticircuits import files
from ticircuits.training import loop


@pytest.fixture
def saved(tmp_path):
    quick(out=tmp_path / "run")
    return tmp_path / "run"


def test_a_moved_folder_needs_nothing_else(tmp_path, encoded):
    run = quick("iwl", items=write_pictures(tmp_path / "pictures"), out=tmp_path / "here")
    shutil.rmtree(tmp_path / "pictures")
    moved = tic.load((tmp_path / "here").rename(tmp_path / "there"), device="cpu")
    assert np.array_equal(tic.evaluate(moved, 4).outputs, tic.evaluate(run, 4).outputs)
    assert moved.item_names == run.item_names
    assert moved.history.equals(run.history)
    assert same_weights(moved.at_step(6), run)
    assert str(tmp_path).encode() not in b"".join(contents(moved.folder).values())


@pytest.mark.parametrize("name", ["icl", "regression", "classification"])
@pytest.mark.parametrize("stop_at", [0, 2, 3, 5])
def test_an_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch, name, stop_at):
    whole, original, taken = quick(name), loop.Stepper.__call__, []

    def step(self, number):
        taken.append(number)
        if taken.count(stop_at) == 1 and number == stop_at:
            raise KeyboardInterrupt
        return original(self, number)

    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr(loop, "_TRAINING_PER_SAVE", -1)
    monkeypatch.setattr(loop.Stepper, "__call__", step)
    with pytest.raises(KeyboardInterrupt):
        quick(name, out=tmp_path)
    with pytest.raises(tic.RunFolderError, match="same command again"):
        tic.load(tmp_path)
    resumed = quick(name, out=tmp_path)
    assert len(taken) == 7
    assert same_weights(resumed, whole)
    assert resumed.history.equals(whole.history)
    assert list(resumed.checkpoints) == [0, 3, 6]


def test_a_different_run_is_never_overwritten(saved, tmp_path):
    np.save(tmp_path / "v.npy", np.random.default_rng(0).normal(size=(30, 4)))
    before = contents(saved)
    for changes, message in (
        ({"seed": 1}, "seed is 0, not 1"),
        ({"items": tmp_path / "v.npy"}, "items"),
    ):
        with pytest.raises(tic.RunFolderError, match=message):
            quick(out=saved, **changes)
    quick(out=saved)
    assert contents(saved) == before
    with pytest.raises(tic.RunFolderError, match="holds other files"):
        quick(out=tmp_path)
    with pytest.raises(tic.RunFolderError, match="is a file"):
        quick(out=tmp_path / "v.npy")


def test_one_writer_at_a_time(tmp_path):
    with files.locked(tmp_path), pytest.raises(tic.RunFolderError, match="in use"):
        quick(out=tmp_path)


@pytest.mark.parametrize(
    "name", ["config.json", "history.json", "items.safetensors", "model.safetensors"]
)
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: data[:-3] + b"\xff\xfe\xfd",
        lambda _: b"{}",
        lambda _: b"[]",
        None,
    ],
)
def test_damage_is_named(saved, name, damage):
    path = saved / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(tic.RunFolderError, match=name):
        tic.load(saved)


def test_a_newer_format_is_refused(saved):
    stored = json.loads((saved / "config.json").read_text())
    (saved / "config.json").write_text(json.dumps({**stored, "format_version": 99}), "utf-8-sig")
    with pytest.raises(tic.RunFolderError, match="version 99, newer"):
        tic.load(saved)


@pytest.mark.parametrize(
    "name",
    [
        *("config.json", "history.json", "items.safetensors", "model.safetensors"),
        "checkpoints/step_00000003.safetensors",
    ],
)
def test_a_file_of_another_run_is_noticed(saved, tmp_path, name):
    shutil.copy(quick(seed=1, out=tmp_path / "other").folder / name, saved / name)
    with pytest.raises(tic.RunFolderError, match="does not belong"):
        tic.load(saved).at_step(3)


def test_a_shipped_name_never_hides_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quick(out="icl", seed=5)
    with pytest.raises(tic.InputError, match="both a shipped model and a run folder"):
        tic.load("icl")
    assert [tic.load(name).config.seed for name in ("./icl", "shipped:icl")] == [5, 0]


def test_nothing_is_written_into_the_package():
    with pytest.raises(tic.RunFolderError, match="inside the installed package"):
        quick(out=files.PACKAGE / "pretrained/new")
    assert not (files.PACKAGE / "pretrained/new").exists()


def test_a_damaged_resume_file_names_the_way_out(saved):
    whole = tic.load(saved, device="cpu")
    (saved / "model.safetensors").unlink()
    (saved / "resume.safetensors").write_bytes(b"broken")
    with pytest.raises(tic.RunFolderError, match=r"Delete resume\.safetensors"):
        quick(out=saved)
    (saved / "resume.safetensors").unlink()
    assert same_weights(quick(out=saved), whole)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_names_the_file_and_loses_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pathlib.Path.write_bytes", failing(errno.ENOSPC))
        with pytest.raises(tic.RunFolderError, match=r"config\.json.*Free some space"):
            quick(out=tmp_path)
    assert same_weights(quick(out=tmp_path), quick())


def test_a_file_system_without_locks_still_has_one_writer(tmp_path, monkeypatch):
    monkeypatch.setattr("filelock.FileLock.acquire", failing(errno.ENOLCK))
    with files.locked(tmp_path), pytest.raises(tic.RunFolderError, match=r"delete .*\.in-use"):
        quick(out=tmp_path)
    assert quick(out=tmp_path).folder == tmp_path


def test_a_replace_that_windows_refuses_for_a_moment(tmp_path, monkeypatch):
    attempts = [os.replace, failing(errno.EACCES), failing(errno.EACCES)]
    monkeypatch.setattr("pathlib.Path.replace", lambda *paths: attempts.pop()(*paths))
    files.write_atomically(tmp_path / "file", "text")
    assert contents(tmp_path) == {tmp_path / "file": b"text"}


def test_a_run_keeps_its_folder_when_the_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = quick(out="run")
    monkeypatch.chdir(tmp_path / "run")
    assert run.folder.resolve() == (tmp_path / "run").resolve()


@pytest.mark.parametrize("hooks", [[], [("blocks.0.attn.hook_z", lambda z, hook: z / 2)]])
def test_a_patched_module_is_not_dropped_by_a_save_or_a_checkpoint(hooks, tmp_path):
    run = quick(hooks=hooks)
    run.model.blocks[1].attn.attn_scale = 0.001
    for dropping in (lambda: run.save(tmp_path), lambda: run.at_step(0)):
        with pytest.raises(tic.InputError, match="its weights do not hold"):
            dropping()


def test_a_hook_that_follows_a_schedule_is_not_taken_for_a_patch():
    calls = count()
    run = quick(hooks=[("blocks.0.attn.hook_z", lambda z, hook: z * (1 + next(calls) % 7))])
    assert run.at_step(0).hooks == run.hooks
