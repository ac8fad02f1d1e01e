"""A layer's arithmetic on fused kernels, with no hooks, and no gradients for the weights."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from ticircuits.circuits.subject.anatomy import Anatomy, centres
from ticircuits.circuits.subject.cache import AtAnswer, ByHead, Outputs, Pattern, Resid
from ticircuits.circuits.subject.plain import finite
from ticircuits.model.hook_points import through
from ticircuits.model.matmul import project
from ticircuits.tasks import Episodes

Neurons = Float[Tensor, "batch pos d_mlp"]


def _gelu_new(x: Neurons) -> Neurons:
    """TransformerLens makes eight passes over memory, and PyTorch's tanh is slower than sigmoid."""
    if x.requires_grad:
        return F.gelu(x, approximate="tanh")
    scale = (8 / torch.pi) ** 0.5
    return (
        torch.addcmul(x.new_tensor(scale), x, x, value=0.044715 * scale).mul_(x).sigmoid_().mul_(x)
    )


def normed(norm: Any, resid: Tensor) -> Tensor:
    if isinstance(norm, nn.Identity):
        return resid
    gain, shift = (getattr(norm, name).detach() if hasattr(norm, name) else None for name in "wb")
    if centres(norm):
        return F.layer_norm(resid, resid.shape[-1:], gain, shift, norm.eps)
    return F.rms_norm(resid, resid.shape[-1:], gain, norm.eps)


class _NormOfCopies(torch.autograd.Function):
    """Many readers of one stream: it is normalised once, and each gets a gradient of its own."""

    @staticmethod
    def forward(ctx: Any, copies: ByHead, norm: nn.Module) -> ByHead:
        ctx.stream, ctx.norm = copies[:, :, :1], norm
        return normed(norm, ctx.stream).expand_as(copies)

    @staticmethod
    def backward(ctx: Any, gradient: ByHead) -> tuple[ByHead, None]:
        """A norm removes the part along the stream itself, and the mean if it centres."""
        stream, norm = ctx.stream, ctx.norm
        stream = stream - stream.mean(dim=3, keepdim=True) if centres(norm) else stream
        shrink = (stream.square().mean(dim=3, keepdim=True) + norm.eps).rsqrt()
        removed = [stream * shrink, torch.ones_like(stream)] if centres(norm) else [stream * shrink]
        basis = torch.cat(removed, dim=2).flatten(0, 1)
        scaled = (gradient * (shrink * getattr(norm, "w", 1))).flatten(0, 1)
        scaled.baddbmm_(scaled @ basis.mT, basis, alpha=-1 / stream.shape[3])
        return scaled.view_as(gradient), None


def normed_for_each(norm: nn.Module, streams: ByHead) -> ByHead:
    if streams.stride(2) == 0 and not isinstance(norm, nn.Identity):
        return _NormOfCopies.apply(streams, norm)
    return normed(norm, streams)


