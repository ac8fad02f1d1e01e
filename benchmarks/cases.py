"""The work that the suite times: every public function and command, at any scale."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import plain
import torch
from PIL import Image

import ticircuits as tic
from ticircuits import circuits, viz

QUIET = {"progress": False, "seed": 23}
COLUMNS = {"subject": "id", "first": "a", "second": "b", "choice": "pick"}
NUMBERS = count()


class Case(NamedTuple):
    grows: str
    factor: int  # by which it grows
    ours: Callable  # from the scale to a function with no arguments
    theirs: Callable | None  # the same in TransformerLens's own way


CASES = {}


def add(name, grows, ours, theirs=None, factor=10):
    CASES[name] = Case(grows, factor, ours, theirs)


@cache
def scratch():
    return tempfile.TemporaryDirectory()


def new_path(suffix=""):
    return Path(scratch().name, f"{next(NUMBERS)}{suffix}")


@cache
def icl():
    return tic.load("icl")


def untrained(**changes):
    return tic.train("icl", steps=1, records=1, d_head=16, **QUIET, **changes)


def contrast(n, run=None, pairs="adjacent"):
    run = run or icl()
    clean = run.episodes(n, pairs, seed=23)
    return (
        run.model,
        clean,
        circuits.reverse_query(clean) if pairs == "all" else circuits.flip_links(clean),
    )


# Analyses


def on_episodes(name, n_arguments=2, usual=200, pairs="adjacent", **options):
    def case(function, scale):
        return partial(function, *contrast(usual * scale, pairs=pairs)[:n_arguments], **options)

    label = ", ".join([name, *(value for value in options.values() if isinstance(value, str))])
    theirs = partial(case, getattr(plain, name)) if hasattr(plain, name) else None
    add(label, "episodes", partial(case, getattr(circuits, name)), theirs)


def on_models(name, n_arguments, setting, usual, factor=4, **options):
    def case(scale):
        arguments = contrast(72, untrained(**{setting: usual * scale}))[:n_arguments]
        return partial(getattr(circuits, name), *arguments, **options)

    add(f"{name}, by {setting[2:]}", setting[2:], case, factor=factor)


def every_edge(n_heads):
    first, second = ([(layer, head) for head in range(n_heads)] for layer in (0, 1))
    return [
        ("embed", first + second, list("qkv")),
        (first, second, "k", "label"),
        (second, "output", "readout"),
    ]


for name in """
    measure per_episode forward head_scores previous_token_scores induction_scores mirror_scores
    attention attention_by_role ablate_each ablate_each_index essential_set shapley_values
    contributions direct_attribution score_edges site_vectors
""".split():  # noqa: SIM905
    on_episodes(name)
for name in ("pca", "probe", "find_direction", "item_ranks", "running_answers", "interchange"):
    on_episodes(name, usual=672, pairs="all")
for name in ("patch_together", "attribution_patch", "attribution_agreement"):
    on_episodes(name, 3)
on_episodes("activations", site="z", layer=0)
on_episodes("written_by", node=(1, 0))
on_episodes("keep_each", beside=[(0, 1)])
on_episodes("steer", direction=np.ones(128))
on_episodes("edge_agreement", usual=36)
on_episodes("patch", 3, site="z", by=None)
on_episodes("patch", 3, site="k", by=None)
on_episodes("patch", 3, usual=36, site="z", by="position")
on_episodes("patch_paths", 3, usual=72)
on_episodes("run_circuit", circuit=every_edge(8))
on_episodes("find_circuit", method="resample", by="role")
on_models("ablate_each", 2, "n_heads", 4)
on_models("patch", 3, "n_layers", 2)
on_models("score_edges", 3, "n_layers", 2)
for name in ("composition_scores", "qk_blocks", "ov_blocks", "residual_blocks"):
    on_models(name, 1, "n_heads", 8)
for name in ("qk_circuit", "ov_circuit"):
    on_models(name, 1, "n_positions", 64, head=(1, 0))


def on_value(name, grows, make, module=circuits, **options):
    """`make` gives the function's arguments at a scale."""
    add(name, grows, lambda scale: partial(getattr(module, name), *make(scale), **options))


