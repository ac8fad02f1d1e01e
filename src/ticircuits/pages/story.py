"""What a model does, in sentences. Only the paper's kind of run gets a verdict in words."""

import pandas as pd

from ticircuits.config import Config
from ticircuits.config.claims import ABOVE_CHANCE, FAILS, HOLDS, ROLE_SCORE, UNCLEAR
from ticircuits.errors import counted
from ticircuits.study.verdicts import inference

_HEADLINES = {
    HOLDS: "infers",
    FAILS: "does not infer",
    UNCLEAR: "may or may not infer",
}
_TESTED_ON = {"context": "new items", "weights": "the run's fixed items"}
_CONTEXTS = {
    "context": "whose relations each context shows",
    "weights": "after contexts that show other items",
}


def headline(groups: pd.DataFrame, learned: bool = True) -> str:
    """The words that follow a model's name. `groups` are its `accuracies`."""
    return _HEADLINES[inference(groups)] if learned else "did not learn its training task"


def shares_right(groups: pd.DataFrame) -> str:
    """As `headline`, with no verdict."""
    named = groups.value.filter(["inner", "adjacent"])
    shares = (named if len(named) else groups.value).items()
    parts = [f"{share:.1%} of {group} pairs".replace("_", " ") for group, share in shares]
    return f"gets {' and '.join(parts) or 'no pairs'} right"


def plain_headline(groups: pd.DataFrame, config: Config) -> str:
    return f"{shares_right(groups)}, on {_TESTED_ON[config.rules.source]}"


def what_was_tested(config: Config, departure: str) -> str:
    source = config.rules.source
    return (
        f"It was {departure}, so the paper's claims are not about it. It was tested on "
        f"{_TESTED_ON[source]}, {_CONTEXTS[source]}. If a table has a column “trained”, that says "
        "whether training asked those pairs."
    )


def _induction(scores: pd.Series) -> str:
    """It speaks of this task alone: a language model may have induction heads for other text."""
    count = (scores >= ROLE_SCORE).sum()
    if count:
        verb = "acts as an induction head" if count == 1 else "act as induction heads"
        return f"On this task {count} of its {len(scores)} heads {verb}."
    return f"On this task no head acts as an induction head: the best score is {scores.max():z.2f}."


def sentence(groups: pd.DataFrame, scores: pd.DataFrame | None, learned: bool = True) -> str:
    """From `accuracies` and any `head_scores` that are on softmax's scale."""
    parts = [f"It {headline(groups, learned)}. It {shares_right(groups)}."]
    if learned and inference(groups) == UNCLEAR:
        low, high = groups.loc["inner", ["low", "high"]]
        parts.append(
            f"The interval for inner pairs, {low:.1%} to {high:.1%}, spans the "
            f"{ABOVE_CHANCE.at_least:.0%} that counts as inference."
        )
    return " ".join(parts if scores is None else [*parts, _induction(scores.induction)])


def training(config: Config) -> str:
    """The model, and how it was trained."""
    model = config.model
    kind = "transformer with MLPs" if model.mlp else "attention-only transformer"
    heads = counted(model.n_heads, "linear head" if model.attention == "linear" else "head")
    return (
        f"This {kind} has {counted(model.n_layers, 'layer')} of {heads}. It was trained for "
        f"{counted(config.training.steps, 'step')} {config.rules.training}."
    )
