"""The training forward pass: the hooked model's own parameters, and its outputs exactly.

All the queries of a context share one pass. Each takes the last position and sees the context
and itself, so its output is that of its own sequence, and the context is computed once.
"""

import torch
import torch.nn.functional as F
from einops import rearrange
from jaxtyping import Bool, Float
from torch import Tensor, nn

from ticircuits.model.attention import linear_pattern, visible
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, shared_tokens

Rows = Float[Tensor, "context row d_model"]


def _pattern(
    model: Transformer, scores: Tensor, allowed: Bool[Tensor, "row key"], n: int
) -> Tensor:
    if model.settings.attention == "linear":
        return linear_pattern(scores, allowed, n)
    return (scores + torch.where(allowed, 0.0, -torch.inf)).softmax(dim=-1)


def _block(model: Transformer, block: nn.Module, resid: Rows, allowed: Tensor, n: int) -> Rows:
    attn = block.attn
    weight = rearrange([attn.W_Q / attn.attn_scale, attn.W_K, attn.W_V], "s h d e -> d (s h e)")
    q, k, v = rearrange(
        block.ln1(resid) @ weight, "c r (s h e) -> s c h r e", s=3, h=model.cfg.n_heads
    ).contiguous()
    z = _pattern(model, q @ k.mT, allowed, n) @ v
    resid = resid + rearrange(z, "c h r e -> c r (h e)") @ attn.W_O.flatten(0, 1)
    return resid + block.mlp(block.ln2(resid)) if model.settings.mlp else resid


def fast_forward(model: Transformer, batch: AnyBatch) -> Float[Tensor, "context query"]:
    content = shared_tokens(batch, model.settings)
    n_queries = batch.targets.shape[1]
    n_context = content.shape[1] - n_queries
    allowed = visible(model.settings, n_context, n_queries, content.device)
    position = model.pos_embed(content[:1, : n_context + 1])
    resid = model.embed(content) + F.pad(position, (0, 0, 0, n_queries - 1), mode="replicate")
    for block in model.blocks:
        resid = _block(model, block, resid, allowed, n_context)
    resid = resid[:, n_context:]
    if model.settings.layer_norm:
        resid = model.ln_final(resid)
    return resid @ model.W_U[:, 0] + model.b_U
