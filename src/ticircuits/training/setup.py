"""A run before its first step. Everything that can be refused is refused here."""

from collections.abc import Sequence

import torch

from ticircuits import files
from ticircuits.config import Experience
from ticircuits.config.experiment import Experiment
from ticircuits.errors import InputError
from ticircuits.items import Items, ItemSource, load_stimuli, prepare_items
from ticircuits.model import Transformer, predict
from ticircuits.model.hooks import Hook, attach, repeatable_outputs
from ticircuits.model.precision import agree, require_full_precision
from ticircuits.run import Run
from ticircuits.runtime import Device, choose_device, generator
from ticircuits.tasks import SAMPLERS, Sampler, draw_batch
from ticircuits.training.folder import Identity

_PROBE_CONTEXTS = 16


@torch.no_grad()
def _probe(run: Run, sampler: Sampler) -> tuple[float, ...]:
    """Try the user's code on one batch. What comes out tells it apart from other code."""
    world = run.training_worlds()[0]
    random = generator(run.config.seed, "probe", 0, world.device)
    batch, names = draw_batch(sampler, world, _PROBE_CONTEXTS, random), [n for n, _ in run.hooks]
    fired: set[str] = set()
    with run.model.hooks([(name, lambda _, hook: fired.add(hook.name)) for name in names]):
        outputs = predict(run.model, batch)
    if silent := [name for name in names if name not in fired]:
        raise InputError(f"The hook point {silent[0]} never fires in this model.")
    return tuple(torch.cat([batch.targets.sum(dim=1), outputs.sum(dim=1)]).tolist())


def _take_over(model: Transformer, start: Run) -> None:
    """Only weights and training hooks carry over, so they must be all there is to the model."""
    require_full_precision(start.model)
    model.load_weights(start.model.weights())
    attach(model, start.hooks)
    tokens = start.episodes(4).tokens
    ours, theirs = (repeatable_outputs(each, tokens) for each in (model, start.model))
    if ours is not None and (theirs is None or not agree(ours, theirs, 1e-3)):
        raise InputError(
            "The model to fine-tune has a hook or an edit that its weights do not hold, such as "
            "an ablation. Remove it, or pass it to train as hooks=[...]."
        )


def _past(start: Run | None, items: Items) -> Experience | None:
    if start is None:
        return None
    if items is start.items:
        return start.experience
    return start.experience.model_copy(update={"in_weights": ()})  # they were other items


def prepare(
    experiment: Experiment,
    items: ItemSource = None,
    start: Run | None = None,
    sampler: Sampler | None = None,
    hooks: Sequence[Hook] = (),
    device: Device = None,
    progress: bool = False,
) -> tuple[Run, Identity]:
    config = experiment.continuing(start.config) if start else experiment.config
    model = Transformer(config, choose_device(device))
    items = experiment.items if items is None else items
    if start and items is None:
        vectors = start.items
    else:
        earlier = start.items if start else None
        vectors = prepare_items(load_stimuli(items, progress), config, earlier)
    inherited, origin = start.hooks if start else (), None
    if start:
        _take_over(model, start)
        origin = files.checksum({**model.weights(), "items": vectors.vectors})
    added = [hook for hook in hooks if hook not in inherited]
    attach(model, added)
    run = Run(
        config,
        model,
        vectors,
        sampler_name=getattr(sampler, "__name__", type(sampler).__name__) if sampler else None,
        hooks=(*inherited, *added),
        past=Experience.of(config, _past(start, vectors)),
        fine_tuned=start is not None,
    )
    run.world()  # too few held-out items should be found now, not after training
    probe = _probe(run, sampler or SAMPLERS[config.regime]) if sampler or run.hooks else ()
    names = tuple(name for name, _ in run.hooks)
    return run, Identity(
        config, vectors.digest, origin, run.sampler_name, names, probe, run.experience
    )
