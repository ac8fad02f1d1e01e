"""One cached forward pass, and the outputs that would follow from a change to it.

Two facts make a map of patches cheap. Heads of one layer do not see each other, so one pass
gives every head's changed output. And in an attention-only model head outputs add to the
residual stream, so only later layers need to run again, the last for the query alone.
"""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer
from transformer_lens.components import Attention

from ticircuits.circuits.running import Outputs, forward, hook_name
from ticircuits.errors import InputError
from ticircuits.model import has_hooks

Resid = Float[Tensor, "batch pos d_model"]
HeadOutputs = Float[Tensor, "batch pos head d_head"]


def _query_after(attn: Attention, resid: Resid) -> Float[Tensor, "batch d_model"]:
    """A softmax layer for the last token, without forming any key or value."""
    q = torch.einsum("bd,hde->bhe", resid[:, -1], attn.W_Q) + attn.b_Q
    sought = torch.einsum("bhe,hde->bhd", q / attn.attn_scale, attn.W_K).contiguous()
    pooled = (sought @ resid.mT).softmax(dim=-1) @ resid  # b_K shifts all scores alike
    z = torch.einsum("bhd,hde->bhe", pooled, attn.W_V) + attn.b_V
    return resid[:, -1] + torch.einsum("bhe,hed->bd", z, attn.W_O) + attn.b_O


class Replay:
    def __init__(self, model: HookedTransformer, tokens: Tensor, sites: Iterable[str]) -> None:
        if model.cfg.n_key_value_heads not in (None, model.cfg.n_heads):
            raise InputError("Heads that share keys and values cannot be patched one by one.")
        self.model, self.tokens, self._last = model, tokens, model.cfg.n_layers - 1
        kept = {*sites, "z", "resid_pre", "resid_post"}
        names = [hook_name(model, site, layer) for site in kept for layer in range(self._last + 1)]
        self.outputs, self._cache = forward(model, tokens, keep=names)
        additive = model.cfg.attn_only and model.cfg.normalization_type is None
        # Attention has many variants; the shortcut serves those that it reproduces.
        self._shortcut = (
            additive
            and not has_hooks(model)
            and torch.allclose(self._finish(-1, self["resid_pre", 0]), self.outputs, 1e-4, 1e-5)
        )

    def __getitem__(self, site_and_layer: tuple[str, int]) -> Tensor:
        return self._cache[hook_name(self.model, *site_and_layer)]

    def _finish(self, layer: int, resid: Resid) -> Outputs:
        """From the residual stream after `layer`."""
        for later in range(layer + 1, self._last):
            resid = self.model.blocks[later](resid)
        final = self.model.blocks[self._last].attn
        query = resid[:, -1] if layer == self._last else _query_after(final, resid)
        return query @ self.model.W_U + self.model.b_U

    def _rerun(self, site: str, layer: int, value: Tensor) -> tuple[Outputs, HeadOutputs]:
        edit = (hook_name(self.model, site, layer), lambda _: value.clone())
        z_name = hook_name(self.model, "z", layer)
        outputs, cache = forward(self.model, self.tokens, [edit], [z_name])
        return outputs, cache[z_name]

    def replacing(self, site: str, layer: int, value: Tensor) -> Outputs:
        """The outputs if a whole activation were `value`."""
        if self._shortcut and site in ("resid_pre", "resid_post"):
            return self._finish(layer - (site == "resid_pre"), value)
        return self._rerun(site, layer, value)[0]

    def shifting(self, layer: int, shift: HeadOutputs, heads: list[int]) -> Outputs:
        """The outputs if `shift` were added to the `z` of some heads."""
        if not self._shortcut:
            z = self["z", layer].clone()
            z[:, :, heads] += shift[:, :, heads]
            return self._rerun("z", layer, z)[0]
        rows = slice(-1 if layer == self._last else 0, None)
        w_o = self.model.blocks[layer].attn.W_O[heads].flatten(0, 1)
        written = shift[:, rows][:, :, heads].flatten(2) @ w_o
        return self._finish(layer, written.add_(self["resid_post", layer][:, rows]))

    def each_head(self, site: str, layer: int, value: Tensor) -> list[Outputs]:
        """The outputs if one head at a time took its part of `value`."""
        z = value if site == "z" else self._rerun(site, layer, value)[1]
        shift = z - self["z", layer]
        return [self.shifting(layer, shift, [head]) for head in range(self.model.cfg.n_heads)]
