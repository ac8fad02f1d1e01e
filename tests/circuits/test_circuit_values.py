"""Circuits that are written, changed, stated, stored and compared."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import INDUCTION, PREVIOUS, hand_built
from hypothesis import given
from hypothesis import strategies as st

import ticircuits as tic
from ticircuits import circuits
from ticircuits.circuits.edges.bench import Bench
from ticircuits.circuits.edges.masks import EdgeSpace
from ticircuits.circuits.edges.search import Search
from ticircuits.circuits.intervening.contrast import Contrast
from ticircuits.circuits.nodes import Graph


def by_role(induction=INDUCTION):
    return [
        ("embed", PREVIOUS, "v", "pair"),
        (PREVIOUS, induction, "k", "label"),
        ("embed", induction, "q", "query"),
        ("embed", induction, "v", "label"),
        (induction, "output", "readout", "query"),
    ]


@pytest.fixture(scope="module")
def found():
    run = hand_built()
    episodes = run.episodes(200, "adjacent").by_part()
    return circuits.find_circuit(run.model, episodes, by="role", method="resample", budget=30)


def test_the_hand_built_circuit_is_recovered_with_its_roles(built, found):
    assert found == circuits.make_circuit(built.model, by_role())
    assert found.table.role.tolist() == ["previous_token", "induction"]
    assert "L0H1 → keys of L1H2, at labels" in found.text.splitlines()
    assert found.baselines.r2["mean"] > 0.95 > 0.3 > found.baselines.r2["zero"]


def test_each_edge_is_needed_at_its_role_and_at_no_other(built):
    episodes = built.episodes(96, "adjacent")

    def r2(edges):
        return circuits.circuit_agreement(circuits.run_circuit(built.model, episodes, edges)).r2

    assert r2(by_role()) > 0.97
    for number, edge in enumerate(by_role()):
        elsewhere = [role for role in ("pair", "label", "query") if role != edge[3]]
        assert r2([*by_role()[:number], (*edge[:3], elsewhere), *by_role()[number + 1 :]]) < 0.3


def test_a_circuit_that_keeps_the_mean_need_not_agree():
    model, noise = np.ones(200), np.resize([3.0, -3.0], 200)
    table = pd.DataFrame({"model": model, "circuit": model + noise, "empty": model / 2})
    row = circuits.circuit_agreement(table)
    assert row[["faithfulness", "r2", "accuracy", "model_accuracy"]].tolist() == [1, -35, 0.5, 1]
    assert row.faithfulness_high - row.faithfulness_low == pytest.approx(3.92 * 6 / 200**0.5, 0.15)


def test_what_a_table_cannot_tell_is_left_unknown(built):
    episodes = built.episodes(48, "adjacent")
    signed, idle = (
        circuits.circuit_agreement(
            circuits.run_circuit(built.model, episodes, by_role(), *arguments)
        )
        for arguments in (("mean", "output"), (episodes, "margin"))
    )
    assert signed.r2 > 0.97
    assert signed[["accuracy", "faithfulness"]].isna().all()
    assert idle[["r2", "faithfulness"]].isna().all()


def test_the_role_other_keeps_its_meaning_on_episodes_that_are_divided_otherwise(built):
    episodes = built.episodes(48, "adjacent")
    only_pairs = episodes.with_roles({"pair": episodes.role("pair")})
    circuit = circuits.find_circuit(built.model, only_pairs, by="role", size=5, budget=0)
    assert "other" in set(circuit.edges.role)
    ours, theirs = (circuits.run_circuit(built.model, e, circuit) for e in (only_pairs, episodes))
    assert ours.equals(theirs)


def test_a_fixed_size_is_met_and_a_miss_is_said(built):
    clean, fresh = (built.episodes(48, "adjacent", seed=seed) for seed in (0, 1))
    options = {"corrupt": circuits.flip_links(clean), "budget": 3}
    pair = fresh, circuits.flip_links(fresh)
    small, large = (
        circuits.find_circuit(built.model, clean, pair, size=n, **options) for n in (1, 9)
    )
    assert (len(small), len(large)) == (1, 9)
    assert "misses keep=0.95" in small.summary
    assert "Its best 2 edges also reach" in large.summary
    assert large.r2 == pytest.approx(
        circuits.circuit_agreement(circuits.run_circuit(built.model, fresh, large, pair[1])).r2
    )
    with pytest.raises(tic.InputError, match=r"fresh=\(clean, corrupt\)"):
        circuits.find_circuit(built.model, clean, fresh, **options)


@torch.no_grad()
def test_masks_bring_back_an_edge_that_the_first_order_ranks_too_low(built):
    space, episodes = (
        EdgeSpace(Graph(2, 4, False), ["pair", "label", "query"]),
        built.episodes(48, "adjacent"),
    )
    true = space.numbers(circuits.make_circuit(built.model, by_role()).links)
    scores = 0.5 + torch.rand(len(space), generator=torch.Generator().manual_seed(0)) / 2
    scores[true] = torch.tensor([20, 20, 20, 0.3, 20])
    bench = Bench(Contrast(built.model, episodes, "resample"), space, circuits.margin, 12)
    ranked, refined = (
        Search(bench, 0.95, 0, lambda _: None).of_size(scores, 8, n)[0] for n in (0, 40)
    )
    assert bench.errors(ranked).mean() > 0.9 > 0.05 > bench.errors(refined).mean()
    assert refined[true].all()


def test_edges_are_added_and_taken_away(built, found):
    extra = [("embed", [(0, 0), (0, 2)], ["q", "k"])]
    larger = found + extra
    assert (len(larger), larger - extra) == (9, found)
    assert len(found - [("embed", INDUCTION, ["q", "v"])]) == 3
    assert len(found + [("embed", PREVIOUS, "v")]) == 5
    assert "not tested" in larger.summary
    mistakes = {
        "Test it with run_circuit": lambda: larger.r2,
        "none of the edges": lambda: found - [by_role()[0], *extra],
        "is empty": lambda: found + [([], INDUCTION, "q")],
        "at every token": lambda: larger - [("embed", (0, 0), "q", "label")],
        "is on no edge": lambda: found + [(INDUCTION, PREVIOUS, "q")],
        "An edge is": lambda: found + ["embed", PREVIOUS, "v"],
        "Unknown role": lambda: circuits.run_circuit(
            built.model, built.episodes(4), [("embed", PREVIOUS, "v", "lable")]
        ),
        "another model": lambda: circuits.run_circuit(
            tic.load("icl").model, built.episodes(4), found
        ),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(tic.InputError, match=message):
            mistake()


def test_a_saved_circuit_comes_back_whole_and_an_edited_file_loses_its_evidence(found, tmp_path):
    loaded = circuits.load_circuit(path := found.save(tmp_path / "circuit.json"))
    assert (loaded, repr(loaded)) == (found, repr(found))
    for name in ("edges", "table", "curve", "baselines"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(found, name), atol=1e-8)
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"edges": stored["edges"][1:]}))
    assert "4 edges" in circuits.load_circuit(path).summary
    assert "not tested" in circuits.load_circuit(path).summary


@given(st.integers(0, 999), st.floats(0, 1))
def test_the_statements_hold_each_edge_once(seed, share):
    space = EdgeSpace(Graph(2, 3, has_mlps=True), ["pair", "query"])
    chosen = torch.rand(len(space), generator=torch.Generator().manual_seed(seed)) < share
    circuit = circuits.Circuit(space.graph, tuple(space.links(chosen.nonzero()[:, 0])))
    stated = [
        edge
        for row in circuit.statements.to_numpy()
        for edge in product(*row[:3], row[3] or [None])
    ]
    assert (len(stated), set(stated)) == (len(circuit), set(circuit.links))


def test_heads_are_matched_by_what_they_do(built, found):
    other = hand_built(copies=[(1, 0)])
    moved = circuits.make_circuit(other.model, by_role((1, 0)), other.episodes(24, "adjacent"))
    table = circuits.compare_circuits(found, moved, by="role")
    assert table.both.all()
    assert set(table[table.receiver == INDUCTION].other_receiver) == {(1, 0)}
    assert circuits.compare_circuits(found, moved, match=False).both.mean() == 1 / 9
