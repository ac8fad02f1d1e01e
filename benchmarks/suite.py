"""Every analysis, command and reader, at its usual size and at ten times that.

    OMP_NUM_THREADS=1 python benchmarks/suite.py [WORD ...]

With words, only the cases whose names hold one of them. The last column is how many times as
long TransformerLens's own way takes, at the usual size. Two cases download a model from the hub.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import plain
from PIL import Image
from timing import timed

import ticircuits as tic
from ticircuits import circuits

FOLDER, NUMBERS = tempfile.TemporaryDirectory(), count()
QUIET = {"progress": False, "seed": 11}
COLUMNS = {"subject": "id", "first": "a", "second": "b", "choice": "pick"}
ICL = tic.load("icl")


def new_path(suffix=""):
    return Path(FOLDER.name, f"{next(NUMBERS)}{suffix}")


def pair(n, run=ICL):
    clean = run.episodes(n, "adjacent", seed=11)
    return run.model, clean, circuits.flip_links(clean)


def fresh(preset="icl", **changes):
    return tic.train(preset, steps=1, records=1, **QUIET, **changes)


def on_episodes(name, n_arguments, usual=240, pairs="adjacent", theirs=None, **options):
    def case(function, scale):
        arguments = pair(usual * scale)[:n_arguments]
        if pairs == "all":
            arguments = ICL.model, ICL.episodes(usual * scale, seed=11)
        return partial(function, *arguments, **options)

    label = ", ".join([name, *(value for value in options.values() if isinstance(value, str))])
    theirs = theirs or getattr(plain, name, None)
    return (
        label,
        "episodes",
        partial(case, getattr(circuits, name)),
        theirs and partial(case, theirs),
    )


def scale_head(z, hook):
    z[:, :, 0] *= 2


def evaluate_with(context, scale):
    def work():
        with context():
            tic.evaluate(ICL, 1024 * scale)

    return work


def training(scale, hooks=(), records=1):
    return partial(tic.train, "icl", steps=100 * scale, records=records, hooks=hooks, **QUIET)


def trials_file(n, suffix=".csv"):
    random, path = np.random.default_rng(11), new_path(suffix)
    first = random.integers(7, size=n)
    second = (first + random.integers(1, 7, size=n)) % 7
    right = random.random(n) < 0.6 + 0.05 * abs(first - second)
    choice = np.where(right, np.minimum(first, second), np.maximum(first, second))
    columns = {"id": np.arange(n) // 170, "a": first, "b": second, "pick": choice}
    table = pd.DataFrame(columns).assign(seconds=random.random(n).round(3))
    (table.to_csv if suffix == ".csv" else table.to_excel)(path, index=False)
    return path


def reading(path):
    return partial(tic.read_trials, path, **COLUMNS)


def images(n):
    random, folder = np.random.default_rng(11), new_path()
    folder.mkdir()
    for number in range(n):
        Image.fromarray(random.integers(256, size=(105, 105), dtype="u1")).save(
            folder / f"{number}.png"
        )

    def work():
        os.environ["TICIRCUITS_CACHE"] = str(new_path())  # so that no features are known
        tic.load_stimuli(folder, progress=False)

    return work


def vectors_file(n):
    np.save(path := new_path(".npy"), np.random.default_rng(11).normal(size=(n, 128)))
    return partial(tic.load_stimuli, path, progress=False)


def command(*words):
    return lambda: subprocess.run(
        [sys.executable, "-m", "ticircuits", *(str(w() if callable(w) else w) for w in words)],
        check=True,
        capture_output=True,
    )


def report_of(run):
    return lambda: tic.report(run, new_path(".html"))


def by_size(name, n_arguments, **sizes):
    """`sizes` has one setting, at its usual value."""
    [(key, usual)] = sizes.items()
    return (
        name,
        key.removeprefix("n_"),
        lambda s: partial(
            getattr(circuits, name), *pair(96, fresh(d_head=16, **{key: usual * s}))[:n_arguments]
        ),
        None,
    )


ABLATED = partial(circuits.ablate, ICL.model, [(0, 1), (1, 2)])
HOOKS = [("blocks.0.attn.hook_z", scale_head)]
CLAMP = [circuits.clamp_to_previous_token(0, 0)]
# The name, what grows tenfold, and functions from the scale to our call and to TransformerLens's.
CASES = [
    (
        "evaluate",
        "contexts",
        lambda s: partial(tic.evaluate, ICL, 1024 * s),
        lambda s: partial(plain.evaluate, ICL, 1024 * s),
    ),
    ("evaluate in ablate", "contexts", partial(evaluate_with, ABLATED), None),
    (
        "evaluate with a user's hook",
        "contexts",
        partial(evaluate_with, partial(ICL.model.hooks, HOOKS)),
        None,
    ),
    ("train 100 steps", "steps", training, None),
    ("train with a clamp", "steps", partial(training, hooks=CLAMP), None),
    ("train with a user's hook", "steps", partial(training, hooks=HOOKS), None),
    ("train with 50 records", "steps", partial(training, records=50), None),
    *(
        on_episodes(name, 2)
        for name in ("measure", "head_scores", "attention_by_role", "ablate_each")
    ),
    *(on_episodes(name, 2) for name in ("ablate_each_index", "essential_set", "shapley_values")),
    *(on_episodes(name, 2) for name in ("direct_attribution", "score_edges", "find_circuit")),
    on_episodes("activations", 2, site="z", layer=0),
    on_episodes("written_by", 2, node=(1, 0)),
    on_episodes("keep_each", 2, beside=[(0, 1)]),
    on_episodes("steer", 2, direction=np.ones(128)),
    on_episodes("edge_agreement", 2, usual=48),
    on_episodes("patch", 3, site="z", by=None),
    on_episodes("patch", 3, site="k", by=None),
    on_episodes("patch", 3, usual=48, site="z", by="position"),
    on_episodes("patch_paths", 3, usual=96),
    *(on_episodes(name, 3) for name in ("patch_together", "attribution_patch")),
    *(
        on_episodes(name, 2, 840, "all")
        for name in ("pca", "probe", "find_direction", "item_ranks", "running_answers")
    ),
    on_episodes("interchange", 2, 420, "all"),
    (
        "similarity",
        "episodes",
        lambda s: partial(circuits.similarity, {"icl": (ICL.model, ICL.episodes(840 * s))}),
        None,
    ),
    (
        "reference.by_layer",
        "episodes",
        lambda s: partial(tic.reference.by_layer, ICL, 420 * s),
        None,
    ),
    (
        "reference.compare",
        "contexts",
        lambda s: partial(tic.reference.compare, ICL, contexts=1024 * s),
        None,
    ),
    by_size("head_scores", 2, n_heads=4),
    by_size("head_scores", 2, n_layers=2),
    by_size("ablate_each", 2, n_heads=4),
    by_size("patch", 3, n_layers=2),
    (
        "composition_scores",
        "",
        lambda s: partial(circuits.composition_scores, ICL.model),
        lambda s: partial(plain.composition_scores, ICL.model),
    ),
    ("qk_blocks", "", lambda s: partial(circuits.qk_blocks, ICL.model), None),
    ("ov_blocks", "", lambda s: partial(circuits.ov_blocks, ICL.model), None),
    ("read_trials, CSV", "trials", lambda s: reading(trials_file(100_000 * s)), None),
    ("read_trials, Excel", "trials", lambda s: reading(trials_file(5000 * s, ".xlsx")), None),
    (
        "compare",
        "subjects",
        lambda s: partial(tic.compare, reading(trials_file(19 * 170 * s))()),
        None,
    ),
    ("load_stimuli, vectors", "items", lambda s: vectors_file(5000 * s), None),
    ("load_stimuli, images", "items", lambda s: images(40 * s), None),
    ("load", "", lambda s: partial(tic.load, "regression"), None),
    ("report of icl", "", lambda s: report_of(ICL), None),
    ("report, 26 items", "", lambda s: report_of(fresh(n_items=26, n_positions=101)), None),
    ("report, 6 layers of 16 heads", "", lambda s: report_of(fresh(n_layers=6, n_heads=16)), None),
    (
        "patch_paths, 96 heads",
        "",
        lambda s: partial(circuits.patch_paths, *pair(48, fresh(n_layers=6, n_heads=16))),
        None,
    ),
    ("command --help", "", lambda s: command("--help"), None),
    ("command train iwl", "", lambda s: command("train", "iwl", "--out", new_path), None),
    (
        "command report icl",
        "",
        lambda s: command("report", "shipped:icl", "--out", partial(new_path, ".html")),
        None,
    ),
    (
        "command sweep iwl",
        "",
        lambda s: command("sweep", "iwl", "--seeds", 2, "--out", new_path),
        None,
    ),
    (
        "command compare",
        "",
        lambda s: command(
            "compare",
            trials_file(19 * 170),
            *(f"--{option}={column}" for option, column in COLUMNS.items()),
            *("--out", new_path),
        ),
        None,
    ),
    (
        "command language-model",
        "",
        lambda s: command("language-model", "openai-community/gpt2", "--out", new_path),
        None,
    ),
    ("command reproduce", "", lambda s: command("reproduce", "--out", new_path), None),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Work | Seconds | Tenfold | Times as long | Added MB | TransformerLens |")
    print("|---|---|---|---|---|---|")
    for name, grows, ours, theirs in CASES:
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        seconds, memory, _ = timed(ours(1))
        longer = slower = ""
        if grows:
            large, memory, _ = timed(ours(10))
            longer = f"{large / seconds:.1f}"
        if theirs:
            slower = f"{timed(theirs(1))[0] / seconds:.1f}"
        print(
            f"| {name} | {seconds:.3f} | {grows} | {longer} | {memory:.0f} | {slower} |", flush=True
        )
