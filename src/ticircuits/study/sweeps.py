"""`sweep`: many seeds and settings, resumable, into one table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from ticircuits import files
from ticircuits.config.grid import Cell, Recipes, plan
from ticircuits.errors import RunFolderError
from ticircuits.folder import FORMAT_VERSION, Identity, read_versioned
from ticircuits.items import ItemSource, Stimuli, load_stimuli
from ticircuits.model.hooks import Hook
from ticircuits.run import Run, named_numbers
from ticircuits.runtime import Device, choose_device
from ticircuits.spreadsheets import to_csv
from ticircuits.study.measures import measure_run
from ticircuits.study.sweep_results import (
    FAILURES,
    MANIFEST,
    MEASURES,
    OWN_MEASURES,
    Sweep,
    load_sweep,
    run_path,
)
from ticircuits.tasks import Sampler
from ticircuits.training.api import open_start
from ticircuits.training.jobs import Job, watching
from ticircuits.training.local import run_here, runs_at_once
from ticircuits.training.recording import Record
from ticircuits.training.setup import prepare
from ticircuits.training.slurm import Slurm

_TABLES = ("results.csv", "by_seed.csv")


def _store_measures(run: Run) -> None:
    rows = measure_run(run).table().to_json(orient="records", double_precision=6)
    files.write_atomically(Path(str(run.folder)) / MEASURES, rows)


def _store_own(measure: Record, run: Run) -> None:
    if not (Path(str(run.folder)) / MEASURES).exists():
        _store_measures(run)
    numbers = pd.Series(named_numbers(measure(run)), dtype=float)
    files.write_atomically(Path(str(run.folder)) / OWN_MEASURES, numbers.to_json())


def _check_destination(out: Path, cells: list[dict[str, Any]]) -> None:
    """The folder must be empty or hold this sweep, with any seeds."""
    for name in _TABLES:
        files.require_ours(out / name, b"cell,preset,")
    if not (out / MANIFEST).exists():
        if files.visible_entries(out):
            raise RunFolderError(f"{out} holds other files. Choose a new or empty folder.")
        return
    stored = read_versioned(out / MANIFEST)
    with files.reading(out / MANIFEST):
        theirs = {cell["label"]: Identity.from_json(cell) for cell in stored["cells"]}
    ours = {cell["label"]: Identity.from_json(cell) for cell in cells}
    differences = [f"its cells are {'; '.join(theirs)}"]
    if ours.keys() == theirs.keys():
        differences = [f"in {k}, {d}" for k in ours for d in theirs[k].differences(ours[k])]
    if differences:
        raise RunFolderError(
            f"{out} holds a different sweep ({'; '.join(differences[:3])}). Choose another folder."
        )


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
    measure: Record | None = None,
    record: Record | None = None,
    progress: bool = True,
    **changes: Any,
) -> Sweep:
    """Train and measure every recipe, with every combination of `grid`, on every seed.

    The same call resumes, and repeats no finished run. A run that fails is listed in the
    result's `failures` and does not stop the others.

    Args:
        recipes: Presets, TOML files or `Config`s: one, a list, or a dictionary by name.
        seeds: How many, counting from 0, or which.
        jobs: Runs at a time on this machine. By default one for each core, or ten on a GPU.
        slurm: Run on a cluster instead.
        grid: Lists of values, by setting.
        measure: From a trained run to a number, or numbers by name. They join the table under the
            measure "own". Finished runs are measured again, and not trained again.
        changes: Settings, each for those of the recipes that read it.

    The other arguments are those of `train`.

    Returns:
        A `Sweep`. Its tables are also written to results.csv and by_seed.csv in `out`.

    Examples:
        >>> tic.sweep("icl", seeds=3, grid={"n_layers": [2, 3]}, out="runs/depth")  # doctest: +SKIP
    """
    out = Path(out).expanduser()
    cells, seeds = plan(recipes, seeds, grid or {}, changes, own_sampler=sampler is not None)
    # A login node may have no GPU, so on Slurm each job chooses its own device.
    here = choose_device("cpu" if slurm else device)
    at_once = runs_at_once(jobs, here)
    loaded: dict[str, Stimuli | str | None] = {}
    described, work = [], {}
    analyse = _store_measures if measure is None else partial(_store_own, measure)
    for cell in cells:
        source = cell.experiment.items if items is None else items
        if source is not None and repr(source) not in loaded:
            loaded[repr(source)] = load_stimuli(source, progress) or "gaussian"
        earlier = open_start(cell.experiment.start if start is None else start, hooks)
        options: dict[str, Any] = {
            "items": loaded.get(repr(source)),
            "start": earlier,
            "sampler": sampler,
            "hooks": hooks,
        }
        # Setting up one run finds what settings alone cannot show, such as too few items.
        identity = prepare(cell.experiment, device="cpu", **options)[1]
        described.append(_cell_entry(cell, identity))
        for seed in seeds:
            config, folder = (
                identity.config.replace(seed=seed),
                run_path(out, cell.folder_name, seed),
            )
            training = {**options, "device": device, "record": record}
            work[f"{cell.label}/{seed}"] = Job(cell.label, config, folder, training, analyse)
    manifest = {"format_version": FORMAT_VERSION, "cells": described, "seeds": seeds}

    _check_destination(out, described)
    with files.locked(out):
        _check_destination(out, described)  # again, now that nobody else can be writing
        files.write_json(out / MANIFEST, manifest)
        # A user's code may have changed since, so its numbers are always taken anew.
        left = {
            k: j for k, j in work.items() if measure or record or not (j.folder / MEASURES).exists()
        }
        for job in work.values() if measure else ():
            (job.folder / OWN_MEASURES).unlink(missing_ok=True)
        with watching(list(work.values()), progress):
            pending = list(left.values())
            outcomes = (
                slurm.run(pending, out / "slurm") if slurm else run_here(pending, at_once, here)
            )
        errors = {key: str(error) for key, error in zip(left, outcomes, strict=True) if error}
        files.write_json(out / FAILURES, errors)
        result = load_sweep(out)
        for name, table in zip(_TABLES, (result.table, result.by_seed), strict=True):
            files.write_atomically(out / name, to_csv(table))
    return result


def _cell_entry(cell: Cell, identity: Identity) -> dict[str, Any]:
    about = {"label": cell.label, "folder": cell.folder_name, "preset": cell.preset}
    probe = [round(value, 3) for value in identity.probe]
    return {**about, "values": cell.values, **identity.as_json(), "probe": probe}
