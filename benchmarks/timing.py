"""Seconds and peak memory of a call."""

import threading
import time
from contextlib import suppress

import psutil


def timed(function, at_least=0.5):
    """The best time of calls that together last `at_least` seconds, the most memory in MB that
    they and their processes added, and the result."""
    process, done = psutil.Process(), threading.Event()

    def size():
        total = process.memory_info().rss
        for child in process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += child.memory_info().rss
        return total

    sizes = [size()]

    def watch():
        while not done.wait(0.05):
            sizes.append(size())

    threading.Thread(target=watch, daemon=True).start()
    seconds = []
    while sum(seconds) < at_least:
        start = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start)
    done.set()
    return min(seconds), (max(sizes) - sizes[0]) / 2**20, result
