"""The paper's claims as tests on measured numbers, for one run or for a mean over seeds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from ticircuits.config import Config
from ticircuits.config.settings import TaskSettings


@dataclass(frozen=True)
class Rule:
    wording: str
    passes: Callable[[pd.Series], bool]  # of a row with value, low and high


def _clearly_above(level: float) -> Rule:
    return Rule(f"interval above {level:g}", lambda row: row.low > level)


def _not_clearly_above(level: float) -> Rule:
    return Rule(f"interval not above {level:g}", lambda row: row.low <= level)


def _at_least(level: float) -> Rule:
    return Rule(f"≥ {level:g}", lambda row: row.value >= level)


def _at_most(level: float) -> Rule:
    return Rule(f"≤ {level:g}", lambda row: row.value <= level)


def _near(level: float) -> Rule:
    return Rule("within 25% of the paper's", lambda row: abs(row.value / level - 1) <= 0.25)


# One run's intervals are so narrow that a negligible effect clears 0. Labels are ±1.
_PRESENT = _clearly_above(0.05)

_INNER = ("accuracy", "inner", "inner accuracy")
_DISTANCE = ("effect", "distance_inner", "margin per step, inner pairs")
_TERMINAL = ("effect", "terminal", "margin, terminal − inner")
_MEMORY = ("effect", "memorisation", "margin, distance 1 − 2")
_PC1 = ("pca", "pc1_variance", "share of variance")
_PC2 = ("pca", "pc2_variance", "share of variance")
_ORDER = ("pca", "r_inner", "r over inner pairs")
_INDUCTION = ("heads", "max_induction", "best induction score")
_PREVIOUS = ("heads", "max_previous_token", "best previous-token score")

# For each regime: the claim, what the paper reports, the number that tests it, and the rule.
_CLAIMS: dict[str, list[tuple[str, str, tuple[str, str, str], Rule]]] = {
    "iwl": [
        ("Infers transitively", "above chance", _INNER, _clearly_above(0.5)),
        ("Symbolic distance effect", "present", _DISTANCE, _PRESENT),
        ("Terminal item effect", "strong", _TERMINAL, _PRESENT),
        ("No memorisation effect", "none clear", _MEMORY, _not_clearly_above(0)),
        ("PC1 follows signed distance", "in order", _ORDER, _at_least(0.8)),
        ("Variance on PC1", "0.41", _PC1, _near(0.41)),
        ("Variance on PC2", "0.11", _PC2, _near(0.11)),
    ],
    "icl": [
        (
            "Recalls shown pairs",
            "near perfect",
            ("accuracy", "adjacent", "adjacent accuracy"),
            _at_least(0.95),
        ),
        ("Does not infer transitively", "chance", _INNER, _at_most(0.58)),
        (
            "Uses terminal items",
            "above chance",
            ("accuracy", "one_terminal", "one-terminal accuracy"),
            _clearly_above(0.5),
        ),
        (
            "A plateau, then a sudden drop",
            "near step 12,000",
            ("learning", "plateau_over_drop", "plateau ÷ length of drop"),
            _at_least(2),
        ),
        ("PC1 lacks the true order of inner pairs", "no order", _ORDER, _at_most(0.5)),
        ("Variance on PC1", "0.73", _PC1, _near(0.73)),
        ("Variance on PC2", "0.04", _PC2, _near(0.04)),
        ("A previous-token head forms", "present", _PREVIOUS, _at_least(0.8)),
        ("An induction head forms", "present", _INDUCTION, _at_least(0.7)),
        (
            "Every last-layer head gains induction",
            "all 8",
            ("heads", "weakest_last_induction", "weakest induction score"),
            _at_least(0.1),
        ),
        (
            "A last-layer head is essential",
            "head 4",
            ("ablation", "essential_in_last_layer", "essential heads there"),
            _at_least(0.5),
        ),
        (
            "Accuracy scales with the kept head's induction",
            "strongly",
            ("ablation", "r_induction", "r over last-layer heads"),
            _at_least(0.7),
        ),
    ],
    "regression": [
        ("Infers transitively", "above chance", _INNER, _clearly_above(0.5)),
        ("Symbolic distance effect", "present", _DISTANCE, _PRESENT),
        ("Terminal item effect", "present", _TERMINAL, _PRESENT),
        ("No induction head", "none", _INDUCTION, _at_most(0.15)),
        ("No previous-token head", "diffuse attention", _PREVIOUS, _at_most(0.5)),
        ("PC1 follows signed distance", "in order", _ORDER, _at_least(0.8)),
        ("Variance on PC1", "0.72", _PC1, _near(0.72)),
        ("Variance on PC2", "0.093", _PC2, _near(0.093)),
    ],
}


def with_interval(value: float, low: float, high: float) -> str:
    if pd.isna(value):
        return "–"
    numbers = [f"{round(number, 3) + 0:.3f}".replace("-", "−") for number in (value, low, high)]
    return numbers[0] if pd.isna(low) else "{} [{}, {}]".format(*numbers)


def judge(config: Config, numbers: pd.DataFrame) -> pd.DataFrame:
    """`numbers` has the columns of `Measures.table`. Another task than the paper's gets no rows."""
    lookup = numbers[numbers.model == "transformer"].set_index(["measure", "name"])
    claims = _CLAIMS.get(config.regime, []) if config.task == TaskSettings() else []
    rows = []
    for claim, paper, (measure, name, meaning), rule in claims:
        measured, verdict = "–", "not measured"
        if (measure, name) in lookup.index:
            row = lookup.loc[measure, name]
            measured = with_interval(row.value, row.low, row.high)
            if pd.notna(row.low) or "interval" not in rule.wording:
                verdict = "holds" if rule.passes(row) else "fails"
        rows.append((claim, paper, measured, f"{meaning}: {rule.wording}", verdict))
    return pd.DataFrame(rows, columns=["claim", "paper", "measured", "test", "verdict"])


def judge_all(runs: Mapping[str, tuple[Config, pd.DataFrame]]) -> pd.DataFrame:
    """The verdicts of several runs or cells, by name, in one table."""
    verdicts = {name: judge(*run) for name, run in runs.items()}
    if not verdicts:
        return pd.DataFrame()
    return pd.concat(verdicts, names=["run"]).reset_index(level=0).reset_index(drop=True)
