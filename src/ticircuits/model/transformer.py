"""A `HookedTransformer` that reads vectors and writes one number, or a logit for each class."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformer_lens import HookedTransformer, HookedTransformerConfig

from ticircuits.config import Config, Experience, Layout
from ticircuits.errors import InputError
from ticircuits.model.attention import VariantAttention, is_variant
from ticircuits.runtime import Device, generator
from ticircuits.tasks import Origin


class ContentEmbed(nn.Module):
    """Puts a token's content after the position coordinates."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def forward(self, tokens: Float[Tensor, "batch pos d_token"]) -> Tensor:
        layout = self.layout
        if tokens.ndim != 3 or tokens.shape[2] != layout.d_token:
            raise InputError(
                f"This model reads tokens of shape (batch, pos, {layout.d_token}), "
                f"got {tuple(tokens.shape)}."
            )
        return F.pad(tokens[..., -layout.d_content :], (layout.n_positions, 0))


class OneHotPosition(nn.Module):
    """A scaled one-hot in the first coordinates, or nothing in a model without positions."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def forward(self, tokens: Tensor, *_: Any) -> Float[Tensor, "batch pos d_model"]:
        layout, (n_batch, n_tokens) = self.layout, tokens.shape[:2]
        if 0 < layout.n_positions < n_tokens:
            raise InputError(
                f"Got {n_tokens} tokens; the model has {layout.n_positions} positions."
            )
        if layout.random_offset:
            one_hot = tokens[..., : layout.n_positions]
        else:
            positions = torch.arange(n_tokens, device=tokens.device).expand(n_batch, -1)
            one_hot = layout.one_hot(positions).to(tokens.dtype)
        return F.pad(one_hot * layout.position_scale, (0, layout.d_content))


class Transformer(HookedTransformer):
    """`model(tokens)` has shape (batch, pos, outputs); the answer is at the last position."""

    def __init__(self, config: Config, device: Device = "cpu") -> None:
        settings = config.model
        cfg = HookedTransformerConfig(
            n_layers=settings.n_layers,
            n_heads=settings.n_heads,
            d_head=config.d_head,
            d_model=config.d_model,
            n_ctx=settings.n_positions or config.n_tokens,
            d_vocab=1,
            d_vocab_out=config.layout.d_output,
            attn_only=not settings.mlp,
            act_fn="relu" if settings.mlp else None,
            normalization_type="LN" if settings.layer_norm else None,
            init_weights=False,
            device="cpu",
        )
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            super().__init__(cfg)
        self.run_config, self.settings, self.layout = config, settings, config.layout
        self.embed, self.pos_embed = ContentEmbed(self.layout), OneHotPosition(self.layout)
        # What it was taught, and on which fixed items. Another run's episodes are told by these.
        self.experience = Experience.of(config)
        self.hierarchy: Float[Tensor, "item width"] = torch.empty(0)
        for layer, block in enumerate(self.blocks):
            if is_variant(settings):
                block.attn = VariantAttention(cfg, layer, settings)
            for bias in (block.attn.b_Q, block.attn.b_K, block.attn.b_V, block.attn.b_O):
                bias.requires_grad_(False)  # TransformerLens always has them; ours stay zero
        self.setup()
        self._initialise(config)
        self.to(str(device), print_details=False)

    @torch.no_grad()
    def _initialise(self, config: Config) -> None:
        """Uniform is `nn.Linear`'s default, and normal is N(0, 1 / fan_in)."""
        random = generator(config.seed, "weights")
        for name, weight in self.named_parameters():
            if ".W_" in name:
                fan_in = weight.shape[-2] * (self.cfg.n_heads if name.endswith("W_O") else 1)
                scale = config.training.init_scale / fan_in**0.5
                if config.training.init == "normal":
                    weight.normal_(0, scale, generator=random)
                else:
                    weight.uniform_(-scale, scale, generator=random)

    def untrained(self, seed: int) -> "Transformer":
        """The same architecture with initial weights, as a control for the same episodes."""
        twin = Transformer(self.run_config.replace(seed=seed), self.W_U.device)
        twin.hierarchy, twin.experience = self.hierarchy, self.experience
        return twin.to(self.W_U.dtype, print_details=False)

    def require_own(self, origin: Origin) -> None:
        """Another run's episodes are welcome if they pose a question that this model can read."""
        if not isinstance(origin.layout, Layout):  # a user wrote the tokens
            return
        theirs, ours = vars(origin.layout), vars(self.layout)
        ignored = ["position_scale", "orthogonal_items", "n_hierarchies"]
        if not self.layout.random_offset:
            ignored.append("n_positions")
        for name in ours:
            if name not in ignored and ours[name] != theirs[name]:
                raise InputError(
                    f"These episodes are from a run whose {name} is {theirs[name]}, and this "
                    f"model's is {ours[name]}. Draw them from the model's own run."
                )
        same_items = origin.hierarchy.numel() == self.hierarchy.numel() and torch.equal(
            origin.hierarchy.flatten(), self.hierarchy.flatten()
        )
        if origin.source != "context" and not same_items:
            raise InputError(
                "These episodes ask about items that another run learned in its weights. Draw them "
                "from the model's own run."
            )
        if not origin.extrapolate:
            self.experience.require_length(origin.batch.shown.shape[1])

    def freeze(self, names: Iterable[str]) -> None:
        for name in names:
            self.get_parameter(name).requires_grad_(False)

    def weights(self) -> dict[str, Tensor]:
        """A copy of the parameters, on the CPU."""
        return {name: p.detach().to("cpu", copy=True) for name, p in self.named_parameters()}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """All of them or none: a partial load would leave random weights unnoticed."""
        own = dict(self.named_parameters())
        for name in sorted(own.keys() | weights.keys()):
            wanted, got = (tuple(w[name].shape) if name in w else "absent" for w in (own, weights))
            if wanted != got:
                raise InputError(f"The weights do not fit: {name} should be {wanted} but is {got}.")
        for name, parameter in own.items():
            parameter.copy_(weights[name])
