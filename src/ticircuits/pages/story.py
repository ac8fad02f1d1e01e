"""What a model does, in sentences that are written from its verdicts and settings."""

import pandas as pd

from ticircuits.config import Config
from ticircuits.config.claims import ABOVE_CHANCE, FAILS, HOLDS, ROLE_SCORE, UNCLEAR
from ticircuits.study.verdicts import NOT_MEASURED, inference

_HEADLINES = {
    HOLDS: "infers",
    FAILS: "does not infer",
    UNCLEAR: "may or may not infer",
    NOT_MEASURED: "has no inner pairs to infer",
}


def headline(groups: pd.DataFrame, learned: bool = True) -> str:
    """The words that follow a model's name. `groups` is as from `by_group`."""
    if not learned:
        return "did not learn its training task"
    verdict = inference(groups)
    if verdict == HOLDS and groups.loc["inner"].get("trained", "no") != "no":
        return "answers inner pairs, as it was trained to"
    return _HEADLINES[verdict]


def _induction(scores: pd.Series) -> str:
    """It speaks of this task alone: a language model may have induction heads for other text."""
    count = (scores >= ROLE_SCORE).sum()
    if count:
        verb = "acts as an induction head" if count == 1 else "act as induction heads"
        return f"On this task {count} of its {len(scores)} heads {verb}."
    return f"On this task no head acts as an induction head: the best score is {scores.max():z.2f}."


def sentence(groups: pd.DataFrame, scores: pd.DataFrame, learned: bool = True) -> str:
    """From `by_group` and `head_scores`."""
    parts = [f"It {headline(groups, learned)}."]
    shares = groups.accuracy.filter(["inner", "adjacent"]).dropna()
    if right := " and ".join(f"{share:.1%} of {group} pairs" for group, share in shares.items()):
        parts.append(f"It gets {right} right.")
    if learned and inference(groups) == UNCLEAR:
        low, high = groups.loc["inner", ["accuracy_low", "accuracy_high"]]
        parts.append(
            f"The interval for inner pairs, {low:.1%} to {high:.1%}, spans the "
            f"{ABOVE_CHANCE.at_least:.0%} that counts as inference."
        )
    if scores.induction.notna().any():
        parts.append(_induction(scores.induction))
    return " ".join(parts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' if number != 1 else ''}"


def training(config: Config, sampler: str | None = None) -> str:
    """The model, and how it was trained."""
    model = config.model
    kind = "transformer with MLPs" if model.mlp else "attention-only transformer"
    heads = _count(model.n_heads, "linear head" if model.attention == "linear" else "head")
    task = "on a task of the user's" if sampler else config.rules.training
    return (
        f"This {kind} has {_count(model.n_layers, 'layer')} of {heads}. It was trained for "
        f"{_count(config.training.steps, 'step')} {task}."
    )
