"""The report, used in a browser."""

import numpy as np
from helpers import browser
from playwright.sync_api import sync_playwright

import ticircuits as tic
from ticircuits import circuits
from ticircuits.pages.explanation import explain
from ticircuits.pages.explorer import one_context
from ticircuits.pages.run_page import run_page
from ticircuits.tasks.counterfactuals import with_queries


def test_a_reader_clicks_through_it_on_a_phone(icl, tmp_path):
    path = tmp_path / "report.html"
    runs = {"iwl": explain(tic.load("iwl")), "icl": explain(icl)}
    path.write_text(run_page(runs), encoding="utf-8")
    assert path.stat().st_size < 10e6
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser())
        page, errors = chromium.new_page(viewport={"width": 390, "height": 800}, offline=True), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())
        tab = page.locator("#model-2")
        assert not tab.is_visible()
        page.get_by_role("tab", name="icl").click()
        assert tab.get_by_text("The paper's Figure 4").is_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

        tab.locator("select").select_option("GA (both terminal)")
        episode = with_queries(icl.episodes(1), [(6, 0)])
        output = circuits.measure(icl.model, episode, circuits.output)
        assert f"outputs {output:.2f}, and so picks A" in tab.locator(".answer").inner_text()
        assert tab.locator(".tokens span").all_inner_texts() == episode.token_names()
        tab.locator(".attention canvas").first.wait_for()

        for head in (0, 3):
            tab.get_by_label(f"L1H{head}").uncheck()
        drawn = tab.locator(".switches .plot").evaluate("plot => plot.data[0].y")
        episodes = icl.episodes(runs["icl"].switches["episodes"])
        with circuits.ablate(icl.model, [(1, 0), (1, 3)]):
            margins = circuits.per_episode(icl.model, episodes, circuits.margin)
        assert np.allclose(drawn, margins.reshape(-1, 21, 2).mean(dim=(0, 2)), atol=0.005)

        page.evaluate("dispatchEvent(new Event('beforeprint'))")
        assert page.locator("[data-figure]").count() == 0
        assert not errors


def test_the_explorer_stores_each_querys_own_attention(built):
    episode = built.episodes(1)
    stored = one_context(built.model, episode, circuits.head_scores(built.model, built.episodes(4)))
    query = next(query for query in stored["queries"] if query["pair"] == "CB")
    expected = circuits.attention(built.model, with_queries(episode, [(2, 1)]), [(1, 2)])
    head = stored["heads"].index("L1H2")
    assert np.allclose(stored["context"][head] + query["rows"][head], expected, atol=0.006)
