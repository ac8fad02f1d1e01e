import json

import pytest
from helpers import QUICK, contents, in_browser

import ticircuits as tic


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
    with pytest.raises(tic.RunFolderError, match="is kept"):
        tic.reproduce(tmp_path, **QUICK)
