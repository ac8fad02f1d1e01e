"""One sampler for each regime. They work on the world's device and never wait for it."""

import math
from dataclasses import replace
from typing import Protocol

import torch
from jaxtyping import Float, Int
from torch import Generator, Tensor

from ticircuits.errors import InputError
from ticircuits.tasks.batch import AnyBatch, Batch, PairBatch
from ticircuits.tasks.world import World


class Sampler(Protocol):
    """Draws `n_contexts` independent contexts, taking all its randomness from `generator`."""

    def __call__(self, world: World, n_contexts: int, generator: Generator, /) -> AnyBatch: ...


def _training_queries(
    world: World, n_contexts: int, generator: Generator, in_weights: bool = False
) -> Int[Tensor, "context query 2"]:
    """Shown relations only: every other pair is a test of inference."""
    config = world.config
    pairs = (world.link if config.sampler.link_only else world.shown).expand(n_contexts, -1, -1)
    if config.task.hold_out_query:
        choice = world.uniform(generator, n_contexts, len(world.implied)).argmax(dim=1)
        pairs = world.implied[choice][:, None]
    if in_weights and not config.task.both_orders:
        # Every other pair is turned round, or +1 would always be right.
        odd = torch.arange(pairs.shape[1], device=world.device)[:, None] % 2 == 1
        pairs = torch.where(odd, pairs.flip(-1), pairs)
    else:
        pairs = torch.cat([pairs, pairs.flip(-1)], dim=1)
    if config.sampler.queries and config.sampler.queries < pairs.shape[1]:
        order = world.uniform(generator, *pairs.shape[:2]).argsort(dim=1, stable=True)
        pairs = pairs.take_along_dim(order[:, : config.sampler.queries, None], dim=1)
    return pairs


def sample_icl(world: World, n_contexts: int, generator: Generator) -> PairBatch:
    """New items in every context, so only the context holds the answer."""
    return world.pose(_training_queries(world, n_contexts, generator), generator)


def sample_iwl(world: World, n_contexts: int, generator: Generator) -> PairBatch:
    """The same items in every query, after a context about other items."""
    asked = _training_queries(world, n_contexts, generator, in_weights=True)
    batch = world.pose(asked, generator, source="weights")
    return replace(batch, targets=world.add_noise(batch.targets, generator))


def sample_mixture(world: World, n_contexts: int, generator: Generator) -> PairBatch:
    """Each context is `iwl` with probability `in_weights_share`, and otherwise `icl`."""
    batch = world.pose(_training_queries(world, n_contexts, generator), generator, source="weights")
    in_weights = world.uniform(generator, n_contexts, 1) < world.config.sampler.in_weights_share
    asked = batch.asked + world.task.n_items * ~in_weights[..., None]
    targets = torch.where(in_weights, world.add_noise(batch.targets, generator), batch.targets)
    return replace(batch, asked=asked, targets=targets)


def _points(
    world: World, n_contexts: int, generator: Generator
) -> Float[Tensor, "context point width"]:
    """Standard normal x for the examples and the queries."""
    config = world.config
    width = 2 * config.stimuli.item_width
    n_points = config.n_examples + (config.sampler.queries or 2 * config.n_examples)
    return world.normal(generator, n_contexts, n_points, width)


def _regression_batch(world: World, x: Tensor, y: Tensor, generator: Generator) -> Batch:
    config, split = world.config, world.config.n_examples
    x = x * config.stimuli.item_length / config.stimuli.item_width**0.5  # as long as a pair
    labels = y[:, :split] + config.sampler.y_noise * world.normal(generator, len(x), split)
    return Batch(x[:, :split], labels, x[:, split:], y[:, split:])


def sample_regression(world: World, n_contexts: int, generator: Generator) -> Batch:
    """y = w·x with a new w for each context. No item and no hierarchy appears."""
    x = _points(world, n_contexts, generator)
    w = world.normal(generator, n_contexts, x.shape[2], 1) / x.shape[2] ** 0.5
    return _regression_batch(world, x, (x @ w)[..., 0], generator)


def sample_nonlinear(world: World, n_contexts: int, generator: Generator) -> Batch:
    """The control for `regression`: y = |w·x| - |u·x|, which has no linear part."""
    x = _points(world, n_contexts, generator)
    w = world.normal(generator, n_contexts, x.shape[2], 2) / x.shape[2] ** 0.5
    first, second = (x @ w).abs().unbind(dim=2)
    variance = 2 * (1 - 2 / math.pi)  # of a difference of two half-normal variables
    return _regression_batch(world, x, (first - second) / variance**0.5, generator)


SAMPLERS: dict[str, Sampler] = {
    "iwl": sample_iwl,
    "icl": sample_icl,
    "mixture": sample_mixture,
    "regression": sample_regression,
    "nonlinear": sample_nonlinear,
}


def check_batch(batch: object, world: World, n_contexts: int) -> None:
    """Hold a user's sampler to the protocol, before its mistakes surface deep in the model."""
    if not isinstance(batch, Batch | PairBatch):
        raise InputError(f"A sampler must return a Batch or PairBatch, not {type(batch).__name__}.")
    config = world.config
    width, n_queries = 2 * config.stimuli.item_width, batch.targets.shape[-1]
    expected = {
        "examples": (n_contexts, config.n_examples, width),
        "labels": (n_contexts, config.n_examples),
        "queries": (n_contexts, n_queries, width),
        "targets": (n_contexts, n_queries),
    }
    for name, shape in expected.items():
        tensor = getattr(batch, name)
        found = (tuple(tensor.shape), tensor.dtype, tensor.device.type)
        if found != (shape, torch.float32, world.device.type):
            raise InputError(
                f"The sampler's {name} should be {shape}, torch.float32, on {world.device.type}; "
                "they are {}, {}, on {}.".format(*found)
            )
