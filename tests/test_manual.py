"""The built manual, opened from disk in a browser that has no network."""

import inspect
import shutil
import subprocess
import sys
from urllib.parse import unquote, urldefrag

import pytest
from helpers import ROOT, browser
from playwright.sync_api import expect, sync_playwright
from public_api import METHODS, PUBLIC

pytest.importorskip("zensical")

# Most of these also begin a page's title or another name.
SEARCHES = {
    "train": "train",
    "sweep": "sweep",
    "Sweep": "Sweep",
    "tic.compare()": "compare",
    "preset": "preset",
    "margin": "circuits.margin",
    "circuits.patch": "circuits.patch",
    "find_circuit": "circuits.find_circuit",
    "save": "viz.save",
    "Run.save": "Run.save",
}
# For each heading, the name and the default in each row of its table of parameters.
READ_TABLES = """headings => Object.fromEntries(headings.map(heading => {
    const titles = heading.parentNode.querySelectorAll(":scope > .doc-contents > p");
    const title = [...titles].find(each => each.textContent === "Parameters:");
    const rows = [...title?.nextElementSibling.querySelectorAll("tbody tr") ?? []];
    return [heading.id, rows.map(row => [0, 3].map(n => row.cells[n].textContent.trim()))];
}))"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    for name in ("docs", "src"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("pretrained"))
    for name in ("mkdocs.yml", "CHANGELOG.md"):
        shutil.copy(ROOT / name, folder)
    subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=folder, check=True)
    return folder / "build/site"


@pytest.fixture(scope="module")
def page():
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser()).new_page(offline=True)
        faults = []
        page.on("pageerror", faults.append)
        page.on("request", lambda to: to.url.startswith("http") and faults.append(to.url))
        yield page
        assert faults == []


def test_every_link_and_picture_leads_somewhere(site, page):
    links, places = set(), {path.as_uri() for path in site.rglob("*") if path.is_file()}
    for path in sorted(set(site.glob("*.html")) - {site / "404.html"}):
        page.goto(path.as_uri())
        links |= set(page.locator("a[href], img").evaluate_all("e => e.map(x => x.href ?? x.src)"))
        ids = page.locator("[id]").evaluate_all("all => all.map(each => each.id)")
        places |= {f"{path.as_uri()}#{name}" for name in ids}
    local = {link if urldefrag(link).fragment else urldefrag(link).url for link in links}
    local = {unquote(link) for link in local if link.startswith("file:")}
    assert any(link.endswith(".svg") for link in local)
    assert local - set(map(unquote, places)) == set()


def is_required(parameter):
    is_many = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_many


def test_the_api_page_lists_each_argument_as_the_signature_has_it(site, page):
    page.goto((site / "api.html").as_uri())
    tables = page.locator(".doc-heading").evaluate_all(READ_TABLES)
    assert (PUBLIC | METHODS).keys() - tables.keys() == set()
    wrong = []
    for name, each in (PUBLIC | METHODS).items():
        if inspect.isclass(each) and not tables[name]:  # users do not make it themselves
            continue
        shown = [(argument.strip("*"), default == "required") for argument, default in tables[name]]
        parameters = inspect.signature(each).parameters.values()
        real = [(p.name, is_required(p)) for p in parameters if p.name != "self"]
        if sorted(shown) != sorted(real):
            wrong.append(f"{name}: {sorted(set(shown) ^ set(real))}")
    assert not wrong, "\n".join(wrong)


def test_a_search_for_a_name_finds_its_entry_first(site, page):
    page.goto((site / "index.html").as_uri())
    page.keyboard.press("Control+k")
    box, first = page.get_by_placeholder("Search"), page.locator("ol > li > a").first
    for words, name in SEARCHES.items():
        box.fill(words)
        expect(first).to_have_attribute("href", f"{(site / 'api.html').as_uri()}#ticircuits.{name}")
    for words in ("logit lens", "logit difference", "neuron"):
        box.fill("unfilled")
        expect(first).to_contain_text("Loading")
        box.fill(words)
        best = page.locator("ol > li > a").nth(0).or_(page.locator("ol > li > a").nth(1))
        expect(best.filter(has_text="Logit difference, logit lens and neurons")).to_have_count(1)
    box.fill("unfilled")
    first.filter(has_text="Loading").click()
    expect(page.locator("h1")).to_contain_text("language model")
