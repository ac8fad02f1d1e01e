"""The pages, used in a browser. One browser and three pages serve all the tests."""

import re
from copy import deepcopy
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers import QUICK, browser, quick
from playwright.sync_api import expect, sync_playwright
from tiny_language import save_language_model

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.circuits.counterfactuals import with_queries
from ticircuits.language.learner import NOUNS
from ticircuits.pages.explanation import explain
from ticircuits.pages.run_page import run_page

PHONE, DESKTOP = {"width": 360, "height": 640}, {"width": 1280, "height": 800}
TWO_FRAMES = "() => new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
# For each plot that is shown, but for diagrams: its width, and that of its place.
WIDTHS = """[...document.querySelectorAll(".plot")]
    .filter(plot => plot.offsetWidth && plot.layout?.margin.autoexpand !== false)
    .map(plot => [plot.layout?.width, plot.parentElement.clientWidth])"""


@pytest.fixture(scope="module")
def shipped():
    return tic.load("icl", device="cpu")


@pytest.fixture(scope="module")
def explained(shipped):
    return explain(shipped)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    folder = save_language_model("gpt2", tmp_path_factory.mktemp("lm"))
    return tic.language_model(folder, words=NOUNS[:12])


@pytest.fixture(scope="module")
def with_mlps():
    return quick(mlp=True, n_heads=4, n_items=4)


@pytest.fixture(scope="module")
def paths(tmp_path_factory, explained, lm, with_mlps):
    folder = tmp_path_factory.mktemp("pages")
    (folder / "runs.html").write_text(run_page({"icl": explained, "twin": explained}), "utf-8")
    sweep = tic.sweep(
        "iwl",
        seeds=2,
        grid={"n_items": [7, 5], "n_layers": [1]},
        out=folder / "sweep",
        jobs=1,
        progress=False,
        device="cpu",
        **QUICK,
    )
    return {
        "runs": folder / "runs.html",
        "language": tic.report(lm, folder / "language.html"),
        "mlps": tic.report(with_mlps, folder / "mlps.html"),
        "sweep": tic.report(sweep),
        "figure": viz.save(viz.plot(explained.history, "loss"), folder / "figure.html"),
    }


@pytest.fixture(scope="module")
def visit(paths):
    """Opens a page the first time that it is asked for, on a desktop or on a phone."""
    opened, errors = {}, []

    def open_page(name, phone=False):
        if (name, phone) not in opened:
            size = PHONE if phone else DESKTOP
            page = chromium.new_page(viewport=size, has_touch=phone, is_mobile=phone, offline=True)
            page.on("pageerror", lambda error: errors.append(error))
            page.goto(paths[name].as_uri())
            opened[name, phone] = page
        return opened[name, phone]

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser())
        yield open_page
    assert not errors


@pytest.fixture
def tab(visit):
    return visit("runs").locator("#model-1")


def ask(tab, pair, context=1):
    names = tab.get_by_label("Query").locator("option").all_inner_texts()
    tab.get_by_label("Query").select_option(next(name for name in names if name[:2] == pair))
    tab.get_by_label("Context").select_option(str(context))
    return tab.locator(".answer").inner_text().replace("−", "-")


def drawn(tab, part):
    return tab.locator(f"{part} .plot").evaluate("plot => plot.data[0]")


def test_it_opens_on_the_head_that_matters_most_and_keeps_the_chosen_one(tab, shipped):
    changes = circuits.ablate_each(
        shipped.model, shipped.episodes(96, "adjacent", seed=5), metric=circuits.margin
    ).change
    assert tab.locator(".chosen").inner_text() == str(circuits.Head(*changes.idxmin()))
    tab.get_by_role("radio", name="L1H2").check()
    ask(tab, "CB", context=2)
    episode = with_queries(shipped.episodes(3)[1], [(2, 1)])
    assert tab.locator(".tokens span").all_inner_texts() == episode.token_names()
    expected = circuits.attention(shipped.model, episode, [(1, 2)])
    assert np.allclose(drawn(tab, ".episodes")["z"], expected, atol=0.01)


