"""`reproduce`: the three regimes trained, measured and explained."""

import json
from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.config import REGIMES, preset
from ticircuits.errors import RunFolderError
from ticircuits.items import ItemSource, load_stimuli, prepare_items
from ticircuits.runtime import Device, choose_device
from ticircuits.study.claims import judge
from ticircuits.study.explanation import Explanation, explain
from ticircuits.study.run_page import run_page
from ticircuits.training.folder import Identity, RunFolder
from ticircuits.training.jobs import Job, count_workers, run_here, watching


def _results(run: Explanation) -> dict[str, Any]:
    table = run.measures.table()
    ours = table[table.model == "transformer"].set_index(["measure", "name"]).value
    ordered = run.measures.evaluation.by_pair()
    results = {
        "accuracy": ours["accuracy"],
        "margin": ours["pair_margin"],
        "margin_by_distance": ours["distance_margin"],
        "ordered_pairs": ordered,
        "groups": run.measures.evaluation.by_group(),
        "effects": run.measures.evaluation.effects(),
        **{key: ours[key] for key in ("pca", "learning", "ablation") if key in ours},
        "claims": judge(run.config, table).set_index("claim"),
    }
    return {
        "seed": run.config.seed,
        "items": run.items,
        **ours["heads"].to_dict(),
        **{key: json.loads(value.to_json(orient="index")) for key, value in results.items()},
    }


def _check_destination(out: Path) -> None:
    started = any(RunFolder(out / regime).manifest.exists() for regime in REGIMES)
    for name in (
        "config.json",
        "sweep.json",
        *(() if started else ("report.html", "results.json")),
    ):
        if (out / name).exists():
            raise RunFolderError(
                f"{out} already holds a {name} of other work. Choose another folder."
            )


def reproduce(
    out: files.PathLike = "runs/reproduce",
    *,
    items: ItemSource = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
    **changes: Any,
) -> dict[str, Any]:
    """Write `out/report.html`, `out/results.json` and a run folder for each regime.

    The same call resumes an interrupted one. `changes` are settings for all three regimes.
    Returns the contents of results.json.
    """
    out, device = Path(out).expanduser(), choose_device(device)
    configs = {regime: preset(regime, seed=seed, **changes) for regime in REGIMES}
    _check_destination(out)
    stimuli = load_stimuli(items, progress)
    for regime, config in configs.items():
        RunFolder(out / regime).check_usable(
            Identity(config, prepare_items(stimuli, config).digest)
        )
    options = {"items": stimuli, "device": device}
    # Regression takes as long as the other two together, so it starts first.
    jobs = [Job(name, configs[name], out / name, options, explain) for name in reversed(REGIMES)]
    with files.locked(out):
        with watching(jobs, progress):
            outcomes = run_here(jobs, min(2, count_workers(len(jobs), None, device)))
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        runs = dict(zip(REGIMES, reversed(outcomes), strict=True))
        results = {regime: _results(run) for regime, run in runs.items()}
        files.write_json(out / "results.json", results)
        files.write_atomically(out / "report.html", run_page(runs))
    return results
