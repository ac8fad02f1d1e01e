"""The docs' code, the examples and the notebook all run. Their training is cut short."""

import os
import re
import runpy
import shlex
from dataclasses import replace
from functools import partial

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import typer.main
from helpers import QUICK, ROOT, browser, quick
from tiny_language import save_language_model

import ticircuits as tic
from ticircuits import circuits, cli, viz
from ticircuits.circuits.edges import discovery
from ticircuits.config import SHIPPED, resolve
from ticircuits.config.sections import KEYS
from ticircuits.language import learner
from ticircuits.model import Transformer

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


@pytest.fixture
def short_training(monkeypatch, tmp_path):
    """Training is cut to a few steps, and a tiny language model stands in for those on the hub."""
    monkeypatch.chdir(tmp_path)
    short = {"steps": 4, "records": 1, "progress": False}
    for name, function in (("train", tic.train), ("sweep", tic.sweep)):
        monkeypatch.setattr(
            tic, name, lambda recipe, f=function, **k: f(recipe, **k | short), raising=False
        )
    load = learner.load_model

    def load_stand_in(name, *arguments, **options):
        monkeypatch.setattr(discovery, "_require_behaviour", lambda *_: None)  # it is untrained
        names = (" Mary", " John", " Ann", " Tom")
        return load(save_language_model("gpt2", tmp_path / name, names), *arguments, **options)

    monkeypatch.setattr(learner, "load_model", load_stand_in)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, short_training, capsys):
    exec("\n".join(blocks(page, "python")), {})
    printed = capsys.readouterr().out
    assert printed
    shown = "".join(blocks(page, "text")).splitlines()
    assert [line for line in shown if "→" in line and line not in printed] == []  # a circuit's


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_commands_parse_and_links_lead_somewhere(page, tmp_path):
    commands = typer.main.get_command(cli.app).commands
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("ticircuits "):
            _, name, *arguments = shlex.split(line, comments=True)
            assert commands[name].make_context(name, arguments).params
    for block in blocks(page, "toml"):
        (tmp_path / "e.toml").write_text(block)
        assert resolve(tmp_path / "e.toml").changes
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]


def test_every_setting_and_preset_is_documented():
    text = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    assert [name for name in (*KEYS, *tic.PRESETS) if f"`{name}`" not in text] == []


def test_the_changelog_gives_the_old_regression_recipe(tmp_path):
    (tmp_path / "e.toml").write_text(blocks(ROOT / "CHANGELOG.md", "toml")[-1])
    stored = resolve(ROOT / "tests/data/format-1-unfinished/config.json").config
    shrunk = {"item_width", "n_positions", "n_heads", "d_head", "contexts", "steps", "n_items"}
    differing = resolve(tmp_path / "e.toml").config.differences(stored)
    assert set(differing) == shrunk | {"records", "checkpoints"}


