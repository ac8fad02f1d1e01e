import re
import zlib

import numpy as np
import pandas as pd
import pytest
from drawn import cells, drawn, everything
from helpers import browser, in_browser, quick
from PIL import Image

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.viz.heads import ablation_scatter

HOSTILE = "<b>x</b><img src=x onerror=oops()></script>"


def test_every_analysis_has_a_plot_that_needs_only_the_table(icl):
    model, clean, evaluation = icl.model, icl.episodes(48, "adjacent"), tic.evaluate(icl, 8)
    corrupt, every = circuits.flip_links(clean), icl.episodes(84)
    tables = [
        *(
            evaluation.by_group(),
            evaluation.by_pair(),
            evaluation.by_distance(),
            evaluation.effects(),
        ),
        *(icl.history, icl.head_history, icl.pair_history, tic.reference.fit(icl)),
        circuits.score_edges(model, clean),
        circuits.attention_by_role(model, clean),
        circuits.induction_scores(model, clean),
        *(
            circuits.patch(model, clean, corrupt, site, by)
            for site in ("z", "resid_pre")
            for by in ("role", "position", None)
        ),
        *(
            f(model, clean, corrupt)
            for f in (circuits.patch_together, circuits.patch_paths, circuits.attribution_agreement)
        ),
        *(
            f(model, clean)
            for f in (
                circuits.head_scores,
                circuits.ablate_each,
                circuits.shapley_values,
                circuits.attention,
            )
        ),
        *(
            f(model, every)
            for f in (
                circuits.direct_attribution,
                circuits.contributions,
                circuits.pca,
                circuits.probe,
            )
        ),
        *(f(model) for f in (circuits.qk_blocks, circuits.ov_blocks, circuits.composition_scores)),
        circuits.steer(model, every, circuits.find_direction(model, every)),
        quick().over_checkpoints(lambda run: tic.evaluate(run, 2).by_group()),
    ]
    for table in tables:
        figure = viz.plot(table)
        assert figure.layout.xaxis.title.text, table
        assert figure.layout.yaxis.title.text, table
        for changed in (table.iloc[:2], pd.concat({"a": table, "b": table})):
            assert drawn(viz.plot(changed)), changed


def test_a_map_shows_the_tables_numbers_in_their_places(built):
    clean = built.episodes(24, "adjacent")
    table = circuits.patch(built.model, clean, circuits.flip_links(clean), "v")
    trace = viz.plot(table).data[0]
    row, column = np.unravel_index(np.argmax(trace.z), trace.z.shape)
    assert (trace.y[row], trace.x[column]) == ("L1H2", "matching label")
    assert trace.z.max() == table.normalised.max()


def test_another_column_can_be_chosen_and_a_standard_error_stays_with_its_column(built):
    clean = built.episodes(24, "adjacent")
    table = circuits.patch(built.model, clean, circuits.flip_links(clean), by=None)
    assert cells(viz.plot(table.effect.unstack())).equals(cells(viz.plot(table, "effect")))
    assert viz.plot(table).layout.title.text.startswith("Patching z")
    assert cells(viz.plot(table)).loc["L1", "H2"] == table.normalised[1, 2]
    best = table.nlargest(1, "effect")
    assert viz.plot(best).data[0].error_y.array is None
    assert viz.plot(best, "effect").data[0].error_y.array == pytest.approx(1.96 * best.stderr)


def test_attention_shows_every_head_and_names_the_rows_that_were_selected(icl):
    table = circuits.attention(icl.model, icl.episodes(1, "BC"))
    shown = cells(viz.plot(table))
    assert shown.notna().sum(axis=None).sum() == table.size
    assert shown.loc["L1 BC?", "H7 BC"] == table.loc[(1, 7, "BC?"), "BC"].item()
    queries = table.xs("BC?", level="token", drop_level=False)
    shown = cells(viz.plot(queries))
    assert list(shown.index[:2]) == ["L0H0 BC?", "L0H1 BC?"]
    assert shown.columns.is_unique
    assert np.array_equal(shown, queries)


def test_saved_pages_work_offline_and_keep_users_text_as_text(built, tmp_path):
    clean = built.episodes(24, "adjacent").with_roles({HOSTILE: 3})
    figure = viz.plot(circuits.patch(built.model, clean, circuits.flip_links(clean)))
    patterns = circuits.attention(built.model, clean).rename(columns={"AB": HOSTILE})
    for name, drawing in (("figure", figure), ("view", viz.attention_view(patterns))):
        page = in_browser(viz.save(drawing, tmp_path / f"{name}.html"))
        assert "L1H2" in page
        assert "<img src=" not in page
        assert name == "view" or "&lt;b&gt;x&lt;/b&gt;" in page


def test_a_circuit_of_weights_is_a_map(built):
    matrix = circuits.qk_circuit(built.model, (1, 2))
    assert np.array_equal(viz.plot(matrix).data[0].z, matrix)


def test_curves_by_pair_show_the_margin():
    table = quick("iwl").over_checkpoints(lambda at: tic.evaluate(at, 2).by_pair(ordered=False))
    figure = viz.plot(table)
    assert (figure.layout.yaxis.title.text, figure.data[0].name) == ("Margin", "AB")
    assert list(figure.data[0].y) == table.margin[:, "AB"].tolist()


