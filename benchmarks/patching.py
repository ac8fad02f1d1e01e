"""A head x position patching map: `circuits.patch` against a plain loop of `run_with_hooks`.

python benchmarks/patching.py
"""

import resource
import sys
import time
from functools import partial
from itertools import product

import numpy as np
import torch

import ticircuits as tic
from ticircuits import circuits


def copy_in(z, hook, cache, position, head):
    z[:, position, head] = cache[hook.name][:, position, head]


@torch.no_grad()
def plain_loop(model, clean, corrupt):
    cache, before = model.run_with_cache(clean.tokens)[1], model(corrupt.tokens)
    cells = product(
        range(model.cfg.n_layers), range(model.cfg.n_heads), range(clean.tokens.shape[1])
    )
    effects = []
    for layer, head, position in cells:
        hook = partial(copy_in, cache=cache, position=position, head=head)
        after = model.run_with_hooks(
            corrupt.tokens, fwd_hooks=[(f"blocks.{layer}.attn.hook_z", hook)]
        )
        effects.append(((after - before)[:, -1, 0] * clean.targets).mean().item())
    return np.array(effects)


def ours(model, clean, corrupt):
    return circuits.patch(model, clean, corrupt, by="position").effect.to_numpy()


def timed(function, run, count):
    clean = run.episodes(count, "adjacent")
    corrupt, seconds = circuits.flip_links(clean), []
    for _ in range(3):
        start = time.perf_counter()
        effects = function(run.model, clean, corrupt)
        seconds.append(time.perf_counter() - start)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    median, peak = np.median(seconds), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    print(f"{function.__name__:<11}{count:6} episodes {median:7.2f} s, peak {peak:,.0f} MB")
    return median, effects


if __name__ == "__main__":
    icl = tic.load("icl")
    (small, effects), (large, _) = timed(ours, icl, 256), timed(ours, icl, 2560)
    plain, expected = timed(plain_loop, icl, 256)
    print(
        f"Speed-up {plain / small:.1f}x; largest difference {np.abs(effects - expected).max():.1e}"
    )
    print(f"Ten times the episodes take {large / small:.1f} times as long")
