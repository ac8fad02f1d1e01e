"""`reproduce`: the regimes trained, measured and explained."""

import json
from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.config import REPRODUCED, Config, preset
from ticircuits.config.experiment import deal_out
from ticircuits.errors import RunFolderError
from ticircuits.folder import Identity, RunFolder
from ticircuits.items import ItemSource, Stimuli, load_stimuli, prepare_items
from ticircuits.pages.explanation import Explanation, explain
from ticircuits.pages.run_page import run_page
from ticircuits.runtime import Device, choose_device
from ticircuits.training.jobs import Job, watching
from ticircuits.training.local import run_here, runs_at_once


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
        "claims": run.verdicts().set_index("claim"),
    }
    return {
        "seed": run.config.seed,
        "items": run.items,
        **ours["heads"].to_dict(),
        **{key: json.loads(value.to_json(orient="index")) for key, value in results.items()},
    }


def _check_destination(out: Path) -> None:
    for name in ("config.json", "sweep.json"):
        if (out / name).exists():
            raise RunFolderError(
                f"{out} already holds a {name} of other work. Choose another folder."
            )


def _check_run(folder: RunFolder, config: Config, stimuli: Stimuli | None) -> None:
    items = prepare_items(stimuli, config)
    identity = Identity(config, items.digest)
    if folder.has_weights and (differences := folder.identity().differences(identity)):
        out = folder.path.parent
        raise RunFolderError(
            f"{folder.path} holds a different run ({'; '.join(differences[:3])}), from other "
            f"options or an earlier version's presets. `ticircuits report {out}` still opens it. "
            f"To train anew, move {out} away, or choose another folder: `ticircuits reproduce "
            "--out runs/new`, or `make reproduce ARGS='--out runs/new'`."
        )
    folder.check_usable(identity, items)


@checked
def reproduce(
    out: files.PathLike = "runs/reproduce",
    *,
    items: ItemSource = None,
    seed: int = 0,
    device: Device = None,
    progress: bool = True,
    **changes: Any,
) -> dict[str, Any]:
    """Train `iwl`, `icl`, `classification` and `regression`, and draw the paper's figures.

    It writes report.html, results.json and a run folder for each. The same call resumes.

    Args:
        out: The folder to write into.
        items: "gaussian" (the default), "omniglot", an array, or paths of images or vectors.
        seed: A whole number, for every run.
        device: "cpu", "cuda" or "cuda:N". By default CUDA when present, else the CPU.
        progress: Show bars.
        changes: Settings, each for those of the regimes that read it.

    Returns:
        The contents of results.json: for each regime its `accuracy`, `effects`, `claims` and more.

    Examples:
        >>> tic.reproduce("runs/paper")["regression"]["accuracy"]["inner"]  # doctest: +SKIP
    """
    out, device = Path(out).expanduser(), choose_device(device)
    shares = zip(REPRODUCED, deal_out(REPRODUCED, changes), strict=True)
    configs = {name: preset(name, seed=seed, **share) for name, share in shares}
    _check_destination(out)
    stimuli = load_stimuli(items, progress)
    for name, config in configs.items():
        _check_run(RunFolder(out / name), config, stimuli)
    files.require_writable(out / "report.html")
    files.require_writable(out / "results.json")
    options = {"items": stimuli, "device": device}
    # The longest starts first, and the shortest fills what time is left.
    jobs = [Job(name, configs[name], out / name, options, explain) for name in reversed(REPRODUCED)]
    with files.locked(out):
        with watching(jobs, progress):
            outcomes = run_here(jobs, runs_at_once(None, device), device)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        runs = dict(zip(REPRODUCED, reversed(outcomes), strict=True))
        results = {name: _results(run) for name, run in runs.items()}
        files.write(out / "results.json", json.dumps(results, indent=1) + "\n")
        files.write(out / "report.html", run_page(runs))
    return results
