"""Which tokens see which, and the attention variants that TransformerLens lacks."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformer_lens.components import Attention

from ticircuits.config import ModelSettings


def is_variant(settings: ModelSettings) -> bool:
    return (settings.attention, settings.mask, settings.query_is_a_key) != (
        "softmax",
        "causal",
        True,
    )


def visible(
    settings: ModelSettings, n_context: int, n_queries: int, device: torch.device
) -> Bool[Tensor, "row key"]:
    """For a context followed by its queries. No token sees a query, except that query itself."""
    index = torch.arange(n_context + n_queries, device=device)
    row, key = index[:, None], index[None, :]
    allowed = (key < n_context) & ((key <= row) | (settings.mask == "context"))
    return allowed | (key == row) if settings.query_is_a_key else allowed


def linear_pattern(scores: Tensor, allowed: Tensor, n_context: int) -> Tensor:
    """A mean over the context, as in one step of gradient descent on its examples."""
    return scores * allowed / n_context


class VariantAttention(Attention):
    """Linear attention and the other masks, with the usual hooks."""

    def __init__(self, cfg: Any, layer: int, settings: ModelSettings) -> None:
        super().__init__(cfg, "global", layer)
        self.settings = settings

    def forward(
        self, query_input: Tensor, key_input: Tensor, value_input: Tensor, **_: Any
    ) -> Float[Tensor, "batch pos d_model"]:
        q, k, v = self.calculate_qkv_matrices(query_input, key_input, value_input)
        scores = self.calculate_attention_scores(q, k)
        n_context = scores.shape[-1] - 1
        allowed = visible(self.settings, n_context, 1, scores.device)
        if self.settings.attention == "linear":
            pattern = linear_pattern(self.hook_attn_scores(scores), allowed, n_context)
        else:
            pattern = self.hook_attn_scores(scores.masked_fill(~allowed, -torch.inf)).softmax(-1)
        z = self.calculate_z_scores(v, self.hook_pattern(pattern))
        if self.cfg.use_attn_result:
            return self.hook_result(torch.einsum("bphe,hed->bphd", z, self.W_O)).sum(2) + self.b_O
        return torch.einsum("bphe,hed->bpd", z, self.W_O) + self.b_O
