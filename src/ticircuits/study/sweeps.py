"""`sweep`: many seeds and settings, resumable, into one table."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.config.grid import Recipes, plan
from ticircuits.errors import InputError, RunFolderError
from ticircuits.folder.disk import storable
from ticircuits.folder.identity import require_no_user_code
from ticircuits.items import ItemSource, Stimuli, load_stimuli
from ticircuits.model.hooks import Hook
from ticircuits.run import Run, named_numbers
from ticircuits.runtime import Device, choose_device, generator, global_stream
from ticircuits.spreadsheets import to_csv
from ticircuits.study.measures import measure_run
from ticircuits.study.sweep_folder import MANIFEST, VERSION, StoredCell, SweepFolder, SweptRun
from ticircuits.study.sweep_results import Sweep, load_sweep
from ticircuits.tasks import Sampler
from ticircuits.training.api import open_start
from ticircuits.training.jobs import Job, Reanalysis, portable, watching
from ticircuits.training.local import run_here, runs_at_once
from ticircuits.training.recording import Record
from ticircuits.training.setup import prepare
from ticircuits.training.slurm import Slurm


class _FailedMeasure(NamedTuple):
    """The fault is in the user's code, and not in the run."""

    error: Exception


def _store_measures(measure: Record | None, call: int, run: Run) -> _FailedMeasure | None:
    folder = SweptRun(str(run.folder))
    with global_stream(generator(run.config.seed, "measures"), run.model.W_U.device):
        if not folder.measures(VERSION):
            folder.write_measures([*map(storable, measure_run(run).table().to_dict("records"))])
        if measure:
            try:
                numbers = storable(named_numbers(measure(run)))
            except Exception as error:
                return _FailedMeasure(portable(error))
            files.write_json(folder.own_path, {name: [x, call] for name, x in numbers.items()})
    return None


def _differences(old: StoredCell, new: StoredCell, asked: Mapping[str, StoredCell]) -> list[str]:
    """Those that would make one table of the two cells misleading."""
    if list(old.values) != list(new.values):
        return [f"its grid has the keys {list(old.values)}"]
    if old.label == new.label:
        return old.identity.differences(new.identity)
    if old.folder.lower() == new.folder.lower():
        return [f"{new.label} would share its folder"]
    if old.preset != new.preset or old.label in asked:
        return []
    # Another grid value of the same recipe must differ in nothing else.
    found = replace(old.identity, hook_probe=()).differences(new.identity)
    return [each for each in found if each.split()[0] not in old.values]


def _grown(out: Path, asked: dict[str, StoredCell], resume: bool) -> SweepFolder:
    """What the folder holds, together with what is asked for. Nothing is written."""
    if not (out / MANIFEST).exists():
        files.require_empty(out)
        return SweepFolder(out, asked, {}, calls=1)
    stored = SweepFolder.read(out)
    cells = stored.trained()
    for old, new in product(cells.values(), asked.values()):
        if differences := _differences(old, new, asked):
            raise RunFolderError(
                f"{out} holds a different sweep (in {old.label}, {'; '.join(differences[:3])}). "
                "Choose another folder."
            )
    if cells and not resume:
        require_no_user_code(out, *(cell.identity for cell in (*cells.values(), *asked.values())))
    for label, cell in asked.items():
        kept = cells.get(label, cell)
        cells[label] = replace(kept, seeds=list(dict.fromkeys(kept.seeds + cell.seeds)))
    return SweepFolder(out, cells, stored.errors, stored.calls + 1)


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
    resume: bool = False,
    progress: bool = True,
    **changes: Any,
) -> Sweep:
    """Train and measure every recipe, with every combination of `grid`, on every seed.

    A later call into the same folder trains only the seeds, grid values and recipes that are new,
    and what is finished stays in the table. A run that fails is warned of, and does not stop the
    others.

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
        measure: From a trained run to a number, or numbers by name. They are the table's
            measure "own". Finished runs are measured again, and an error in it is raised.
        record: From a run so far to a number, or numbers by name, to add to its `history`.
        resume: Use what your `sampler`, `hooks` or `record` made in `out` before. That is refused
            without it, since only you know whether they have changed.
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
    asked, options = {}, {}
    for cell in cells:
        source = cell.experiment.items if items is None else items
        if source is not None and repr(source) not in loaded:
            loaded[repr(source)] = load_stimuli(source, progress) or "gaussian"
        setup: dict[str, Any] = {
            "items": loaded.get(repr(source)),
            "start": open_start(cell.experiment.start if start is None else start, hooks),
            "sampler": sampler,
            "hooks": hooks,
            "record": record,
        }
        # Setting up one run finds what settings alone cannot show, such as too few items.
        identity = prepare(cell.experiment, device="cpu", **setup).identity
        asked[cell.label] = StoredCell(
            cell.label, cell.folder_name, cell.preset, cell.values, seeds, identity
        )
        options[cell.label] = {**setup, "device": device}

    _grown(out, asked, resume)  # before the lock, which leaves a file behind
    with files.locked(out):
        folder = _grown(out, asked, resume)
        folder.write()
        analyse = partial(_store_measures, measure, folder.calls)
        work: dict[str, Job] = {}
        for label, stored in folder.cells.items():
            for seed in stored.seeds:
                key, run = f"{label}/{seed}", folder.run(stored, seed)
                about = label, stored.identity.config.replace(seed=seed), run.path
                is_due = measure or key in folder.errors or not run.measures(VERSION)
                if label in asked and seed in seeds:
                    # Only `train` can tell if the record or the items' names are those stored.
                    if is_due or record or options[label]["items"] or not run.finished:
                        work[key] = Job(*about, options[label], analyse)
                elif is_due and run.finished:
                    opening = {"device": device, "hooks": hooks if stored.identity.hooks else ()}
                    work[key] = Reanalysis(*about, opening, analyse)
        due = list(work.values())
        with watching(due, progress):
            results = slurm.run(due, out / "slurm") if slurm else run_here(due, at_once, here)
        return _gathered(folder, dict(zip(work, results, strict=True)))


def _gathered(folder: SweepFolder, outcomes: dict[str, Any]) -> Sweep:
    errors = {key: error for key, error in folder.errors.items() if key not in outcomes}
    errors |= {key: str(each) for key, each in outcomes.items() if isinstance(each, Exception)}
    replace(folder, errors=errors).write()
    for key, outcome in outcomes.items():
        if isinstance(outcome, _FailedMeasure):
            raise InputError(
                f"Your measure failed on {key}. {outcome.error} The trained runs are kept."
            ) from outcome.error
    result = load_sweep(folder.path)
    files.write_beside_any_other(folder.path / "results.csv", to_csv(result.table))
    files.write_beside_any_other(folder.path / "by_seed.csv", to_csv(result.by_seed))
    return result
