"""The training forward pass: the hooked model's own parameters, and its outputs exactly.

All the queries of a context share one pass. Each takes the last position and sees the context
and itself, so its output is that of its own sequence, and the context is computed once. The
first and last layers then skip the work that their place makes needless.
"""

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens.components import Attention, TransformerBlock

from ticircuits.model.attention import linear_pattern, visible
from ticircuits.model.matmul import project
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, PairBatch, shared_content, shared_positions

Rows = Float[Tensor, "context row d_model"]
ByHead = Float[Tensor, "context*head row d_head"]
Logits = Float[Tensor, "context query d_out"]


def _side_by_side(*weights: Float[Tensor, "head d_model d_head"]) -> Float[Tensor, "d_model all"]:
    return torch.cat([weight.transpose(0, 1) for weight in weights], dim=1).flatten(1)


class _Pass:
    """One batch's way through the layers. Rows are a context's tokens, then its queries."""

    def __init__(self, model: Transformer, batch: AnyBatch) -> None:
        self.model, self.batch, self.settings = model, batch, model.settings
        layout, n_queries = model.layout, batch.targets.shape[1]
        content = shared_content(batch, layout)
        self.n_context = content.shape[1] - n_queries
        self.allowed = visible(model.settings, self.n_context, n_queries, content.device)
        self.mask = torch.where(self.allowed, 0.0, -torch.inf).to(content.dtype)
        one_hot = layout.one_hot(shared_positions(batch, layout))
        self.positions = one_hot.to(content.dtype) * layout.position_scale
        self.embedded = torch.cat([self.positions.expand(len(batch), -1, -1), content], dim=2)

    def _by_head(self, rows: Float[Tensor, "context row head*d_head"]) -> ByHead:
        return rows.unflatten(2, (self.model.cfg.n_heads, -1)).transpose(1, 2).flatten(0, 1)

    def _pattern(self, q: ByHead, k: ByHead) -> Float[Tensor, "context*head row key"]:
        rows, scale = slice(-q.shape[1], None), self.model.cfg.d_head**-0.5
        if self.settings.attention == "linear":
            return linear_pattern(q @ k.mT * scale, self.allowed[rows], self.n_context)
        return torch.baddbmm(self.mask[rows], q, k.mT, alpha=scale).softmax(dim=-1)

    def _attend(self, attn: Attention, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        """What a layer's heads write, at the rows that `q` has."""
        z = self._pattern(self._by_head(q), self._by_head(k)) @ self._by_head(v)
        z = z.unflatten(0, (len(q), -1)).transpose(1, 2).flatten(2)
        return project(z, attn.W_O.flatten(0, 1))

    def _project_items(self, batch: PairBatch, weight: Tensor) -> Tensor:
        """`embedded @ weight`, projecting each item once for each slot, however often it appears.

        The tokens are then mixed from those few rows, by the tokens that one-hot items would make.
        """
        layout, n_items = self.model.layout, batch.vectors.shape[1]
        first, second, label = (
            weight[layout.blocks[name]] for name in ("first_item", "second_item", "label")
        )
        slots = [project(batch.vectors, first), project(batch.vectors, second)]
        basis = torch.cat([*slots, label.expand(len(batch), 1, -1)], dim=1)
        items = torch.arange(n_items, device=weight.device)
        shown, asked = (
            (pairs[..., None] == items).flatten(2).to(weight.dtype)
            for pairs in (batch.shown, batch.asked)
        )
        mixing = layout.arrange(shown, batch.labels[..., None], asked, label_start=2 * n_items)
        return torch.baddbmm(self.positions @ weight[: layout.n_positions], mixing, basis)

    def block(self, layer: int, resid: Rows) -> Rows:
        block: TransformerBlock = self.model.blocks[layer]
        weight = _side_by_side(block.attn.W_Q, block.attn.W_K, block.attn.W_V)
        reads_items = layer == 0 and not (self.settings.layer_norm or self.model.layout.n_classes)
        if reads_items and isinstance(self.batch, PairBatch):
            projected = self._project_items(self.batch, weight)
        else:
            projected = project(block.ln1(resid), weight)
        return self._after_attention(
            block, resid + self._attend(block.attn, *projected.chunk(3, 2))
        )

    def _after_attention(self, block: TransformerBlock, resid: Rows) -> Rows:
        return resid + block.mlp(block.ln2(resid)) if self.settings.mlp else resid

    def last_block_and_readout(self, resid: Rows) -> Logits:
        """Only the queries attend."""
        block = self.model.blocks[-1]
        attn, normed = block.attn, block.ln1(resid)
        q = project(normed[:, self.n_context :], _side_by_side(attn.W_Q))
        k, v = project(normed, _side_by_side(attn.W_K, attn.W_V)).chunk(2, dim=2)
        final = self._after_attention(
            block, resid[:, self.n_context :] + self._attend(attn, q, k, v)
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
        heads = (self._pattern(q, k) * self._by_head(values).mT).sum(dim=2, keepdim=True)
        written = heads.unflatten(0, (len(resid), -1)).sum(dim=1)
        return written + direct[:, self.n_context :] + self.model.b_U


def fast_forward(model: Transformer, batch: AnyBatch) -> Logits:
    this = _Pass(model, batch)
    resid = this.embedded
    for layer in range(model.cfg.n_layers - 1):
        resid = this.block(layer, resid)
    if model.settings.mlp or model.settings.layer_norm or model.layout.n_classes:
        return this.last_block_and_readout(resid)
    return this.folded_last_block(resid)
