"""Imports point one way, and the analyses meet TransformerLens in one place."""

import ast
import gc
import inspect
import re
from importlib import import_module

import typer.main
from helpers import ROOT

import ticircuits as tic
from ticircuits.cli import app

SOURCE = ROOT / "src/ticircuits"
# Each imports only those before it. docs/architecture.md gives the same order.
ORDER = [
    *(
        "lazy",
        "errors",
        "boundary",
        "config",
        "workers",
        "intervals",
        "files",
        "runtime",
        "spreadsheets",
        "items",
    ),
    *("tasks", "model", "folder", "run", "circuits", "behaviour", "language", "training"),
    *("trials", "viz", "study", "pages", "reproduction", "cli"),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCE.rglob("*.py"):
        own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        used = {name.split(".")[1] for name in imports(path) if name.startswith("ticircuits.")}
        if not own.startswith("__"):
            assert used <= set(ORDER[: ORDER.index(own) + 1]), path


def test_circuits_imports_transformer_lens_in_one_place():
    paths = (SOURCE / "circuits").rglob("*.py")
    users = [p.name for p in paths if any(n.startswith("transformer_lens") for n in imports(p))]
    assert users == ["anatomy.py"]


def names_in(path):
    tree = ast.parse(path.read_text(encoding="utf-8"))
    return {getattr(node, "id", getattr(node, "attr", None)) for node in ast.walk(tree)}


def test_no_analysis_knows_our_own_model_class():
    ours = {"Transformer", "ContentEmbed", "OneHotPosition", "VariantAttention", "run_config"}
    for path in (SOURCE / "circuits").rglob("*.py"):
        assert not names_in(path) & ours, path
        assert not any("model.transformer" in name for name in imports(path)), path


def test_analyses_read_no_part_of_a_model_past_the_seam():
    for path in (SOURCE / "circuits").rglob("*.py"):
        if path.parent.name != "subject":
            assert not re.search(r"(model|anatomy)\.(cfg|blocks)\b", path.read_text("utf-8")), path


def test_the_benchmark_suite_has_every_public_function_and_command(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    named = {word for name in import_module("cases").CASES for word in re.split("[ ,]", name)}
    modules = {"": [tic, tic.circuits], "viz.": [tic.viz], "reference.": [tic.reference]}
    public = {
        prefix + name
        for prefix, group in modules.items()
        for module in group
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    commands = set(typer.main.get_command(app).commands)
    assert public | commands <= named


def test_a_lazy_import_leaves_the_garbage_collector_as_it_was():
    assert gc.isenabled() and not hasattr(tic, "no_such_name") and gc.isenabled()
    gc.disable()
    try:
        assert tic.train and not gc.isenabled()
    finally:
        gc.enable()
