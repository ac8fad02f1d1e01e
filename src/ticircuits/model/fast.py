"""The training forward pass: the hooked model's own parameters, and its outputs exactly.

All the queries of a context share one pass. Each takes the last position and sees the context
and itself, so its output is that of its own sequence, and the context is computed once. In the
last layer only the queries attend.

Hooks see these shared rows, so `shortcuts` allows only those that treat each token alone.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens.components import Attention, TransformerBlock

from ticircuits.model.attention import linear_pattern, visible
from ticircuits.model.hook_points import is_hooked, through
from ticircuits.model.matmul import project
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, describing_batch, shared_content, shared_positions

Rows = Float[Tensor, "context row d_model"]
ByHead = Float[Tensor, "context*head row d_head"]
Pattern = Float[Tensor, "context*head row key"]
Logits = Float[Tensor, "context query d_out"]


def _side_by_side(*weights: Float[Tensor, "head d_model d_head"]) -> Float[Tensor, "d_model all"]:
    return torch.cat([weight.transpose(0, 1) for weight in weights], dim=1).flatten(1)


class _Pass:
    """One batch's way through the layers. Rows are a context's tokens, then its queries."""

    def __init__(self, model: Transformer, batch: AnyBatch) -> None:
        self.model, self.batch, self.settings = model, batch, model.settings
        layout, self.n_queries = model.layout, batch.targets.shape[1]
        content = shared_content(batch, layout)
        self.n_context = content.shape[1] - self.n_queries
        self.allowed = visible(model.settings, self.n_context, self.n_queries, content.device)
        one_hot = layout.one_hot(shared_positions(batch, layout))
        positions = one_hot.to(content.dtype) * layout.position_scale
        self.embedded = torch.cat([positions.expand(len(batch), -1, -1), content], dim=2)
        if is_hooked(model.hook_embed, model.hook_pos_embed):
            is_position = torch.arange(layout.d_model, device=content.device) < layout.n_positions
            items = model.hook_embed(self.embedded * ~is_position)
            self.embedded = items + model.hook_pos_embed(self.embedded * is_position)

    def _by_head(self, rows: Tensor, point: nn.Module | None = None) -> ByHead:
        values = rows.unflatten(2, (self.model.cfg.n_heads, -1))
        return (through(point, values) if point else values).transpose(1, 2).flatten(0, 1)

    def _scores(self, q: ByHead, k: ByHead, allowed: Tensor) -> Pattern:
        is_linear, scale = self.settings.attention == "linear", self.model.cfg.d_head**-0.5
        mask = torch.where(allowed | is_linear, 0.0, -torch.inf).to(q.dtype)
        return torch.baddbmm(mask, q, k.mT, alpha=scale)

    def _pattern(self, scores: Pattern, allowed: Tensor) -> Pattern:
        if self.settings.attention == "linear":
            return linear_pattern(scores, allowed, self.n_context)
        return scores.softmax(dim=-1)

    def _mix(self, attn: Attention, q: ByHead, k: ByHead, v: ByHead) -> ByHead:
        allowed = self.allowed[-q.shape[1] :]
        if self.n_queries > min(self.n_context, 32) or is_hooked(attn.hook_pattern):
            return self._mix_with_own_key(attn, q, k, v, allowed)
        return self._pattern(self._scores(q, k, allowed), allowed) @ v

    def _mix_with_own_key(
        self, attn: Attention, q: ByHead, k: ByHead, v: ByHead, allowed: Tensor
    ) -> ByHead:
        """One last key stands for all the queries: in each query's row, its own. That is the
        pattern that a hook expects, and it is the quicker one when queries are many."""
        sizes, every_row = [self.n_context, self.n_queries], q.shape[1] == k.shape[1]
        (k_context, k_query), (v_context, v_query) = k.split(sizes, dim=1), v.split(sizes, dim=1)
        k_own, v_own = (k, v) if every_row else (k_query, v_query)
        sees_context, sees_queries = allowed.split(sizes, dim=1)
        allowed = torch.cat([sees_context, sees_queries.any(dim=1, keepdim=True)], dim=1)
        own = (q * k_own).sum(dim=2, keepdim=True) * self.model.cfg.d_head**-0.5
        if self.settings.attention != "linear":
            own = own.masked_fill(~allowed[:, -1:], -torch.inf)
        scores = torch.cat([self._scores(q, k_context, sees_context), own], dim=2)
        pattern = self._pattern(scores, allowed).unflatten(0, (len(self.batch), -1))
        pattern = through(attn.hook_pattern, pattern).flatten(0, 1)
        to_context, to_itself = pattern.split([self.n_context, 1], dim=2)
        return torch.baddbmm(to_itself * v_own, to_context, v_context)

    def _attend(self, attn: Attention, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        """What a layer's heads write, at the rows that `q` has."""
        points = (attn.hook_q, attn.hook_k, attn.hook_v)
        z = self._mix(attn, *map(self._by_head, (q, k, v), points))
        z = through(attn.hook_z, z.unflatten(0, (len(q), -1)).transpose(1, 2))
        return project(z.flatten(2), attn.W_O.flatten(0, 1))

    def _after_attention(self, block: TransformerBlock, resid: Rows, written: Rows) -> Rows:
        resid = resid + through(block.hook_attn_out, written)
        if self.settings.mlp:
            resid = through(block.hook_resid_mid, resid)
            resid = resid + through(block.hook_mlp_out, block.mlp(block.ln2(resid)))
        return through(block.hook_resid_post, resid)

    def block(self, layer: int, resid: Rows) -> Rows:
        block = self.model.blocks[layer]
        resid = through(block.hook_resid_pre, resid)
        weight = _side_by_side(block.attn.W_Q, block.attn.W_K, block.attn.W_V)
        projected = project(block.ln1(resid), weight)
        return self._after_attention(block, resid, self._attend(block.attn, *projected.chunk(3, 2)))

    def last_block_and_readout(self, resid: Rows) -> Logits:
        """Only the queries attend."""
        block = self.model.blocks[-1]
        resid = through(block.hook_resid_pre, resid)
        attn, normed = block.attn, block.ln1(resid)
        q = project(normed[:, self.n_context :], _side_by_side(attn.W_Q))
        k, v = project(normed, _side_by_side(attn.W_K, attn.W_V)).chunk(2, dim=2)
        final = self._after_attention(
            block, resid[:, self.n_context :], self._attend(attn, q, k, v)
        )
        final = self.model.ln_final(final) if self.settings.layer_norm else final
        return final @ self.model.W_U + self.model.b_U

    def folded_last_block(self, resid: Rows) -> Logits:
        """With one linear output, each head's V, O and the readout also fold into one vector."""
        attn, readout = self.model.blocks[-1].attn, self.model.W_U
        q = self._by_head(project(resid[:, self.n_context :], _side_by_side(attn.W_Q)))
        k = self._by_head(project(resid, _side_by_side(attn.W_K)))
        folded = _side_by_side(attn.W_V @ (attn.W_O @ readout), readout[None])
        values, direct = project(resid, folded).split([self.model.cfg.n_heads, 1], dim=2)
        heads = self._mix(attn, q, k, self._by_head(values))
        written = heads.unflatten(0, (len(resid), -1)).sum(dim=1)
        return written + direct[:, self.n_context :] + self.model.b_U


def fast_forward(model: Transformer, batch: AnyBatch) -> Logits:
    this, settings = _Pass(model, batch), model.settings
    resid = this.embedded
    with describing_batch(batch, model.layout, shared=True):
        for layer in range(model.cfg.n_layers - 1):
            resid = this.block(layer, resid)
        is_linear = not (settings.mlp or settings.layer_norm)
        if is_linear and model.layout.d_output == 1 and not is_hooked(*model.blocks[-1].modules()):
            return this.folded_last_block(resid)
        return this.last_block_and_readout(resid)
