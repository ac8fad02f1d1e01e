"""The training forward pass: the hooked model's own parameters, and its outputs exactly.

All the queries of a context share one pass. Each takes the last position and sees the context
and itself, so its output is that of its own sequence, and the context is computed once. The
first and last layers then skip the work that their place makes needless.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformer_lens.components import Attention, TransformerBlock

from ticircuits.model.attention import linear_pattern, visible
from ticircuits.model.matmul import project
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, Batch, PairBatch, shared_tokens

Rows = Float[Tensor, "context row d_model"]
ByHead = Float[Tensor, "context*head row d_head"]


def _side_by_side(*weights: Float[Tensor, "head d_model d_head"]) -> Float[Tensor, "d_model all"]:
    return torch.cat([weight.transpose(0, 1) for weight in weights], dim=1).flatten(1)


class _Pass:
    """One batch's way through the layers. Rows are a context's tokens, then its queries."""

    def __init__(self, model: Transformer, batch: AnyBatch) -> None:
        self.model, self.batch, self.settings = model, batch, model.settings
        content = shared_tokens(batch, model.settings)
        n_queries = batch.targets.shape[1]
        self.n_context = content.shape[1] - n_queries
        self.allowed = visible(model.settings, self.n_context, n_queries, content.device)
        self.mask = torch.where(self.allowed, 0.0, -torch.inf).to(content.dtype)
        positions = model.pos_embed(content[:1, : self.n_context + 1])[
            0, :, : self.settings.n_positions
        ]
        self.positions = torch.cat([positions, positions[-1:].expand(n_queries - 1, -1)])
        self.embedded = torch.cat([self.positions.expand(len(batch), -1, -1), content], dim=2)

    def _by_head(self, rows: Float[Tensor, "context row head*d_head"]) -> ByHead:
        return rows.unflatten(2, (self.model.cfg.n_heads, -1)).transpose(1, 2).flatten(0, 1)

    def _pattern(self, q: ByHead, k: ByHead) -> Float[Tensor, "context*head row key"]:
        rows, scale = slice(-q.shape[1], None), self.model.cfg.d_head**-0.5
        if self.settings.attention == "linear":
            return linear_pattern(q @ k.mT * scale, self.allowed[rows], self.n_context)
        return torch.baddbmm(self.mask[rows], q, k.mT, alpha=scale).softmax(dim=-1)

    def _project_items(self, batch: PairBatch, weight: Tensor) -> Tensor:
        """`embedded @ weight`, projecting each item once for each slot, however often it appears.

        The tokens are then mixed from those few rows, by the tokens that one-hot items would make.
        """
        n_items, width = batch.vectors.shape[1:]
        position, first, second = weight.split([self.settings.n_positions, width, width])
        label = first[:1].expand(len(batch), 1, -1)
        basis = [label, project(batch.vectors, first), project(batch.vectors, second)]
        items = torch.arange(n_items, device=weight.device)

        def one_hot(pairs: Tensor) -> Tensor:
            return F.pad((pairs[..., None] == items).flatten(2).to(weight.dtype), (1, 0))

        symbols = Batch(one_hot(batch.shown), batch.labels, one_hot(batch.asked), batch.targets)
        mixing = shared_tokens(symbols, self.settings)
        return torch.baddbmm(self.positions @ position, mixing, torch.cat(basis, dim=1))

    def block(self, block: TransformerBlock, resid: Rows) -> Rows:
        attn, normed = block.attn, block.ln1(resid)
        weight = _side_by_side(attn.W_Q, attn.W_K, attn.W_V)
        alternating = self.settings.layout == "alternating"
        if normed is self.embedded and alternating and isinstance(self.batch, PairBatch):
            projected = self._project_items(self.batch, weight)
        else:
            projected = project(normed, weight)
        q, k, v = map(self._by_head, projected.chunk(3, dim=2))
        z = (self._pattern(q, k) @ v).unflatten(0, (len(resid), -1)).transpose(1, 2).flatten(2)
        resid = resid + project(z, attn.W_O.flatten(0, 1))
        return resid + block.mlp(block.ln2(resid)) if self.settings.mlp else resid

    def last_block_and_readout(
        self, attn: Attention, resid: Rows
    ) -> Float[Tensor, "context query"]:
        """Only the queries attend, and each head's V, O and the readout fold into one vector."""
        readout, queries = self.model.W_U, resid[:, self.n_context :]
        q = self._by_head(project(queries, _side_by_side(attn.W_Q)))
        k = self._by_head(project(resid, _side_by_side(attn.W_K)))
        folded = _side_by_side(attn.W_V @ (attn.W_O @ readout), readout[None])
        values, direct = project(resid, folded).split([self.model.cfg.n_heads, 1], dim=2)
        heads = (self._pattern(q, k) * self._by_head(values).mT).sum(dim=2)
        return heads.unflatten(0, (len(resid), -1)).sum(dim=1) + direct[:, self.n_context :, 0]


def fast_forward(model: Transformer, batch: AnyBatch) -> Float[Tensor, "context query"]:
    this = _Pass(model, batch)
    resid, (*earlier, last) = this.embedded, model.blocks
    for block in earlier:
        resid = this.block(block, resid)
    if not (model.settings.mlp or model.settings.layer_norm):
        return this.last_block_and_readout(last.attn, resid) + model.b_U
    resid = this.block(last, resid)[:, this.n_context :]
    resid = model.ln_final(resid) if model.settings.layer_norm else resid
    return resid @ model.W_U[:, 0] + model.b_U
