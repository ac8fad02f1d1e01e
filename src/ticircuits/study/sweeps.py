"""`sweep`: many seeds and settings, resumable, into one table."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.config.grid import Cell, Recipes, plan
from ticircuits.errors import RunFolderError, TicircuitsError
from ticircuits.items import ItemSource, Stimuli, load_stimuli
from ticircuits.run import Hook, Run
from ticircuits.runtime import Device, choose_device
from ticircuits.study.measures import measure_run
from ticircuits.study.sweep_results import FAILURES, MANIFEST, MEASURES, Sweep, load_sweep, run_path
from ticircuits.tasks import Sampler
from ticircuits.training import load
from ticircuits.training.api import prepare
from ticircuits.training.folder import FORMAT_VERSION, read_versioned
from ticircuits.training.jobs import Job, count_workers, run_here, watching
from ticircuits.training.slurm import Slurm


def _store_measures(run: Run) -> None:
    rows = measure_run(run).table().to_json(orient="records", double_precision=6)
    files.write_atomically(Path(str(run.folder)) / MEASURES, rows)


def _check_destination(out: Path, manifest: dict[str, Any]) -> None:
    """The folder must be empty or hold this sweep, perhaps with fewer seeds."""
    if not (out / MANIFEST).exists():
        if files.visible_entries(out):
            raise RunFolderError(f"{out} holds other files. Choose a new or empty folder.")
        return
    stored, ours = read_versioned(out / MANIFEST), json.loads(json.dumps(manifest))
    with files.reading(out / MANIFEST):
        same_cells = sorted(stored["cells"], key=str) == sorted(ours["cells"], key=str)
        same = same_cells and set(stored["seeds"]) <= set(ours["seeds"])
    if not same:
        what = "seeds" if same_cells else "recipes, settings or items"
        raise RunFolderError(
            f"{out} holds a different sweep (other {what}). Choose another folder."
        )


def _describe(error: Exception) -> str:
    if isinstance(error, TicircuitsError):
        return str(error)
    return f"{type(error).__name__}: {str(error).strip()[:300]}"


def sweep(
    recipes: Recipes,
    /,
    *,
    out: files.PathLike,
    seeds: int | Iterable[int] = 10,
    grid: Mapping[str, Sequence[Any]] | None = None,
    items: ItemSource = None,
    jobs: int | None = None,
    slurm: Slurm | None = None,
    device: Device = None,
    start: Run | files.PathLike | None = None,
    sampler: Sampler | None = None,
    hooks: Sequence[Hook] = (),
    progress: bool = True,
    **changes: Any,
) -> Sweep:
    """Train and measure every recipe, with every combination of `grid`, on every seed.

    The same call resumes, and repeats no finished run. A run that fails is listed in the
    result's `failures` and does not stop the others.

    Args:
        recipes: Presets, TOML files or `Config`s: one, a list, or a dictionary by name.
        seeds: How many, counting from 0, or which.
        jobs: Runs at a time on this machine. By default one for each core, or one on a GPU.
        slurm: Run on a cluster instead.

    The other arguments are those of `train`.
    """
    out = Path(out).expanduser()
    cells, seeds = plan(recipes, seeds, grid or {}, changes)
    # A login node may have no GPU, so on Slurm each job chooses its own device.
    n_workers = 1 if slurm else count_workers(len(cells) * len(seeds), jobs, choose_device(device))
    loaded: dict[str, Stimuli | str | None] = {}
    described, work = [], {}
    for cell in cells:
        source, earlier = items or cell.experiment.items, start or cell.experiment.start
        if source is not None and repr(source) not in loaded:
            loaded[repr(source)] = load_stimuli(source, progress) or "gaussian"
        if earlier is not None and not isinstance(earlier, Run):
            earlier = load(earlier, device="cpu", hooks=hooks)
        options: dict[str, Any] = {
            "items": loaded.get(repr(source)),
            "start": earlier,
            "sampler": sampler,
            "hooks": hooks,
        }
        # Setting up one run finds what settings alone cannot show, such as too few items.
        identity = prepare(cell.experiment, device="cpu", **options)[1]
        described.append(_cell_entry(cell, vars(identity)))
        for seed in seeds:
            config, folder = (
                identity.config.replace(seed=seed),
                run_path(out, cell.folder_name, seed),
            )
            job = Job(cell.label, config, folder, {**options, "device": device}, _store_measures)
            work[f"{cell.label}/{seed}"] = job
    manifest = {"format_version": FORMAT_VERSION, "cells": described, "seeds": seeds}

    _check_destination(out, manifest)
    with files.locked(out):
        _check_destination(out, manifest)  # again, now that nobody else can be writing
        files.write_json(out / MANIFEST, manifest)
        left = {key: job for key, job in work.items() if not (job.folder / MEASURES).exists()}
        with watching(list(work.values()), progress):
            pending = list(left.values())
            outcomes = slurm.run(pending, out / "slurm") if slurm else run_here(pending, n_workers)
        errors = {key: _describe(error) for key, error in zip(left, outcomes, strict=True) if error}
        files.write_json(out / FAILURES, errors)
        result = load_sweep(out)
        for name, table in (("results.csv", result.table), ("by_seed.csv", result.by_seed)):
            files.write_atomically(out / name, table.to_csv(index=False, float_format="%.6g"))
    return result


def _cell_entry(cell: Cell, identity: dict[str, Any]) -> dict[str, Any]:
    about = {"label": cell.label, "folder": cell.folder_name, "preset": cell.preset}
    probe = [round(value, 3) for value in identity["probe"]]
    config = identity["config"].model_dump()
    return {**about, "values": cell.values, **identity, "config": config, "probe": probe}
