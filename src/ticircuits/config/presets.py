"""The named recipes, as changes to the default settings."""

from typing import Any

from ticircuits.config.settings import Config
from ticircuits.errors import require_choice

REGIMES = ("iwl", "icl", "regression")

_REGRESSION = {
    "regime": "regression",
    "item_width": 7,
    "n_layers": 3,
    "n_heads": 4,
    "d_head": 16,
    "n_positions": 50,
    "queries": 24,
    "steps": 5000,
    "init": "normal",
    "optimizer": "muon",
    "lr": 1e-2,
    "warmup_steps": 100,
    "beta2": 0.99,
}

PRESETS: dict[str, dict[str, Any]] = {
    "iwl": {"regime": "iwl", "steps": 500},
    "icl": {"regime": "icl"},
    "regression": _REGRESSION,
}


def preset(name: str, /, **changes: Any) -> Config:
    """The settings of a named recipe, with any keys changed."""
    require_choice("preset", name, PRESETS)
    return Config().replace(**{**PRESETS[name], **changes})
