"""`train` and `load`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from ticircuits import files
from ticircuits.config import REGIMES, Config, resolve
from ticircuits.config.experiment import Experiment
from ticircuits.errors import InputError, RunFolderError, require_choice
from ticircuits.items import ItemSource, load_stimuli, prepare_items
from ticircuits.model import Transformer, predict
from ticircuits.run import Hook, Run
from ticircuits.runtime import Device, choose_device, generator
from ticircuits.tasks import SAMPLERS, Sampler, World, check_batch
from ticircuits.training.folder import Identity, RunFolder
from ticircuits.training.loop import fit

_PROBE_CONTEXTS = 16


def _attach(model: Transformer, hooks: Sequence[Hook]) -> None:
    for name, hook in hooks:
        require_choice("hook", name, model.hook_dict)
        try:
            model.add_perma_hook(name, hook)
        except AssertionError as error:  # how TransformerLens refuses hooks that are switched off
            raise InputError(str(error)) from None


@torch.no_grad()
def _probe(run: Run, sampler: Sampler, hooks: Sequence[Hook]) -> tuple[float, ...]:
    """Try the user's code on one batch. What comes out tells it apart from other code."""
    world = World(run.config, run.items, run.model.W_U.device)
    batch = sampler(world, _PROBE_CONTEXTS, generator(run.config.seed, "probe", 0, world.device))
    check_batch(batch, world, _PROBE_CONTEXTS)
    fired: set[str] = set()
    with run.model.hooks([(name, lambda _, hook: fired.add(hook.name)) for name, _ in hooks]):
        outputs = predict(run.model, batch)
    if silent := [name for name, _ in hooks if name not in fired]:
        raise InputError(f"The hook point {silent[0]} never fires in this model.")
    return tuple(torch.cat([batch.targets.sum(dim=1), outputs.sum(dim=1)]).tolist())


def prepare(
    experiment: Experiment,
    items: ItemSource = None,
    start: Run | files.PathLike | None = None,
    sampler: Sampler | None = None,
    hooks: Sequence[Hook] = (),
    device: Device = None,
    progress: bool = False,
) -> tuple[Run, Identity]:
    """The run before its first step. Everything that can be refused is refused here."""
    config, device = experiment.config, choose_device(device)
    items, start = items or experiment.items, start or experiment.start
    if start is not None:
        start = start if isinstance(start, Run) else load(start, device="cpu", hooks=hooks)
        config = experiment.continuing(start.config)
    if start and items is None:
        vectors = start.items
    else:
        vectors = prepare_items(load_stimuli(items, progress), config)
    name = getattr(sampler, "__name__", type(sampler).__name__) if sampler else None
    run = Run(config, Transformer(config, device), vectors, sampler_name=name)
    run.world()  # too few held-out items should be found now, not after training
    if start:
        run.model.load_weights(start.model.weights())
    origin = files.checksum({**run.model.weights(), "items": vectors.vectors}) if start else None
    _attach(run.model, hooks)
    probe = _probe(run, sampler or SAMPLERS[config.regime], hooks) if sampler or hooks else ()
    hook_names = tuple(hook_name for hook_name, _ in hooks)
    return run, Identity(config, vectors.digest, origin, name, hook_names, probe)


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
    progress: bool = True,
    **changes: Any,
) -> Run:
    """Train a model.

    Args:
        recipe: A preset's name, the path of a TOML experiment, or a `Config`.
        items: "gaussian" (the default), "omniglot", or paths of images or vectors.
        out: A folder to save into. The same call resumes it, or loads it once it is finished.
        device: CUDA when present, else the CPU.
        start: A run to fine-tune. Its architecture is kept, and its items unless you give others.
        sampler: Your own, in place of the regime's.
        hooks: (name, function) pairs that stay on the model, in training and after it.
        changes: Settings by key, such as `seed=1` or `n_layers=3`.
    """
    experiment = resolve(recipe, **changes)
    run, identity = prepare(experiment, items, start, sampler, hooks, device, progress)
    sampler = sampler or SAMPLERS[run.config.regime]
    if out is None:
        return fit(run, sampler, None, progress)
    folder = RunFolder(out)
    folder.check_usable(identity)  # before the lock, which leaves a file behind
    with files.locked(folder.path):
        run = replace(run, items=folder.claim(identity, run.items), folder=folder.path)
        if folder.finished:
            return load(folder.path, device=device, hooks=hooks)
        return fit(run, sampler, folder, progress)


def load(where: files.PathLike, *, device: Device = None, hooks: Sequence[Hook] = ()) -> Run:
    """Open a run folder, or a shipped model: "iwl", "icl" or "regression".

    For a folder with one of those names, write "./icl" or pass a `Path`. A run that was trained
    with hooks needs the same `hooks` again, since a folder stores no code.
    """
    if where in REGIMES:
        where = Path(str(resources.files("ticircuits"))) / "pretrained" / where
    folder = RunFolder(where)
    identity = folder.identity()
    if not folder.finished:
        raise RunFolderError(
            f"{folder.path} has no model.safetensors. If its training was stopped, run the same "
            "command again to finish it."
        )
    if missing := set(identity.hooks) - {name for name, _ in hooks}:
        raise RunFolderError(
            f"{folder.path} was trained with a hook on {min(missing)}, and would be wrong without "
            "it. Open it with ticircuits.load(folder, hooks=[...])."
        )
    model, items = Transformer(identity.config, choose_device(device)), folder.read_items()
    with files.reading(folder.model):
        model.load_weights(files.read_tensors(folder.model))
    _attach(model, hooks)
    history = folder.read_history()
    return Run(
        identity.config, model, items, *history, folder.path, identity.sampler, folder.checkpoints()
    )
