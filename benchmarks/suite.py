"""Every public function and command, at two sizes.

    OMP_NUM_THREADS=1 python benchmarks/suite.py [WORD ...]

With words, only the cases whose names hold one of them. Each size runs in a new process, so the
memory is its own: the most that it added to the imports and its inputs. The last column is how many
times as long TransformerLens's own way takes, at the first size. Some cases download from the hub.
"""

import multiprocessing
import sys
import warnings

from cases import CASES
from timing import timed


def measured(name, side, scale):
    warnings.simplefilter("ignore")
    return timed(getattr(CASES[name], side)(scale), at_least=0.2)._replace(result=None)


def main(words):
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(["ticircuits.reproduction", "ticircuits.viz"])
    print("| Work | Seconds | MB | Grown | Times as long | MB | TransformerLens |")
    print("|---|---|---|---|---|---|---|")
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        for name, case in CASES.items():
            if words and not any(word in name for word in words):
                continue
            small, large = (pool.apply(measured, (name, "ours", n)) for n in (1, case.factor))
            cells = [
                name,
                f"{small.seconds:.2g}",
                f"{small.added:.0f}",
                f"{case.factor}× {case.grows}",
            ]
            cells += [f"{large.seconds / small.seconds:.1f}", f"{large.added:.0f}", ""]
            if case.theirs:
                theirs = pool.apply(measured, (name, "theirs", 1))
                cells[-1] = f"{theirs.seconds / small.seconds:.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