def own_episodes(n):
    model, episodes, _ = contrast(n, pairs="all")
    return model, episodes.replace()


def circuit(scale):
    return circuits.make_circuit(untrained(n_heads=3 * scale).model, every_edge(3 * scale))


def scored(scale):
    model, episodes, _ = contrast(200 * scale)
    return circuits.forward(model, episodes)[0], episodes


for name in (
    "flip_links",
    "flip_matching_label",
    "flip_mirrored_label",
    "reverse_query",
    "replace_item",
):
    on_value(name, "episodes", lambda scale: contrast(200 * scale)[1:2])
for name in ("margin", "accuracy", "output"):
    on_value(name, "episodes", scored)


def with_classes(n):
    return contrast(n, tic.load("classification"))[:2]


def probabilities(scale):
    model, episodes = with_classes(200 * scale)
    return circuits.forward(model, episodes)[0], episodes


def through_the_door(scale):
    def encode(examples, labels, queries):
        marks = torch.nn.functional.pad(3 * labels[..., None], (0, 63))
        return torch.cat([torch.stack([examples, marks], 2).flatten(1, 2), queries[:, None]], 1)

    return lambda: tic.evaluate(
        tic.learner(icl().model, encode, items=icl().items.held_out), 50 * scale
    )


add("learner, evaluated", "contexts", through_the_door)
on_value("kl_from", "episodes", lambda scale: with_classes(200 * scale))
on_value("probability_difference", "episodes", probabilities)
on_value("break_link", "episodes", lambda scale: contrast(200 * scale)[1:2], link="CD")
on_value("similarity", "episodes", lambda scale: [{"own": own_episodes(400 * scale)}])
on_value("make_circuit", "heads", lambda s: (untrained(n_heads=3 * s).model, every_edge(3 * s)))
on_value("compare_circuits", "heads", lambda scale: (circuit(scale), circuit(scale)))
on_value("load_circuit", "heads", lambda scale: [circuit(scale).save(new_path(".json"))])
on_value(
    "circuit_agreement", "episodes", lambda s: [circuits.run_circuit(*contrast(200 * s)[:2], [])]
)
on_value(
    "essential_heads",
    "heads",
    lambda s: [circuits.ablate_each(*contrast(24, untrained(n_heads=3 * s))[:2])],
)


# Evaluating and training, with and without hooks


def scale_head(z, hook):
    z[:, :, 0] *= 2


def evaluating(context, scale):
    def work():
        with context():
            tic.evaluate(icl(), 800 * scale)

    return work


def training(scale, hooks=(), records=1, context=torch.enable_grad):
    def work():
        with context():
            tic.train("icl", steps=80 * scale, records=records, hooks=hooks, **QUIET)

    return work


TOKENWISE = [("blocks.0.attn.hook_z", tic.tokenwise(scale_head))]
CLAMP = [circuits.clamp_to_previous_token(0, 0)]
CONTEXTS = {
    "": torch.no_grad,
    " in ablate": lambda: circuits.ablate(icl().model, [(0, 1), (1, 2)]),
    " in keep_only, resampling": lambda: circuits.keep_only(
        icl().model, [(0, 1)], "resample", icl().episodes()
    ),
    " with a tokenwise hook": lambda: icl().model.hooks(TOKENWISE),
    " with clamp_to_previous_token": lambda: icl().model.hooks(CLAMP),
}
for words, context in CONTEXTS.items():
    add(f"evaluate{words}", "contexts", partial(evaluating, context), factor=4)
