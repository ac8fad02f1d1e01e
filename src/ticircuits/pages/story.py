"""What a model does, in sentences that are computed from its numbers."""

import pandas as pd

from ticircuits.config.claims import ROLE_SCORE

_CLEARLY = 0.05  # above chance, so that a negligible lead is not called inference


def _inference(groups: pd.DataFrame) -> str:
    if "inner" not in groups.index:
        return "Its task has no inner pairs."
    inner = groups.loc["inner"]
    if inner.accuracy_low > 0.5 + _CLEARLY:
        if inner.get("trained", "no") != "no":
            return f"It gets {inner.accuracy:.0%} of inner pairs, a skill that it was trained in."
        return f"It infers: {inner.accuracy:.0%} of inner pairs."
    if inner.accuracy_high > 0.5 + 2 * _CLEARLY:
        return f"Whether it infers is unclear: {inner.accuracy:.0%} of inner pairs."
    return f"It does not infer: {inner.accuracy:.0%} of inner pairs."


def sentence(groups: pd.DataFrame, scores: pd.DataFrame) -> str:
    """From `by_group` and `head_scores`."""
    parts = [_inference(groups)]
    if "adjacent" in groups.index:
        parts.append(f"It gets {groups.accuracy['adjacent']:.0%} of adjacent pairs.")
    copying = int((scores.induction >= ROLE_SCORE).sum())
    if copying:
        heads = "is an induction head" if copying == 1 else "are induction heads"
        parts.append(f"{copying} of its {len(scores)} heads {heads}.")
    else:
        parts.append("It has no induction head.")
    return " ".join(parts)
