"""`train` and `load`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ticircuits import files
from ticircuits.boundary import checked
from ticircuits.config import SHIPPED, Config, resolve
from ticircuits.config.experiment import Experiment
from ticircuits.config.presets import SHIPPED_PREFIX
from ticircuits.errors import InputError, RunFolderError, require_choice
from ticircuits.folder import RunFolder, hook_probe
from ticircuits.folder.identity import probes_differ, require_no_user_code
from ticircuits.items import ItemSource
from ticircuits.model import Transformer
from ticircuits.model.hooks import Hook, attach
from ticircuits.model.precision import require_gradients
from ticircuits.run import Run
from ticircuits.runtime import Device, choose_device
from ticircuits.tasks import SAMPLERS, Sampler
from ticircuits.training.loop import Steps, finish, fit
from ticircuits.training.recording import Record
from ticircuits.training.setup import prepare


def open_start(start: Run | files.PathLike | None, hooks: Sequence[Hook]) -> Run | None:
    """The run to fine-tune. Of `hooks`, it takes those that it was trained with."""
    if start is None or isinstance(start, Run):
        return start
    folder = RunFolder(locate(start))
    needed = folder.identity().hooks
    return load(folder.path, device="cpu", hooks=[hook for hook in hooks if hook[0] in needed])


@checked
def train(
    recipe: files.PathLike | Config,
    /,
    *,
    items: ItemSource = None,
    out: files.PathLike | None = None,
    device: Device = None,
    start: Run | files.PathLike | None = None,
    sampler: Sampler | None = None,
    hooks: Sequence[Hook] = (),
    record: Record | None = None,
    resume: bool = False,
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Train a model.

    Args:
        recipe: A preset's name, a TOML experiment, a run's config.json, or a `Config`.
        items: "gaussian" (the default), "omniglot", an array, or paths of images or vectors.
        out: A folder to save into. The same call resumes it, or loads it once it is finished.
        device: "cpu", "cuda" or "cuda:N". By default CUDA when present, else the CPU.
        start: A run to fine-tune. Its architecture, hooks and frozen weights are kept, and its
            items unless you give others.
        sampler: Your own function of (world, n_contexts, generator), in place of the regime's.
        hooks: A list of pairs of a name and a function `(activation, hook)`. They stay on the
            model, in training and after it.
        record: From the run so far to a number, or numbers by name, to add to its `history`.
        resume: Use what your `sampler`, `hooks` or `record` made in `out` before. That is refused
            without it, since only you know whether they have changed.
        progress: Show a bar.
        changes: Settings by key, such as `seed=1` or `n_layers=3`.

    Returns:
        The trained `Run`.

    Examples:
        >>> run = tic.train("iwl", steps=20, records=2, progress=False)
        >>> list(run.history.index)
        [0, 10, 20]
    """
    experiment = resolve(recipe, **changes)
    return finish(
        training(experiment, items, out, device, start, sampler, hooks, record, resume, progress)
    )


def training(
    experiment: Experiment,
    items: ItemSource = None,
    out: files.PathLike | None = None,
    device: Device = None,
    start: Run | files.PathLike | None = None,
    sampler: Sampler | None = None,
    hooks: Sequence[Hook] = (),
    record: Record | None = None,
    resume: bool = False,
    progress: bool = False,
) -> Steps[Run]:
    """`train`, a step at a time."""
    require_gradients("Training")
    experiment.check(own_sampler=sampler is not None)
    start = open_start(experiment.start if start is None else start, hooks)
    prepared = prepare(experiment, items, start, sampler, hooks, record, device, progress)
    run, identity = prepared.run, prepared.identity
    sampler = sampler or SAMPLERS[run.config.regime]
    if out is None:
        return (yield from fit(prepared, sampler, None, record, progress))
    folder = RunFolder(out)
    folder.check_usable(identity, run.items)  # before the lock, which leaves a file behind
    with files.locked(folder.path):
        folder = folder.claim(identity, run.items)
        if record and folder.lacks_record():
            raise RunFolderError(
                f"{folder.path} was trained without a record. Use over_checkpoints, or train into "
                "another folder."
            )
        if folder.has_weights and not resume:
            require_no_user_code(folder.path, identity, folder.identity())
        if folder.finished:
            return load(folder.path, device=device, hooks=run.hooks)
        # A resumed run goes on with the very vectors that it began with.
        run = replace(run, items=folder.read_items(), folder=folder.path)
        return (yield from fit(prepared._replace(run=run), sampler, folder, record, progress))


def locate(where: files.PathLike) -> Path:
    """A folder, or the name of a shipped model. A name that could be either is refused."""
    if not isinstance(where, str):
        return where
    name = where.removeprefix(SHIPPED_PREFIX)
    if name != where:
        require_choice("shipped model", name, SHIPPED)
    elif name not in SHIPPED:
        return Path(where)
    elif any(Path(name).glob("*.json")) or any(Path(name).glob("*/config.json")):
        raise InputError(
            f"'{name}' is both a shipped model and a run folder here. Write './{name}' for the "
            f"folder, or '{SHIPPED_PREFIX}{name}' for the shipped model."
        )
    return files.PACKAGE / "pretrained" / name


@checked
def load(where: files.PathLike, *, device: Device = None, hooks: Sequence[Hook] = ()) -> Run:
    """Open a run folder, or a shipped model.

    Args:
        where: A folder, or a shipped model, such as "iwl", "icl" or "regression". Where a run
            folder has a shipped model's name, write "./icl" or "shipped:icl".
        device: "cpu", "cuda" or "cuda:N". By default CUDA when present, else the CPU.
        hooks: Those that the run was trained with, since a folder stores no code: a list of pairs
            of a name and a function `(activation, hook)`.

    Returns:
        The `Run`, with its history and checkpoints.

    Examples:
        >>> tic.load("icl").model.cfg.n_layers
        2
    """
    folder = RunFolder(locate(where))
    if folder.manifest.exists() and not folder.finished:
        raise RunFolderError(
            f"{folder.path} has no model.safetensors. If its training was stopped, run the same "
            "command again to finish it."
        )
    identity = folder.final_identity()
    if missing := set(identity.hooks) - {name for name, _ in hooks}:
        raise RunFolderError(
            f"{folder.path} was trained with a hook on {min(missing)}, and would be wrong without "
            "it. Open it with ticircuits.load(folder, hooks=[...])."
        )
    model, items = Transformer(identity.config, choose_device(device)), folder.read_items()
    with files.reading(folder.model):
        model.load_weights(folder.read_tensors(folder.model))
    model.freeze(identity.frozen)
    own = [hook for hook in hooks if hook[0] in identity.hooks]
    attach(model, own)
    probe = hook_probe(identity.config, own, model.W_U.device)
    if probes_differ(identity.hook_probe, probe) or not folder.answers_as_stored(model):
        raise RunFolderError(
            f"{folder.path} was stored with other hooks: these do not do what those did."
        )
    attach(model, [hook for hook in hooks if hook not in own])
    history = folder.read_history()
    with files.reading(folder.path / "history.json"):
        tables = history.tables()
    return Run(
        identity.config,
        model,
        items,
        folder=folder.path,
        sampler_name=identity.sampler,
        checkpoints=folder.checkpoints(),
        hooks=tuple(hooks),
        identity=identity,
        trained_weights=files.checksum(model.weights()),
        **tables,  # type: ignore[arg-type]
    )