def test_an_answer_is_one_episodes_and_stands_beside_its_pairs_accuracy(tab, shipped, explained):
    accuracy = explained.measures.evaluation.by_pair().accuracy["DB"]
    for context in (1, 3):
        episode = with_queries(shipped.episodes(3)[context - 1], [(3, 1)])
        output = circuits.measure(shipped.model, episode, circuits.output)
        text = ask(tab, "DB", context)
        said = re.search(r"one episode the model outputs (\S+), and so picks (.)", text)
        assert float(said[1]) == pytest.approx(output, abs=0.006)
        assert said[2] == ("D" if output > 0 else "B")
        assert f"The right answer is B. Over 1,024 contexts it gets {accuracy:.1%} of DB" in text


def assert_bars_are(tab, evaluation):
    bars, pairs = drawn(tab, ".switches"), evaluation.by_pair(ordered=False)
    assert bars["x"] == list(pairs.index)
    assert np.allclose(bars["y"], pairs.margin, atol=1e-3)
    assert np.allclose(bars["error_y"]["array"], pairs.margin_high - pairs.margin, atol=1e-3)


def test_the_switches_give_what_evaluate_gives_with_those_heads_ablated(tab, shipped, explained):
    assert_bars_are(tab, explained.measures.evaluation)
    for head in (1, 4):
        tab.get_by_role("checkbox", name=f"L1H{head}").uncheck()
    with circuits.ablate(shipped.model, [(1, 1), (1, 4)]):
        assert_bars_are(tab, tic.evaluate(shipped))


def test_back_leaves_the_controls_and_the_answers_in_step(visit, paths):
    page = visit("runs")
    page.get_by_role("tab", name="twin").click()
    tab = page.locator("#model-2")
    answer = ask(tab, "GA")
    tab.get_by_role("checkbox", name="L1H7").uncheck()
    bars = drawn(tab, ".switches")["y"]
    page.goto("about:blank")
    page.go_back()
    expect(tab.get_by_label("Query")).to_have_value("GA (both terminal)")
    expect(tab.locator(".answer")).to_have_text(answer.replace("-", "−"))
    assert not tab.get_by_role("checkbox", name="L1H7").is_checked()
    assert drawn(tab, ".switches")["y"] == bars
    page.get_by_role("tab", name="icl").click()


def test_the_keyboard_moves_between_tabs_and_picks_a_head(visit, tab):
    page = visit("runs")
    page.get_by_role("tab", name="icl").focus()
    for key, shown in (("End", 2), ("ArrowRight", 1), ("ArrowLeft", 2), ("Home", 1)):
        page.keyboard.press(key)
        assert page.get_by_role("tabpanel").get_attribute("id") == f"model-{shown}"
    tab.get_by_role("radio", name="L0H3").check()
    tab.get_by_label("Context").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    assert tab.locator(".chosen").inner_text() == "L0H4"


def test_changing_the_query_keeps_nothing(visit):
    page = visit("language")
    tools = page.context.new_cdp_session(page)

    def after_changes(count):
        page.get_by_label("Query").evaluate(
            """(choice, count) => { for (let n = 0; n < count; n++) {
                choice.selectedIndex = n % choice.length;
                choice.dispatchEvent(new Event("change", {bubbles: true}));
            } }""",
            count,
        )
        page.evaluate(TWO_FRAMES)
        tools.send("HeapProfiler.collectGarbage")
        counts = tools.send("Memory.getDOMCounters")
        heap = tools.send("Runtime.getHeapUsage")["usedSize"]
        return np.array([heap, counts["nodes"], counts["jsEventListeners"]])

    start = after_changes(1)
    assert (after_changes(20) < 1.25 * start).all()


