"""A user's function that cannot take its arguments is refused by name, before any work."""

from functools import partial

import pytest
import torch

import ticircuits as tic
from ticircuits import circuits

POINT = "blocks.0.attn.hook_z"


@pytest.mark.parametrize(
    "name, value",
    [
        ("hooks", [(POINT, lambda z: z)]),
        ("hooks", [(POINT, lambda z, point: z)]),
        ("sampler", lambda n_contexts: None),
        ("record", lambda model, episodes: 1),
        ("measure", lambda: 1),
    ],
)
def test_a_sweep_refuses_it_before_training(name, value, tmp_path):
    with pytest.raises(tic.InputError, match=f"as `{name}`"):
        tic.sweep("iwl", out=tmp_path, **{name: value})
    assert not list(tmp_path.iterdir())


def test_an_analysis_refuses_it_and_takes_any_that_fits():
    run = tic.load("icl")
    model, episodes = run.model, run.episodes(2)
    with pytest.raises(tic.InputError, match="as `metric`"):
        circuits.measure(model, episodes, lambda outputs: outputs)
    with pytest.raises(tic.InputError, match="as `edits`"):
        circuits.forward(model, episodes, {("z", 0): lambda z, hook: z})
    with pytest.raises(tic.InputError, match="as `hook`"):
        tic.tokenwise(lambda z: z)
    scaled = partial(lambda z, hook, by: z * by, by=0)
    with model.hooks([(POINT, tic.tokenwise(scaled))]):
        hooked = circuits.forward(model, episodes)[0]
    assert torch.allclose(
        hooked, circuits.forward(model, episodes, {("z", 0): torch.zeros_like})[0]
    )
