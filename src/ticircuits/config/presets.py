"""The named recipes, as changes to the default settings."""

from typing import Any

from ticircuits.config.settings import Config
from ticircuits.errors import require_choice

REGIMES = ("iwl", "icl", "regression")

# With icl's scales and learning rate, margins grow with distance on some seeds only.
_IWL = {
    "regime": "iwl",
    "position_scale": 12,
    "label_scale": 12,
    "steps": 500,
    "init_scale": 0.25,
    "lr": 3e-4,
}

_REGRESSION = {
    "regime": "regression",
    "item_width": 7,
    "item_length": 1.15,  # longer items make the middle layer's attention sharp, like induction
    "position_scale": 1.5,
    "n_layers": 3,
    "n_heads": 4,
    "d_head": 16,
    "n_positions": 50,
    "queries": 24,
    "steps": 7000,
    "init": "normal",
    "optimizer": "muon",
    "lr": 7e-3,
    "decay_share": 0.5,
    "warmup_steps": 100,
    "beta2": 0.99,
}

_LINEAR = {
    "regime": "regression",
    "item_width": 7,
    "item_length": 1.5,
    "label_scale": 1,
    "n_layers": 4,
    "n_heads": 1,
    "n_positions": 0,
    "attention": "linear",
    "layout": "joined",
    "mask": "context",
    "contexts": 64,
    "queries": 12,
    "steps": 8000,
    "init": "normal",
    "init_scale": 0.3,
    "lr": 1.6e-3,  # higher rates make its rare huge outputs worse
}
_WIDE = {
    "item_width": 512,
    "item_length": 6,
    "position_scale": 6,
    "label_scale": 6,
    "lr": 1e-4,
    "records": 20,
    "checkpoints": 0,
}
# The paper gives no scale for x or for Gaussian items, so their coordinates have variance 1.
_PAPER = {
    "item_width": 512,
    "item_length": 512**0.5,
    "raw_items": True,
    "position_scale": 1,
    "label_scale": 1,
    "contexts": 128,
    "queries": 1,
    "decay_share": 0,
    "clip": None,
    "checkpoints": 0,
}

PRESETS: dict[str, dict[str, Any]] = {
    "iwl": _IWL,
    "icl": {"regime": "icl"},
    "regression": _REGRESSION,
    "regression-2layer": {**_REGRESSION, "n_layers": 2},
    "regression-linear": _LINEAR,
    "nonlinear": {**_REGRESSION, "regime": "nonlinear"},
    "mixture": {"regime": "mixture", "steps": 3000},
    "iwl-wide": {**_WIDE, "regime": "iwl", "steps": 200},
    "icl-wide": {**_WIDE, "regime": "icl", "steps": 800, "lr": 3e-4, "warmup_steps": 50},
    "iwl-paper": {**_PAPER, "regime": "iwl", "steps": 14_000},
    "icl-paper": {**_PAPER, "regime": "icl", "steps": 40_000},
    "regression-paper": {**_PAPER, "regime": "regression", "steps": 391},  # 50,000 sequences
}


def preset(name: str, /, **changes: Any) -> Config:
    """The settings of a named recipe, with any keys changed."""
    require_choice("preset", name, PRESETS)
    return Config().replace(**{**PRESETS[name], **changes})
