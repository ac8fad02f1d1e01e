"""What a report says, and where it is written."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import quick
from typer.testing import CliRunner

import ticircuits as tic
from ticircuits import circuits
from ticircuits.cli import app
from ticircuits.pages.explanation import explain
from ticircuits.pages.run_page import run_page


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("icl", {"paradigm": "ring", "n_items": 3}),
        ("iwl", {"paradigm": "two_lists", "n_items": 4, "both_orders": False}),
        ("icl", {"paradigm": "exception", "n_items": 5, "label_noise": 0.1, "n_layers": 1}),
        ("icl", {"max_distance": 2, "hold_out_query": True, "n_items": 4, "both_orders": False}),
        ("mixture", {"paradigm": "linked_lists", "n_items": 4, "mlp": True, "layer_norm": True}),
        ("regression-linear", {"n_items": 5, "n_positions": 0}),
        ("icl", {"far_share": 0.5, "n_items": 5, "random_offset": True}),
        ("classification", {"n_items": 4, "paradigm": "two_lists"}),
        ("nonlinear", {"relations": "AB,AC,BD,CD", "n_items": 4}),
    ],
)
def test_the_report_works_on_other_tasks_and_architectures(tmp_path, name, changes):
    run = quick(name, out=tmp_path, **changes)
    page = tic.report(tmp_path, device="cpu").read_text(encoding="utf-8")
    assert f"{tic.evaluate(run).by_group().accuracy.iloc[0]:.3f} [" in page
    assert "claims are not about it" in page and "It was tested on" in page
    prose = re.sub(r"(?s)<script.*?</script>", "", page)
    said = prose.partition("What the words mean")[0] + prose.partition("<h2>")[2]
    for verdict in ("It infers", "not infer", "did not learn", "always wins", "was trained for"):
        assert verdict not in said
    assert "Switch off heads" in page and "Ask it a pair" in page


def test_item_names_stay_text(tmp_path):
    vectors = torch.from_numpy(np.random.default_rng(0).normal(size=(12, 4)))
    safetensors.torch.save_file(
        {f"<i>{n}</i>": v.clone() for n, v in enumerate(vectors)}, tmp_path / "v.safetensors"
    )
    run = quick(
        "iwl",
        items=tmp_path / "v.safetensors",
        n_items=3,
        ranking=["<i>3</i>", "<i>1</i>", "<i>2</i>"],
    )
    page = tic.report(run, tmp_path / "page.html").read_text(encoding="utf-8")
    assert "<b>A</b> = &lt;i&gt;3&lt;/i&gt;" in page


def test_only_a_plain_run_is_the_papers_figure(icl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = tic.report(icl)
    assert page.resolve() == tmp_path / "icl-report.html"
    assert all(f"s Figure {n}:" in page.read_text(encoding="utf-8") for n in (3, 4))
    tuned = tic.train("icl", start=icl, steps=1, lr=1e-7, records=1, progress=False)
    clamped = quick(hooks=[circuits.clamp_to_previous_token(0, 0)], n_layers=1)
    for run, why in ((tuned, "fine-tuned"), (clamped, "hooks")):
        explanation = explain(run)
        assert why in explanation.departure
        assert explanation.verdicts().empty


def test_a_report_keeps_a_users_file_and_gets_past_a_diverged_run(tmp_path):
    quick(out=tmp_path / "good", n_items=3)
    with pytest.raises(tic.DivergedError):
        quick(out=tmp_path / "bad", lr=1e30)
    (tmp_path / "report.html").write_text("my notes")
    with pytest.raises(tic.RunFolderError, match="is kept"):
        tic.report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "my notes"
    page = tic.report(tmp_path, overwrite=True).read_text(encoding="utf-8")
    assert "<b>bad</b> is left out" in page
    assert "good: Not the paper" in page


def test_a_changed_run_never_replaces_the_report_of_the_stored_one(tmp_path):
    run = quick("iwl", out=tmp_path, n_items=3, checkpoints=[0])
    with pytest.raises(tic.InputError, match="say where to write"):
        tic.report(run.at_step(0))
    with circuits.ablate(run.model, [(0, 0)]), pytest.raises(tic.InputError, match="differs"):
        tic.report(run)
    with pytest.raises(tic.InputError, match="differs"):
        tic.report(tic.load(tmp_path, hooks=[circuits.clamp_to_previous_token(0, 0)]))
    assert tic.report(run) == tmp_path / "report.html"
    run.model.W_U.data *= 2
    with pytest.raises(tic.InputError, match="differs"):
        tic.report(run)


def test_a_bad_call_is_refused_before_any_model_is_loaded(icl, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(tic.RunFolderError, match="is a file"):
        tic.report(tmp_path / "absent", tmp_path / "file/page.html")
    arguments = ["language-model", str(tmp_path / "absent"), "--out", str(tmp_path / "file")]
    assert "is a file" in CliRunner().invoke(app, arguments).output
    with pytest.raises(tic.InputError, match="this Transformer as `source`"):
        tic.report(icl.model)


def test_an_analysis_that_refuses_costs_one_part_and_gives_its_reason(monkeypatch):
    def refuse(*args, **options):
        raise tic.InputError("It has a <norm>.")

    monkeypatch.setattr(circuits, "patch", refuse)
    run = quick(n_items=3)
    with circuits.ablate(run.model, [(1, 0)]):
        page = run_page({"run": explain(run)})
    assert "<b>Switching heads off</b> is left out. This model has hooks in its last" in page
    assert "<b>Patching</b> is left out. It has a &lt;norm&gt;." in page
    assert "Ask it a pair" in page
