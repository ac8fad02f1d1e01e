"""What a model is made of. This is the one place where the analyses meet TransformerLens."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import HookedTransformer
from transformer_lens.components import Embed
from transformer_lens.utilities.activation_functions import apply_softcap
from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

from ticircuits.circuits.nodes import EMBED, MLP, Graph, Head, Node
from ticircuits.circuits.subject.cache import (
    EMBEDDING,
    HEAD_SITES,
    MLP_SITES,
    SITES,
    ByHead,
    Cache,
    Resid,
    Site,
    Values,
)
from ticircuits.errors import InputError, require_choice
from ticircuits.files import checksum
from ticircuits.model.description import describe
from ticircuits.model.hook_points import is_hooked
from ticircuits.model.matmul import project
from ticircuits.model.precision import agree, require_full_precision
from ticircuits.tasks import Episodes

Model: TypeAlias = HookedTransformer
Heads = Sequence[int] | slice
ALL = slice(None)
_INPUT_HOOKS = ("hook_attn_in", "hook_q_input", "hook_k_input", "hook_v_input", "hook_mlp_in")


def centres(norm: nn.Module) -> bool:
    return type(norm).__name__.startswith("LayerNorm")


class Anatomy:
    """A model's sites and weights, and the linear maps into and out of its heads."""

    def __init__(self, model: Model) -> None:
        require_full_precision(model)
        self.model = model
        self.cfg = cfg = model.cfg
        self.description = describe(model)
        self.graph = Graph(len(model.blocks), cfg.n_heads, not cfg.attn_only, cfg.parallel_attn_mlp)
        self.last = self.graph.n_layers - 1
        self.final: Site = "resid_post", self.last
        self.unembedding = model.W_U.detach()
        self.d_model, self.d_out = self.unembedding.shape
        self.device, self.dtype = self.unembedding.device, self.unembedding.dtype
        self.has_norm = cfg.normalization_type is not None
        self.has_norms_after = (
            cfg.use_normalization_before_and_after
            or cfg.original_architecture in POST_NORM_ARCHITECTURES
        )
        self.is_rotary = cfg.positional_embedding_type == "rotary"
        self.reads_linearly = not self.has_norm and cfg.positional_embedding_type == "standard"
        self.clips_heads = cfg.clip_qkv is not None
        self.caps_scores = cfg.attn_scores_soft_cap > 0
        self.caps_logits = cfg.output_logits_soft_cap > 0
        self.has_stock_pass = type(model).forward is HookedTransformer.forward
        # A stock model has no way to embed vectors, so they are its first residual stream.
        self.has_stock_entry = (
            self.has_stock_pass
            and type(model).input_to_embed is HookedTransformer.input_to_embed
            and type(model.embed) is Embed
        )

    def checksum(self) -> str:
        return checksum(dict(self.model.named_parameters()))

    def has_site(self, name: str) -> bool:
        if name == "resid_mid":
            return self.graph.has_mlps and not self.graph.parallel
        return name in SITES and (self.graph.has_mlps or name not in MLP_SITES)

    def site(self, name: str, layer: int) -> Site:
        require_choice("site", name, SITES)
        if not self.has_site(name):
            why = "has its MLPs beside its heads" if self.graph.has_mlps else "has no MLPs"
            raise InputError(f"This model {why}, and so no site '{name}'.")
        return name, self.graph.layer(layer)

    def sites(self, *names: str) -> list[Site]:
        return [self.site(name, layer) for name in names for layer in range(self.graph.n_layers)]

    def hook_name(self, site: Site) -> str:
        name, layer = site
        module = "attn." if name in HEAD_SITES else "mlp." if name == "post" else ""
        return f"blocks.{layer}.{module}hook_{name}"

    def hook_point(self, site: Site) -> nn.Module:
        """By the model's live attributes: its `hook_dict` still lists a point that was replaced."""
        try:
            return self.model.get_submodule(self.hook_name(site))
        except AttributeError:
            raise InputError(f"This model has no hook point {self.hook_name(site)}.") from None

    def site_of(self, node: Node) -> Site:
        """Where a node's output can be read or replaced."""
        if isinstance(node, str):
            return EMBEDDING
        return ("mlp_out" if isinstance(node, MLP) else "z"), node.layer

    def by_site(self, nodes: Iterable[Node]) -> dict[Site, list[Node]]:
        groups: dict[Site, list[Node]] = {}
        for node in nodes:
            groups.setdefault(self.site_of(node), []).append(node)
        return groups

    def normalises_keys(self, layer: int) -> bool:
        return self.model.blocks[layer].attn.k_norm is not None

    def weight(self, layer: int, side: str, heads: Heads = ALL) -> Float[Tensor, "head in out"]:
        """Of "q", "k", "v" or "o". Heads that share keys and values each get their own copy."""
        weight = getattr(self.model.blocks[layer].attn, f"W_{side.upper()}").detach()
        return weight if heads == list(range(len(weight))) else weight[heads]  # which is a copy

    def bias(self, layer: int, side: str) -> Float[Tensor, "*head width"]:
        return getattr(self.model.blocks[layer].attn, f"b_{side.upper()}").detach()

    def scale(self, layer: int) -> float:
        return float(self.model.blocks[layer].attn.attn_scale)

    def group_size(self, name: str) -> int:
        """How many heads share one row of that site."""
        is_shared = name in ("k", "v") and not self.cfg.ungroup_grouped_query_attention
        n_rows = self.cfg.n_key_value_heads if is_shared else None
        return self.cfg.n_heads // (n_rows or self.cfg.n_heads)

    def per_head(self, values: ByHead) -> ByHead:
        """Keys or values with a row for every head, where groups of heads share them."""
        copies = self.cfg.n_heads // values.shape[2]
        return values if copies == 1 else values.repeat_interleave(copies, dim=2)

    def shortformer_positions(self, episodes: Episodes) -> Resid | None:
        """They enter each query and key, and never the residual stream."""
        if self.cfg.positional_embedding_type != "shortformer":
            return None
        shape_only = episodes.tokens.new_zeros(episodes.tokens.shape[:2], dtype=torch.long)
        positions = self.model.pos_embed(shape_only, 0, episodes.attention_mask)
        return self.model.hook_pos_embed(positions).detach()

    def project(self, layer: int, side: str, streams: ByHead, heads: Heads = ALL) -> ByHead:
        """Through "q", "k", "v" or "o", without the bias, from an input for each of those heads."""
        rows = streams.flatten(0, 1).transpose(0, 1) @ self.weight(layer, side, heads)
        return rows.transpose(0, 1).unflatten(0, streams.shape[:2])

    def written_together(self, layer: int, z: ByHead, heads: Heads = ALL) -> Resid:
        return project(z.flatten(2), self.weight(layer, "o", heads).flatten(0, 1))

    def written_by(self, node: Node, activations: Values) -> Resid:
        values = activations[self.site_of(node)]
        if isinstance(node, Head):
            return self.written_together(node.layer, values[:, :, [node.head]], [node.head])
        return values

    def _attn_out(self, layer: int, values: Values) -> Resid:
        return self.written_together(layer, values["z", layer]) + self.bias(layer, "o")

    def require_heads_add_up(self, layer: int, values: Values) -> None:
        self.require_no_later_norm("What one head writes")
        if not agree(self._attn_out(layer, values), values["attn_out", layer]):
            raise InputError(
                f"A hook changes what the heads of layer {layer} write, after their z, so one "
                "head's share of it is not known."
            )

    @property
    def stream_sites(self) -> list[Site]:
        """Those that `stream_at` and `written_by` need."""
        mlps = ["mlp_out"] if self.graph.has_mlps else []
        return [*self.sites("resid_pre", "z", "attn_out", *mlps), self.final]

    def stream_at(self, node: Node, cache: Cache) -> Resid:
        """The residual stream as a node reads it."""
        if isinstance(node, str):
            return cache[EMBEDDING if node == EMBED else self.final]
        resid = cache["resid_pre", node.layer]
        reads_heads = isinstance(node, MLP) and not self.graph.parallel
        return resid + cache["attn_out", node.layer] if reads_heads else resid

    def summed(self, written: Values) -> Values:
        """All the `stream_sites`, if the nodes wrote that."""
        values, total = dict(written), written[EMBEDDING]
        for layer in range(self.graph.n_layers):
            attn_out = self._attn_out(layer, written)
            values |= {("resid_pre", layer): total, ("attn_out", layer): attn_out}
            total = total + attn_out
            if self.graph.has_mlps:
                total = total + written["mlp_out", layer]
        return values | {self.final: total}

    def require_no_later_norm(self, analysis: str) -> None:
        if self.has_norms_after:
            raise InputError(
                f"{analysis} needs a residual stream that is the sum of what the heads and MLPs "
                "write. In this model a norm follows each layer. Patching and ablation work on it."
            )

    def require_additive(self, cache: Cache, analysis: str) -> None:
        """Whether a hook edits the stream can be known only from the pass itself."""
        self.require_no_later_norm(analysis)
        if not agree(self.summed(cache.values)[self.final], cache[self.final]):
            raise InputError(
                f"{analysis} needs a residual stream that is the sum of what the heads and MLPs "
                "write. In this model a hook edits the stream. Patching and ablation work on it."
            )

    def require_edges(self, analysis: str) -> None:
        self.require_no_later_norm(analysis)
        for layer, block in enumerate(self.model.blocks):
            for name in _INPUT_HOOKS:
                if is_hooked(getattr(block, name)):
                    raise InputError(
                        f"{analysis} sets what each part reads, and so cannot keep your hook on "
                        f"blocks.{layer}.{name}. Hooks on q, k and v are kept."
                    )

    def without_scale(self, layer: int | None, vectors: Float[Tensor, "... d_model"]) -> Tensor:
        """The linear part of a layer's first norm, or with None of the final one."""
        if not self.has_norm:
            return vectors
        norm = self.model.ln_final if layer is None else self.model.blocks[layer].ln1
        if centres(norm):
            vectors = vectors - vectors.mean(dim=-1, keepdim=True)
        return vectors * getattr(norm, "w", 1)

    def final_scale(self, resid: Float[Tensor, "batch d_model"]) -> Float[Tensor, "batch 1"]:
        """What the final norm divides by."""
        if not self.has_norm:
            return torch.ones_like(resid[:, :1])
        if centres(self.model.ln_final):
            resid = resid - resid.mean(dim=-1, keepdim=True)
        return (resid.square().mean(dim=-1, keepdim=True) + self.cfg.eps).sqrt()

    def read_out(self, resid: Float[Tensor, "batch d_model"]) -> Float[Tensor, "batch d_out"]:
        resid = resid[:, None]
        logits = self.model.unembed(self.model.ln_final(resid) if self.has_norm else resid)
        return apply_softcap(logits[:, 0], self.cfg.output_logits_soft_cap)