add("evaluate in plain_passes", "contexts", partial(evaluating, tic.plain_passes), factor=2)
add("train", "steps", training, factor=4)
add("train with clamp_to_previous_token", "steps", partial(training, hooks=CLAMP), factor=4)
add("train with a tokenwise hook", "steps", partial(training, hooks=TOKENWISE), factor=4)
add("train with 50 records", "steps", partial(training, records=50), factor=4)


def reference_learner(name, arguments, scale):
    predictor = getattr(tic.reference, name)(*arguments)
    return partial(tic.evaluate, icl(), 800 * scale, predictor=predictor)


LEARNERS = {
    "gradient_descent": [4],
    "newton": [4],
    "ridge": [],
    "online_descent": [],
    "kernel_model": [],
}
for name, arguments in LEARNERS.items():
    add(f"reference.{name}", "contexts", partial(reference_learner, name, arguments))
add("reference.by_layer", "episodes", lambda s: partial(tic.reference.by_layer, icl(), 336 * s))
add(
    "reference.compare",
    "contexts",
    lambda s: partial(tic.reference.compare, icl(), contexts=800 * s),
)
add(
    "reference.fit",
    "items",
    lambda s: partial(tic.reference.fit, untrained(n_items=6 * s)),
    factor=2,
)


# Files, figures and pages


