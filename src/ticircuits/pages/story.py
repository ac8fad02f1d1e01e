"""What a model does, in sentences that are written from its verdicts."""

import pandas as pd

from ticircuits.config.claims import FAILS, HOLDS, ROLE_SCORE, UNCLEAR
from ticircuits.study.verdicts import NOT_MEASURED, inference

_OPENINGS = {
    HOLDS: "It infers",
    FAILS: "It does not infer",
    UNCLEAR: "Whether it infers is unclear",
}


def _inference(groups: pd.DataFrame, learned: bool) -> str:
    verdict = inference(groups)
    if not learned:
        return "It did not learn its training task."
    if verdict == NOT_MEASURED:
        return "Its task has no inner pairs."
    inner = groups.loc["inner"]
    if verdict == HOLDS and inner.get("trained", "no") != "no":
        return f"It gets {inner.accuracy:.1%} of inner pairs, a skill that it was trained in."
    return f"{_OPENINGS[verdict]}: {inner.accuracy:.1%} of inner pairs right."


def _induction(scores: pd.Series) -> str:
    """It speaks of this task alone: a language model may have induction heads for other text."""
    count = (scores >= ROLE_SCORE).sum()
    if count:
        verb = "acts as an induction head" if count == 1 else "act as induction heads"
        return f"On this task {count} of its {len(scores)} heads {verb}."
    return f"On this task no head acts as an induction head: the best score is {scores.max():z.2f}."


def sentence(groups: pd.DataFrame, scores: pd.DataFrame, learned: bool = True) -> str:
    """From `by_group` and `head_scores`."""
    parts = [_inference(groups, learned)]
    if "adjacent" in groups.index:
        parts.append(f"It gets {groups.accuracy['adjacent']:.1%} of adjacent pairs.")
    if scores.induction.notna().any():
        parts.append(_induction(scores.induction))
    return " ".join(parts)