def test_a_language_models_answer_has_its_words_and_both_outputs(visit, lm):
    tab = visit("language").locator("#model-1")
    text = ask(tab, "BD")
    words = dict(re.findall(r"([A-G]) = (\w+)", tab.locator(".words").inner_text()))
    tokens = tab.locator(".tokens span").all_text_contents()
    assert [token.strip() for token in tokens[-3:-1]] == [words["B"], words["D"]]

    def raw(first, second):
        prompt = "".join([*tokens[1:-3], f" {words[first]} {words[second]}:"]).replace("↵", "\n")
        ids = lm.model.tokenizer(prompt, add_special_tokens=False)["input_ids"]
        yes, no = lm.model.tokenizer.convert_tokens_to_ids([" yes", " no"])
        logits = lm.model(lm.episodes(1).tokens.new_tensor([[0, *ids]]))[0, -1]
        return (logits[yes] - logits[no]).item()

    expected = [raw("B", "D"), raw("D", "B"), (raw("B", "D") - raw("D", "B")) / 2]
    said = [float(number) for number in re.findall(r"(?:outputs|output is) (-?\d+\.\d+)", text)]
    assert said == pytest.approx(expected, abs=0.007)


def test_a_language_model_has_no_switches(visit):
    assert not visit("language").get_by_role("checkbox").count()


def test_where_heads_do_not_add_up_one_is_off_at_a_time(visit, with_mlps):
    tab = visit("mlps").locator("#model-1")
    for head in (0, 2):
        tab.get_by_role("checkbox", name=f"L1H{head}").uncheck()
    assert tab.get_by_role("checkbox", name="L1H0").is_checked()
    with circuits.ablate(with_mlps.model, [(1, 2)]):
        assert_bars_are(tab, tic.evaluate(with_mlps))


def test_a_head_has_one_role_on_the_page(tab, explained):
    scores, table = explained.measures.scores, explained.circuit.table
    assert table[scores.columns].equals(scores.loc[table.index])
    roles = tab.locator(".heads small").all_inner_texts()
    assert f"task {roles.count('induction')} of its 16 heads" in tab.page.inner_text(".cards")


def test_the_circuit_is_told_in_words_and_has_one_r2(tab, explained):
    circuit = explained.circuit
    assert tab.locator("li").all_inner_texts() == circuit.text.splitlines()
    said = re.search(r"kept (\d+) of .* an R² of (\d\.\d+)", tab.inner_text())
    assert (int(said[1]), float(said[2])) == (len(circuit), round(circuit.r2, 2))
    searched = tab.get_by_role("row", name="Another episode's values").get_by_role("cell")
    assert searched.nth(1).inner_text().startswith(said[2])


def test_a_phone_shows_the_whole_of_a_small_circuit(visit):
    labels = visit("runs", phone=True).locator("#model-1 h4:text-is('The circuit') + * .annotation")
    boxes = [label.bounding_box() for label in labels.all()]
    assert len(boxes) > 5
    assert all(0 < box["x"] < PHONE["width"] - box["width"] for box in boxes)


@pytest.mark.parametrize("name", ["runs", "sweep"])
def test_a_phone_shows_a_verdict_first_and_every_name(visit, name):
    page = visit(name, phone=True)
    verdict = page.locator(".lead span").first
    assert re.search("does not infer|did not learn", verdict.inner_text())
    assert verdict.bounding_box()["y"] < PHONE["height"] / 2
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    counts = page.evaluate(
        """[...document.querySelectorAll(".js-plotly-plot")].flatMap(plot => [..."xy"].map(side => {
            const axis = plot.layout[side + "axis"];
            const names = axis.ticktext?.length ?? (axis.type === "category" && axis.range[1]);
            return [Math.floor(names), plot.querySelectorAll(`.${side}tick text`).length];
        }))"""
    )
    assert max(names for names, _ in counts) >= 20
    assert all(shown >= names for names, shown in counts)


