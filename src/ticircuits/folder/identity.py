"""What makes two runs the same run."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ticircuits.config import Config, Experience
from ticircuits.errors import InputError, RunFolderError
from ticircuits.folder.versions import upgraded_identity
from ticircuits.model import Transformer
from ticircuits.model.hooks import Hook, attach
from ticircuits.runtime import Device, generator

Probe = tuple[float, ...]  # a few numbers that can show hooks to be the wrong ones
RANDOM: Probe = (0.0,)  # their numbers would differ from one machine to another


def _summary(tensor: Tensor) -> Probe:
    """Its length, and its direction along four fixed ones."""
    values = tensor.detach().cpu().double().nan_to_num(0, 0, 0).flatten()
    directions = torch.randn(4, len(values), generator=generator(0, "summary"), dtype=values.dtype)
    length = values.norm()
    return (length.log1p().item(), *(directions @ values / length.clamp(min=1e-30)).tolist())


def probes_differ(stored: Probe, probe: Probe) -> bool:
    """By more than rounding. Where an earlier format stored none, nothing can be told."""
    if not stored:
        return False
    return len(stored) != len(probe) or not np.allclose(probe, stored, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def hook_probe(config: Config, hooks: Sequence[Hook], device: Device) -> Probe:
    """What the hooks make of an untrained model's activations."""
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
        return tuple(number for name in sorted(names) for number in _summary(cache[name]))

    random_state = torch.cuda.get_rng_state if model.W_U.is_cuda else torch.get_rng_state
    before, first = random_state(), probe()
    is_random = not torch.equal(before, random_state()) or probes_differ(first, probe())
    return RANDOM if is_random else first


@dataclass(frozen=True)
class Identity:
    """Two runs are the same if all of this agrees, and if any `user_code` is unchanged."""

    config: Config
    items: str  # a digest of their content
    start: str | None = None  # a digest of the weights that were fine-tuned
    sampler: str | None = None
    hooks: tuple[str, ...] = ()
    experience: Experience | None = None  # follows from the rest
    edited: str | None = None  # a digest of weights that were changed after training
    hook_probe: Probe = ()
    user_code: tuple[str, ...] = ()  # which of "sampler", "hooks" and "record" made it
    frozen: tuple[str, ...] = ()  # the weights that training left alone

    def as_json(self) -> dict[str, Any]:
        experience = (self.experience or Experience.of(self.config)).model_dump()
        return {**vars(self), "config": self.config.model_dump(), "experience": experience}

    @classmethod
    def from_json(cls, stored: dict[str, Any], version: int) -> "Identity":
        stored = upgraded_identity(stored, version)
        values = {field.name: stored[field.name] for field in fields(cls)}
        values |= {name: tuple(each) for name, each in values.items() if isinstance(each, list)}
        values["config"] = Config.parse(values["config"])
        values["experience"] = Experience.model_validate(values["experience"])
        return cls(**values)

    def differences(self, other: "Identity") -> list[str]:
        """Between this stored run and one that is asked for."""
        ours, theirs = self.config.flat(), other.config.flat()
        keys = self.config.differences(other.config)
        found = [f"{key} is {ours[key]}, not {theirs[key]}" for key in keys]
        for name in ("items", "start", "sampler", "hooks", "frozen"):
            if getattr(self, name) != getattr(other, name):
                found.append(f"not the same {name}")
        if self.edited != other.edited:
            found.append("its weights were edited")
        if not found and probes_differ(self.hook_probe, other.hook_probe):
            found.append("its hooks behave differently")
        return found


def require_no_user_code(folder: Path, *identities: Identity) -> None:
    """A folder stores no code, so only the user knows whether theirs has changed."""
    if kinds := sorted({kind for identity in identities for kind in identity.user_code}):
        raise RunFolderError(
            f"{folder} holds earlier training, and ticircuits cannot tell whether your "
            f"{' and '.join(kinds)} changed since. If not, pass resume=True to use it. Otherwise "
            "delete the folder, or choose another."
        )
