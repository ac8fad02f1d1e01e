"""What makes two runs the same run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ticircuits.config import Config, Experience
from ticircuits.errors import InputError
from ticircuits.folder.versions import upgraded_identity
from ticircuits.model import Transformer
from ticircuits.model.hooks import Hook, attach
from ticircuits.runtime import Device, generator

Probe = tuple[float, ...]  # a few numbers that stand for a user's code, which is never stored


def probes_differ(first: Probe, second: Probe) -> bool:
    """By more than rounding, as far as both go: an earlier format stored fewer numbers."""
    return any(abs(a - b) > 1e-3 * (1 + abs(a)) for a, b in zip(first, second, strict=False))


def summary(tensor: Tensor) -> Probe:
    """Its length, and its direction along four fixed ones."""
    values = tensor.detach().cpu().double().nan_to_num(0, 0, 0).flatten()
    directions = torch.randn(4, len(values), generator=generator(0, "summary"), dtype=values.dtype)
    length = values.norm()
    return (length.log1p().item(), *(directions @ values / length.clamp(min=1e-30)).tolist())


@torch.no_grad()
def hook_probe(config: Config, hooks: Sequence[Hook], device: Device) -> Probe:
    """What the hooks make of an untrained model's activations. Empty if they are random."""
    if not hooks:
        return ()
    model, names = Transformer(config.updated({"seed": 0}), device), dict(hooks).keys()
    attach(model, hooks)
    shape = (4, config.n_tokens, config.layout.d_token)
    tokens = torch.randn(shape, generator=generator(0, "hooks")).to(model.W_U)

    def probe() -> Probe:
        cache = model.run_with_cache(tokens, names_filter=list(names), return_cache_object=False)[1]
        if silent := names - cache.keys():
            raise InputError(f"The hook point {min(silent)} never fires in this model.")
        return tuple(number for name in sorted(names) for number in summary(cache[name]))

    random_state = torch.cuda.get_rng_state if model.W_U.is_cuda else torch.get_rng_state
    before, first = random_state(), probe()
    is_random = not torch.equal(before, random_state()) or probes_differ(first, probe())
    return () if is_random else first


@dataclass(frozen=True)
class Identity:
    """Two runs are the same run if all of this agrees."""

    config: Config
    items: str  # a digest of their content
    start: str | None = None  # a digest of the weights that were fine-tuned
    sampler: str | None = None
    hooks: tuple[str, ...] = ()
    probe: Probe = ()  # of the sampler
    experience: Experience | None = None  # follows from the rest
    edited: str | None = None  # a digest of weights that were changed after training
    hook_probe: Probe = ()

    def as_json(self) -> dict[str, Any]:
        experience = (self.experience or Experience.of(self.config)).model_dump()
        return {**vars(self), "config": self.config.model_dump(), "experience": experience}

    @classmethod
    def from_json(cls, stored: dict[str, Any], version: int) -> "Identity":
        stored = upgraded_identity(stored, version)
        return cls(
            Config.parse(stored["config"]),
            stored["items"],
            stored["start"],
            stored["sampler"],
            tuple(stored["hooks"]),
            tuple(stored["probe"]),
            Experience.model_validate(stored["experience"]),
            stored["edited"],
            tuple(stored["hook_probe"]),
        )

    def has_other_hooks(self, probe: Probe) -> bool:
        """Random hooks, such as dropout, are known by their names alone."""
        return bool(self.hook_probe) and (not probe or probes_differ(self.hook_probe, probe))

    def differences(self, other: "Identity") -> list[str]:
        """Between this stored run and one that is asked for."""
        ours, theirs = self.config.flat(), other.config.flat()
        keys = self.config.differences(other.config)
        found = [f"{key} is {ours[key]}, not {theirs[key]}" for key in keys]
        for name in ("items", "start", "sampler", "hooks"):
            if getattr(self, name) != getattr(other, name):
                found.append(f"not the same {name}")
        if self.edited != other.edited:
            found.append("its weights were edited")
        if not found and probes_differ(self.probe, other.probe):
            found.append("its sampler behaves differently")
        if not found and self.has_other_hooks(other.hook_probe):
            found.append("its hooks behave differently")
        return found
