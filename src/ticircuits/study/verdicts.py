"""The paper's claims, judged on the numbers of one run or on their means over seeds."""

import pandas as pd

from ticircuits.config import Config, TaskSettings
from ticircuits.config.claims import Claim

COLUMNS = ["claim", "paper", "measured", "test", "verdict", "figure", "in_words"]
NOT_LEARNED = "did not learn"
# A model has learned its training task once its loss is below this share of a guesser's.
LEARNED_LOSS = 0.8


def with_interval(value: float, low: float, high: float) -> str:
    if pd.isna(value):
        return "–"
    numbers = [f"{round(number, 3) + 0:.3f}".replace("-", "−") for number in (value, low, high)]
    return numbers[0] if pd.isna(low) else "{} [{}, {}]".format(*numbers)


def is_papers_task(config: Config) -> bool:
    return config.task == TaskSettings() and not (config.far_share or config.sampler.block_steps)


def _verdict(claim: Claim, row: pd.Series | None) -> str:
    if claim.rule is None:
        return "no verdict"
    if row is None or pd.isna(row[claim.rule.of]):
        return "not measured"
    return "holds" if claim.rule.passes(row[claim.rule.of]) else "fails"


def _in_words(claim: Claim, row: pd.Series) -> str:
    value, low, high = (
        f"{x:{claim.number.form}}".replace("-", "−") for x in (row.value, row.low, row.high)
    )
    return claim.number.phrase.format(value if pd.isna(row.low) else f"{value} ({low} to {high})")


def judge(config: Config, numbers: pd.DataFrame, learned: bool) -> pd.DataFrame:
    """`numbers` has the columns of `Measures.table`. Another task than the paper's gets no rows.

    An untrained model also lacks induction heads and inference, so it gets no verdicts.
    """
    lookup = numbers[numbers.model == "transformer"].set_index(["measure", "name"])
    rows = []
    for claim in config.rules.claims if is_papers_task(config) else ():
        key = (claim.number.measure, claim.number.name)
        row = lookup.loc[key] if key in lookup.index else None
        measured = "–" if row is None else with_interval(row.value, row.low, row.high)
        test = "no rule: it grows with the number of episodes averaged"
        if claim.rule:
            test = claim.rule.in_words(claim.number)
        verdict = _verdict(claim, row) if learned else NOT_LEARNED
        about = (config.rules.figures[claim.figure], "–" if row is None else _in_words(claim, row))
        rows.append((claim.statement, claim.paper, measured, test, verdict, *about))
    return pd.DataFrame(rows, columns=COLUMNS)


def stacked(verdicts: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The verdicts of several runs or cells, by name, in one table."""
    if not verdicts:
        return pd.DataFrame(columns=["run", *COLUMNS])
    return pd.concat(verdicts, names=["run"]).reset_index(level=0).reset_index(drop=True)
