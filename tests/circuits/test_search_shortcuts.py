"""What the search for a circuit skips changes none of its numbers."""

import pytest
import torch
from helpers import stock
from random_cases import text_pair

import ticircuits as tic
from ticircuits import circuits
from ticircuits.circuits.edges.bench import Bench
from ticircuits.circuits.edges.masks import EdgeSpace
from ticircuits.circuits.intervening.contrast import Contrast

MODELS = {
    "linear": {},
    "three layers": {"n_layers": 3},
    "one layer": {"n_layers": 1},
    "MLPs": {"attn_only": False, "act_fn": "relu", "d_mlp": 6},
    "a norm": {"normalization_type": "LN"},
}


def bench_of(model, clean, against, by_role=False):
    contrast = Contrast(model, clean, against)
    space = EdgeSpace(contrast.subject.graph, list(clean.roles) if by_role else None)
    return Bench(contrast, space, circuits.margin, 2)


def wandering(n_edges):
    """Circuits that differ by a few edges from the last, as a search's do."""
    random = torch.Generator().manual_seed(0)
    edges = torch.rand(n_edges, generator=random) < 0.6
    for _ in range(8):
        edges = edges ^ (torch.rand(n_edges, generator=random) < 0.1)
        yield edges


@torch.no_grad()
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("against", ["zero", "resample", "corrupt"])
@pytest.mark.parametrize("by_role", [False, True])
def test_one_circuit_after_another_gives_what_the_models_own_pass_gives(name, against, by_role):
    model, (clean, corrupt) = (
        stock(**MODELS[name]),
        text_pair(0, "left" if by_role else "right", differ_from=0),
    )
    arguments = model, clean, corrupt if against == "corrupt" else against, by_role
    fast = bench_of(*arguments)
    with tic.plain_passes():
        plain = bench_of(*arguments)
        expected = [plain.run(edges) for edges in wandering(len(plain.space))]
    assert torch.allclose(
        *map(torch.stack, ([*map(fast.run, wandering(len(fast.space)))], expected))
    )


@torch.no_grad()
def test_a_trial_stops_only_once_it_has_failed():
    bench = bench_of(stock(), text_pair(1)[0], "zero")
    for edges in wandering(len(bench.space)):
        whole = (bench.run(edges) - bench.model).square() / bench.scale
        assert torch.allclose(bench.errors(edges, 1.001 * whole.mean()), whole)
        part = bench.errors(edges, whole[:2].sum() / 9)
        assert part.mean() > whole[:2].sum() / 9 and not part[2:].any()
