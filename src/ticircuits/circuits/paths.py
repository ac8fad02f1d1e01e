"""Path patching: change what one head reads from one earlier head, and nothing else."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.effects import effect_table
from ticircuits.circuits.patching import Changes
from ticircuits.circuits.replay import HeadOutputs, Replay
from ticircuits.circuits.running import (
    Head,
    Metric,
    all_heads,
    check_heads,
    labelled,
    margin,
    require_no_layer_norm,
    score,
)
from ticircuits.errors import InputError, require_choice
from ticircuits.tasks import Episodes

INPUTS = ("q", "k", "v")
PATH_LEVELS = ["sender_layer", "sender_head", "receiver_layer", "receiver_head", "input"]


def as_read_by(
    model: HookedTransformer, sender: Head, z: HeadOutputs, layer: int, side: str
) -> Tensor:
    """The sender's part of `z`, as it enters the q, k or v of each head of a later layer."""
    written = z[:, :, sender[1]] @ model.blocks[sender[0]].attn.W_O[sender[1]]
    reader = getattr(model.blocks[layer].attn, f"W_{side.upper()}")
    return torch.einsum("bpd,hde->bphe", written, reader)


@torch.no_grad()
def patch_paths(
    model: HookedTransformer,
    clean: Episodes,
    corrupt: Episodes,
    senders: Sequence[Head] | None = None,
    inputs: Sequence[str] = INPUTS,
    direction: str = "noise",
    metric: Metric = margin,
) -> pd.DataFrame:
    """Patch the direct path from each sender into the q, k or v of each later head.

    Heads in between do not see the change; heads after the receiver see what it then writes.
    """
    require_no_layer_norm(model, "Path patching")
    for side in inputs:
        require_choice("input", side, INPUTS)
    n_layers = model.cfg.n_layers
    chosen = all_heads(model) if senders is None else check_heads(model, senders)
    routes = [
        (s, layer, side) for s in chosen for layer in range(s[0] + 1, n_layers) for side in inputs
    ]
    if not routes:
        raise InputError("There is no path to patch: no sender has a later layer to send to.")

    def patches(base: Replay, source: Replay, episodes: Episodes) -> Changes:
        before = score(metric, base.outputs, episodes)
        for sender, layer, side in routes:
            change = source["z", sender[0]] - base["z", sender[0]]
            value = base[side, layer] + as_read_by(model, sender, change, layer, side)
            for head, outputs in enumerate(base.each_head(side, layer, value)):
                yield (*sender, layer, head, side), score(metric, outputs, episodes) - before

    table = effect_table(model, (clean, corrupt), direction, metric, inputs, PATH_LEVELS, patches)
    return labelled(table.sort_index(), **{**table.attrs, "analysis": "paths"})
