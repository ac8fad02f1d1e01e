"""A run before its first step. Everything that can be refused is refused here."""

from collections.abc import Sequence
from typing import NamedTuple

from ticircuits import files
from ticircuits.config import Experience
from ticircuits.config.experiment import Experiment
from ticircuits.errors import InputError
from ticircuits.folder import Identity, hook_probe
from ticircuits.folder.identity import RANDOM, probes_differ
from ticircuits.items import Items, ItemSource, load_stimuli, prepare_items
from ticircuits.model import Transformer
from ticircuits.model.hook_points import Ours
from ticircuits.model.hooks import Hook, attach
from ticircuits.run import Run
from ticircuits.run.saving import require_storable
from ticircuits.runtime import Device, choose_device
from ticircuits.tasks import Sampler
from ticircuits.training.recording import Record
from ticircuits.training.step import Batches


class Prepared(NamedTuple):
    run: Run
    identity: Identity
    before: Experience  # what its model has been asked so far


def _with_inherited(start: Run, hooks: Sequence[Hook]) -> tuple[Hook, ...]:
    """A hook for a point that has one already is the same one, given again."""
    points = dict(hooks).keys() & dict(start.hooks).keys()
    theirs, again = ([hook for hook in each if hook[0] in points] for each in (start.hooks, hooks))
    old, new = (hook_probe(start.config, each, start.model.W_U.device) for each in (theirs, again))
    if not all(hook in again for hook in theirs) and (old == RANDOM or probes_differ(old, new)):
        raise InputError(
            f"The run to fine-tune keeps its own hook on {min(points)}, and yours may be another. "
            "Leave yours out, or to add it pass hooks=[*start.hooks, yours]."
        )
    return (*(hook for hook in start.hooks if hook not in theirs), *hooks)


def _frozen_in(start: Run, model: Transformer) -> tuple[str, ...]:
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    frozen = [name for name in trainable if not start.model.get_parameter(name).requires_grad]
    if frozen == trainable:
        raise InputError("Every weight of the run to fine-tune is frozen, by requires_grad=False.")
    return tuple(frozen)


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
    record: Record | None = None,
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
    experiment.require_given(
        vectors.digest, items=items is not None, start=start, sampler=sampler, hooks=hooks or start
    )
    origin, frozen = None, tuple[str, ...]()
    if start:
        require_storable(start)
        model.load_weights(start.model.weights())
        origin = files.checksum({**model.weights(), "items": vectors.vectors})
        frozen = _frozen_in(start, model)
        hooks = _with_inherited(start, hooks)
    model.freeze(frozen)
    attach(model, hooks)
    name = getattr(sampler, "__name__", type(sampler).__name__) if sampler else None
    own_hooks = [hook for _, hook in hooks if not isinstance(hook, Ours)]
    code = {"sampler": sampler, "hooks": own_hooks, "record": record}
    past = _past(start, vectors)
    identity = Identity(
        config,
        vectors.digest,
        origin,
        name,
        tuple(point for point, _ in hooks),
        experience=Experience.of(config, past),
        hook_probe=hook_probe(config, hooks, model.W_U.device),
        user_code=tuple(kind for kind, given in code.items() if given),
        frozen=frozen,
    )
    run = Run(config, model, vectors, sampler_name=name, hooks=tuple(hooks), identity=identity)
    run.world()  # too few held-out items should be found now, not after training
    before = Experience.at_start(config, past)
    if sampler:  # as should a batch of the wrong shape
        Batches(run, sampler)[0]
        before = before.model_copy(update={"is_complete": False})
    return Prepared(run, identity, before)
