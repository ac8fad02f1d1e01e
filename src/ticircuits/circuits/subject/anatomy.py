"""What a model is made of. This is the one place where the analyses meet TransformerLens."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor
from transformer_lens import HookedTransformer
from transformer_lens.components import Embed

from ticircuits.circuits.nodes import EMBED, MLP, Graph, Head, Node
from ticircuits.circuits.subject.cache import (
    EMBEDDING,
    HEAD_SITES,
    MLP_SITES,
    RESID_SITES,
    ByHead,
    Cache,
    Resid,
    Site,
)
from ticircuits.errors import InputError, require_choice
from ticircuits.model import Transformer
from ticircuits.model.precision import agree, require_full_precision
from ticircuits.runtime import counting, generator, reuse_freed_memory
from ticircuits.tasks import Episodes

Model: TypeAlias = HookedTransformer
Heads = Sequence[int] | slice
Result = TypeVar("Result")
ALL = slice(None)
_FLOATS_A_CHUNK = 2**20


class Anatomy:
    """A model's sites and weights, and the linear maps into and out of its heads."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, HookedTransformer):
            hint = " Pass its `.model`." if hasattr(model, "model") else ""
            raise InputError(f"Expected a HookedTransformer, not {type(model).__name__}.{hint}")
        require_full_precision(model)
        self.model, self.cfg = model, model.cfg
        self.graph = Graph(
            len(model.blocks), self.cfg.n_heads, not self.cfg.attn_only, self.cfg.parallel_attn_mlp
        )
        self.last = self.graph.n_layers - 1
        self.device, self.dtype = model.W_U.device, model.W_U.dtype
        self.d_out = model.W_U.shape[1]
        self.has_norm = self.cfg.normalization_type is not None
        self.is_rotary = self.cfg.positional_embedding_type == "rotary"
        self.has_stock_pass = type(model).forward is HookedTransformer.forward
        # A stock model has no way to embed vectors, so they are its first residual stream.
        self.has_stock_entry = (
            self.has_stock_pass
            and type(model).input_to_embed is HookedTransformer.input_to_embed
            and type(model.embed) is Embed
        )

    def site(self, name: str, layer: int) -> Site:
        if name in MLP_SITES and not self.graph.has_mlps:
            raise InputError(f"This model has no MLPs, and so no site '{name}'.")
        require_choice("site", name, HEAD_SITES + RESID_SITES + MLP_SITES)
        return name, self.graph.layer(layer)

    def sites(self, *names: str) -> list[Site]:
        return [self.site(name, layer) for name in names for layer in range(self.graph.n_layers)]

    def hook_name(self, site: Site) -> str:
        name, layer = site
        return f"blocks.{layer}.{'attn.' if name in HEAD_SITES else ''}hook_{name}"

    def site_of(self, node: Node) -> Site:
        """Where a node's output can be read or replaced."""
        if isinstance(node, str):
            return EMBEDDING
        return ("mlp_out" if isinstance(node, MLP) else "z"), node.layer

    def chunks(self, episodes: Episodes, share: float = 1) -> Iterator[Episodes]:
        """Pieces small enough to stay in cache, on the device where the model now is."""
        reuse_freed_memory()
        n_tokens = episodes.tokens.shape[1]
        floats = max(n_tokens * max(self.cfg.d_model, self.cfg.n_heads * n_tokens), self.d_out)
        budget = _FLOATS_A_CHUNK * share * (16 if self.device.type == "cuda" else 1)
        return (chunk.to(self.device) for chunk in episodes.chunks(max(1, int(budget / floats))))

    def map_chunks(self, episodes: Episodes, work: Callable[[Episodes], Result]) -> list[Result]:
        """What `work` gives for each of `chunks`, with a bar if that takes long."""
        results = []
        with counting("Running episodes", len(episodes)) as advance:
            for chunk in self.chunks(episodes):
                results.append(work(chunk))
                advance(len(chunk))
        return results

    def weight(self, layer: int, side: str, heads: Heads = ALL) -> Float[Tensor, "head in out"]:
        """Of "q", "k", "v" or "o". Heads that share keys and values each get their own copy."""
        return getattr(self.model.blocks[layer].attn, f"W_{side.upper()}")[heads]

    def scale(self, layer: int) -> float:
        return float(self.model.blocks[layer].attn.attn_scale)

    def per_head(self, values: ByHead) -> ByHead:
        """Keys or values with a row for every head, where groups of heads share them."""
        copies = self.cfg.n_heads // values.shape[2]
        return values if copies == 1 else values.repeat_interleave(copies, dim=2)

    def shortformer_positions(self, episodes: Episodes) -> Resid | None:
        """They enter each query and key, and never the residual stream."""
        if self.cfg.positional_embedding_type != "shortformer":
            return None
        shape_only = episodes.tokens.new_zeros(episodes.tokens.shape[:2], dtype=torch.long)
        return self.model.pos_embed(shape_only, 0, episodes.attention_mask)

    def normed(self, layer: int, resid: Tensor) -> Tensor:
        return self.model.blocks[layer].ln1(resid)

    def project(self, layer: int, side: str, normed: Tensor, heads: Heads = ALL) -> ByHead:
        """Into q, k or v, without the bias: from one stream, or from a stream for each head."""
        formula = "bpd,hde->bphe" if normed.ndim == 3 else "hbpd,hde->bphe"
        return torch.einsum(formula, normed, self.weight(layer, side, heads))

    def written(self, layer: int, z: ByHead, heads: Heads = ALL) -> Float[Tensor, "head b pos d"]:
        """What each of those heads adds to the residual stream. `z` is theirs alone."""
        return torch.einsum("bphe,hed->hbpd", z, self.weight(layer, "o", heads))

    def written_together(self, layer: int, z: ByHead, heads: Heads = ALL) -> Resid:
        return z.flatten(2) @ self.weight(layer, "o", heads).flatten(0, 1)

    def written_by(self, node: Node, cache: Cache) -> Resid:
        values = cache[self.site_of(node)]
        if isinstance(node, Head):
            return self.written_together(node.layer, values[:, :, [node.head]], [node.head])
        return values

    def shared_bias(self, layer: int) -> Float[Tensor, " d_model"]:
        return self.model.blocks[layer].attn.b_O

    def mlp(self, layer: int, resid: Tensor) -> Tensor:
        block = self.model.blocks[layer]
        return block.apply_mlp(block.ln2(resid))

    @property
    def stream_sites(self) -> list[Site]:
        """Those that `stream_at` and `written_by` need."""
        mlps = ["mlp_out"] if self.graph.has_mlps else []
        return [*self.sites("resid_pre", "z", "attn_out", *mlps), ("resid_post", self.last)]

    def stream_at(self, node: Node, cache: Cache) -> Resid:
        """The residual stream as a node reads it."""
        if isinstance(node, str):
            return cache[EMBEDDING if node == EMBED else ("resid_post", self.last)]
        resid = cache["resid_pre", node.layer]
        reads_heads = isinstance(node, MLP) and not self.graph.parallel
        return resid + cache["attn_out", node.layer] if reads_heads else resid

    def require_additive(self, cache: Cache, analysis: str) -> None:
        """An edge exists only where the stream is the sum of what the nodes write."""
        total = cache[EMBEDDING]
        for layer in range(self.graph.n_layers):
            total = (
                total + self.written_together(layer, cache["z", layer]) + self.shared_bias(layer)
            )
            if self.graph.has_mlps:
                total = total + cache["mlp_out", layer]
        if not agree(total, cache["resid_post", self.last], 1e-3):
            raise InputError(
                f"{analysis} needs a residual stream that is the sum of what the heads and MLPs "
                "write. In this model a hook edits the stream, or a norm follows each layer. "
                "Patching and ablation work on it."
            )

    def without_scale(self, layer: int | None, vectors: Float[Tensor, "... d_model"]) -> Tensor:
        """The linear part of a layer's first norm, or with None of the final one."""
        if not self.has_norm:
            return vectors
        norm = self.model.ln_final if layer is None else self.model.blocks[layer].ln1
        if type(norm).__name__.startswith("LayerNorm"):
            vectors = vectors - vectors.mean(dim=-1, keepdim=True)
        return vectors * getattr(norm, "w", 1)

    def final_scale(self, resid: Float[Tensor, "batch d_model"]) -> Float[Tensor, "batch 1"]:
        """What the final norm divides by."""
        if not self.has_norm:
            return torch.ones_like(resid[:, :1])
        if type(self.model.ln_final).__name__.startswith("LayerNorm"):
            resid = resid - resid.mean(dim=-1, keepdim=True)
        return (resid.square().mean(dim=-1, keepdim=True) + self.cfg.eps).sqrt()

    @property
    def unembedding(self) -> Float[Tensor, "d_model d_out"]:
        return self.model.W_U

    def read_out(self, resid: Float[Tensor, "batch d_model"]) -> Float[Tensor, "batch d_out"]:
        resid = resid[:, None]
        return self.model.unembed(self.model.ln_final(resid) if self.has_norm else resid)[:, 0]

    def untrained(self, seed: int) -> Model:
        """The same architecture with initial weights, as a control."""
        if isinstance(self.model, Transformer):
            twin = Transformer(self.model.run_config.replace(seed=seed), self.device)
            twin.hierarchy, twin.experience = self.model.hierarchy, self.model.experience
            return twin.to(self.dtype, print_details=False)
        twin = copy.deepcopy(self.model, {id(self.model.tokenizer): self.model.tokenizer})
        twin.reset_hooks(including_permanent=True)
        random = generator(seed, "weights")
        for name, weight in twin.named_parameters():
            kind = name.rsplit(".")[-1].lstrip("_")
            if kind.startswith("W_"):
                noise = torch.randn(weight.shape, generator=random)
                weight.data.copy_(noise * 0.8 / self.cfg.d_model**0.5)  # TransformerLens's scale
            else:
                weight.data.fill_(1 if kind == "w" else 0)
        return twin

    def token_names(self, episodes: Episodes, episode: int) -> list[str]:
        if episodes.tokens.is_floating_point() or self.model.tokenizer is None:
            return episodes.token_names(episode)
        return [self.model.tokenizer.decode([token]) for token in episodes.tokens[episode].tolist()]
