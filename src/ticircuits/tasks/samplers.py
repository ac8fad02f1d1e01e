"""One sampler for each regime. They work on the world's device and never wait for it."""

import math
from dataclasses import replace
from typing import Protocol

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Generator, Tensor

from ticircuits.config import REGIMES
from ticircuits.errors import InputError
from ticircuits.tasks.batch import AnyBatch, Batch, PairBatch
from ticircuits.tasks.orthogonal import orthonormalised
from ticircuits.tasks.world import SamplerWorld


class Sampler(Protocol):
    """Draws `n_contexts` independent contexts, taking all its randomness from `generator`."""

    def __call__(
        self, world: SamplerWorld, n_contexts: int, generator: Generator, /
    ) -> AnyBatch: ...


_LARGEST_LABELS = 1.15  # the root mean square of a bounded context's, where 1 is usual
Queries = Int[Tensor, "context query 2"]


def _both_orders(pairs: Int[Tensor, "*batch pair 2"]) -> Int[Tensor, "*batch ordered 2"]:
    return torch.cat([pairs, pairs.flip(-1)], dim=-2)


def _one_order(pairs: Int[Tensor, "pair 2"]) -> Int[Tensor, "pair 2"]:
    """Every other pair is turned round, or +1 would always be right."""
    odd = torch.arange(len(pairs), device=pairs.device)[:, None] % 2 == 1
    return torch.where(odd, pairs.flip(-1), pairs)


def _some(world: SamplerWorld, options: Tensor, generator: Generator) -> Tensor:
    """As many of each context's options as the setting `queries` asks for."""
    count = world.config.sampler.queries
    if not count or count >= options.shape[1]:
        return options
    order = world.uniform(generator, *options.shape[:2]).argsort(dim=1, stable=True)
    return options.take_along_dim(order[:, :count, None], dim=1)


def _in_context_queries(world: SamplerWorld, n_contexts: int, generator: Generator) -> Queries:
    """Shown relations only, unless `far_share` says otherwise: other pairs test inference."""
    far_share = world.config.far_share
    pairs = torch.cat([world.shown, world.far]) if far_share == "all" else world.shown
    pairs = pairs.expand(n_contexts, -1, -1)
    if world.config.task.hold_out_query:
        choice = world.uniform(generator, n_contexts, len(world.implied)).argmax(dim=1)
        pairs = world.implied[choice][:, None]
    asked = _some(world, _both_orders(pairs), generator)
    if isinstance(far_share, str) or not far_share or not len(world.far):
        return asked
    options = _both_orders(world.far)
    far = options[world.integers(generator, len(options), *asked.shape[:2])]
    return torch.where(world.uniform(generator, *asked.shape[:2], 1) < far_share, far, asked)


def sample_icl(world: SamplerWorld, n_contexts: int, generator: Generator) -> PairBatch:
    """New items in every context, so only the context holds the answer, or those of a pool."""
    source = "agree" if world.config.stimuli.n_hierarchies else "context"
    return world.pose(_in_context_queries(world, n_contexts, generator), generator, source)


