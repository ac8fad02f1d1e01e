"""Figures at a journal's widths, measured as a browser draws them."""

import re

import numpy as np
import pandas as pd
import pytest
from helpers import browser
from playwright.sync_api import sync_playwright
from plotly.colors import qualitative

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.viz import export, labels

# Each piece of text: its height in points, and whether any of it is off the picture.
TEXTS = """() => {
    const svg = document.documentElement, whole = svg.getBoundingClientRect();
    const points = parseFloat(svg.getAttribute("width")) / 25.4 * 72;
    const pointsAUnit = points / svg.viewBox.baseVal.width;
    return [...svg.querySelectorAll("text")].filter(each => each.textContent).map(each => {
        const box = each.getBoundingClientRect();
        const isCut = box.left < -1 || box.top < -2 || box.right > whole.right + 1
            || box.bottom > whole.bottom + 2;
        return [parseFloat(getComputedStyle(each).fontSize) * pointsAUnit, isCut];
    });
}"""


@pytest.fixture(scope="module")
def figures():
    icl = tic.load("icl", device="cpu")
    clean = icl.episodes(24, "adjacent")
    plots = {
        "pairs": viz.plot(tic.evaluate(icl, 4).by_pair()),
        "a map": viz.plot(circuits.patch(icl.model, clean, circuits.flip_links(clean))),
        "attention": viz.plot(circuits.attention(icl.model, clean, [(0, 1)])),
        "a heading that is far too long for one line of a narrow panel, and so has to take two": (
            viz.plot(icl.history, "train_accuracy")
        ),
    }
    title = "Four plots, under a title that takes two lines of a narrow figure and one of a wide"
    return {"panels": viz.panels(plots, title=title), "one": plots["a map"]}


@pytest.mark.parametrize(("name", "width"), [("panels", 89), ("panels", 183), ("one", 89)])
def test_all_text_has_six_points_and_is_on_the_page(figures, name, width, tmp_path):
    path = viz.save(figures[name], tmp_path / "figure.svg", width=width)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser()).new_page(offline=True)
        page.goto(path.as_uri())
        points, is_cut = zip(*page.evaluate(TEXTS), strict=True)
    assert len(points) > 20
    assert min(points) >= 6
    assert not any(is_cut)


@pytest.fixture
def laid_out(monkeypatch, tmp_path):
    """The figure that `save` would draw."""
    seen = []
    monkeypatch.setattr(export, "_picture", lambda figure, *_: seen.append(figure) or b"")
    return lambda figure, **size: viz.save(figure, tmp_path / "f.png", **size) and seen[-1]


def test_panels_take_fewer_columns_and_the_plots_most_of_the_room(figures, laid_out):
    for width, columns in ((89, 1), (183, 2)):
        figure = laid_out(figures["panels"], width=width)
        sides = [
            [each.domain for each in axes]
            for axes in (figure.select_xaxes(), figure.select_yaxes())
        ]
        assert len({int(start * 2) for start, _ in sides[0]}) == columns
        assert np.diff(sides).prod(axis=0).sum() > 0.4
    with pytest.raises(tic.InputError, match="no room"):
        laid_out(figures["panels"], width=89, height=60)


@pytest.mark.parametrize("width", [89, 183])
def test_named_points_keep_the_room_that_their_names_were_placed_in(icl, laid_out, width):
    plots = {
        "long names": viz.plot(circuits.head_scores(icl.model, icl.episodes(24, "adjacent"))),
        "points": viz.plot(circuits.pca(icl.model, icl.episodes(84))),
        "loss": viz.plot(icl.history),
    }
    layout = laid_out(viz.panels(plots, columns=3), width=width).layout
    assert np.ptp(layout.xaxis2.domain) * layout.width >= labels.AREA[0]


def test_a_diagram_is_never_shrunk(icl, laid_out):
    figure = viz.plot(circuits.make_circuit(icl.model, [("embed", (1, 7), "q")]))
    wide = laid_out(figure, width=183)
    assert wide.layout.width - wide.layout.margin.l - wide.layout.margin.r == figure.layout.width
    with pytest.raises(tic.InputError, match=r"needs \d+ by \d+ mm"):
        laid_out(figure, width=50)


def curves(*names):
    return viz.plot(pd.DataFrame(dict.fromkeys(names, (1.0, 2.0))).rename_axis("step"))


def keys(figure):
    return [trace.name for trace in figure.data if trace.showlegend]


def test_panels_share_a_legend_which_says_where_a_colour_has_another_meaning():
    assert keys(viz.panels({1: curves("a", "b"), 2: curves("a", "b")})) == ["a", "b"]
    mixed = viz.panels({1: curves("a", "b"), 2: curves("a", "c")})
    assert keys(mixed) == ["a (A, B)", "b (A)", "c (B)"]


def test_one_call_changes_every_colour_and_the_font(icl):
    def drawn():
        plots = [tic.evaluate(icl, 2).by_pair(), icl.head_history.query("layer == 1")]
        return viz.panels(dict(enumerate(map(viz.plot, plots))))

    ours = {each.lower() for each in viz.style.PALETTE}
    assert ours <= set(re.findall("#[0-9a-f]{6}", drawn().to_json().lower()))
    try:
        viz.set_style(qualitative.Set2, font="Georgia")
        figure = drawn()
    finally:
        viz.set_style()
    assert not ours & set(re.findall("#[0-9a-f]{6}", figure.to_json().lower()))
    assert figure.layout.template.layout.font.family == "Georgia"
    for palette, message in ((["red", "blue"], "needs 8"), (["rde"] * 8, "CSS colours")):
        with pytest.raises(tic.InputError, match=message):
            viz.set_style(palette)