@pytest.mark.parametrize("name", ["runs", "figure"])
def test_a_swipe_over_a_plot_scrolls_the_page(visit, name):
    page = visit(name, phone=True)
    page.add_style_tag(content="body { padding-bottom: 2000px }")
    plot = page.locator(".js-plotly-plot").first
    plot.evaluate("plot => scrollBy(0, plot.getBoundingClientRect().top - 100)")
    state = "plot => [scrollY, JSON.stringify([plot.layout.xaxis.range, plot.layout.yaxis.range])]"
    top, ranges = plot.evaluate(state)
    tools, start = page.context.new_cdp_session(page), plot.bounding_box()["y"] + 150
    for kind, rise in [("touchStart", 0), *(("touchMove", 20 * n) for n in range(1, 6))]:
        point = {"x": 200, "y": start - rise}
        tools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    tools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"scrollY > {top + 40}", timeout=10_000)
    assert plot.evaluate(state)[1] == ranges


@pytest.mark.parametrize("name", ["runs", "sweep"])
def test_plots_fit_the_window_as_it_changes_and_the_paper(visit, name):
    page = visit(name)
    for width in (700, 1024):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(f"{WIDTHS}.every(([plot, place]) => plot === place)", timeout=20_000)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    # In one task, as when it prints: nothing that waits for a later frame has time to run.
    widths, page_width, cut_off = page.evaluate(
        f"""() => {{
            dispatchEvent(new Event("beforeprint"));
            const cut = [...document.querySelectorAll(".scroll")]
                .filter(place => place.scrollWidth > place.clientWidth + 1);
            const found = [{WIDTHS}, document.body.scrollWidth, cut.length];
            dispatchEvent(new Event("afterprint"));
            return found;
        }}"""
    )
    assert len(widths) >= page.locator(".grid .plot").count() - 2
    assert all(place <= plot < 1.2 * place for plot, place in widths)
    assert page_width <= 700 and not cut_off


@pytest.mark.parametrize(
    ("name", "training"),
    [
        ("runs", "trained for 2,000 steps on a new set of items"),
        ("language", "no training here"),
        ("sweep", "steps on pairs of one fixed set of items"),
    ],
)
def test_a_page_names_the_paper_its_terms_and_the_training(visit, name, training):
    page = visit(name)
    assert "arXiv:2506.04289" in page.inner_text("body")
    assert training in page.inner_text("body")
    assert {"Margin", "Inner pair", "Induction head"} <= set(page.locator("dt").all_text_contents())


def test_a_sweep_says_why_a_cell_has_no_claims(visit):
    page = visit("sweep")
    assert page.locator(".verdicts").count() == 1
    assert page.inner_text("body").count("another task (n_items=5), so the paper's claims") == 1


def test_a_sweep_plots_only_the_settings_that_vary(visit):
    titles = visit("sweep").get_by_role("heading", name="Accuracy against").all_inner_texts()
    assert titles == ["Accuracy against n_items"]


def test_the_headline_asks_about_a_pair_that_needs_inference(visit):
    assert visit("runs").inner_text("h1").endswith("that B beats D?")


def test_a_tiny_output_still_picks_an_item(visit, paths, explained):
    numbers = deepcopy(explained.explorer)
    at = [pair["name"] for pair in numbers["pairs"]].index("DB")
    numbers["contexts"][0]["queries"][at]["output"] = -0.0004
    paths["tiny"] = paths["runs"].with_name("tiny.html")
    paths["tiny"].write_text(run_page({"icl": replace(explained, explorer=numbers)}), "utf-8")
    assert "outputs -0.0004, and so picks B" in ask(visit("tiny").locator("#model-1"), "DB")
    said = [query["output"] for query in explained.explorer["contexts"][0]["queries"]]
    assert any(output != round(output, 3) for output in said)


def test_another_tab_opens_at_the_explorer_with_the_same_question(visit):
    page = visit("runs")
    first, second = page.locator("#model-1"), page.locator("#model-2")
    answer = ask(first, "FC", context=3)
    first.get_by_role("heading", name="Ask it a pair").evaluate("each => each.scrollIntoView()")
    was = first.get_by_label("Query").bounding_box()["y"]
    page.get_by_role("tab", name="twin").click()
    page.evaluate(TWO_FRAMES)
    assert second.get_by_label("Query").bounding_box()["y"] == pytest.approx(was, abs=3)
    assert second.locator(".answer").inner_text().replace("−", "-") == answer
    page.get_by_role("tab", name="icl").click()


