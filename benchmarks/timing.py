"""Seconds and peak memory of a call."""

import threading
import time
from contextlib import suppress
from typing import NamedTuple

import psutil


class Took(NamedTuple):
    seconds: float
    peak: float  # in MB
    added: float  # to what the process had before
    result: object


def timed(function, at_least=0.5):
    """The best of calls that together last `at_least` seconds. Memory counts child processes."""
    process, done = psutil.Process(), threading.Event()

    def size():
        total = process.memory_info().rss
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += child.memory_info().rss
        return total

    sizes = [size()]

    def watch():
        while not done.wait(0.02):
            sizes.append(size())

    threading.Thread(target=watch, daemon=True).start()
    seconds = []
    while sum(seconds) < at_least:
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    done.set()
    peak = max(*sizes, size()) / 2**20
    return Took(min(seconds), peak, peak - sizes[0] / 2**20, result)
