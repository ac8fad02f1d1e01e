"""A run before its first step. Everything that can be refused is refused here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ticircuits import files
from ticircuits.config import Experience
from ticircuits.config.experiment import Experiment
from ticircuits.folder import Identity, hook_probe
from ticircuits.folder.identity import Probe, summary
from ticircuits.items import Items, ItemSource, load_stimuli, prepare_items
from ticircuits.model import Transformer
from ticircuits.model.hooks import Hook, attach
from ticircuits.run import Run
from ticircuits.run.saving import require_storable
from ticircuits.runtime import Device, choose_device, generator
from ticircuits.tasks import Sampler, draw_batch
from ticircuits.training.step import training_worlds

_PROBE_CONTEXTS = 16


class Prepared(NamedTuple):
    run: Run
    identity: Identity
    before: Experience  # what its model has been asked so far


def _probe(run: Run, sampler: Sampler) -> Probe:
    """Try the user's sampler on one batch. What comes out tells it apart from another."""
    world = training_worlds(run)[0]
    random = generator(run.config.seed, "probe", 0, world.device)
    batch = draw_batch(sampler, world, _PROBE_CONTEXTS, random)
    inputs = (*summary(batch.examples), *summary(batch.labels), *summary(batch.queries))
    return (*batch.targets.sum(dim=1).tolist(), *inputs)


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
) -> Prepared:
    config = experiment.continuing(start.config) if start else experiment.config
    model = Transformer(config, choose_device(device))
    items = experiment.items if items is None else items
    if start and items is None:
        vectors = start.items
    else:
        earlier = start.items if start else None
        vectors = prepare_items(load_stimuli(items, progress), config, earlier)
    inherited = start.hooks if start else ()
    origin = None
    if start:
        require_storable(start)
        model.load_weights(start.model.weights())
        origin = files.checksum({**model.weights(), "items": vectors.vectors})
    hooks = (*inherited, *(hook for hook in hooks if hook not in inherited))
    attach(model, hooks)
    name = getattr(sampler, "__name__", type(sampler).__name__) if sampler else None
    past = _past(start, vectors)
    identity = Identity(
        config,
        vectors.digest,
        origin,
        name,
        tuple(point for point, _ in hooks),
        experience=Experience.of(config, past),
        hook_probe=hook_probe(config, hooks, model.W_U.device),
    )
    run = Run(config, model, vectors, sampler_name=name, hooks=hooks, identity=identity)
    run.world()  # too few held-out items should be found now, not after training
    if sampler:
        identity = replace(identity, probe=_probe(run, sampler))
    return Prepared(replace(run, identity=identity), identity, Experience.at_start(config, past))
