"""`train` and `load`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from ticircuits import files
from ticircuits.config import REGIMES, Config, resolve
from ticircuits.errors import InputError, RunFolderError, require_choice
from ticircuits.items import Items, ItemSource, load_stimuli, prepare_items
from ticircuits.model import Transformer, predict
from ticircuits.run import Hook, Run
from ticircuits.runtime import Device, choose_device, generator
from ticircuits.tasks import SAMPLERS, Sampler, World, check_batch
from ticircuits.training.folder import Identity, RunFolder
from ticircuits.training.loop import fit
from ticircuits.training.step import Batches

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


def _inherit(config: Config, start: Run, changes: dict[str, Any]) -> Config:
    """Fine-tuning keeps the architecture and the items' form, whatever the preset says."""
    kept = {**vars(start.config.model), **vars(start.config.stimuli)}
    asked = start.config.replace(**{key: changes[key] for key in kept if key in changes}).flat()
    if changed := [key for key in kept if asked[key] != kept[key]]:
        raise InputError(f"{changed[0]} cannot change in fine-tuning: it is {kept[changed[0]]}.")
    return config.replace(**kept)


def _items_for(config: Config, items: ItemSource, start: Run | None, progress: bool) -> Items:
    if start and items is None:
        return start.items
    return prepare_items(load_stimuli(items, progress), config)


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
    config, device = experiment.config, choose_device(device)
    items, start = items or experiment.items, start or experiment.start
    if start is not None:
        start = start if isinstance(start, Run) else load(start, device="cpu", hooks=hooks)
        config = _inherit(config, start, experiment.changes)
    prepared = _items_for(config, items, start, progress)
    world = World(config, prepared, device)
    name = sampler and getattr(sampler, "__name__", type(sampler).__name__)
    run = Run(config, Transformer(config, device), prepared, sampler_name=name or None)
    run.world()  # too few held-out items should be found now, not after training
    if start:
        run.model.load_weights(start.model.weights())
    _attach(run.model, hooks)
    draw = sampler or SAMPLERS[config.regime]
    identity = Identity(
        config,
        prepared.digest,
        files.checksum(start.model.weights()) if start else None,
        run.sampler_name,
        tuple(name for name, _ in hooks),
        _probe(run, draw, hooks) if sampler or hooks else (),
    )
    if out is None:
        return fit(run, Batches(world, draw), None, progress)

    folder = RunFolder(out)
    folder.check_usable(
        identity
    )  # before the lock, which would leave a file in a stranger's folder
    with files.locked(folder.path):
        run = replace(run, items=folder.claim(identity, prepared), folder=folder.path)
        if folder.finished:
            return load(folder.path, device=device, hooks=hooks)
        return fit(run, Batches(World(config, run.items, device), draw), folder, progress)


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
