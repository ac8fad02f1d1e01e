"""A `HookedTransformer` with the weights that `from_pretrained` would give it, copied only once.

TransformerLens's own processing holds several copies of every weight at once. With it,
`ticircuits language-model` needs a quarter more memory for GPT-2.
"""

import warnings
from dataclasses import replace

import torch
from torch import Tensor
from transformer_lens import HookedTransformer, HookedTransformerConfig
from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

from ticircuits.errors import InputError

Weights = dict[str, Tensor]
_READERS = {"ln1": ("attn.W_Q", "attn.W_K", "attn.W_V"), "ln2": ("mlp.W_in", "mlp.W_gate")}
_WRITERS = ("W_E", "W_pos", "W_O", "b_O", "W_out", "b_out")


def _plainly_named(weights: Weights) -> Weights:
    """TransformerLens says `_W_K` for `W_K` where heads share their keys."""
    return {name.replace("._", "."): weight for name, weight in weights.items()}


def _fill(own: Weights, given: Weights, cfg: HookedTransformerConfig) -> None:
    for name, weight in own.items():
        is_unused = name == "pos_embed.W_pos" and cfg.positional_embedding_type == "alibi"
        if name in given:
            weight.copy_(given[name].reshape(weight.shape))
        elif ".b_" in name or is_unused:
            weight.zero_()
        else:
            raise InputError(f"TransformerLens finds nothing to fill {name} with.")


def _fold_norms(own: Weights, given: Weights, cfg: HookedTransformerConfig) -> None:
    """Each norm's gain and bias go into the matrices that read from it."""
    is_layer_norm = cfg.normalization_type == "LNPre"
    norm_before = {"unembed.W_U": "ln_final"}
    for layer in range(cfg.n_layers):
        for norm, readers in _READERS.items():
            norm_before |= {f"blocks.{layer}.{name}": f"blocks.{layer}.{norm}" for name in readers}
    for name in norm_before.keys() & own.keys():
        matrix, norm = own[name], norm_before[name]
        bias = own.get(name.replace("W_", "b_"))  # a gate has none, nor has OLMo's norm before it
        if is_layer_norm and bias is not None:
            bias += given[f"{norm}.b"] @ matrix
        matrix *= given[f"{norm}.w"][:, None]
        if is_layer_norm:
            matrix -= matrix.mean(dim=-2, keepdim=True)


def _fold_value_biases(model: HookedTransformer, own: Weights) -> None:
    """Attention sums to one, so a head's value bias adds the same to every token."""
    for layer, block in enumerate(model.blocks):
        block.attn.b_O += block.attn.b_V.flatten() @ block.attn.W_O.flatten(end_dim=1)
        own[f"blocks.{layer}.attn.b_V"].zero_()


def _centre(own: Weights) -> None:
    """LayerNorm ignores the mean of what is written, and softmax that of the logits."""
    for name, weight in own.items():
        if name.endswith((*_WRITERS, "W_U", "b_U")):
            weight -= weight.mean(dim=-1, keepdim=True)


@torch.no_grad()
def with_weights(cfg: HookedTransformerConfig, weights: Weights) -> HookedTransformer:
    can_fold = cfg.original_architecture not in POST_NORM_ARCHITECTURES and not cfg.num_experts
    if can_fold:
        cfg = replace(cfg, normalization_type=f"{cfg.normalization_type}Pre")
    if cfg.n_key_value_heads == cfg.n_heads:
        cfg = replace(cfg, n_key_value_heads=None)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        model = HookedTransformer(cfg, move_to_device=False)
    # Stored as the unembedding reads it, which would otherwise transpose it in every pass.
    model.unembed.W_U.data = torch.empty(cfg.d_vocab, cfg.d_model).T
    own, given = _plainly_named(dict(model.named_parameters())), _plainly_named(weights)
    _fill(own, given, cfg)
    if can_fold:
        _fold_norms(own, given, cfg)
    if not cfg.use_attention_sinks and cfg.clip_qkv is None:
        _fold_value_biases(model, own)
    if cfg.normalization_type == "LNPre":
        _centre(own)
    return model.eval()