def trials_file(n, suffix=".csv"):
    random, path = np.random.default_rng(23), new_path(suffix)
    first = random.integers(7, size=n)
    second = (first + random.integers(1, 7, size=n)) % 7
    right = random.random(n) < 0.6 + 0.05 * abs(first - second)
    choice = np.where(right, np.minimum(first, second), np.maximum(first, second))
    table = pd.DataFrame({"id": np.arange(n) // 170, "a": first, "b": second, "pick": choice})
    (table.to_csv if suffix == ".csv" else table.to_excel)(path, index=False)
    return path


def subjects(n):
    return tic.read_trials(trials_file(170 * n), **COLUMNS)


def images(scale):
    random, folder = np.random.default_rng(23), new_path()
    folder.mkdir()
    for number in range(30 * scale):
        pixels = random.integers(256, size=(105, 105), dtype="u1")
        Image.fromarray(pixels).save(folder / f"{number}.png")

    def work():
        os.environ["TICIRCUITS_CACHE"] = str(new_path())  # so that no features are known
        tic.load_stimuli(folder, progress=False)

    return work


def vectors(scale):
    np.save(path := new_path(".npy"), np.random.default_rng(23).normal(size=(4000 * scale, 128)))
    return partial(tic.load_stimuli, path, progress=False)


def a_sweep(scale):
    return tic.sweep(
        "iwl",
        seeds=1,
        grid={"n_layers": range(1, scale + 1)},
        out=new_path(),
        steps=20,
        records=2,
        jobs=1,
        progress=False,
    )


def saved_run(scale):
    return partial(tic.load, untrained(n_layers=2 * scale).save(new_path()).folder)


def prompts(scale):
    model = tic.language_model("openai-community/gpt2")
    texts = [f"Of {number} people, John gave it to" for number in range(200 * scale)]
    return partial(tic.Episodes.from_text, model, texts, " Mary", " John", {"giver": "John"})


def report_of(run):
    return lambda: tic.report(run, new_path(".html"))


def tables(scale):
    """By name, the arguments of each function that draws."""
    run = untrained(n_heads=4 * scale)
    model, episodes, _ = contrast(42, run, "all")
    pairs, pca = tic.evaluate(run, 8).by_pair(False), circuits.pca(model, episodes)
    attention, scores = circuits.attention(model, episodes), circuits.head_scores(model, episodes)
    ablations = circuits.ablate_each(model, episodes), circuits.keep_each(model, episodes, [])
    return {
        "plot": [attention],
        "attention_view": [attention],
        "pair_plot": [pairs],
        "learning_figure": [run.history, pairs, pca],
        "figure4": [attention, run.head_history, scores, *ablations],
        "figure4_panels": [attention, run.head_history, scores, *ablations],
        "figure5": [pairs, run.head_history, pca],
        "figure5_panels": [pairs, run.head_history, pca],
        "panels": [{name: viz.plot(scores, name) for name in scores}],
        "set_style": [],
        "save": [viz.plot(attention), new_path(".html")],
    }


def sweep_tables(scale):
    sweep = a_sweep(scale)
    first = sweep.table.cell.iloc[0]
    return {
        "figure6": [sweep.table, sweep.tasks],
        "cell_pairs": [sweep.table[sweep.table.cell == first], sweep.tasks[first]],
        "group_plot": [sweep.table, "n_layers"],
        "grid_figure": [sweep.table, "n_layers", sweep.grid_keys],
    }


def drawing(name, make, scale):
    return partial(getattr(viz, name), *make(scale)[name])


for name in """
    plot attention_view pair_plot learning_figure figure4 figure4_panels figure5 figure5_panels
    panels set_style save
""".split():  # noqa: SIM905
    add(f"viz.{name}", "heads", partial(drawing, name, tables), factor=4)
for name in ("figure6", "cell_pairs", "group_plot", "grid_figure"):
    add(f"viz.{name}", "cells", partial(drawing, name, sweep_tables), factor=3)
add("viz.plot of a circuit", "heads", lambda scale: partial(viz.plot, circuit(scale)))
add(
    "read_trials, CSV",
    "trials",
    lambda s: partial(tic.read_trials, trials_file(80_000 * s), **COLUMNS),
)
add(
    "read_trials, Excel",
    "trials",
    lambda s: partial(tic.read_trials, trials_file(4000 * s, ".xlsx"), **COLUMNS),
)
add("compare", "subjects", lambda scale: partial(tic.compare, subjects(15 * scale)), factor=4)
add("recovery", "subjects", lambda scale: tic.compare(subjects(8 * scale)).recovery, factor=2)
add("load_stimuli, vectors", "items", vectors)
add("load_stimuli, images", "items", images, factor=4)
add("load", "layers", saved_run)
add("preset", "items", lambda scale: partial(tic.preset, "icl", n_items=4 * scale), factor=4)
add("sweep", "cells", lambda scale: partial(a_sweep, scale), factor=3)
add("load_sweep", "cells", lambda scale: partial(tic.load_sweep, a_sweep(scale).folder), factor=3)
add(
    "language_model",
    "loads",
    lambda s: lambda: [tic.language_model("openai-community/gpt2") for _ in range(s)],
    factor=2,
)
add("Episodes.from_text", "prompts", prompts)
add("report", "items", lambda s: report_of(untrained(n_items=8 * s, n_positions=101)), factor=3)
add("report, by layers", "layers", lambda scale: report_of(untrained(n_layers=2 * scale)), factor=3)


# Commands, with their start-up


def command(*words):
    def work():
        arguments = [*map(str, words), "--out", str(new_path(".html" * (words[0] == "report")))]
        subprocess.run(
            [sys.executable, "-m", "ticircuits", *arguments], check=True, capture_output=True
        )

    return work


FLAGS = [f"--{option}={column}" for option, column in COLUMNS.items()]
COMMANDS = {
    "train": ("steps", lambda scale: ("icl", "--steps", 200 * scale)),
    "sweep": ("seeds", lambda scale: ("iwl", "--seeds", scale)),
    "report": ("layers", lambda s: [untrained(n_layers=s + 1).save(new_path()).folder]),
    "compare": ("subjects", lambda scale: (trials_file(2550 * scale), *FLAGS)),
    "language-model": ("contexts", lambda s: ("openai-community/gpt2", "--contexts", 4 * s)),
    "reproduce": ("steps", lambda scale: ("--set", f"steps={100 * scale}")),
}
for name, (grows, words) in COMMANDS.items():
    add(f"command {name}", grows, lambda s, n=name, w=words: command(n, *w(s)), factor=3)
