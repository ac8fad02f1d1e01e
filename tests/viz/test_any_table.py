"""A table that is not exactly one of ours is drawn by the columns named, or the call asks."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from drawn import cells, drawn, through_csv

import ticircuits as tic
from ticircuits import circuits, viz


@pytest.mark.parametrize(
    "change",
    [
        through_csv,
        lambda table: table.reset_index(),
        lambda table: table.assign(mine=7.0),
        lambda table: table.drop(columns="margin"),
        lambda table: table.rename_axis("animal"),
        lambda table: table.accuracy,
        lambda table: pd.concat([table, table]),
        lambda table: pd.concat([table, table], axis=1),
        lambda table: pd.concat({"a": table, "b": table}, axis=1),
    ],
)
def test_a_table_that_only_resembles_one_of_ours_needs_its_axes_named(icl, change):
    with pytest.raises(tic.InputError, match="x= and y="):
        viz.plot(change(tic.evaluate(icl, 2).by_group()))


def test_what_is_named_is_drawn_under_its_own_name():
    table = pd.DataFrame({"dose": [1.0, 2.0, 2.0], "GDP": [5.0, 3.0, 2.0], "n": [9, 8, 7]})
    for named in ({}, {"x": "dose"}, {"y": "GDP"}):
        with pytest.raises(tic.InputError, match=r"x= and y=.*'dose', 'GDP', 'n'"):
            viz.plot(table, **named)
    for form in (table, table.set_index("dose")):
        figure = viz.plot(form, x="dose", y="GDP")
        assert (list(figure.data[0].x), drawn(figure)) == ([1, 2, 2], [5, 3, 2])
        assert (figure.layout.xaxis.title.text, figure.layout.yaxis.title.text) == ("dose", "GDP")
    assert drawn(viz.plot(table, x="dose", y=["GDP", "n"])) == [5, 3, 2, 9, 8, 7]
    assert drawn(viz.plot(table, x="dose", y="dose")) == [1, 2, 2]


def test_ends_that_miss_their_value_in_any_row_are_no_interval():
    columns, index = ["value", "low", "high"], pd.Index(["a", "b"], name="effect")
    first = pd.DataFrame([[2, 1, 4], [5, 4, 6]], index, columns)
    second = pd.DataFrame([[1, 0.5, 1.5], [3, 1, 5]], index, columns)
    for named in ({}, {"x": "effect", "y": "value"}):
        bars = viz.plot(first, **named).data[0].error_y
        assert (list(bars.arrayminus), list(bars.array)) == ([1, 1], [2, 1])
        trace = viz.plot(first - second, **named).data[0]
        assert (list(trace.y), trace.error_y.array) == ([1, 2], None)
        assert "to" not in "".join(trace.hovertext)
    assert not any(
        trace.fill
        for trace in viz.plot((first - second).set_axis(pd.Index([0, 1], name="step"))).data
    )


def test_a_sweeps_tables_show_its_values_and_no_setting(tmp_path):
    sweep = tic.sweep(
        "iwl", grid={"n_items": [4, 5]}, seeds=2, steps=2, records=1, checkpoints=0, out=tmp_path
    )
    for table in (sweep.table, sweep.by_seed):
        accuracies = table.query("model == 'transformer' and measure == 'accuracy'")
        for rows in (table, accuracies, pd.concat({"a": accuracies, "b": accuracies})):
            shown = pd.Series(drawn(viz.plot(rows))).dropna()
            assert sorted(shown) == sorted(rows.value)
    assert cells(viz.plot(sweep.select())).loc["iwl 5", "inner"] == sweep.select().inner["iwl", 5]


HOSTILE = '</script><img src=x><b>$x$ &amp; "q'


def test_text_is_escaped_once_wherever_it_is():
    labelled = pd.DataFrame({HOSTILE: [HOSTILE, "b"], "x" + HOSTILE: [1, 2]})
    curves = pd.DataFrame({HOSTILE: [1.0, 2.0], "b": [2.0, 3.0]}, pd.Index([0, 1], name="step"))
    index = pd.MultiIndex.from_product([[0, 1], [HOSTILE, "b"]], names=["layer", "role"])
    by_role = pd.DataFrame(1.0, index, ["attention", "per_token", "tokens", "n"])
    pairs = pd.DataFrame({"group": HOSTILE, "distance": 1, HOSTILE: 0.5}, [HOSTILE])
    tokens = pd.DataFrame([[1.0]], pd.Index([HOSTILE], name="token"), [HOSTILE])
    figures = [
        *map(
            viz.plot, (curves, by_role, by_role.n.unstack(), tokens, pd.concat({HOSTILE: curves}))
        ),
        viz.plot(labelled, x=HOSTILE, y="x" + HOSTILE),
        viz.plot(curves, x="step", y=[HOSTILE, "b"]),
        viz.pair_plot(pairs, HOSTILE, {HOSTILE: pairs}),
        viz.panels({HOSTILE: viz.plot(curves)}, letters="", title=HOSTILE),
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
        (lambda table: viz.plot(table, x="animl", y="weight"), "Did you mean 'animal'"),
        (lambda table: viz.plot(table, "weight", y="weight"), "not both"),
        (lambda table: viz.plot(table.head(0)), "empty"),
        (lambda table: viz.plot(table.assign(weight=np.inf), x="animal", y="weight"), "infinite"),
        (lambda table: viz.plot(table, x="weight", y="animal"), "column of numbers"),
        (lambda table: viz.plot({"a": table}), "cannot take this dict"),
        (lambda table: viz.plot(np.zeros((2, 2, 2))), "Only a matrix"),
        (lambda table: viz.panels({"a": table}), "dictionary of figures"),
        (lambda table: viz.panels([viz.plot(np.eye(2))]), "dictionary of figures"),
        (viz.pair_plot, "by_pair"),
        (viz.group_plot, "a sweep's `table`"),
    ],
)
def test_slips_are_named(call, message):
    with pytest.raises(tic.TicircuitsError, match=message):
        call(pd.DataFrame({"animal": ["cat", "dog"], "weight": [4, 9]}))


def test_components_beyond_the_plane_are_drawn_when_chosen(icl):
    table = circuits.pca(icl.model, icl.episodes(8), n_components=3)
    assert drawn(viz.plot(table, y=["PC1", "PC3"])) == [*table.PC1, *table.PC3]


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
    assert (
        list(np.ravel(viz.plot(pd.DataFrame({"shapley": values}, index)).data[0].text)) == printed
    )