class Formulas:
    """It keeps weights rearranged for one product, so it lasts for one analysis only."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.blocks = anatomy, anatomy.model.blocks
        self._side_by_side: dict[tuple[int, str, int], tuple[Tensor, Tensor]] = {}

    def embedded(self, episodes: Episodes) -> Resid:
        tokens, embed = episodes.tokens, self.anatomy.model.input_to_embed
        if not tokens.is_floating_point():
            return embed(tokens, attention_mask=episodes.real_tokens.long())[0].detach()
        tokens = tokens.to(self.anatomy.dtype)
        return tokens if self.anatomy.has_stock_entry else embed(tokens)[0].detach()

    def read(self, layer: int, side: str, stream: Resid) -> ByHead:
        """Into q, k or v, as the model's hooks see them."""
        key = layer, side, self.anatomy.group_size(side)
        if key not in self._side_by_side:
            rows = slice(None, None, key[2])
            weight = self.anatomy.weight(layer, side, rows).transpose(0, 1).flatten(1)
            self._side_by_side[key] = weight, self.anatomy.bias(layer, side)[rows].flatten()
        flat = project(stream, *self._side_by_side[key])
        return flat.unflatten(2, (-1, self.anatomy.cfg.d_head))

    def pattern(
        self, layer: int, q: ByHead, k: ByHead, mask: Int[Tensor, "batch pos"] | None
    ) -> Pattern:
        """`q` is of the last tokens of those that `k` has."""
        n_keys, start = k.shape[1], k.shape[1] - q.shape[1]
        if self.anatomy.is_rotary:
            rotate = self.blocks[layer].attn.apply_rotary
            q, k = rotate(q, start, mask), rotate(k, 0, mask)
        rows = torch.arange(start, n_keys, device=q.device)[None]
        seen = visible(rows, n_keys, mask)[:, None]
        sees_any = seen.any(dim=3, keepdim=True)  # padding on the left sees nothing
        hidden = torch.where(seen | ~sees_any, 0.0, -torch.inf).to(q.dtype)
        # On sequences this short, PyTorch's fused attention takes nearly twice as long.
        queries, keys = (each.transpose(1, 2).flatten(0, 1) for each in (q, k))
        hidden = hidden[0] if mask is None else hidden.repeat_interleave(q.shape[2], dim=0)[:, 0]
        scores = torch.baddbmm(hidden, queries, keys.mT, alpha=1 / self.anatomy.scale(layer))
        pattern = scores.softmax(dim=-1).unflatten(0, (len(q), -1))
        return (pattern if mask is None else pattern * sees_any).transpose(1, 2)

    def mixed(self, pattern: Pattern, v: ByHead) -> ByHead:
        return (pattern.transpose(1, 2) @ v.transpose(1, 2)).transpose(1, 2)

    def z_at_answer(
        self,
        layer: int,
        keyed: Resid,
        valued: Resid,
        answer_at: Int[Tensor, " batch"],
        mask: Int[Tensor, "batch pos"] | None,
    ) -> ByHead:
        """For one row, the query can be taken through W_K, so no key or value is ever formed."""
        anatomy = self.anatomy
        asking = keyed[torch.arange(len(keyed), device=keyed.device), answer_at]
        q = self.read(layer, "q", asking[:, None])[:, 0] / anatomy.scale(layer)
        sought = torch.einsum("bhe,hde->bhd", q, anatomy.weight(layer, "k"))
        scores = sought.contiguous() @ keyed.mT  # b_K would shift them all alike
        seen = visible(answer_at[:, None], keyed.shape[1], mask)
        pooled = scores.masked_fill(~seen, -torch.inf).softmax(dim=-1) @ valued
        z = torch.einsum("bhd,hde->bhe", pooled, anatomy.weight(layer, "v"))
        return (z + anatomy.bias(layer, "v"))[:, None]

    def attn_out(self, layer: int, z: ByHead) -> Resid:
        weight = self.anatomy.weight(layer, "o").flatten(0, 1)
        return project(z.flatten(2), weight, self.anatomy.bias(layer, "o"))

    def neurons(self, layer: int, resid: Resid) -> Neurons:
        mlp, stream = self.blocks[layer].mlp, normed(self.blocks[layer].ln2, resid)
        activate = _gelu_new if getattr(mlp.act_fn, "__name__", "") == "gelu_new" else mlp.act_fn
        if not hasattr(mlp, "W_gate"):
            return activate(through(mlp.hook_pre, project(stream, mlp.W_in.detach(), mlp.b_in)))
        gate = activate(through(mlp.hook_pre, project(stream, mlp.W_gate.detach())))
        return gate * project(stream, mlp.W_in.detach()) + mlp.b_in.detach()

    def mlp_out(self, layer: int, neurons: Neurons) -> Resid:
        return project(neurons, self.blocks[layer].mlp.W_out.detach(), self.blocks[layer].mlp.b_out)

    def mlp(self, layer: int, resid: Resid) -> Resid:
        return self.mlp_out(layer, self.neurons(layer, resid))

    def read_out(self, resid: AtAnswer) -> Outputs:
        model = self.anatomy.model
        final = normed(model.ln_final, resid) if self.anatomy.has_norm else resid
        return finite(project(final, model.W_U.detach(), model.b_U))


def visible(
    rows: Int[Tensor, "#batch row"], n_keys: int, mask: Int[Tensor, "batch pos"] | None
) -> Bool[Tensor, "#batch row key"]:
    earlier = torch.arange(n_keys, device=rows.device) <= rows[..., None]
    return earlier if mask is None else earlier & mask[:, None].bool()
