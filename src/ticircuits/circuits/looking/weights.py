"""What the weights say without any input: QK and OV circuits by block, and composition.

A norm's centring and gains are folded in. Its scale differs by token, and is left out.
"""

from collections.abc import Mapping, Sequence
from itertools import product

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.nodes import INPUTS, PATH_LEVELS, Head, NodeLike
from ticircuits.circuits.subject import Anatomy, Model
from ticircuits.errors import InputError, require_choice

Blocks = Mapping[str, slice]
Square = Float[Tensor, "d_model d_model"]
_MOST_OUTPUTS = 1024


@checked
def residual_blocks(model: Model) -> dict[str, slice]:
    """The coordinates of the residual stream, by what the embedding writes there.

    Args:
        model: One of ours.

    Returns:
        Slices for "position", "first_item", "second_item" and "label". A label that has a token
        of its own shares the items' coordinates.

    Examples:
        >>> circuits.residual_blocks(model)["label"]
        slice(64, 65, None)
    """
    if (blocks := Anatomy(model).description.blocks) is None:
        raise InputError("Say how this model's input is laid out: blocks={'name': slice(0, 8)}.")
    return dict(blocks)


def _reading(anatomy: Anatomy, layer: int, side: str) -> Float[Tensor, "head d_model d_head"]:
    """From the residual stream, through the linear part of the norm."""
    anatomy.require_no_later_norm("Reading a circuit from the weights")
    if anatomy.clips_heads:
        raise InputError("This model clips its queries, keys and values, so no matrix gives them.")
    if side != "v" and anatomy.is_rotary:
        raise InputError(
            "Under rotary positions a head has a different QK matrix for every distance between "
            "two tokens, and so no one QK circuit. Its OV circuit and patching still apply."
        )
    weight = anatomy.weight(layer, side)
    if side != "v" and anatomy.normalises_keys(layer):
        raise InputError("This model normalises its queries and keys, so it has no QK matrix.")
    if not anatomy.has_norm:
        return weight
    identity = torch.eye(weight.shape[1]).to(weight)
    return anatomy.without_scale(layer, identity) @ weight


def _ov(anatomy: Anatomy, head: Head) -> Square:
    return (
        _reading(anatomy, head.layer, "v")[head.head] @ anatomy.weight(head.layer, "o")[head.head]
    )


def _qk(anatomy: Anatomy, head: Head, through: Head | None) -> Square:
    if anatomy.caps_scores:
        raise InputError("This model caps its attention scores, so no matrix gives them.")
    q, k = (_reading(anatomy, head.layer, side)[head.head] for side in "qk")
    circuit = q @ k.T / anatomy.scale(head.layer)
    if through is None:
        return circuit
    if through.layer >= head.layer:
        raise InputError(f"The head {through!r} is not in an earlier layer than {head!r}.")
    return circuit @ _ov(anatomy, through).T


def _one(anatomy: Anatomy, head: NodeLike | None) -> Head | None:
    return None if head is None else anatomy.graph.check_heads([head])[0]


@checked
@torch.no_grad()
def ov_circuit(model: Model, head: NodeLike) -> Square:
    """What a head writes, for what it reads at the token that it attends to.

    Args:
        model: Any HookedTransformer.
        head: A (layer, head).

    Returns:
        A matrix whose rows are what is read, and columns what is written.

    Examples:
        >>> circuits.ov_circuit(model, (1, 0)).shape
        torch.Size([128, 128])
    """
    anatomy = Anatomy(model)
    return _ov(anatomy, anatomy.graph.check_heads([head])[0])


@checked
@torch.no_grad()
def qk_circuit(model: Model, head: NodeLike, through: NodeLike | None = None) -> Square:
    """Which keys a head's queries seek. It does not exist under rotary positions.

    Args:
        model: Any HookedTransformer.
        head: A (layer, head).
        through: An earlier head. The key is then what that head copied: an induction head compares
            the query with the token that the previous-token head read.

    Returns:
        A matrix of attention scores, whose rows are the query's coordinates and columns the key's.

    Examples:
        >>> circuits.qk_circuit(model, (1, 0), through=(0, 1)).shape
        torch.Size([128, 128])
    """
    anatomy = Anatomy(model)
    return _qk(anatomy, anatomy.graph.check_heads([head])[0], _one(anatomy, through))


def _describe(block: Float[Tensor, "rows columns"]) -> tuple[float, float]:
    norm, size = block.norm().item(), len(block)
    is_square = block.shape[1] == size and norm > 0
    return norm, block.trace().item() / (norm * size**0.5) if is_square else torch.nan


def _block_table(blocks: dict[tuple, Tensor], sides: list[str]) -> pd.DataFrame:
    index = pd.MultiIndex.from_tuples(list(blocks), names=["layer", "head", *sides])
    return pd.DataFrame(map(_describe, blocks.values()), index, ["norm", "identity"])


