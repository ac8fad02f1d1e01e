"""What analyses may know of a model beyond its weights and its cfg."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from transformer_lens import HookedTransformer

from ticircuits.config.layout import class_vectors
from ticircuits.model.transformer import Transformer
from ticircuits.runtime import generator
from ticircuits.tasks import Origin


@dataclass(frozen=True)
class Description:
    untrained: Callable[[int], HookedTransformer]  # from a seed, the same with initial weights
    require_own: Callable[[Origin], None] = lambda origin: None  # refuses another run's episodes
    blocks: Mapping[str, slice] | None = None  # of the stream, by what the embedding writes there
    class_vectors: tuple[tuple[float, ...], ...] = ()  # what stands for each class in the input


def _reinitialised(model: HookedTransformer, seed: int) -> HookedTransformer:
    twin = copy.deepcopy(model, {id(model.tokenizer): model.tokenizer})
    twin.reset_hooks(including_permanent=True)
    random = generator(seed, "weights")
    for name, weight in twin.named_parameters():
        kind = name.rsplit(".")[-1].lstrip("_")
        if kind.startswith("W_"):
            noise = torch.randn(weight.shape, generator=random)
            weight.data.copy_(noise * 0.8 / model.cfg.d_model**0.5)  # TransformerLens's scale
        else:
            weight.data.fill_(1 if kind == "w" else 0)
    return twin


def describe(model: HookedTransformer) -> Description:
    if not isinstance(model, Transformer):
        return Description(partial(_reinitialised, model))
    layout = model.layout
    classes = class_vectors(layout.n_classes or 0, layout.d_content)
    return Description(model.untrained, model.require_own, layout.blocks, classes)
