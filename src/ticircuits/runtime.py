"""Devices, random generators and progress bars."""

import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from ticircuits.errors import InputError

Device = str | torch.device | None
_SECONDS_OF_SILENCE = 3
_BAR: ContextVar[Progress | None] = ContextVar("bar", default=None)


def choose_device(device: Device = None) -> torch.device:
    """CUDA when there is a GPU and no other device was asked for."""
    if device in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"Unknown device '{device}'. Use cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"Device '{device}' is not available: PyTorch finds {torch.cuda.device_count()} "
            "CUDA GPUs here. Use the device 'cpu'."
        )
    return torch.device(str(device))


def generator(seed: int, purpose: str, index: int = 0, device: Device = "cpu") -> torch.Generator:
    """One independent random stream for each seed, purpose and index."""
    if seed < 0:
        raise InputError(f"A seed cannot be negative, got {seed}.")
    sequence = np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), index])
    return torch.Generator(device).manual_seed(int(sequence.generate_state(1)[0]))


@contextmanager
def global_stream(like: torch.Generator, device: torch.device) -> Iterator[None]:
    """For one block, PyTorch's global random numbers have that generator's seed."""
    is_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if is_gpu else []):
        torch.default_generator.manual_seed(like.initial_seed())
        if is_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(like.initial_seed())
        yield


@cache
def reuse_freed_memory() -> None:
    """Until it has freed one large block, glibc hands activations back to the system after every
    pass, and then faults them in again. Elsewhere this does nothing."""
    torch.empty(31 * 2**20, dtype=torch.uint8)


def progress_bar(show: bool, transient: bool = False) -> Progress:
    return Progress(
        *Progress.get_default_columns()[:2],
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        disable=not show,
        transient=transient,
        refresh_per_second=2,
    )


@contextmanager
def without_bars() -> Iterator[None]:
    """For work whose progress something else shows."""
    token = _BAR.set(progress_bar(show=False))
    try:
        yield
    finally:
        _BAR.reset(token)


@contextmanager
def counting(name: str, total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to count work done with. A bar shows if the work lasts a few seconds."""
    outer, began = _BAR.get(), time.monotonic()
    bar = outer or progress_bar(show=True, transient=True)
    task, token = bar.add_task(name, total=total), _BAR.set(bar)

    is_watched = bar.console.is_terminal or bar.console.is_jupyter

    def advance(done: int) -> None:
        bar.advance(task, done)
        if time.monotonic() > began + _SECONDS_OF_SILENCE and is_watched:
            bar.start()

    try:
        yield advance
    finally:
        _BAR.reset(token)
        bar.remove_task(task)
        if outer is None and bar.live.is_started:
            bar.stop()