@checked
@torch.no_grad()
def qk_blocks(
    model: Model, through: NodeLike | None = None, blocks: Blocks | None = None
) -> pd.DataFrame:
    """Each head's QK circuit, cut into blocks such as position against position.

    Args:
        model: Any HookedTransformer.
        through: An earlier head. The key is then what that head copied: an induction head compares
            the query with the token that the previous-token head read.
        blocks: Slices by name. By default, those of `residual_blocks`.

    Returns:
        By layer, head, query block and key block: the Frobenius `norm`, and the cosine with the
        `identity`, which is 1 where like seeks like.

    Examples:
        >>> circuits.qk_blocks(model).norm[0].idxmax()[1:]
        ('position', 'position')
    """
    anatomy = Anatomy(model)
    earlier, blocks = _one(anatomy, through), blocks or residual_blocks(model)
    heads = [h for h in anatomy.graph.heads if earlier is None or h.layer > earlier.layer]
    if not heads:
        raise InputError(f"No head comes after {earlier!r}.")
    parts = {}
    for head in heads:
        circuit = _qk(anatomy, head, earlier)
        for first, second in product(blocks, blocks):
            parts[*head, first, second] = circuit[blocks[first], blocks[second]].clone()
    return _block_table(parts, ["query", "key"])


@checked
@torch.no_grad()
def ov_blocks(model: Model, blocks: Blocks | None = None) -> pd.DataFrame:
    """Each head's OV circuit, cut into blocks of what it reads and what it writes.

    The written block "output" is what reaches the readout. From "label" to "output", `identity`
    is positive for a head that copies a label, and negative for one that reverses it.

    Args:
        model: Any HookedTransformer.
        blocks: Slices by name. By default, those of `residual_blocks`.

    Returns:
        The columns of `qk_blocks`, by (layer, head, read block, written block).

    Examples:
        >>> circuits.ov_blocks(model).identity[1, :, "label", "output"].abs().max().round(3).item()
        1.0
    """
    anatomy, blocks = Anatomy(model), blocks or residual_blocks(model)
    classes = anatomy.description.class_vectors
    parts = {}
    for head in anatomy.graph.heads:
        circuit = _ov(anatomy, head)
        for read, rows in blocks.items():
            for written, columns in blocks.items():
                parts[*head, read, written] = circuit[rows, columns].clone()
            if anatomy.d_out <= _MOST_OUTPUTS:
                said = anatomy.without_scale(None, circuit[rows]) @ anatomy.unembedding
                if read == "label" and classes:
                    said = said.new_tensor(classes) @ said
                parts[*head, read, "output"] = said
    return _block_table(parts, ["read", "written"])


def _thin(outer: Tensor, inner: Tensor) -> Tensor:
    """A matrix with `outer @ inner`'s norm against anything that follows it, and few rows."""
    return torch.linalg.qr(outer).R @ inner


@checked
@torch.no_grad()
def composition_scores(model: Model, inputs: Sequence[str] = INPUTS) -> pd.DataFrame:
    """How much of what one head writes a later head reads, from the weights alone.

    The score is |AB| / (|A| |B|), for the sender's OV circuit and the receiver's QK or OV circuit.

    Args:
        model: Any HookedTransformer.
        inputs: Which of "q", "k" and "v". Under rotary positions there is only "v".

    Returns:
        `composition`, with the index of `patch_paths`. Unrelated matrices score about
        1 / sqrt(d_model), which is `attrs["chance"]`.

    Examples:
        >>> circuits.composition_scores(model).composition.idxmax()[-1]
        'k'
    """
    anatomy = Anatomy(model)
    for side in inputs:
        require_choice("input", side, INPUTS)
    layers, heads = range(anatomy.graph.n_layers), range(anatomy.graph.n_heads)

    def unit(factors: Tensor) -> Tensor:
        return factors / factors.norm(dim=(1, 2), keepdim=True).clamp(min=1e-30)

    def reads(layer: int, side: str) -> Float[Tensor, "head d_head d_model"]:
        other = {"q": "k", "k": "q"}.get(side)
        after = _reading(anatomy, layer, other) if other else anatomy.weight(layer, "o").mT
        return unit(_thin(after, _reading(anatomy, layer, side).mT))

    reading = {(layer, side): reads(layer, side) for layer in layers for side in inputs}
    rows = []
    for first in layers:
        writes = unit(_thin(_reading(anatomy, first, "v"), anatomy.weight(first, "o")))
        for (second, side), read in reading.items():
            if first < second:
                scores = torch.einsum("sad,rbd->srab", writes, read).norm(dim=(2, 3)).tolist()
                rows += [
                    (first, s, second, r, side, scores[s][r]) for s, r in product(heads, heads)
                ]
    table = pd.DataFrame(rows, columns=[*PATH_LEVELS, "composition"]).set_index(PATH_LEVELS)
    table = table.sort_values(PATH_LEVELS[:4], kind="stable")
    table.attrs = {"chance": anatomy.d_model**-0.5}
    return table
