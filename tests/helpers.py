"""Small models, hand-built circuits and files that several test modules use."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from transformer_lens import HookedTransformer, HookedTransformerConfig

import ticircuits as tic
from ticircuits.items import Items, prepare_items
from ticircuits.model import Transformer
from ticircuits.tasks import SAMPLERS
from ticircuits.training.optimiser import Optimiser
from ticircuits.training.step import Batches, Stepper

ROOT = Path(__file__).parents[1]
TINY = {"item_width": 4, "n_positions": 40, "n_heads": 2, "d_head": 4, "contexts": 4}
QUICK = {**TINY, "steps": 6, "records": 2, "checkpoints": 2}
PREVIOUS, INDUCTION = (0, 1), (1, 2)


def untrained(name="icl", device="cpu", **changes):
    config = tic.preset(name).updated({**TINY, "init": "normal", **changes})
    return tic.Run(config, Transformer(config, device), prepare_items(None, config))


def batches_for(run):
    return Batches(run, SAMPLERS[run.config.regime])


def stepper_for(run):
    return Stepper(run, batches_for(run), Optimiser(run.model, run.config.training))


def quick(name="icl", **changes):
    return tic.train(name, **{**QUICK, "progress": False, "device": "cpu", **changes})


def same_weights(first, second):
    theirs = second.model.weights()
    return all(torch.equal(weight, theirs[name]) for name, weight in first.model.weights().items())


def outputs(model, episodes):
    with torch.no_grad():
        return model(episodes.tokens)[:, -1, 0]


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


@torch.no_grad()
def hand_built(copies=(INDUCTION,)):
    """One-hot items, a previous-token head and induction heads. The other heads are faint noise."""
    config = tic.preset("icl", item_width=9, n_heads=4, d_head=32, init_scale=0.05)
    model = Transformer(config)
    one_hots = 3 * torch.eye(9)[1:]  # the first coordinate is left to the label
    items = Items(one_hots.repeat(3, 1), 16, (), "one-hot", "one-hot items")
    content, copied, answer, label = slice(64, 82), slice(30, 48), 60, 64

    def blank(head):
        attn = model.blocks[head[0]].attn
        return [weight[head[1]].zero_() for weight in (attn.W_Q, attn.W_K, attn.W_V, attn.W_O)]

    q, k, v, o = blank(PREVIOUS)
    for position in range(1, 25):
        q[position, position - 1], k[position - 1, position - 1] = 15, 1
    v[content, :18], o[:18, copied] = torch.eye(18), torch.eye(18)
    for head in copies:
        q, k, v, o = blank(head)
        q[content, :18], k[copied, :18] = 10 * torch.eye(18), torch.eye(18)
        q[24, 18], k[1:24:2, 18] = 30, 1  # look at labels only
        v[label, 0], o[0, answer] = 1 / 3, 1 / len(copies)
    model.W_U[answer] = 1
    return tic.Run(config, model, items)


def stock(kind=HookedTransformer, **options):
    """A tiny model of TransformerLens's own in double precision, with random biases and gains."""
    sizes = {"n_layers": 2, "n_heads": 4, "d_head": 4, "d_model": 12, "n_ctx": 8, "d_vocab": 20}
    plain = {"attn_only": True, "normalization_type": None, "device": "cpu", "init_weights": False}
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        model = kind(HookedTransformerConfig(**sizes | plain | options, dtype=torch.float64))
    random = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(0, 0.4, generator=random)
    return model.to(torch.float64, print_details=False)


def picture(seed, mode="RGB"):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 12), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def write_pictures(folder, count=30, folders=1, first=0):
    for number in range(first, first + count):
        path = folder / (f"group{number % folders}" if folders > 1 else "") / f"item{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture(number).save(path)
    return folder


def command(*arguments):
    return [sys.executable, "-m", "ticircuits", *map(str, arguments)]


def flags(settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def needs(available, what):
    """Skip on a laptop that lacks it, but never in CI."""
    if not available and not os.environ.get("CI"):
        pytest.skip(f"needs {what}")


def browser():
    found = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    needs(found, "Chromium")
    return found


def in_browser(page):
    """The page's body after its scripts ran with no network. Fails on any script error."""
    options = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--host-resolver-rules=MAP * ~NOTFOUND", "--enable-logging=stderr"),
        *("--virtual-time-budget=10000", "--dump-dom"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        arguments = [browser(), *options, f"--user-data-dir={profile}", page.as_uri()]
        done = subprocess.run(arguments, capture_output=True, text=True, timeout=180, check=True)
    assert "Uncaught" not in done.stderr
    assert not re.search(
        r"<(script|link|img)[^>]+(src|href)=\"http",
        re.sub(r"(?s)<script>.*?</script>", "", done.stdout),
    )
    return re.sub(r"(?s)<script.*?</script>", "", done.stdout)
