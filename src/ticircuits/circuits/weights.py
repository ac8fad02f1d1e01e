"""What the weights say without any input: QK and OV circuits by block, and composition."""

from collections.abc import Mapping
from itertools import product

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.paths import INPUTS, PATH_LEVELS
from ticircuits.circuits.running import (
    Head,
    all_heads,
    check_heads,
    labelled,
    require_no_layer_norm,
)
from ticircuits.errors import InputError
from ticircuits.model import Transformer

Blocks = Mapping[str, slice]
Square = Float[Tensor, "d_model d_model"]


def residual_blocks(model: HookedTransformer) -> dict[str, slice]:
    """The coordinates of the input. An alternating label shares the first item's first one."""
    if not isinstance(model, Transformer):
        raise InputError("Say how this model's input is laid out: blocks={'name': slice(0, 8)}.")
    return model.layout.blocks


@torch.no_grad()
def ov_circuit(model: HookedTransformer, head: Head) -> Square:
    """Rows are what the head reads at the attended token, and columns what it writes."""
    require_no_layer_norm(model, "Reading circuits from the weights")
    [(layer, index)] = check_heads(model, [head])
    attn = model.blocks[layer].attn
    return attn.W_V[index] @ attn.W_O[index]


@torch.no_grad()
def qk_circuit(model: HookedTransformer, head: Head, through: Head | None = None) -> Square:
    """Rows are the query's coordinates, columns the key's, and entries the attention score.

    With `through`, the key is what that earlier head copied: an induction head compares the
    query with the token that the previous-token head read.
    """
    require_no_layer_norm(model, "Reading circuits from the weights")
    [(layer, index)] = check_heads(model, [head])
    attn = model.blocks[layer].attn
    circuit = attn.W_Q[index] @ attn.W_K[index].T / attn.attn_scale
    if through is None:
        return circuit
    if check_heads(model, [through])[0][0] >= layer:
        raise InputError(f"The head {through} is not in an earlier layer than {head}.")
    return circuit @ ov_circuit(model, through).T


def _block_table(circuits: dict[Head, Square], blocks: Blocks, sides: list[str]) -> pd.DataFrame:
    rows = []
    for head, circuit in circuits.items():
        for first, second in product(blocks, blocks):
            block = circuit[blocks[first], blocks[second]]
            norm, size = block.norm().item(), len(block)
            is_square = block.shape[1] == size and norm > 0
            identity = block.trace().item() / (norm * size**0.5) if is_square else torch.nan
            rows.append((*head, first, second, norm, identity))
    levels = ["layer", "head", *sides]
    table = pd.DataFrame(rows, columns=[*levels, "norm", "identity"]).set_index(levels)
    return labelled(table, "blocks")


def qk_blocks(
    model: HookedTransformer, through: Head | None = None, blocks: Blocks | None = None
) -> pd.DataFrame:
    """Each block's Frobenius `norm`, and its cosine with the `identity` (1: like seeks like)."""
    after = -1 if through is None else check_heads(model, [through])[0][0]
    circuits = {h: qk_circuit(model, h, through) for h in all_heads(model) if h[0] > after}
    return _block_table(circuits, blocks or residual_blocks(model), ["query", "key"])


def ov_blocks(model: HookedTransformer, blocks: Blocks | None = None) -> pd.DataFrame:
    """As `qk_blocks`, for what each head reads and writes."""
    circuits = {head: ov_circuit(model, head) for head in all_heads(model)}
    return _block_table(circuits, blocks or residual_blocks(model), ["read", "written"])


@torch.no_grad()
def composition_scores(model: HookedTransformer) -> pd.DataFrame:
    """|AB| / (|A| |B|) for a sender's OV circuit and a later head's QK or OV circuit.

    Unrelated matrices score about 1 / sqrt(d_model), which is `attrs["chance"]`.
    """
    require_no_layer_norm(model, "Reading circuits from the weights")
    scores = {side: model.all_composition_scores(side.upper()).cpu() for side in INPUTS}
    rows = [
        (*sender, *receiver, side, scores[side][(*sender, *receiver)].nan_to_num().item())
        for sender, receiver in product(all_heads(model), repeat=2)
        for side in INPUTS
        if sender[0] < receiver[0]
    ]
    table = pd.DataFrame(rows, columns=[*PATH_LEVELS, "composition"]).set_index(PATH_LEVELS)
    return labelled(table, "paths", chance=model.cfg.d_model**-0.5)
