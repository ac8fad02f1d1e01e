"""The paper's claims, each with the number that tests it and the rule that it must pass."""

import math
from dataclasses import dataclass, replace

# A head has a role, such as induction, when its score for that role reaches this.
ROLE_SCORE = 0.5
HOLDS, FAILS, UNCLEAR = "holds", "fails", "unclear"


@dataclass(frozen=True)
class Rule:
    """The values for which a claim is true."""

    at_least: float = -math.inf
    below: float = math.inf
    words: str = ""  # where the levels alone would puzzle a reader

    def verdict(self, low: float, high: float) -> str:
        """Of an interval. It is unclear if the interval has values of both kinds."""
        if self.at_least <= low and high < self.below:
            return HOLDS
        return FAILS if high < self.at_least or self.below <= low else UNCLEAR

    def in_words(self, form: str) -> str:
        levels = {"at least": self.at_least, "below": self.below}
        parts = [f"{side} {x:{form}}" for side, x in levels.items() if math.isfinite(x)]
        return self.words or "it is " + " and ".join(parts).replace("-", "−")


@dataclass(frozen=True)
class Number:
    """A row of a run's table of measures."""

    measure: str
    name: str
    phrase: str  # with {} for the value
    form: str = ".2f"


@dataclass(frozen=True)
class Claim:
    statement: str
    paper: str  # what the paper reports
    number: Number
    rule: Rule | None  # None where the number is given for comparison alone
    figure: int = 0  # which of its regime's figures in the paper


_ADJACENT = Number("accuracy", "adjacent", "{} of adjacent pairs right", ".1%")
_INNER = Number("accuracy", "inner", "{} of inner pairs right", ".1%")
_ONE_TERMINAL = Number("accuracy", "one_terminal", "{} of pairs with one end item right", ".1%")
_DISTANCE = Number("effect", "distance_inner", "the margin grows by {} with each step apart")
_TERMINAL = Number("effect", "terminal", "an end item adds {} to the margin")
_MEMORY = Number("effect", "memorisation", "the margin at distance 1 minus that at 2 is {}")
_MEMORY_BY_TREND = Number(
    "effect", "memorisation_residual", "the margin at distance 1 minus the inner pairs' trend is {}"
)
_PLATEAU = Number(
    "learning", "plateau_over_drop", "the wait is {} times as long as the drop", ".1f"
)
_FLATNESS = Number(
    "learning", "plateau_fall", "over the middle half of the wait, it falls by {} of a guesser's"
)
_SPACING = Number("pca", "r_within_sign", "a correlation of {} among inner pairs of one answer")
_ORDER = Number("pca", "r_inner", "a correlation of {} over inner pairs")
_INDUCTION = Number("heads", "max_induction", "the best induction score is {}")
_WEAKEST = Number("heads", "weakest_last_induction", "the weakest induction score there is {}")
_PREVIOUS = Number("heads", "max_previous_token", "the best previous-token score is {}")
_ESSENTIAL = Number("ablation", "essential_heads", "essential heads: {}", ".2g")
_ESSENTIAL_LAST = Number("ablation", "essential_in_last_layer", "essential heads there: {}", ".2g")
_KEPT = Number("ablation", "r_induction", "a correlation of {} over the last layer's heads")

# One run's intervals are so narrow that a negligible lead clears chance, and a negligible effect
# clears 0. Labels are ±1. A claim and its denial share a level, so they cannot both hold.
ABOVE_CHANCE, _NOT_ABOVE_CHANCE = Rule(at_least=0.55), Rule(below=0.55)
_PRESENT, _ABSENT = Rule(at_least=0.05), Rule(below=0.05)
_HAS_ROLE, _LACKS_ROLE = Rule(at_least=ROLE_SCORE), Rule(below=ROLE_SCORE)
_GAINS, _GAINS_NONE = Rule(at_least=0.1), Rule(below=0.1)
_THERE_IS_ONE = Rule(at_least=0.5, words="there is one, or over seeds a mean of 0.5")
_INFERS = Claim("Infers transitively", "above chance", _INNER, ABOVE_CHANCE)
_DISTANCE_EFFECT = Claim("Symbolic distance effect", "present", _DISTANCE, _PRESENT)
_NUMBER_LINE = Claim("PC1 follows signed distance", "in order", _SPACING, Rule(at_least=0.8))


def _variance_shares(*in_paper: str) -> list[Claim]:
    """They grow with the number of episodes averaged, which the paper does not give."""
    return [
        Claim(
            f"Variance on PC{n}",
            share,
            Number("pca", f"pc{n}_variance", "{} of the variance", ".1%"),
            None,
        )
        for n, share in enumerate(in_paper, 1)
    ]


IN_WEIGHTS = (
    _INFERS,
    _DISTANCE_EFFECT,
    Claim("Terminal item effect", "strong", _TERMINAL, _PRESENT),
    Claim("No memorisation effect", "none clear", _MEMORY, _ABSENT),
    Claim("No memorisation by our stricter measure", "not tested", _MEMORY_BY_TREND, _ABSENT),
    _NUMBER_LINE,
    *_variance_shares("41%", "11%"),
)

_COPYING = (
    Claim("Recalls shown pairs", "near perfect", _ADJACENT, Rule(at_least=0.95)),
    Claim("Does not infer transitively", "chance", _INNER, _NOT_ABOVE_CHANCE),
    Claim("Uses terminal items", "above chance", _ONE_TERMINAL, ABOVE_CHANCE),
    Claim("A long wait, then a sudden drop", "after some 12,000 steps", _PLATEAU, Rule(at_least=2)),
    Claim("The loss is flat during that wait", "a plateau", _FLATNESS, _ABSENT),
    Claim("PC1 does not order inner pairs", "no order", _ORDER, Rule(at_least=-0.5, below=0.5)),
    *_variance_shares("73%", "4%"),
)

_CIRCUIT = (
    Claim("A previous-token head forms", "present", _PREVIOUS, _HAS_ROLE),
    Claim("An induction head forms", "present", _INDUCTION, _HAS_ROLE),
    Claim("Every last-layer head gains induction", "all 8 heads", _WEAKEST, _GAINS),
    Claim("One head is essential", "head 4", _ESSENTIAL, _THERE_IS_ONE),
    Claim("A last-layer head is essential", "head 4", _ESSENTIAL_LAST, _THERE_IS_ONE),
    Claim("Accuracy scales with the kept head's induction", "strongly", _KEPT, Rule(at_least=0.7)),
)

IN_CONTEXT = (*_COPYING, *(replace(claim, figure=1) for claim in _CIRCUIT))

AFTER_REGRESSION = (
    _INFERS,
    _DISTANCE_EFFECT,
    Claim("Terminal item effect", "present", _TERMINAL, _PRESENT),
    Claim("No head gains induction", "none", _INDUCTION, _GAINS_NONE),
    Claim("No previous-token head", "diffuse attention", _PREVIOUS, _LACKS_ROLE),
    _NUMBER_LINE,
    *_variance_shares("72%", "9%"),
)
