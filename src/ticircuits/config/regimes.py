"""The training regimes. All that differs from one to another is stated in its record here."""

from dataclasses import dataclass
from typing import Literal

from ticircuits.config import claims
from ticircuits.config.claims import Claim


@dataclass(frozen=True)
class Regime:
    title: str
    training: str  # it follows "Trained for 2,000 steps"
    sampler: str  # a function of `tasks.samplers`, by name, since this module loads no torch
    reads: tuple[str, ...]  # of the settings that only some regimes read
    loss: Literal["squared_error", "cross_entropy"] = "squared_error"
    # Where training puts the answer to a query about a hierarchy. Empty if it asks none.
    trains_on: tuple[Literal["context", "weights"], ...] = ()
    copies: bool = False  # its task can be solved by looking the query up in the context
    claims: tuple[Claim, ...] = ()
    figures: tuple[int, ...] = ()  # of the paper
    as_in_paper: str = "icl-paper"  # the preset with the settings of the paper's text

    @property
    def source(self) -> str:
        """Where the answer lies when the model is tested."""
        return "weights" if self.trains_on == ("weights",) else "context"

    @property
    def has_classes(self) -> bool:
        return self.loss == "cross_entropy"


REGIMES = {
    "iwl": Regime(
        "Learning in weights",
        "on pairs of one fixed set of items, after contexts that show other items, so the order "
        "has to be stored in its weights",
        "sample_iwl",
        reads=("ranking", "link_only", "block_steps", "n_hierarchies"),
        trains_on=("weights",),
        claims=claims.IN_WEIGHTS,
        figures=(2,),
        as_in_paper="iwl-paper",
    ),
    "icl": Regime(
        "Learning in context",
        "on a new set of items in each context, which shows their pairs, so the answer has to be "
        "read from the context",
        "sample_icl",
        reads=("train_sizes", "far_share", "n_hierarchies"),
        trains_on=("context",),
        copies=True,
        claims=claims.IN_CONTEXT,
        figures=(3, 4),
    ),
    "mixture": Regime(
        "Learning in weights and in context",
        "on some episodes about one fixed set of items, and some about new items that the "
        "context shows",
        "sample_mixture",
        reads=("ranking", "in_weights_share", "n_hierarchies"),
        trains_on=("context", "weights"),
        copies=True,
    ),
    "classification": Regime(
        "After in-context classification",
        "to give a vector the class that it has in the context, and never on a hierarchy",
        "sample_classification",
        reads=("train_sizes", "n_classes"),
        loss="cross_entropy",
        copies=True,
        claims=claims.IN_CONTEXT,
        figures=(3, 4),
    ),
    "regression": Regime(
        "After in-context linear regression",
        "to predict y from x, for a new linear function in each context, and never on a hierarchy",
        "sample_regression",
        reads=("train_sizes", "x_rank", "x_distribution", "y_noise"),
        claims=claims.AFTER_REGRESSION,
        figures=(5,),
        as_in_paper="regression-paper",
    ),
    "nonlinear": Regime(
        "After in-context non-linear regression",
        "to predict y from x, for a new non-linear function in each context, and never on a "
        "hierarchy",
        "sample_nonlinear",
        reads=("train_sizes", "x_rank", "x_distribution", "y_noise"),
    ),
}
