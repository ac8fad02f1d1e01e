"""Adam and Muon, with their state in one dictionary of tensors that never leave the device."""

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor, nn
from torch.optim.adam import adam

from ticircuits.config.sections import TrainingSettings

_MUON_MOMENTUM = 0.95
_ADAM_LR_BESIDE_MUON = 0.5


def learning_rate(settings: TrainingSettings, step: int) -> float:
    """Linear warm-up, flat, then linear to zero over the last `decay_share` of the steps."""
    warm_up = (step + 1) / max(1, settings.warmup_steps)
    decay = (settings.steps - step) / max(1.0, settings.steps * settings.decay_share)
    return settings.lr * min(1.0, warm_up, decay)


def orthogonalise(matrices: Float[Tensor, "n rows columns"]) -> Float[Tensor, "n rows columns"]:
    """Bring every singular value near 1, by Newton-Schulz steps (Jordan et al., 2024)."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-9)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


class Optimiser:
    """Under "muon", attention matrices take orthogonalised steps and the rest stay with Adam."""

    def __init__(self, model: nn.Module, settings: TrainingSettings) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        muon = settings.optimizer == "muon"
        self._muon_names = [name for name in self.parameters if muon and ".attn.W_" in name]
        self._adam_names = [name for name in self.parameters if name not in self._muon_names]
        self.state = {f"mean/{name}": torch.zeros_like(p) for name, p in self.parameters.items()}
        for name in self._adam_names:
            self.state[f"square/{name}"] = torch.zeros_like(self.parameters[name])
            self.state[f"count/{name}"] = self.parameters[name].new_zeros(())

    def _state(self, kind: str, names: list[str]) -> list[Tensor]:
        return [self.state[f"{kind}/{name}"] for name in names]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], lr: Float[Tensor, ""]) -> None:
        # Fused kernels walk raw memory, so a gradient must be laid out like its parameter.
        named = {name: g.contiguous() for name, g in zip(self.parameters, gradients, strict=True)}
        excess = torch.ones_like(lr)
        if self.settings.clip:
            excess = (nn.utils.get_total_norm(named.values()) / self.settings.clip).clamp(min=1)
        if self._muon_names:
            self._muon(named, excess, lr)
            lr = lr * _ADAM_LR_BESIDE_MUON
        names = self._adam_names
        adam(
            [self.parameters[name] for name in names],
            [named[name] for name in names],
            self._state("mean", names),
            self._state("square", names),
            [],
            self._state("count", names),
            fused=True,
            grad_scale=excess,
            amsgrad=False,
            beta1=0.9,
            beta2=self.settings.beta2,
            lr=lr,
            weight_decay=self.settings.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def _muon(self, gradients: dict[str, Tensor], excess: Tensor, lr: Tensor) -> None:
        names = self._muon_names
        means, clipped = self._state("mean", names), [gradients[name] for name in names]
        torch._foreach_div_(clipped, excess)
        torch._foreach_lerp_(means, clipped, 1 - _MUON_MOMENTUM)
        nesterov = torch._foreach_lerp(clipped, means, _MUON_MOMENTUM)

        def like_w_o(name: str, tensor: Tensor) -> Tensor:
            return tensor if name.endswith("W_O") else tensor.mT

        stacked = torch.stack(list(map(like_w_o, names, nesterov)))
        updates = orthogonalise(rearrange(stacked, "n h e d -> n (h e) d")).reshape(stacked.shape)
        weights = [like_w_o(name, self.parameters[name]) for name in names]
        torch._foreach_mul_(weights, 1 - lr * self.settings.weight_decay)
        torch._foreach_sub_(weights, list(updates * lr))
