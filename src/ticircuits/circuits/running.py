"""What every analysis shares: naming heads and sites, and running a model in bounded memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from numbers import Integral
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer
from transformer_lens.components import Embed

from ticircuits.errors import InputError, require_choice
from ticircuits.runtime import reuse_freed_memory
from ticircuits.tasks import Episodes, correctness

Head = tuple[int, int]
Edit = tuple[str, Callable[[Tensor], Tensor | None]]
Outputs = Float[Tensor, "batch d_out"]
Metric = Callable[[Outputs, Episodes], Float[Tensor, " batch"]]

HEAD_SITES = ("q", "k", "v", "pattern", "z")
RESID_SITES = ("resid_pre", "attn_out", "resid_post")
_FLOATS_A_CHUNK = 2**20


def margin(outputs: Outputs, episodes: Episodes) -> Float[Tensor, " batch"]:
    """The output times the sign of the target, or the target's logit minus the foil's."""
    episodes.answers.require_scorable(outputs.shape[1])
    return episodes.answers.margin(outputs)


def accuracy(outputs: Outputs, episodes: Episodes) -> Float[Tensor, " batch"]:
    """1 for a positive margin, 0 for a negative one, and a half for a tie."""
    return correctness(margin(outputs, episodes))


def output(outputs: Outputs, episodes: Episodes) -> Float[Tensor, " batch"]:
    """The signed number that the model says, whether right or wrong."""
    return episodes.answers.output(outputs)


def score(metric: Metric, outputs: Outputs, episodes: Episodes) -> Float[Tensor, " batch"]:
    values = metric(outputs, episodes)
    if not isinstance(values, Tensor) or values.shape != (len(episodes),):
        raise InputError(
            f"A metric must return one value for each episode, shape ({len(episodes)},); "
            f"got {getattr(values, 'shape', type(values).__name__)}."
        )
    return values.float()


def metric_name(metric: Metric) -> str:
    return getattr(metric, "__name__", "metric").replace("<lambda>", "metric")


def check_layer(model: HookedTransformer, layer: int) -> int:
    """The layer counted from 0; negative ones count back from the end."""
    n_layers = model.cfg.n_layers
    if not isinstance(layer, Integral) or not -n_layers <= layer < n_layers:
        raise InputError(f"No layer {layer!r}: the model has layers 0 to {n_layers - 1}.")
    return int(layer) % n_layers


def hook_name(model: HookedTransformer, site: str, layer: int) -> str:
    require_choice("site", site, HEAD_SITES + RESID_SITES)
    return f"blocks.{check_layer(model, layer)}.{'attn.' * (site in HEAD_SITES)}hook_{site}"


def position_first(site: str, activation: Tensor) -> Tensor:
    """(batch, pos, ...) for every site. A pattern's position is the token that attends."""
    return activation.transpose(1, 2) if site == "pattern" else activation


def all_heads(model: HookedTransformer) -> list[Head]:
    return [(layer, h) for layer in range(model.cfg.n_layers) for h in range(model.cfg.n_heads)]


def check_heads(model: HookedTransformer, heads: Iterable[Head]) -> list[Head]:
    known, checked = all_heads(model), []
    for head in heads:
        if not isinstance(head, Sequence) or tuple(head) not in known:
            raise InputError(
                f"No head {head!r}. Give a list of (layer, head), with layers 0 to "
                f"{model.cfg.n_layers - 1} and heads 0 to {model.cfg.n_heads - 1}."
            )
        checked.append((int(head[0]), int(head[1])))
    return checked


def head_index(heads: Iterable[Head]) -> pd.MultiIndex:
    return pd.MultiIndex.from_tuples(list(heads), names=["layer", "head"])


def labelled(table: pd.DataFrame, analysis: str, **notes: Any) -> pd.DataFrame:
    """`viz.plot` picks its figure by `attrs["analysis"]`."""
    table.attrs = {"analysis": analysis, **notes}
    return table


def require_no_layer_norm(model: HookedTransformer, analysis: str) -> None:
    if model.cfg.normalization_type is not None:
        raise InputError(
            f"{analysis} needs a linear residual stream, and this model has LayerNorm. "
            "Patching and ablation work on it."
        )


def chunks(model: HookedTransformer, episodes: Episodes) -> Iterator[Episodes]:
    """Pieces small enough to stay in cache, on the device where the model now is."""
    reuse_freed_memory()
    n_tokens = episodes.tokens.shape[1]
    floats = n_tokens * max(model.cfg.d_model, model.cfg.n_heads * n_tokens)
    budget = _FLOATS_A_CHUNK * (16 if model.W_U.is_cuda else 1)
    return (chunk.to(model.W_U.device) for chunk in episodes.chunks(max(1, budget // floats)))


@contextmanager
def editing(model: HookedTransformer, edits: Iterable[Edit]) -> Iterator[None]:
    """Add hooks for one block, and remove just those. They run after the user's own."""
    handles = []
    try:
        for name, edit in edits:
            point = model.hook_dict[name]
            handles.append(point.register_forward_hook(lambda _, __, out, edit=edit: edit(out)))
        yield
    finally:
        for handle in handles:
            handle.remove()


def _reads_residual(model: HookedTransformer) -> bool:
    """A stock model has no way to embed vectors, so they are its first residual stream."""
    entries = ("forward", "input_to_embed")
    stock = all(getattr(type(model), name) is getattr(HookedTransformer, name) for name in entries)
    return stock and type(model.embed) is Embed


def forward(
    model: HookedTransformer, tokens: Tensor, edits: Iterable[Edit] = (), keep: Iterable[str] = ()
) -> tuple[Outputs, dict[str, Tensor]]:
    """The outputs at the query, and the activations named in `keep`."""
    cache: dict[str, Tensor] = {}

    def keeper(name: str, activation: Tensor) -> Tensor:
        cache[name] = activation
        return activation.clone()  # a later hook that edits in place must not reach the cache

    keepers = [(name, partial(keeper, name)) for name in keep]
    if _reads_residual(model) and tokens.shape[2] != model.cfg.d_model:
        raise InputError(
            f"This model reads tokens {model.cfg.d_model} wide, not {tokens.shape[2]}."
        )
    start = {"start_at_layer": 0} if _reads_residual(model) else {}
    with editing(model, [*edits, *keepers]):
        # A copy, since a user's hook may edit the first activation in place.
        logits = model(tokens.to(model.W_U.dtype, copy=True), **start)
    return logits[:, -1], cache


@torch.no_grad()
def per_episode(
    model: HookedTransformer, episodes: Episodes, metric: Metric
) -> Float[Tensor, " batch"]:
    return torch.cat(
        [score(metric, forward(model, c.tokens)[0], c) for c in chunks(model, episodes)]
    )


def measure(model: HookedTransformer, episodes: Episodes, metric: Metric = accuracy) -> float:
    """The mean of a metric, under whatever hooks are on the model."""
    return per_episode(model, episodes, metric).mean().item()


@torch.no_grad()
def activations(
    model: HookedTransformer, episodes: Episodes, site: str, layer: int
) -> Float[Tensor, "batch ..."]:
    """One site's activations for all episodes, in TransformerLens's shape, on the CPU."""
    name = hook_name(model, site, layer)
    parts = (forward(model, c.tokens, keep=[name])[1][name] for c in chunks(model, episodes))
    return torch.cat([part.cpu() for part in parts])
