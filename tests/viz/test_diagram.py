import re
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from helpers import in_browser

from ticircuits import viz
from ticircuits.circuits import MLP, Head
from ticircuits.viz.diagram import statements_diagram


def statements(*rows):
    table = pd.DataFrame(rows, columns=["senders", "receivers", "inputs", "roles", "weight"])
    sizes = [len(s) * len(r) * len(i) * max(1, len(at)) for s, r, i, at, _ in rows]
    return table.assign(n_edges=sizes, weight=table.weight / table.weight.sum(), text="a statement")


def heads(layer, *numbers):
    return tuple(Head(layer, number) for number in numbers)


INDUCTION = statements(
    (("embed",), heads(0, 0, 4, 6), ("q", "k", "v"), ("label",), 3),
    (heads(0, 0, 4, 6), heads(1, 1, 7), ("k",), ("label",), 3),
    (heads(0, 4), heads(1, 7), ("q",), ("query",), 0.1),
    (("embed",), heads(1, 1, 7), ("q",), ("query",), 2),
    (("embed",), heads(1, 1, 7), ("v",), ("matching_label", "<b>$x$</b>"), 2),
    (heads(1, 1, 7), ("output",), ("readout",), (), 4),
)


def random_circuit(n_edges, seed):
    """Of GPT-2's shape, with a few heavy statements and many light ones."""
    random, layers = np.random.default_rng(seed), [("embed",)]
    for layer in range(12):
        layers += [heads(layer, *map(int, sorted(random.choice(12, 4, False)))), (MLP(layer),)]
    layers.append(("output",))

    def some(parts):
        return tuple(part for part in parts if random.random() < 0.3) or parts[:1]

    rows, count = [], 0
    while count < n_edges:
        senders, receivers = (some(layers[n]) for n in sorted(random.choice(26, 2, False)))
        inputs = {
            Head: some(tuple(random.permutation(list("qkv")))),
            MLP: ("in",),
            str: ("readout",),
        }[type(receivers[0])]
        rows.append((senders, receivers, inputs, (), random.lognormal(0, 1.3)))
        count += len(senders) * len(receivers) * len(inputs)
    return statements(*rows)


def lines_of(figure):
    for trace in figure.data:
        if trace.mode == "lines":
            points = np.stack([trace.x, trace.y], axis=1)
            for line in np.split(points, np.flatnonzero(np.isnan(points[:, 0])) + 1)[:-1]:
                yield line[:-1]


def read_edges(figure):
    """Follow the lines up from each box, as a reader would, to the next boxes."""
    above, boxes = {}, {}
    for line in lines_of(figure):
        above.setdefault(tuple(line[0]), []).append(tuple(line[-1]))
    for note in figure.layout.annotations:
        if note.borderwidth == 2:
            boxes[tuple(np.round([note.x, note.y], 1))] = note.hovertext.split(", ")

    def reached(place):
        for end in above.get(place, []):
            yield from boxes[end] if end in boxes else reached(end)

    return {edge for place, parts in boxes.items() for edge in product(parts, reached(place))}


def edges_of(table):
    pairs = zip(table.senders, table.receivers, strict=True)
    return {
        (str(a), str(b)) for senders, receivers in pairs for a, b in product(senders, receivers)
    }


@pytest.mark.parametrize("n_edges", [1, 5, 12, 30, 60])
def test_the_lines_are_exactly_the_circuits_edges(n_edges):
    table = random_circuit(n_edges, seed=n_edges)
    assert read_edges(statements_diagram(table, {})) == edges_of(table)


def test_a_large_circuit_leaves_out_only_what_hardly_matters_and_says_so():
    table = random_circuit(325, seed=0)
    figure = statements_diagram(table, {})
    shown = read_edges(figure)
    assert shown < edges_of(table)
    is_missing = [not edges_of(table[n : n + 1]) <= shown for n in range(len(table))]
    assert table.weight[is_missing].sum() < 0.02
    assert "are not drawn" in figure.layout.title.text.replace("<br>", " ")


def test_heads_with_the_same_edges_share_a_box_and_junctions_name_inputs_and_roles():
    figure = statements_diagram(INDUCTION, {(1, 7): "induction"})
    assert read_edges(figure) == edges_of(INDUCTION)
    texts = {note.text for note in figure.layout.annotations}
    assert {"L0H0, 6", "L0H4", "L1H7<br>induction", "k at label", "q k v at label"} <= texts
    assert "v at matching label, &lt;b&gt;&#36;x&#36;&lt;/b&gt;" in texts


def test_a_layer_of_overlapping_groups_has_one_box_and_its_junctions_name_the_heads():
    groups = [heads(0, 0, 1, 2, 3), heads(0, 0, 2, 4), heads(0, 1, 2, 4, 5)]
    rows = [(("embed",), group, ("k",), (), 3 - n) for n, group in enumerate(groups)]
    table = statements(*rows, (heads(0, 0, 1, 3, 5), ("output",), ("readout",), (), 1))
    texts = {note.text for note in statements_diagram(table, {(0, 1): "mirror"}).layout.annotations}
    assert texts - {"embed", "output"} == {
        "L0H0–5<br>L0H1: mirror",
        "k of L0H0–3<br>k of L0H0, 2, 4<br>k of L0H1, 2, 4, 5",
        "from L0H0, 1, 3, 5",
    }


def test_a_circuit_without_edges_is_only_its_summary():
    assert statements_diagram(INDUCTION[:0], {}, "No edges.").layout.title.text == "No edges."


@pytest.mark.parametrize("table", [INDUCTION, random_circuit(325, seed=0)], ids=["icl", "gpt2"])
def test_in_a_browser_no_label_covers_another_or_a_passing_line(table, tmp_path):
    figure = statements_diagram(table, dict.fromkeys(heads(0, 0, 4, 6), "previous token"))
    page = in_browser(viz.save(figure, tmp_path / "circuit.html"))
    sizes = re.findall(r'<rect class="bg" x="[^>]*? width="([\d.]+)" height="([\d.]+)"', page)
    centres = np.array([(note.x, note.y) for note in figure.layout.annotations])
    halves = np.array(sizes, dtype=float) / 2
    assert halves.shape == centres.shape
    for a, b in combinations(range(len(centres)), 2):
        assert (abs(centres[a] - centres[b]) > halves[a] + halves[b]).any()
    for line in lines_of(figure):
        points = np.linspace(line[:-1], line[1:], 8).reshape(-1, 1, 2)
        touched = centres[(abs(points - centres) < halves).all(axis=2).any(axis=0)]
        assert {tuple(at) for at in touched.round(1)} <= {tuple(line[0]), tuple(line[-1])}