def test_curves_through_training_have_their_intervals_as_bands():
    history = quick("iwl").history
    figure = viz.plot(history, "train_accuracy")
    band = next(trace for trace in figure.data if trace.fill and trace.legendgroup == "inner")
    assert list(band.y) == [*history.inner_high, *history.inner_low[::-1]]


def test_hovering_over_a_sweep_gives_the_cell_and_not_its_place():
    table = pd.DataFrame({"cell": ["n_layers=2", "n_layers=5"], "value": [0.5, 0.75]})
    table = table.assign(model="transformer", measure="accuracy", name="inner", low=0.25, high=1.0)
    trace = viz.group_plot(table).data[0]
    assert (trace.hoverinfo, trace.hovertext[1]) == ("text", "inner, n_layers=5: 0.75 (0.25 to 1)")


def test_a_circuits_tables():
    run = pd.DataFrame({"model": [1.0, 2.0], "circuit": [0.9, 2.1], "empty": [0.1, -0.1]})
    figure = viz.plot(run.rename_axis("episode"))
    points = {trace.name: (list(trace.x), list(trace.y)) for trace in figure.data if trace.name}
    assert points == {"circuit": ([1, 2], [0.9, 2.1]), "empty": ([1, 2], [0.1, -0.1])}
    columns = ["n_edges", "r2", "r2_low", "r2_high", "faithfulness", "random"]
    curve = pd.DataFrame(
        [[4, 0.5, 0.4, 0.6, 0.7, 0.1], [9, 0.9, 0.8, 1, 1.1, 0.2]], columns=columns
    )
    figure = viz.plot(curve.set_index("n_edges"))
    assert everything(figure) == set(curve.to_numpy().flat)
    assert figure.layout.xaxis.type == "log"


def test_figure_4_names_every_point_and_gives_it_an_interval(icl):
    clean = icl.episodes(48, "adjacent")
    figure = ablation_scatter(
        circuits.ablate_each(icl.model, clean), circuits.head_scores(icl.model, clean)
    )
    named = []
    for note in figure.layout.annotations:
        spans = re.findall(r"(\d)(?:–(\d))?", note.text[3:])
        heads = [head for low, high in spans for head in range(int(low), int(high or low) + 1)]
        named += [(int(note.text[1]), head) for head in heads]
    assert sorted(named) == [(layer, head) for layer in range(2) for head in range(8)]
    points = [trace for trace in figure.data if trace.hovertext]
    assert all(min(trace.error_y.arrayminus) > 0 for trace in points)
    shades = {
        text.partition(":")[0]: shade
        for trace in points
        for text, shade in zip(trace.hovertext, trace.marker.color, strict=True)
    }
    curves = viz.plot(icl.head_history, "previous_token")
    assert shades == {trace.name: trace.line.color for trace in curves.data}
    assert len(set(shades.values())) == 16


def test_each_panel_keeps_its_axes_colour_bar_and_guide_line(icl):
    plots = [viz.plot(np.eye(2)), viz.plot(icl.history, "train_accuracy"), viz.plot(np.eye(3))]
    figure = viz.panels(dict(enumerate(plots)))
    layout, maps = figure.layout, list(figure.select_traces({"type": "heatmap"}))
    assert drawn(figure) == pytest.approx(np.concatenate(list(map(drawn, plots))), nan_ok=True)
    assert layout.yaxis3.domain[1] < layout.yaxis.domain[0]
    assert (layout.yaxis2.title.text, layout.shapes[0].yref) == ("Accuracy", "y2")
    assert [each.colorbar.y for each in maps] == [layout.yaxis.domain[0], layout.yaxis3.domain[0]]


def test_static_export_at_a_journals_width(icl, tmp_path):
    browser()
    png, svg, pdf = (
        viz.save(viz.plot(icl.history), tmp_path / f"loss.{kind}", width=89, height=60)
        for kind in ("png", "svg", "pdf")
    )
    assert Image.open(png).size == pytest.approx((89 / 25.4 * 300, 60 / 25.4 * 300), abs=2)
    assert 'width="89.0mm"' in svg.read_text(encoding="utf-8")
    points = float(re.search(rb"/MediaBox \[0 0 ([\d.]+)", pdf.read_bytes())[1])
    assert points == pytest.approx(89 / 25.4 * 72, abs=2)
    drawing = zlib.decompressobj().decompress(pdf.read_bytes().split(b"stream\n")[1])
    left, _, across, _ = map(float, re.search(rb"([\d. ]+) re\nW", drawing)[1].split())
    assert (left, across) == pytest.approx((0, 89 / 25.4 * 300), abs=3)  # it fills the page
    assert viz.save(viz.plot(icl.history), png) == png


@pytest.mark.parametrize("name", ["mine.html", "mine.png"])
def test_a_users_file_is_not_replaced(icl, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(tic.RunFolderError, match="no record of writing"):
        viz.save(viz.plot(icl.history), tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"