def sample_iwl(world: SamplerWorld, n_contexts: int, generator: Generator) -> PairBatch:
    """The same items in every query, after a context about other items."""
    pairs = world.link if world.config.sampler.link_only else world.shown
    both_orders, block_steps = world.config.task.both_orders, world.config.sampler.block_steps
    pairs = pairs if both_orders else _one_order(pairs)
    asked = pairs.expand(n_contexts, -1, -1)
    if block_steps:  # one relation at a time, from the top down, round and round
        asked = pairs[world.steps(n_contexts) // block_steps % len(pairs), None]
    asked = _some(world, _both_orders(asked) if both_orders else asked, generator)
    batch = world.pose(asked, generator, source="weights")
    return replace(batch, targets=world.add_noise(batch.targets, generator))


def sample_mixture(world: SamplerWorld, n_contexts: int, generator: Generator) -> PairBatch:
    """Each context is `iwl` with probability `in_weights_share`, and otherwise `icl`."""
    in_context = of_fixed = _in_context_queries(world, n_contexts, generator)
    if not world.config.task.both_orders:
        as_trained = (in_context[:, :, None] == _one_order(world.shown)).all(dim=3).any(dim=2)
        of_fixed = torch.where(as_trained[..., None], in_context, in_context.flip(-1))
    batch = world.pose(of_fixed, generator, source="weights")
    in_weights = world.uniform(generator, n_contexts, 1) < world.config.sampler.in_weights_share
    asked = torch.where(in_weights[..., None], of_fixed, in_context + world.task.n_items)
    noisy = world.add_noise(batch.targets, generator)
    targets = torch.where(in_weights, noisy, world.answers(in_context))
    return replace(batch, asked=asked, targets=targets)


def sample_classification(world: SamplerWorld, n_contexts: int, generator: Generator) -> Batch:
    """Unrelated x, each of two random items and a random class. The queries repeat them."""
    n_examples = world.config.n_examples
    items = world.integers(generator, len(world.pool), n_contexts, n_examples, 2)
    x = world.pool[items].flatten(2)
    classes = world.integers(generator, world.config.sampler.n_classes, n_contexts, n_examples)
    every = torch.arange(n_examples, device=world.device).expand(n_contexts, -1)[..., None]
    asked = _some(world, every, generator)
    return Batch(x, classes, x.take_along_dim(asked, dim=1), classes.gather(1, asked[..., 0]))


def _bounded_points(
    world: SamplerWorld, generator: Generator, *shape: int
) -> Float[Tensor, "context point rank"]:
    """Uniform in a box, and shrunk in the few contexts whose examples line up by chance.

    What a layer of linear attention does to a context grows with the largest eigenvalue of its
    examples' Gram matrix. That is held to the usual one, the edge of the Marchenko-Pastur law.
    """
    z = (world.uniform(generator, *shape) - 0.5) * 12**0.5
    examples, rank = z[:, : world.config.n_examples], z.shape[2]
    gram = examples @ examples.mT / rank
    # Just above the largest eigenvalue, which a GPU could not give without a wait.
    largest = gram.matrix_power(4).norm(dim=(1, 2), keepdim=True) ** 0.25
    usual = (1 + (examples.shape[1] / rank) ** 0.5) ** 2
    return z * (usual / largest).clamp(max=1).sqrt()


def _points(
    world: SamplerWorld, n_contexts: int, generator: Generator
) -> tuple[Float[Tensor, "context point width"], Float[Tensor, "context point rank"]]:
    """Each x, and the z that it stands for. The coordinates of both have variance 1.

    With `x_rank`, x is z in a new random basis for each context. Otherwise x is z. A bounded z
    fills a box, so its basis is orthonormal, and cannot have more vectors than x has coordinates.
    """
    settings, width = world.config.sampler, world.config.layout.d_pair
    n_points = world.config.n_examples + (settings.queries or 2 * world.config.n_examples)
    rank, is_box = settings.x_rank or width, settings.x_distribution == "bounded"
    if is_box:
        rank = min(rank, width)
        z = _bounded_points(world, generator, n_contexts, n_points, rank)
    else:
        z = world.normal(generator, n_contexts, n_points, rank)
    if settings.x_rank is None:
        return z, z
    basis = world.normal(generator, n_contexts, rank, width)
    basis = orthonormalised(basis) if is_box else F.normalize(basis, dim=2)
    return z @ basis * (width / rank) ** 0.5, z


def _weights(
    world: SamplerWorld, generator: Generator, *shape: int
) -> Float[Tensor, "context rank function"]:
    """Of linear functions whose values have variance 1. Bounded ones all have the same length."""
    w = world.normal(generator, *shape)
    is_bounded = world.config.sampler.x_distribution == "bounded"
    return F.normalize(w, dim=1) if is_bounded else w / shape[1] ** 0.5


def _regression_batch(world: SamplerWorld, x: Tensor, y: Tensor, generator: Generator) -> Batch:
    config, split = world.config, world.config.n_examples
    x = x * config.stimuli.item_length / config.stimuli.item_width**0.5  # as long as a pair
    if config.sampler.x_distribution == "bounded":
        size = y[:, :split].square().mean(dim=1, keepdim=True).sqrt()
        y = y * (_LARGEST_LABELS / size).clamp(max=1)
    labels = y[:, :split] + config.sampler.y_noise * world.normal(generator, len(x), split)
    return Batch(x[:, :split], labels, x[:, split:], y[:, split:])


def sample_regression(world: SamplerWorld, n_contexts: int, generator: Generator) -> Batch:
    """y = w·x with a new w for each context. No item and no hierarchy appears."""
    x, z = _points(world, n_contexts, generator)
    w = _weights(world, generator, n_contexts, z.shape[2], 1)
    return _regression_batch(world, x, (z @ w)[..., 0], generator)


def sample_nonlinear(world: SamplerWorld, n_contexts: int, generator: Generator) -> Batch:
    """The control for `regression`: y = |w·x| - |u·x|, which has no linear part."""
    x, z = _points(world, n_contexts, generator)
    w = _weights(world, generator, n_contexts, z.shape[2], 2)
    first, second = (z @ w).abs().unbind(dim=2)
    variance = 2 * (1 - 2 / math.pi)  # of a difference of two half-normal variables
    return _regression_batch(world, x, (first - second) / variance**0.5, generator)


SAMPLERS: dict[str, Sampler] = {name: globals()[rules.sampler] for name, rules in REGIMES.items()}


def draw_batch(
    sampler: Sampler, world: SamplerWorld, n_contexts: int, generator: Generator
) -> AnyBatch:
    """Call any sampler, and make its batch ready for the model."""
    batch = sampler(world, n_contexts, generator)
    if sampler not in SAMPLERS.values():
        check_batch(batch, world, n_contexts)
    return world.complete(batch, generator)


def check_batch(batch: object, world: SamplerWorld, n_contexts: int) -> None:
    """Hold a user's sampler to the protocol, before its mistakes surface deep in the model."""
    if not isinstance(batch, Batch | PairBatch):
        raise InputError(f"A sampler must return a Batch or PairBatch, not {type(batch).__name__}.")
    for name, value in vars(batch).items():
        if not isinstance(value, Tensor | None):
            raise InputError(
                f"The sampler's {name} should be a tensor, not {type(value).__name__}."
            )
    layout, n_queries = world.config.layout, batch.targets.shape[-1]
    n_examples = world.config.n_examples
    if batch.labels.shape[-1] == world.n_examples("weights"):
        n_examples = world.n_examples("weights")
    label_type = torch.int64 if layout.n_classes and isinstance(batch, Batch) else torch.float32
    expected = {
        "examples": ((n_contexts, n_examples, layout.d_pair), torch.float32),
        "labels": ((n_contexts, n_examples), label_type),
        "queries": ((n_contexts, n_queries, layout.d_pair), torch.float32),
        "targets": ((n_contexts, n_queries), label_type),
    }
    for name, (shape, dtype) in expected.items():
        tensor = getattr(batch, name)
        found = (tuple(tensor.shape), tensor.dtype, tensor.device.type)
        if found != (shape, dtype, world.device.type):
            raise InputError(
                f"The sampler's {name} should be {shape}, {dtype}, on {world.device.type}; "
                "they are {}, {}, on {}.".format(*found)
            )
    if label_type == torch.int64:
        classes = torch.cat([batch.labels, batch.targets], dim=1)
        if classes.min() < 0 or classes.max() >= layout.d_output:
            raise InputError(f"The sampler's classes should be from 0 to {layout.d_output - 1}.")
