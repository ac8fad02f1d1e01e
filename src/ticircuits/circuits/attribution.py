"""Direct attribution: the output as a sum of what each part writes straight to the readout."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.running import (
    chunks,
    forward,
    hook_name,
    labelled,
    require_no_layer_norm,
)
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes


def _parts(model: HookedTransformer, tokens: Tensor, output: int) -> dict[str, Float[Tensor, " b"]]:
    layers, readout = range(model.cfg.n_layers), model.W_U[:, output]
    first = hook_name(model, "resid_pre", 0)
    heads = [hook_name(model, "z", layer) for layer in layers]
    mlps = [] if model.cfg.attn_only else [f"blocks.{layer}.hook_mlp_out" for layer in layers]
    outputs, cache = forward(model, tokens, keep=[first, *heads, *mlps])
    parts = {"embedding": cache[first][:, -1] @ readout}
    for layer in layers:
        written = torch.einsum(
            "bhe,he->hb", cache[heads[layer]][:, -1], model.blocks[layer].attn.W_O @ readout
        )
        parts |= {f"L{layer}H{head}": values for head, values in enumerate(written)}
        if mlps:
            parts[f"L{layer}MLP"] = cache[mlps[layer]][:, -1] @ readout
    parts["bias"] = (model.b_O.sum(dim=0) @ readout + model.b_U[output]).expand(len(tokens))
    total = torch.stack(list(parts.values()))
    if ((total.sum(dim=0) - outputs[:, output]).abs() > 1e-3 * (1 + total.abs().sum(dim=0))).any():
        raise InputError("The parts do not sum to the output: a hook edits the residual stream.")
    return parts


@torch.no_grad()
def contributions(model: HookedTransformer, episodes: Episodes, output: int = 0) -> pd.DataFrame:
    """One row for each episode and one column for each part. A row sums to that output."""
    require_no_layer_norm(model, "Direct attribution")
    if output not in range(model.W_U.shape[1]):
        raise InputError(f"No output {output}: the model has {model.W_U.shape[1]}.")
    pieces = (_parts(model, chunk.tokens, output) for chunk in chunks(model, episodes))
    frames = [pd.DataFrame({name: v.tolist() for name, v in piece.items()}) for piece in pieces]
    table = pd.concat(frames, ignore_index=True).rename_axis(index="episode", columns="part")
    return labelled(table, "contributions")


def direct_attribution(
    model: HookedTransformer, episodes: Episodes, output: int = 0
) -> pd.DataFrame:
    """Each part's mean contribution to the margin. What it does through later heads is theirs."""
    if not episodes.targets.all():
        raise InputError("Some episodes have no right answer. Use `contributions` for those.")
    signed = contributions(model, episodes, output).mul(episodes.targets.sign().tolist(), axis=0)
    return labelled(pd.DataFrame({"margin": signed.mean(), "stderr": signed.sem()}), "attribution")