def test_circuitsvis_shows_each_models_heads_and_is_mounted_once(visit, tab):
    page = visit("runs")
    for _ in range(3):
        tab.locator(".view summary").click()
        page.evaluate(TWO_FRAMES)
    expect(tab.locator(".view")).to_contain_text("L1H7")
    assert tab.locator(".view canvas").count() == 16 + 1  # and the one that is enlarged
    assert page.locator("#model-2 .view canvas").count() == 0
    tab.locator(".view summary").click()


def test_the_plots_and_the_explorer_name_the_same_mirror_heads(tab):
    labels = tab.locator(".heads label:has(small:text-is('mirror'))").all_inner_texts()
    names = tab.locator(".js-plotly-plot").evaluate_all(
        "plots => plots.flatMap(plot => plot.data.map(trace => trace.name ?? ''))"
    )
    plotted = [name[:4] for name in names if re.fullmatch(r"L\dH\d mirror", name)]
    assert plotted == [label.split()[0] for label in labels] == ["L1H1"]


def test_on_a_phone_no_name_covers_another_and_a_cut_plot_says_so(visit):
    page = visit("runs", phone=True)
    page.evaluate(TWO_FRAMES)
    names = page.locator("#model-1 h4:text('residual stream') + * .annotation text:visible")
    boxes = [name.bounding_box() for name in names.all()]
    assert len(boxes) > 10
    for a, b in combinations(boxes, 2):
        is_beside = a["x"] + a["width"] <= b["x"] or b["x"] + b["width"] <= a["x"]
        assert is_beside or abs(a["y"] - b["y"]) >= a["height"] - 2.5
    cut_and_hinted = page.locator("#model-1 .scroll:has(> .plot)").evaluate_all(
        "all => all.map(one => [one.scrollWidth > one.clientWidth, !one.nextSibling.hidden])"
    )
    assert {tuple(each) for each in cut_and_hinted} == {(True, True), (False, False)}


def test_the_keyboards_focus_is_never_under_the_tabs(visit):
    page = visit("runs", phone=True)
    page.locator("#model-1 summary").last.focus()
    for _ in range(14):
        page.evaluate("scrollBy(0, document.activeElement.getBoundingClientRect().top - 60)")
        page.keyboard.press("Shift+Tab")
        top, bar = page.evaluate(
            """[document.activeElement.getBoundingClientRect().top,
                document.querySelector(".tabs").getBoundingClientRect().bottom]"""
        )
        assert top >= bar


def test_each_subject_has_a_card_and_nulls_and_ceilings_are_marked(visit, paths):
    random = np.random.default_rng(0)
    pairs = np.sort(random.permuted(np.tile(np.arange(1, 6), (240, 1)), axis=1)[:, :2])
    table = pd.DataFrame(pairs, columns=["a", "b"]).assign(who=np.repeat(["s1", "s2", "s3"], 80))
    table["picked"] = table.a.where(random.random(240) < 0.8, table.b)
    trials = tic.read_trials(table, subject="who", first="a", second="b", choice="picked")
    path = paths["runs"].with_name("subjects.html")
    paths["subjects"] = tic.report(tic.compare(trials, ["rl_elo"]), path)
    cards = visit("subjects").locator("h3:text('subject\\'s fits') ~ details")
    right = (table.picked == table.a).groupby(table.who).mean()
    lines = [line.partition(";")[0] for line in cards.locator("summary").all_inner_texts()]
    assert lines == [f"{who}: {share:.1%} right in 80 trials" for who, share in right.items()]
    for card in cards.all():
        learners = card.locator("td:first-child").all_text_contents()
        assert {"rl_elo", "distance (null)", "other subjects (ceiling)"} <= set(learners)
        best = next(name for name in learners if "ceiling" not in name)
        assert card.locator("summary").inner_text().endswith(f", {best} scores highest")
