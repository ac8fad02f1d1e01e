"""The docs' code, the examples and the notebook all run. Their training is cut short."""

import re
import runpy
import shlex

import nbclient
import nbformat
import pandas as pd
import pytest
import typer.main
from helpers import QUICK, ROOT

import ticircuits as tic
from ticircuits import circuits, cli, viz
from ticircuits.config import resolve
from ticircuits.config.sections import KEYS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", page.read_text(encoding="utf-8"))


@pytest.fixture
def short_training(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    short = {"steps": 4, "records": 1, "progress": False}
    for name, function in (("train", tic.train), ("sweep", tic.sweep)):
        monkeypatch.setattr(
            tic, name, lambda recipe, f=function, **k: f(recipe, **k | short), raising=False
        )


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, short_training, capsys):
    exec("\n".join(blocks(page, "python")), {})
    assert capsys.readouterr().out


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


def test_every_public_name_setting_and_preset_is_documented():
    pages = {
        "api": [*tic.__all__, *circuits.__all__, *viz.__all__],
        "settings": [*KEYS, *tic.PRESETS],
    }
    for page, names in pages.items():
        text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
        assert [name for name in names if not re.search(rf"[`.]{name}[`(]", text)] == []


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda p: p.name)
def test_examples(script, short_training, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert re.search(r"\d\.\d", capsys.readouterr().out)


@pytest.mark.parametrize("name", [p.stem for p in sorted(ROOT.glob("docs/results/*.png"))])
def test_studies_regenerate_the_published_cells(name, monkeypatch, tmp_path):
    sweep, saved = tic.sweep, []

    def tiny_sweep(recipes, *, out, seeds, items, grid=None, **changes):
        small = {key: value for key, value in QUICK.items() if key != "n_positions"}
        if "start" in changes:  # which fixes the architecture
            small = {"steps": 6, "records": 2}
        return sweep(
            recipes, out=out, seeds=1, grid=grid, jobs=1, progress=False, **small | changes
        )

    monkeypatch.setattr(tic, "sweep", tiny_sweep, raising=False)
    monkeypatch.setattr(viz, "save", lambda figure, path, **_: saved.append(figure))
    monkeypatch.syspath_prepend(ROOT / "examples/studies")
    monkeypatch.setattr("sys.argv", [name, "--runs", str(tmp_path), "--results", str(tmp_path)])
    runpy.run_path(str(ROOT / f"examples/studies/{name}.py"), run_name="__main__")
    ours, published = (
        pd.read_csv(folder / f"{name}.csv") for folder in (tmp_path, ROOT / "docs/results")
    )
    assert set(ours.cell) == set(published.cell)
    assert saved[0].data


def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples/tutorial.ipynb", 4)
    nbclient.NotebookClient(
        notebook, timeout=300, resources={"metadata": {"path": tmp_path}}
    ).execute()
    assert all(cell.outputs for cell in notebook.cells if cell.cell_type == "code")
