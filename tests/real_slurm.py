"""Sweeps on a real Slurm of one node, which this module starts and stops: `make test-slurm`.

It needs Debian's slurmctld, slurmd, slurm-client and munge. Most of its minutes are spent asleep.
"""

import getpass
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from helpers import TINY, same_weights

import ticircuits as tic

STEPS = 40
SETTINGS = {**TINY, "n_items": 4, "steps": STEPS, "records": STEPS, "progress": False}


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def slurm_conf(home):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        **{f"{daemon}Port": free_port() for daemon in ("Slurmctld", "Slurmd")},
        **{f"{daemon}PidFile": home / f"{daemon}.pid" for daemon in ("Slurmctld", "Slurmd")},
        **dict.fromkeys(("SlurmUser", "SlurmdUser"), getpass.getuser()),
        **dict.fromkeys(("StateSaveLocation", "SlurmdSpoolDir"), home),
        "AuthInfo": f"socket={home}/socket,cred_expire=10",  # a requeued job waits this long
        "KillWait": 2,
        "ProctrackType": "proctrack/linuxproc",  # which needs no cgroups
        "SlurmdParameters": "config_overrides",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=8000",
        "PartitionName": "only Nodes=ALL Default=YES",
    }
    return "".join(f"{key}={value}\n" for key, value in settings.items())


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        home.chmod(0o755)
        (home / "slurm.conf").write_text(slurm_conf(home))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(home / "slurm.conf"))  # never the machine's own cluster
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        patch.setenv("OMP_NUM_THREADS", "2")  # which a job must not take

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)

        subprocess.run(["mungekey", f"--keyfile={home}/key-file"], check=True)
        names = ("socket", "key-file", "pid-file", "seed-file")
        start("munged", "--foreground", *(f"--{name}={home}/{name}" for name in names))
        wait_until((home / "socket").exists, 10)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_until(lambda: output("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield
        output("scancel", "--me")
        wait_until(is_queue_empty)


def is_queue_empty():
    return not output("squeue", "--noheader")


def logged(folder):
    """For each call of the record: how often its job had been queued again, and its threads."""
    lines = (folder / "log").read_text().splitlines() if (folder / "log").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


def slow_sweep(folder, minutes, seeds=1):
    """A step takes three seconds, until the job has been queued again."""

    def record(run):
        restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        with (folder / "log").open("a") as log:
            print(restarts, torch.get_num_threads(), file=log)
        time.sleep(0 if restarts else 3)
        return 0

    slurm = tic.Slurm(minutes=minutes)
    return tic.sweep("iwl", seeds=seeds, out=folder / "out", slurm=slurm, record=record, **SETTINGS)


def once_it_has_saved(folder, action):
    def watch():
        wait_until(lambda: any(folder.rglob("resume.safetensors")))
        action()

    threading.Thread(target=watch, daemon=True).start()


def assert_whole(folder):
    run = tic.load(folder / "out/runs/iwl/seed_0", device="cpu")
    assert same_weights(run, tic.train("iwl", device="cpu", **SETTINGS))


def test_a_run_that_times_out_goes_on_from_its_save_on_one_thread(tmp_path):
    assert slow_sweep(tmp_path, minutes=2).failures.empty
    restarts, threads = zip(*logged(tmp_path), strict=True)
    assert set(threads) == {1}
    assert 0 < restarts.count(1) < STEPS
    assert_whole(tmp_path)


def test_a_cancelled_run_is_listed_and_resumes(tmp_path):
    once_it_has_saved(tmp_path, lambda: output("scancel", "--me"))
    [error] = slow_sweep(tmp_path, minutes=10).failures.error
    assert "cancelled or killed" in error
    again = tic.sweep("iwl", seeds=1, out=tmp_path / "out", jobs=1, resume=True, **SETTINGS)
    assert again.failures.empty
    assert_whole(tmp_path)


def test_ctrl_c_leaves_nothing_running_or_queued(tmp_path):
    once_it_has_saved(tmp_path, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        slow_sweep(tmp_path, minutes=10, seeds=2)
    wait_until(is_queue_empty, 20)
    assert "KeyboardInterrupt" in next(tmp_path.rglob("*_0_0_log.err")).read_text()
    assert not any(tmp_path.rglob("model.safetensors"))
