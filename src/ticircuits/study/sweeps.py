"""`sweep`: many seeds and settings, resumable, into one table."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.config.grid import Cell, Recipes, plan
from ticircuits.errors import RunFolderError
from ticircuits.folder import FORMAT_VERSION, Identity, read_versioned
from ticircuits.folder.disk import storable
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
    cell_identities,
    load_sweep,
    read_own_measures,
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


def _store_measures(measure: Record | None, call: int, run: Run) -> None:
    """A user's numbers join those of earlier calls, and replace any of the same name."""
    folder = Path(str(run.folder))
    if not (folder / MEASURES).exists():
        rows = measure_run(run).table().to_dict("records")
        files.write_json(folder / MEASURES, [storable(row) for row in rows])
    if measure:
        numbers = storable(named_numbers(measure(run)))
        own = {name: [value, call] for name, value in numbers.items()}
        files.write_json(folder / OWN_MEASURES, read_own_measures(folder) | own)


def _stored_manifest(out: Path, ours: dict[str, Identity]) -> dict[str, Any]:
    """The folder must be empty or hold this sweep, with any seeds."""
    if not (out / MANIFEST).exists():
        if files.visible_entries(out):
            raise RunFolderError(f"{out} holds other files. Choose a new or empty folder.")
        return {}
    stored = read_versioned(out / MANIFEST)
    with files.reading(out / MANIFEST):
        theirs = cell_identities(stored)
    differences = [f"its cells are {'; '.join(theirs)}"]
    if ours.keys() == theirs.keys():
        differences = [f"in {k}, {d}" for k in ours for d in theirs[k].differences(ours[k])]
    if differences:
        raise RunFolderError(
            f"{out} holds a different sweep ({'; '.join(differences[:3])}). Choose another folder."
        )
    return stored


def _claim(out: Path, cells: list[Cell], identities: dict[str, Identity], seeds: list[int]) -> int:
    """Write the manifest, and return the number of this call among those into the folder."""
    stored = _stored_manifest(out, identities)
    for path in (out / name for name in _TABLES):
        files.set_aside_unrecorded(path)  # the table of an earlier format must not stop its sweep
        files.require_writable(path)
    call = stored.get("calls", 0) + 1
    entries = [_cell_entry(cell, identities[cell.label]) for cell in cells]
    manifest = {"format_version": FORMAT_VERSION, "cells": entries, "seeds": seeds, "calls": call}
    files.write_json(out / MANIFEST, manifest)
    return call


@checked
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
        out: The sweep's folder.
        seeds: How many, counting from 0, or which.
        grid: For each setting, a list of values.
        items: "gaussian" (the default), "omniglot", an array, or paths of images or vectors.
        jobs: Runs at a time on this machine. By default one for each core, or ten on a GPU.
        slurm: A `Slurm`, to run on a cluster instead.
        device: "cpu", "cuda" or "cuda:N". By default CUDA when present, else the CPU.
        start: A run, or its folder, that every run fine-tunes.
        sampler: Your own function of (world, n_contexts, generator), in place of the regime's.
        hooks: A list of pairs of a name and a function `(activation, hook)`. They stay on each
            model, in training and after it.
        measure: From a trained run to a number, or numbers by name. They join the table under the
            measure "own". Finished runs are measured again, and not trained again.
        record: From a run so far to a number, or numbers by name, to add to its `history`.
        progress: Show bars.
        changes: Settings, each for those of the recipes that read it.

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
    identities, options = {}, {}
    for cell in cells:
        source = cell.experiment.items if items is None else items
        if source is not None and repr(source) not in loaded:
            loaded[repr(source)] = load_stimuli(source, progress) or "gaussian"
        setup: dict[str, Any] = {
            "items": loaded.get(repr(source)),
            "start": open_start(cell.experiment.start if start is None else start, hooks),
            "sampler": sampler,
            "hooks": hooks,
        }
        # Setting up one run finds what settings alone cannot show, such as too few items.
        identities[cell.label] = prepare(cell.experiment, device="cpu", **setup).identity
        options[cell.label] = {**setup, "device": device, "record": record}

    _stored_manifest(out, identities)  # before the lock, which leaves a file behind
    with files.locked(out):
        analyse = partial(_store_measures, measure, _claim(out, cells, identities, seeds))
        work = {}
        for cell, seed in product(cells, seeds):
            config = identities[cell.label].config.replace(seed=seed)
            folder = run_path(out, cell.folder_name, seed)
            job = Job(cell.label, config, folder, options[cell.label], analyse)
            work[f"{cell.label}/{seed}"] = job
        # A user's code may have changed since, so its numbers are always taken anew.
        left = {
            k: j for k, j in work.items() if measure or record or not (j.folder / MEASURES).exists()
        }
        with watching(list(work.values()), progress):
            pending = list(left.values())
            outcomes = (
                slurm.run(pending, out / "slurm") if slurm else run_here(pending, at_once, here)
            )
        errors = {key: str(error) for key, error in zip(left, outcomes, strict=True) if error}
        files.write_json(out / FAILURES, errors)
        result = load_sweep(out)
        for name, table in zip(_TABLES, (result.table, result.by_seed), strict=True):
            files.write(out / name, to_csv(table))
    return result


def _cell_entry(cell: Cell, identity: Identity) -> dict[str, Any]:
    about = {"label": cell.label, "folder": cell.folder_name, "preset": cell.preset}
    return {**about, "values": cell.values, **identity.as_json()}
