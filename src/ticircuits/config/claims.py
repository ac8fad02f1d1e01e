"""The paper's claims, each with the number that tests it and the rule that it must pass."""

import operator
from dataclasses import dataclass, replace
from typing import Literal

# A head has a role, such as induction, when its score for that role reaches this.
ROLE_SCORE = 0.5


@dataclass(frozen=True)
class Rule:
    """Compares a measured value, or the low end of its 95% interval, with a level."""

    of: Literal["value", "low"]
    comparison: Literal["above", "not above", "at least", "below"]
    level: float

    def passes(self, number: float) -> bool:
        compare = {
            "above": operator.gt,
            "not above": operator.le,
            "at least": operator.ge,
            "below": operator.lt,
        }[self.comparison]
        return bool(compare(number, self.level))

    def in_words(self, number: "Number") -> str:
        subject = "the low end of its interval" if self.of == "low" else "it"
        return f"{subject} is {self.comparison} {self.level:{number.form}}"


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


_ADJACENT = Number("accuracy", "adjacent", "{} of adjacent pairs right", ".0%")
_INNER = Number("accuracy", "inner", "{} of inner pairs right", ".0%")
_ONE_TERMINAL = Number("accuracy", "one_terminal", "{} of pairs with one end item right", ".0%")
_DISTANCE = Number("effect", "distance_inner", "the margin grows by {} with each step apart")
_TERMINAL = Number("effect", "terminal", "an end item adds {} to the margin")
_MEMORY = Number("effect", "memorisation_residual", "shown pairs' margin is {} above the trend")
_PLATEAU = Number(
    "learning", "plateau_over_drop", "the plateau is {} times as long as the drop", ".1f"
)
_ORDER = Number("pca", "r_inner", "a correlation of {} over inner pairs")
_INDUCTION = Number("heads", "max_induction", "the best induction score is {}")
_WEAKEST = Number("heads", "weakest_last_induction", "the weakest induction score there is {}")
_PREVIOUS = Number("heads", "max_previous_token", "the best previous-token score is {}")
_ESSENTIAL = Number("ablation", "essential_heads", "essential heads: {}", ".2g")
_ESSENTIAL_LAST = Number("ablation", "essential_in_last_layer", "essential heads there: {}", ".2g")
_KEPT = Number("ablation", "r_induction", "a correlation of {} over the last layer's heads")

_ABOVE_CHANCE = Rule("low", "above", 0.5)
# One run's intervals are so narrow that a negligible effect clears 0. Labels are ±1.
_PRESENT, _ABSENT = Rule("low", "above", 0.05), Rule("low", "not above", 0.05)
_INFERS = Claim("Infers transitively", "above chance", _INNER, _ABOVE_CHANCE)
_DISTANCE_EFFECT = Claim("Symbolic distance effect", "present", _DISTANCE, _PRESENT)
_NUMBER_LINE = Claim(
    "PC1 follows signed distance", "in order", _ORDER, Rule("value", "at least", 0.8)
)


def _variance_shares(*in_paper: str) -> list[Claim]:
    """They grow with the number of episodes averaged, which the paper does not give."""
    return [
        Claim(
            f"Variance on PC{n}",
            share,
            Number("pca", f"pc{n}_variance", "{} of the variance", ".0%"),
            None,
        )
        for n, share in enumerate(in_paper, 1)
    ]


IN_WEIGHTS = (
    _INFERS,
    _DISTANCE_EFFECT,
    Claim("Terminal item effect", "strong", _TERMINAL, _PRESENT),
    Claim("No memorisation effect", "none clear", _MEMORY, _ABSENT),
    _NUMBER_LINE,
    *_variance_shares("41%", "11%"),
)

_COPYING = (
    Claim("Recalls shown pairs", "near perfect", _ADJACENT, Rule("value", "at least", 0.95)),
    Claim("Does not infer transitively", "chance", _INNER, Rule("value", "not above", 0.58)),
    Claim("Uses terminal items", "above chance", _ONE_TERMINAL, _ABOVE_CHANCE),
    Claim(
        "A plateau, then a sudden drop",
        "a sudden drop after some 12,000 steps",
        _PLATEAU,
        Rule("value", "at least", 2),
    ),
    Claim(
        "PC1 lacks the true order of inner pairs",
        "no order",
        _ORDER,
        Rule("value", "not above", 0.5),
    ),
    *_variance_shares("73%", "4%"),
)

_CIRCUIT = (
    Claim("A previous-token head forms", "present", _PREVIOUS, Rule("value", "at least", 0.8)),
    Claim("An induction head forms", "present", _INDUCTION, Rule("value", "at least", 0.7)),
    Claim(
        "Every last-layer head gains induction",
        "all 8 heads",
        _WEAKEST,
        Rule("value", "at least", 0.1),
    ),
    Claim("One head is essential", "head 4", _ESSENTIAL, Rule("value", "at least", 0.5)),
    Claim(
        "A last-layer head is essential", "head 4", _ESSENTIAL_LAST, Rule("value", "at least", 0.5)
    ),
    Claim(
        "Accuracy scales with the kept head's induction",
        "strongly",
        _KEPT,
        Rule("value", "at least", 0.7),
    ),
)

IN_CONTEXT = (*_COPYING, *(replace(claim, figure=1) for claim in _CIRCUIT))

AFTER_REGRESSION = (
    _INFERS,
    _DISTANCE_EFFECT,
    Claim("Terminal item effect", "present", _TERMINAL, _PRESENT),
    Claim("No induction head", "none", _INDUCTION, Rule("value", "below", ROLE_SCORE)),
    Claim(
        "No previous-token head", "diffuse attention", _PREVIOUS, Rule("value", "below", ROLE_SCORE)
    ),
    _NUMBER_LINE,
    *_variance_shares("72%", "9%"),
)
