import json

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import QUICK, contents, in_browser, quick

import ticircuits as tic
from ticircuits import circuits
from ticircuits.pages.explanation import explain


def test_reproduce_writes_runs_results_and_a_page_that_works_offline(tmp_path):
    results = tic.reproduce(tmp_path, progress=False, device="cpu", **QUICK)
    assert json.loads((tmp_path / "results.json").read_text()) == results
    for regime in ("iwl", "icl", "classification", "regression"):
        evaluation = tic.evaluate(tic.load(tmp_path / regime, device="cpu"))
        assert results[regime]["accuracy"] == pytest.approx(
            evaluation.by_group().accuracy.to_dict(), abs=1e-3
        )
        assert results[regime]["margin"] == pytest.approx(
            evaluation.by_pair(False).margin.to_dict(), abs=1e-4
        )
        assert results[regime]["max_induction"] < results[regime]["max_previous_token"] < 0.5
        assert {row["verdict"] for row in results[regime]["claims"].values()} == {"did not learn"}

    page = in_browser(tmp_path / "report.html")
    assert page.count('class="plot js-plotly-plot"') >= 4 + 6  # the profiles, and the open tab
    assert page.count("No claim is judged on it") == 4
    assert "s Figure" not in page
    assert "Jensen" in page
    assert "5 layers of 2 heads" in page

    before = contents(tmp_path)
    with pytest.raises(tic.RunFolderError, match=r"different run.*--out runs/new"):
        tic.reproduce(tmp_path, seed=1, **QUICK)
    assert contents(tmp_path) == before


def test_someone_elses_results_are_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(tic.RunFolderError, match="not written by ticircuits"):
        tic.reproduce(tmp_path, **QUICK)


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
    assert "claims are not about it" in page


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
    with pytest.raises(tic.RunFolderError, match="not written by ticircuits"):
        tic.report(tmp_path)
    assert (tmp_path / "report.html").read_text() == "my notes"
    (tmp_path / "report.html").write_bytes(tic.report(tmp_path, tmp_path / "a.html").read_bytes())
    page = tic.report(tmp_path).read_text(encoding="utf-8")
    assert "<b>bad</b> is left out" in page
    assert "good: Learning in context" in page
