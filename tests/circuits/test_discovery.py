"""Circuits whose edges are known."""

import numpy as np
import pytest
import torch
from helpers import INDUCTION, PREVIOUS, hand_built, stock

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.circuits.edges.masks import EdgeSpace
from ticircuits.circuits.edges.search import random_circuit
from ticircuits.circuits.nodes import Graph

EDGES = {
    ("embed", PREVIOUS, "v"),
    (PREVIOUS, INDUCTION, "k"),
    ("embed", INDUCTION, "q"),
    ("embed", INDUCTION, "v"),
    (INDUCTION, "output", "readout"),
}
# Positions are the same in every episode, so only zero ablation takes them away.
POSITIONAL = {("embed", PREVIOUS, "q"), ("embed", PREVIOUS, "k")}


def edges_of(circuit):
    return set(circuit.edges[["sender", "receiver", "input"]].itertuples(index=False, name=None))


@pytest.mark.parametrize("method", ["mean", "zero", "resample"])
def test_the_hand_built_circuits_edges_are_recovered_exactly(built, method):
    circuit = circuits.find_circuit(
        built.model, built.episodes(400, "adjacent"), method=method, budget=40
    )
    assert circuit.table.role.to_dict() == {PREVIOUS: "previous_token", INDUCTION: "induction"}
    assert edges_of(circuit) == EDGES | (POSITIONAL if method == "zero" else set())
    assert circuit.irreducible
    assert circuit.sparse
    assert circuit.r2 > 0.97
    assert circuit.performance["circuit"] == pytest.approx(1, abs=0.015)
    assert circuit.performance["without"] < 0.62
    assert circuit.edges.lost.between(0.4, 2.5).all()
    row = circuit.curve.loc[len(circuit.edges)]
    assert row.faithfulness > 0.95 > 0.3 > row.random
    assert viz.plot(circuit.curve).layout.xaxis.title.text == "Edges"


def test_an_edge_that_carries_the_whole_difference_is_estimated_at_one(built):
    episodes = built.episodes(96, "adjacent")
    edges = circuits.find_circuit(
        built.model, episodes, corrupt=circuits.flip_links, budget=10
    ).edges
    assert edges.estimate.tolist() == pytest.approx([1, 1], abs=0.02)


def test_a_counterfactual_finds_only_the_edges_that_carry_it(built):
    episodes = built.episodes(96, "adjacent")
    for corrupt in (circuits.flip_links, circuits.flip_links(episodes)):
        circuit = circuits.find_circuit(built.model, episodes, corrupt=corrupt, budget=10)
        assert edges_of(circuit) == {("embed", INDUCTION, "v"), (INDUCTION, "output", "readout")}


def test_a_behaviour_below_chance(built):
    built.model.W_U.data *= -1
    circuit = circuits.find_circuit(built.model, built.episodes(200, "adjacent"), budget=20)
    assert (circuit.performance["intact"], edges_of(circuit)) == (0, EDGES)


def test_twins_appear_as_a_group():
    twins = hand_built(copies=[(1, 0), (1, 3)])
    circuit = circuits.find_circuit(
        twins.model, twins.episodes(200, "adjacent"), budget=30, keep=0.7
    )
    assert circuit.groups == [((1, 0), (1, 3))]
    assert len(circuit.heads) == 2
    assert any("(or L1H" in note.text for note in viz.plot(circuit).layout.annotations)


def test_no_circuit_is_found_for_what_the_model_cannot_do(built):
    with pytest.raises(tic.InputError, match="heads add nothing"):
        circuits.find_circuit(built.model, built.episodes(200, "inner"))


def test_a_random_model_has_no_sparse_circuit_for_its_own_answers():
    model = stock()
    tokens = torch.randint(20, (200, 7), generator=torch.Generator().manual_seed(0))
    best = model(tokens)[:, -1].topk(2).indices
    circuit = circuits.find_circuit(
        model, tic.Episodes(tokens, best[:, 0], foils=best[:, 1]), budget=10
    )
    assert "which is not sparse" in circuit.summary


def test_fresh_episodes_must_be_fresh(icl):
    episodes = icl.episodes(96, "adjacent")
    with pytest.raises(tic.InputError, match="10 of the fresh episodes"):
        circuits.find_circuit(icl.model, episodes, episodes[:10])


@pytest.mark.parametrize("size", [3, 12, 40, 200])
def test_random_circuits_are_connected_and_of_the_size_asked(size):
    space = EdgeSpace(Graph(3, 4, has_mlps=True))
    edges = random_circuit(space, size, seed=0)
    assert torch.equal(space.connected(edges), edges)
    assert edges.sum() == size


def test_the_shipped_icl_circuit_and_how_well_its_edges_are_estimated(icl):
    episodes = icl.episodes(400, "adjacent")
    circuit = circuits.find_circuit(icl.model, episodes, budget=20)
    assert circuit.sparse
    assert circuit.performance["circuit"] >= 0.95
    assert {"previous_token", "induction"} <= set(circuit.table.role)
    table = circuits.edge_agreement(
        icl.model, episodes[:48], circuits.flip_links(episodes[:48]), top=30
    )
    assert np.corrcoef(table.exact, table.estimate)[0, 1] > 0.9
