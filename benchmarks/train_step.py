"""Training queries per second: ours against a plain HookedTransformer loop, interleaved.

    python benchmarks/train_step.py [PRESET ...] [--device cuda] [--profile]

Both sides sample, run forward and backward, clip and take an Adam step on the same queries.
"""

import argparse
import statistics
import time
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

import ticircuits as tic
from ticircuits.items import prepare_items
from ticircuits.model import Transformer, fast_forward, hooked_forward
from ticircuits.model.matmul import project
from ticircuits.runtime import choose_device
from ticircuits.tasks import SAMPLERS
from ticircuits.training.losses import LOSSES
from ticircuits.training.optimiser import Optimiser
from ticircuits.training.step import Batches, Stepper


class Timer:
    """Seconds a call, for rounds of calls that each last about `seconds`."""

    def __init__(self, function, device, seconds):
        self.function, self.device, self.calls, self.rounds = function, device, 0, []
        self.run(1)
        self.count = max(1, round(seconds / self.run(2)))

    def run(self, count):
        torch.get_device_module(self.device).synchronize()
        start = time.perf_counter()
        for _ in range(count):
            self.function(self.calls)
            self.calls += 1
        torch.get_device_module(self.device).synchronize()
        return (time.perf_counter() - start) / count

    def round(self):
        self.rounds.append(self.run(self.count))

    @property
    def median(self):
        return statistics.median(self.rounds)


def plain_loop(model, batches, loss):
    optimiser = torch.optim.Adam(model.parameters(), 1e-4, weight_decay=1e-7)

    def step(number):
        batch = batches[number]
        optimiser.zero_grad()
        loss(hooked_forward(model, batch), batch)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()

    return step


@mock.patch("ticircuits.model.matmul.USE_ONEDNN", False)  # the counter does not know oneDNN
def operations(model, batch):
    with FlopCounterMode(display=False) as counter:
        fast_forward(model, batch).sum().backward()
    return counter.get_total_flops()


def benchmark(name, device, rounds, profile):
    config = tic.preset(name, steps=10**7)
    model, plain = Transformer(config, device), Transformer(config, device)
    run = tic.Run(config, model, prepare_items(None, config))
    batches = [Batches(run, SAMPLERS[config.regime]) for _ in range(2)]
    size = 8192 if device.type == "cuda" else 2048
    rows = torch.randn(32, size // 32, size, device=device)
    square = torch.randn(size, size, device=device)
    functions = {
        "ours": Stepper(run, batches[0], Optimiser(model, config.training)),
        "plain": plain_loop(plain, batches[1], LOSSES[config.rules.loss]),
        "mm": lambda _: rows @ square,
        "project": lambda _: project(rows, square),
    }
    timers = {key: Timer(function, device, 0.6) for key, function in functions.items()}
    for _ in range(rounds):
        for timer in timers.values():
            timer.round()

    ours, baseline = timers["ours"], timers["plain"]
    ratios = [slow / fast for slow, fast in zip(baseline.rounds, ours.rounds, strict=True)]
    peak = 2 * size**3 / min(timers["mm"].median, timers["project"].median)
    queries = batches[0][0].targets.numel()
    print(f"{name}: width {config.d_model}, {queries} queries a step, on {device}")
    for label, timer in (("baseline", baseline), ("ours", ours)):
        print(f"  {label:<9}{timer.median * 1e3:9.2f} ms {queries / timer.median:12,.0f} queries/s")
    print(f"  speed-up {statistics.median(ratios):9.1f}x ({min(ratios):.1f} to {max(ratios):.1f})")
    share = operations(plain, batches[0][0]) / ours.median / peak
    print(f"  {share:.0%} of the best float32 matrix-multiply rate, {peak / 1e9:,.0f} GFLOP/s")
    if profile:
        with torch.profiler.profile() as profiler:
            ours.run(10)
        events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
        for event in events[:16]:
            print(
                f"  {event.self_cpu_time_total / 1e4:8.2f} ms {event.count / 10:5.0f}x {event.key}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=["icl", "icl-wide"])
    parser.add_argument("--device")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    for preset in arguments.presets:
        benchmark(preset, choose_device(arguments.device), arguments.rounds, arguments.profile)
