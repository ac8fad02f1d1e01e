"""Tables that we did not make are drawn whole, under their own names, or the call asks."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from drawn import cells, drawn, everything, through_csv
from hypothesis import given, settings
from hypothesis import strategies as st

import ticircuits as tic
from ticircuits import circuits, viz

LEVELS = {
    "layer": [0, 1, 2],
    "head": [0, 1, "mlp"],
    "step": [0, 10, 20],
    "role": ["a_b", "a b", "query"],
    "token": ["the", "cat", "the"],
    "pair": ["AB", "BC", "AC"],
    "episode": [0, 1, 2],
    "position": [0, 1, 2],
    "animal": ["cat", 1, "1"],
    None: [3, 5, 8],
}
# Many are names in our own tables, but no set of them is the whole of one.
COLUMNS = [
    "effect",
    "normalised",
    "accuracy",
    "accuracy_low",
    "accuracy_high",
    "loss",
    "value",
    "low",
    "high",
    "PC1",
    "mine",
    "0",
]
CHANGES = [
    lambda table: table,
    lambda table: table.reset_index(),
    through_csv,
    lambda table: pd.concat([table, table + 50]),
    lambda table: pd.concat({"a": table, "b": table + 50}),
    lambda table: pd.concat([table, table + 50], axis=1),
    lambda table: pd.concat({"a": table, "b": table + 50}, axis=1),
    lambda table: table.unstack() if table.index.is_unique else table,
    lambda table: table.iloc[:, 0],
    lambda table: table.T,
]


@st.composite
def tables(draw):
    names = draw(st.lists(st.sampled_from(list(LEVELS)), min_size=1, max_size=3, unique=True))
    if draw(st.booleans()):
        names = [*(name for name in names[:1] if name not in ("layer", "head")), "layer", "head"]
    index = pd.MultiIndex.from_product([LEVELS[name] for name in names], names=names)
    columns = draw(st.lists(st.sampled_from(COLUMNS), min_size=1, max_size=4, unique=True))
    numbers = 0.25 + np.arange(len(index) * len(columns)).reshape(len(index), -1) * 0.125 % 49
    table = pd.DataFrame(
        numbers.round(2), index if names[1:] else index.get_level_values(0), columns
    )
    kept = draw(st.lists(st.integers(0, len(table) - 1), min_size=1, unique=True) | st.none())
    return draw(st.sampled_from(CHANGES))(table if kept is None else table.iloc[kept])


@settings(max_examples=150, derandomize=True, deadline=None)
@given(tables())
def test_every_number_is_drawn_or_the_call_asks(table):
    try:
        figure = viz.plot(table)
    except tic.TicircuitsError as error:
        assert "x= and y=" in str(error)
        return
    numbers = pd.DataFrame(table).select_dtypes("float")
    assert set(numbers.to_numpy().round(3)[numbers.notna()]) <= everything(figure)


def test_a_table_of_ones_own_keeps_its_own_words():
    figure = viz.plot(pd.DataFrame({"token": ["the", "cat", "the"], "effect": [0.1, 0.9, 0.4]}))
    assert sorted(drawn(figure)) == [0.1, 0.4, 0.9]
    assert (figure.layout.xaxis.title.text, figure.layout.yaxis.title.text) == ("Token", "Effect")
    mine = pd.DataFrame(
        {"normalised": [1.0, 2.0], "GDP": [3.0, 4.0]}, pd.Index([0, 1], name="layer")
    )
    assert viz.plot(mine, "normalised").layout.yaxis.title.text == "Normalised"
    assert viz.plot(mine, "GDP").layout.yaxis.title.text == "GDP"
    assert [trace.name for trace in viz.plot(mine).data] == ["normalised", "GDP"]


def test_without_labels_it_asks_and_then_draws_what_is_named():
    table = pd.DataFrame({"dose": [1.0, 2.0, 4.0], "response": [5.0, 3.0, 2.0], "n": [9, 8, 7]})
    with pytest.raises(tic.TicircuitsError, match=r"x= and y=.*'dose', 'response', 'n'"):
        viz.plot(table)
    figure = viz.plot(table, x="dose", y="response")
    assert (list(figure.data[0].x), drawn(figure)) == ([1, 2, 4], [5, 3, 2])
    assert (figure.layout.xaxis.title.text, figure.layout.yaxis.title.text) == ("Dose", "Response")
    assert drawn(viz.plot(table, x="dose")) == [5, 3, 2, 9, 8, 7]


def test_any_table_of_heads_is_a_map_and_x_turns_it_into_lines():
    index = pd.MultiIndex.from_product([[0, 1], [0, 1, "mlp"]], names=["layer", "head"])
    ends = pd.MultiIndex.from_tuples([(-1, "embed"), *index, (2, "bias")], names=index.names)
    table = pd.DataFrame({"mine": np.arange(8.0)}, ends)
    for form in (table, through_csv(table)):
        shown = cells(viz.plot(form))
        assert list(shown.index) == ["embed", "L0", "L1", "bias"]
        assert shown.loc["L1", ["H0", "H1", "MLP"]].tolist() == [4, 5, 6]
        assert shown.stack().dropna().tolist() == list(range(8))
    by_layer = viz.plot(table.loc[index], x="layer")
    assert {trace.name: list(trace.y) for trace in by_layer.data}["H1"] == [2, 5]
    assert list(viz.plot(table.nlargest(2, "mine")).data[0].x) == ["bias", "L1MLP"]


HOSTILE = '</script><img src=x><b>$x$ &amp; "q'


def test_text_is_escaped_once_wherever_it_is():
    labelled = pd.DataFrame({HOSTILE: [HOSTILE, "b"], "x" + HOSTILE: [1, 2]})
    curves = pd.DataFrame({HOSTILE: [1.0, 2.0], "b": [2.0, 3.0]}, pd.Index([0, 1], name="step"))
    by_role = pd.DataFrame({"layer": [0, 1], "role": [HOSTILE, "b"], HOSTILE: [1.0, 2.0]})
    pairs = pd.DataFrame({"group": HOSTILE, "distance": 1, HOSTILE: 0.5}, [HOSTILE])
    tokens = pd.DataFrame([[1.0]], pd.Index([HOSTILE], name="token"), [HOSTILE])
    figures = [
        *map(viz.plot, (labelled, curves, by_role, tokens, pd.concat({HOSTILE: curves}))),
        viz.plot(curves, x=HOSTILE),
        viz.pair_plot(pairs, HOSTILE, {HOSTILE: pairs}),
        viz.panels({HOSTILE: viz.plot(labelled)}, letters=""),
    ]
    for figure in figures:
        strings = json.dumps(json.loads(figure.to_json()))
        assert not re.search(r"<(img|b>|/script)|\$x", strings)
        assert "&lt;b&gt;&#36;x&#36; &amp;amp;" in strings
        assert "&amp;lt;" not in strings


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda table: viz.save(table, "a.html"), r"viz.plot\(table\)"),
        (lambda table: viz.plot(table, "wieght"), "Did you mean 'weight'"),
        (lambda table: viz.plot(table, x="animl"), "Did you mean 'animal'"),
        (lambda table: viz.plot(table, "weight", y="weight"), "not both"),
        (lambda table: viz.plot(table.head(0)), "empty"),
        (lambda table: viz.plot(table.assign(weight=np.inf)), "infinite"),
        (lambda table: viz.plot(table.set_index("animal").assign(age=[1, "old"])), "'age'"),
        (lambda table: viz.plot(table.assign(height=["0,3", "0,6"])), "'height'"),
        (lambda table: viz.plot({"a": table}), "cannot take this dict"),
        (lambda table: viz.plot(np.zeros((2, 2, 2))), "Only a matrix"),
        (lambda table: viz.panels({"a": table}), "dictionary of figures"),
        (lambda table: viz.panels([viz.plot(table)]), "dictionary of figures"),
        (viz.pair_plot, "by_pair"),
        (viz.group_plot, "a sweep's `table`"),
    ],
)
def test_slips_are_named(call, message):
    with pytest.raises(tic.TicircuitsError, match=message):
        call(pd.DataFrame({"animal": ["cat", "dog"], "weight": [4, 9]}))


def test_further_text_columns_describe_the_rows():
    people = pd.DataFrame({"name": ["a", "b"], "city": ["x", "x"], "height": [1.5, 1.8]})
    assert list(viz.plot(people).data[0].x) == ["a x", "b x"]
    assert list(viz.plot(people, x="name").data[0].x) == ["a", "b"]


@pytest.mark.parametrize("columns", [["PC1", "PC2", "PC3"], ["PC1", "PC3"], ["PC1", "PC2", "mine"]])
def test_components_beyond_the_plane_are_drawn(icl, columns):
    table = circuits.pca(icl.model, icl.episodes(8), n_components=3).assign(mine=0.125)
    for figure in (viz.plot(table[columns]), viz.plot(table, y=columns)):
        assert sorted(drawn(figure)) == pytest.approx(sorted(table[columns].to_numpy().flat))


def test_an_added_column_is_drawn_as_itself(icl):
    clean = icl.episodes(4, "adjacent")
    ran = circuits.run_circuit(icl.model, clean, [("embed", "output", "readout")]).assign(mine=7.0)
    assert drawn(viz.plot(ran, y=["model", "mine"])) == pytest.approx([*ran.model, *ran.mine])
    patched = circuits.patch(icl.model, clean, circuits.flip_links(clean), "v", by=None)
    assert viz.plot(patched).layout.title.text.startswith("Patching v")
    assert not viz.plot(patched.assign(mine=7.0), "mine").layout.title.text


def test_a_matrix_has_its_numbers_or_is_refused():
    assert drawn(viz.plot(torch.tensor([[1.0, 0.5]]).bfloat16())) == [1, 0.5]
    with pytest.raises(tic.InputError, match="infinite"):  # it would whiten every other cell
        viz.plot(torch.tensor([[1.0, -torch.inf]]))


@pytest.mark.parametrize(("figure", "n_tables"), [(viz.figure4, 5), (viz.learning_figure, 3)])
def test_a_figure_names_the_table_that_it_needs(icl, figure, n_tables):
    with pytest.raises(tic.InputError, match="needs a table"):
        figure(*[icl.head_history.loc[0]] * n_tables)


@pytest.mark.parametrize(
    ("values", "printed"),
    [
        ([0.5, -0.25, 0.001, 0], ["0.50", "−0.25", "", ""]),
        ([0.02, -0.00094, 0.0001, 0], ["0.020", "−0.001", "", ""]),
        ([1234, -56, 0.1, 0], ["1234", "−56", "", ""]),
    ],
)
def test_a_map_prints_its_cells_to_one_decimal_place(values, printed):
    index = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["layer", "head"])
    assert list(np.ravel(viz.plot(pd.Series(values, index)).data[0].text)) == printed
