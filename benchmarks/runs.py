"""Seconds for whole runs: each shipped preset, one seed against many, and `reproduce`.

    python benchmarks/runs.py [PRESET ...] [--device cuda] [--seeds 10]

Calls are timed in a process that has already trained once. Commands include their start-up.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ticircuits as tic
from ticircuits.config import SHIPPED
from ticircuits.runtime import choose_device


def seconds(function, *arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        function(*arguments, out=Path(folder) / "out", **options)
        return f"{time.perf_counter() - start:.1f}"


def command(*words, **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    subprocess.run(
        [sys.executable, "-m", "ticircuits", *words, *flags], check=True, capture_output=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["icl", "regression"], help="To sweep.")
    parser.add_argument("--device")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    device, many = choose_device(arguments.device), arguments.seeds
    quiet = {"device": device, "progress": False}
    seconds(tic.sweep, "icl", seeds=1, steps=10, records=1, **quiet)
    for name in SHIPPED:
        print(f"train {name}: {seconds(tic.train, name, **quiet)} s", flush=True)
    print(f"| Preset | sweep, 1 seed | {many} seeds | The command, 1 seed | {many} seeds |")
    for name in arguments.presets:
        times = [
            *(seconds(tic.sweep, name, seeds=n, **quiet) for n in (1, many)),
            *(seconds(command, "sweep", name, seeds=n, device=device) for n in (1, many)),
        ]
        print(f"| {name} | {' | '.join(times)} |", flush=True)
    call, whole = seconds(tic.reproduce, **quiet), seconds(command, "reproduce", device=device)
    print(f"reproduce: {call} s as a call, {whole} s as a command")
