"""Our speed beside TransformerLens's own way and an earlier release's, on the same work.

    python benchmarks/targets.py [WORD ...]

With words, only the rows whose names hold one of them. Each side runs in a process of its own, on
all the cores. GPT-2 comes from the hub. The earlier release comes from git, and needs one more
package: `pip install clevercsv`.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from timing import timed

ROOT, EARLIER = Path(__file__).parents[1], "51fd115"


def gpt2(count, differ_from=11):
    from indirect_objects import prompts

    import ticircuits as tic

    model = tic.language_model("openai-community/gpt2", device="cpu").model
    return model, *prompts(model, count, differ_from)


# Each of these prepares one side's work, and returns it as a function that gives its numbers.


def head_map(differ_from, side, same_products=True):
    import plain

    from ticircuits import circuits
    from ticircuits.model import matmul

    matmul.USE_ONEDNN &= not same_products

    def ours():
        table = circuits.patch(*arguments, by=None)
        return table.effect + table.attrs["corrupt"]

    arguments = gpt2(16, differ_from)
    return ours if side == "ours" else partial(plain.patch, *arguments)


def score_edges(side):
    from ticircuits import circuits

    arguments = gpt2(16)
    return lambda: circuits.score_edges(*arguments).effect


def find_circuit(side):
    from ticircuits import circuits

    model, clean, corrupt = gpt2(96)
    options = {"corrupt": corrupt, "metric": circuits.margin, "size": 325}
    return lambda: circuits.find_circuit(model, clean, **options).r2


def circuit_by_role(side):
    import ticircuits as tic
    from ticircuits import circuits

    run = tic.load("icl", device="cpu")
    searched, fresh = (run.episodes(600, "adjacent", seed=seed).by_part() for seed in (0, 1))

    def find():
        circuit = circuits.find_circuit(run.model, searched, fresh, by="role", method="resample")
        return len(circuit), circuit.r2

    return find


def report(side):
    import ticircuits as tic

    run = tic.train("iwl", n_items=24, n_positions=101, records=1, steps=100, device="cpu")
    folder = tempfile.TemporaryDirectory()

    def write():
        tic.report(run, Path(tempfile.mkdtemp(dir=folder.name), "report.html"))

    return write


def recovery(side):
    from cases import subjects

    import ticircuits as tic

    comparison = tic.compare(subjects(8))
    return lambda: comparison.recovery().confusion


def ordered_trials(side):
    import pandas as pd
    from cases import COLUMNS, trials_file

    import ticircuits as tic

    path = trials_file(200_000)
    table = pd.read_csv(path)
    table["time"] = pd.date_range("2024-03-20", periods=len(table), freq="3s")
    table.to_csv(path, index=False)

    def read():
        tic.read_trials(path, **COLUMNS, order="time" if side == "ours" else ())

    return read


def command(*words):
    def run():
        with tempfile.TemporaryDirectory() as folder:
            arguments = [sys.executable, "-m", "ticircuits", *words, "--out", f"{folder}/out"]
            subprocess.run(arguments, check=True, capture_output=True)

    return lambda side: run


def on_icl(name, side):
    import plain

    import ticircuits as tic
    from ticircuits import circuits

    run = tic.load("icl", device="cpu")
    model, some, every = run.model, run.episodes(240, "adjacent"), run.episodes(840)
    if side != "ours":
        arguments = {"keep_each": (some, [(0, 1)]), "pca": (every,)}.get(name, (some,))
        return partial(getattr(plain, name), model, *arguments)
    return {
        "keep_each": lambda: circuits.keep_each(model, some, [(0, 1)], metric="margin").margin,
        "pca": lambda: circuits.pca(model, every).PC1.abs(),
        "head_scores": lambda: circuits.head_scores(model, some)[["previous_token", "induction"]],
        "measure": lambda: circuits.measure(model, some, "margin"),
    }[name]


def read_trials(side):
    import pandas as pd
    from trials import jspsych_file

    import ticircuits as tic

    folder, random = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    paths = [Path(folder.name, f"subject{number}.csv") for number in range(400)]
    for path in paths:
        jspsych_file(random).to_csv(path, index=False, na_rep="null")

    def read():
        if side == "ours":
            tic.read_trials(folder.name, first="left", second="right", choice="picked", rt="rt")
        for path in paths if side != "ours" else ():
            pd.read_csv(path)

    return read


LENS = "TransformerLens"
ROWS = {
    "GPT-2's 144 heads, prompts that differ from the 11th token": (partial(head_map, 11), LENS),
    "GPT-2's 144 heads, from the 3rd": (partial(head_map, 3), LENS),
    "GPT-2's 144 heads, from the 11th, with oneDNN where it is faster": (
        partial(head_map, 11, same_products=False),
        LENS,
    ),
    "score_edges on GPT-2": (score_edges, EARLIER),
    "find_circuit on GPT-2, 96 prompts": (find_circuit, EARLIER),
    "find_circuit on icl, by role": (circuit_by_role, EARLIER),
    "A report on 24 items": (report, EARLIER),
    "recovery on 8 subjects": (recovery, EARLIER),
    "read_trials, ordered by 200,000 time stamps": (ordered_trials, "no order"),
    "The command language-model": (command("language-model", "openai-community/gpt2"), EARLIER),
    "The command reproduce": (command("reproduce"), EARLIER),
    **{
        f"{name} on icl": (partial(on_icl, name), LENS)
        for name in ("keep_each", "pca", "head_scores", "measure")
    },
    "read_trials on 400 files": (read_trials, "pandas"),
}


def one_side(name, side, source):
    arguments = [sys.executable, __file__, "--one", name, side]
    environment = {**os.environ, "PYTHONPATH": str(source)}
    done = subprocess.run(arguments, env=environment, check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def main(words, folder):
    archive = subprocess.check_output(["git", "archive", EARLIER, "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    print(
        "| Work | Seconds | Peak GB | Against | Its seconds | Times as fast | Largest difference |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, (_, other) in ROWS.items():
        if words and not any(word in name for word in words):
            continue
        seconds, memory, ours = one_side(name, "ours", ROOT / "src")
        slower, _, theirs = one_side(name, other, (folder if other == EARLIER else ROOT) / "src")
        difference = f"{np.abs(np.subtract(ours, theirs)).max():.0e}" if ours else ""
        cells = f"{seconds:.3g}", f"{memory / 1024:.1f}", other, f"{slower:.3g}"
        row = " | ".join([name, *cells, f"{slower / seconds:.1f}", difference])
        print(f"| {row} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        warnings.simplefilter("ignore")
        took = timed(ROWS[sys.argv[2]][0](sys.argv[3]), at_least=2)
        numbers = [] if took.result is None else np.ravel(np.asarray(took.result, float)).tolist()
        print(json.dumps([took.seconds, took.peak, numbers]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(sys.argv[1:], Path(scratch))