def test_the_readmes_example_prints_what_it_shows(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    exec(blocks(PAGES[0], "python")[0], {})
    printed, shown = (
        list(map(float, re.findall(r"\d\.\d+", text)))
        for text in (capsys.readouterr().out, blocks(PAGES[0], "text")[0])
    )
    assert printed == pytest.approx(shown, abs=0.011)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if re.search(r"\d<!--", p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_every_number_is_that_of_the_row_that_it_names(page):
    """A number is followed by <!--study/cell/measure/name-->, and by /model for another model."""
    text = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8")).replace("−", "-")
    cited = r"(-?[\d.]+)(?: \[(-?[\d.]+), (-?[\d.]+)\])?<!--(.*?)-->"
    found = re.findall(cited, text)
    for *numbers, place in found:
        study, *key = place.split("/")
        table = pd.read_csv(ROOT / f"docs/results/{study}.csv", dtype={"name": str})
        table = table.set_index(["cell", "measure", "name", "model"])
        row = table.loc[(*key, "transformer")[:4]]
        for number, value in zip(numbers, row[["value", "low", "high"]], strict=True):
            if number:
                digits = len(number.partition(".")[2])
                assert abs(float(number) - value) <= 0.5001 * 10**-digits, place
    assert found
    rest = re.sub(rf"{cited}|`.*?`|\(http.*?\)|arXiv:\S+|Python 3.11|\*[\d., ]+\*", "", text)
    assert (
        re.findall(r"\d\.\d\d+", rest) == []
    )  # in italics is a figure from the paper, or a setting


@pytest.mark.parametrize(
    "script",
    [
        p
        for p in sorted(ROOT.glob("examples/*.py"))
        if not re.match("gpt2|authors|drawing|figure", p.name)
    ],
    ids=lambda p: p.name,
)
def test_examples(script, short_training, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("number", "letters"),
    [(2, "ABCDEF"), (3, "ABCDEF"), (4, "ABCDEF"), (5, "ABCDEF"), (6, "ABCDE")],
)
def test_each_of_the_papers_figures_fits_a_page(number, letters, monkeypatch, tmp_path):
    saved = {}
    monkeypatch.setattr(
        viz, "save", lambda what, path, **size: saved.update({path.name: (what, size)})
    )
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", [""])
    runpy.run_path(str(ROOT / f"examples/figure{number}.py"), run_name="__main__")
    figure, size = saved[f"figure{number}.pdf"]
    assert size["width"] == 183
    assert size.get("height", 183 * figure.layout.height / figure.layout.width) <= 200
    headings = [note.text for note in figure.layout.annotations if note.name]
    assert "".join(heading[3] for heading in headings) == letters
    keys = [trace.name for trace in figure.data if trace.showlegend]
    assert not [name for name in keys if "(" in name]  # so no colour has two meanings
    assert ("figure4-attention.html" in saved) == (number == 4)


def test_several_runs_get_a_figure_each(monkeypatch, tmp_path):
    folders = [quick("iwl", seed=n, out=tmp_path / f"{n}/run").folder for n in range(2)]
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["", *map(str, folders), "--out", str(tmp_path / "f.html")])
    runpy.run_path(str(ROOT / "examples/figure2.py"), run_name="__main__")
    assert len({path.read_bytes() for path in tmp_path.glob("*.html")}) == 2


def authors_clone():
    if not (clone := os.environ.get("TICIRCUITS_AUTHORS")):
        pytest.skip("set TICIRCUITS_AUTHORS to a clone of the authors' repository")
    return clone


def test_the_authors_figures(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["", authors_clone(), "--seed", "0", "--out", str(tmp_path)])
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples/authors_weights.py"), run_name="__main__")
    assert len(list(tmp_path.glob("*.html"))) == 2


def made_up_subjects(folder):
    random = np.random.default_rng(0)
    high, low = np.sort(random.permuted(np.tile(np.arange(1, 8), (200, 1)), axis=1)[:, :2]).T
    columns = {"id": np.arange(200) // 100, "trial": 0, "phase": 22, "Session": 1}
    table = pd.DataFrame(columns).assign(rightone=high, distractor=low, response=high)
    for name in ("Humans-TI.csv", "RGMDL3-TI.csv"):
        table.to_csv(folder / name)
    return ["--data", str(folder)]


@pytest.mark.parametrize(
    "name", [p.stem for p in sorted(ROOT.glob("examples/studies/*.py")) if p.stem != "common"]
)
def test_studies_regenerate_the_published_cells(name, short_training, monkeypatch, tmp_path):
    sweep, train, saved = tic.sweep, tic.train, []

    def tiny_sweep(recipes, *, out, seeds, items, grid=None, **changes):
        small = {key: value for key, value in QUICK.items() if key != "n_positions"}
        if "start" in changes:  # which fixes the architecture
            small = {}
        return sweep(recipes, out=out, seeds=1, grid=grid, jobs=1, **small | changes)

    def shipped(preset, **options):
        if "start" in options:
            return train(preset, **options)
        kept = options.pop("checkpoints", None) or [0]
        if preset in SHIPPED and options.keys() <= {"seed", "items", "out", "records"}:
            run = tic.load(preset)
        else:
            run = train(preset, **{"item_width": 8} | options | {"contexts": 4, "out": None})
        return replace(run, checkpoints=dict.fromkeys(kept, Transformer(run.config).weights))

    monkeypatch.setattr(tic, "sweep", tiny_sweep)
    monkeypatch.setattr(circuits, "find_circuit", partial(circuits.find_circuit, budget=0))
    monkeypatch.setattr(tic, "train", shipped)
    monkeypatch.setattr(viz, "save", lambda figure, path, **_: saved.append(figure))
    monkeypatch.syspath_prepend(ROOT / "examples/studies")
    options = ["--runs", str(tmp_path), "--results", str(tmp_path), "--seeds", "1"]
    if name == "authors":
        options += ["--clone", authors_clone(), "--seeds", "5"]
    monkeypatch.setattr(
        "sys.argv", [name, *options, *made_up_subjects(tmp_path) * (name == "subjects")]
    )
    runpy.run_path(str(ROOT / f"examples/studies/{name}.py"), run_name="__main__")
    ours, published = (
        pd.read_csv(folder / f"{name}.csv") for folder in (tmp_path, ROOT / "docs/results")
    )
    assert set(ours.cell) == set(published.cell)
    assert name == "figure6" or saved[0].layout.title.text


def test_the_notebook(tmp_path):
    browser()
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", 4)
    assert all(cell.outputs for cell in notebook.cells if cell.cell_type == "code")  # as stored
    assert (ROOT / "examples/tutorial.ipynb").stat().st_size < 2_000_000  # 1.3 MB is circuitsvis
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert all(cell.outputs for cell in notebook.cells if cell.cell_type == "code")
