"""The named recipes, as changes to the default settings."""

from typing import Any

from ticircuits.config.settings import Config
from ticircuits.errors import require_choice

# `reproduce` trains these, and they ship with the package.
REPRODUCED = ("iwl", "icl", "classification", "regression")
SHIPPED = (*REPRODUCED, "regression-linear", "icl-far")
SHIPPED_PREFIX = "shipped:"  # tells such a model from a folder of the same name

# The terminal item effect depends on these scales; examples/studies/iwl_recipe.py compares others.
_IWL = {"regime": "iwl", "steps": 300, "position_scale": 6, "label_scale": 6}

_CLASSIFICATION = {
    "regime": "classification",
    "item_length": 1.6,
    "position_scale": 0.7,  # with stronger positions, two previous-token heads often share the job
    "label_scale": 2,
    "random_offset": True,
    "contexts": 24,
    "steps": 2200,
    "lr": 5e-3,
}

_MUON = {"init": "normal", "optimizer": "muon", "lr": 7e-3, "warmup_steps": 100, "beta2": 0.99}

_REGRESSION = {
    **_MUON,
    "regime": "regression",
    "x_rank": 8,  # a dozen examples can then solve it, however wide the items are
    "train_sizes": "4-10",
    "item_width": 12,
    "item_length": 1.5,
    "position_scale": 2,
    "label_scale": 4,
    "n_layers": 5,
    "n_heads": 2,
    "d_head": 24,  # as wide as a pair
    "n_positions": 37,
    "queries": 12,
    "steps": 5000,
    "lr": 9e-3,
    "init_scale": 0.5,
    "decay_share": 0.8,
}

_FAR = {**_MUON, "regime": "icl", "far_share": "all", "steps": 4000, "decay_share": 0.5}

# The output is a polynomial of high degree in the context, so it is huge wherever x or y is larger
# than training has prepared it for. Bounded data and small labels prevent that in training, and
# items that are wider than x's rank prevent it on hierarchies.
_LINEAR = {
    "regime": "regression",
    "x_distribution": "bounded",
    "x_rank": 14,
    "item_width": 12,
    "item_length": 2,
    "label_scale": 0.3,
    "n_layers": 3,
    "n_heads": 1,
    "n_positions": 0,
    "attention": "linear",
    "layout": "joined",
    "mask": "context",
    "contexts": 64,
    "queries": 12,
    "steps": 4000,
    "init": "normal",
    "init_scale": 0.1,
    "lr": 3e-3,
    "warmup_steps": 200,
    "decay_share": 0.6,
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
    "icl-far": _FAR,
    "classification": _CLASSIFICATION,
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
    """The settings of a named recipe.

    Args:
        name: A key of `PRESETS`.
        changes: Settings by key.

    Returns:
        A `Config`, to pass to `train` or `sweep`.

    Examples:
        >>> tic.preset("icl", n_layers=3).model.n_layers
        3
    """
    require_choice("preset", name, PRESETS)
    return Config().updated(PRESETS[name]).replace(**changes)
