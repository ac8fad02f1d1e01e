"""The paper's claims, judged on the numbers of one run or on their means over seeds."""

from dataclasses import replace

import pandas as pd

from ticircuits.config import Config, TaskSettings
from ticircuits.config.claims import ABOVE_CHANCE, FAILS, HOLDS, UNCLEAR, Claim
from ticircuits.config.sections import SamplerSettings
from ticircuits.folder import Identity
from ticircuits.study.measures import over_seeds

COLUMNS = ["claim", "paper", "measured", "test", "verdict", "figure", "in_words"]
NOT_LEARNED, NOT_MEASURED = "did not learn", "not measured"
# A model has learned its training task once its loss is below this share of a guesser's.
LEARNED_LOSS = 0.8


def with_interval(value: float, low: float, high: float, form: str = ".3f") -> str:
    if pd.isna(value):
        return "–"
    numbers = [f"{number:z{form}}".replace("-", "−") for number in (value, low, high)]
    return numbers[0] if pd.isna(low) else "{} [{}, {}]".format(*numbers)


def _task_changes(task: TaskSettings) -> str:
    usual = vars(TaskSettings())
    return ", ".join(
        f"{key}={','.join(value) if isinstance(value, tuple) else value}"
        for key, value in vars(task).items()
        if value != usual[key]
    )


def departure(identity: Identity, edited: bool = False, hooked: bool = False) -> str | None:
    """Why a run is not the kind that the paper's claims are about. None if it is that kind.

    `edited` and `hooked` tell what was done to the model after `identity` was recorded.
    """
    config = identity.config
    changes = _task_changes(config.task)
    reasons = {
        f"trained by {identity.sampler}, a sampler that may have asked any pair": identity.sampler,
        "fine-tuned from another run": identity.start,
        "changed after its training, or taken from a checkpoint": edited or identity.edited,
        "run with hooks on it": hooked or identity.hooks,
        "trained on pairs that its context did not show, on other items": config.far_share,
        "trained on a pool of fixed hierarchies": config.stimuli.n_hierarchies,
        "trained on one pair at a time, in blocks": config.sampler.block_steps,
        "trained on noisier labels": config.sampler.y_noise > SamplerSettings().y_noise,
        f"given another task ({changes})": changes,
        "trained in a regime that the paper does not have": not config.rules.claims,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def accuracies(numbers: pd.DataFrame) -> pd.DataFrame:
    """By group, `value`, `low` and `high`. `numbers` has the columns of `Measures.table`."""
    is_wanted = (numbers.model == "transformer") & (numbers.measure == "accuracy")
    return numbers[is_wanted].set_index("name")


def inference(groups: pd.DataFrame) -> str:
    """The verdict on "it infers", from such `accuracies`."""
    if "inner" not in groups.index:
        return NOT_MEASURED
    return ABOVE_CHANCE.verdict(groups.low["inner"], groups.high["inner"])


def _verdict(claim: Claim, row: pd.Series | None) -> str:
    if claim.rule is None:
        return "no verdict"
    if row is None:
        return NOT_MEASURED
    if pd.isna(row.low):  # such as the count of one run's essential heads
        return claim.rule.verdict(row.value, row.value)
    return claim.rule.verdict(row.low, row.high)


def judge(config: Config, numbers: pd.DataFrame, learned: bool) -> pd.DataFrame:
    """For a run with no `departure`. `numbers` has the columns of `Measures.table`.

    An untrained model also lacks induction heads and inference, so it gets no verdicts.
    """
    lookup = numbers[numbers.model == "transformer"].set_index(["measure", "name"])
    rows = []
    for claim in config.rules.claims:
        number = claim.number
        key = (number.measure, number.name)
        row = lookup.loc[key] if key in lookup.index else None
        measured = in_words = "–"
        if row is not None:
            measured = with_interval(row.value, row.low, row.high)
            in_words = number.phrase.format(
                with_interval(row.value, row.low, row.high, number.form)
            )
        test = "no rule: it grows with the number of episodes averaged"
        if number.measure == "heads" and config.model.attention == "linear":
            test = "no rule: linear attention's weights are not shares of 1"
            claim = replace(claim, rule=None)
        if claim.rule:
            test = claim.rule.in_words(number.form)
        verdict = _verdict(claim, row) if learned else NOT_LEARNED
        figure = config.rules.figures[claim.figure]
        rows.append((claim.statement, claim.paper, measured, test, verdict, figure, in_words))
    return pd.DataFrame(rows, columns=COLUMNS)


def has_learned(final_loss: float) -> bool:
    """Also where the loss is unknown."""
    return not final_loss >= LEARNED_LOSS


def that_learned(by_seed: pd.DataFrame) -> pd.DataFrame:
    """Of one cell of a sweep, the rows of the seeds that learned their training task."""
    losses = by_seed[(by_seed.measure == "learning") & (by_seed.name == "final_loss")]
    failed = [row.seed for row in losses.itertuples() if not has_learned(row.value)]
    return by_seed[~by_seed.seed.isin(failed)]


def judge_seeds(config: Config, by_seed: pd.DataFrame, n_seeds: int) -> pd.DataFrame:
    """One cell of a sweep, of whose `n_seeds` only those that learned their task enter a mean."""
    learned = that_learned(by_seed)
    n_learned = learned.seed.nunique()
    table = judge(config, over_seeds(learned if n_learned else by_seed), n_learned > 0)
    if n_learned == 1:  # one seed says nothing of how seeds differ
        table["verdict"] = table.verdict.replace([HOLDS, FAILS], UNCLEAR)
    if 0 < n_learned < n_seeds:
        table["verdict"] += f" ({n_seeds - n_learned} of {n_seeds} seeds did not learn)"
    return table


def stacked(verdicts: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """The verdicts of several runs or cells, by name, in one table."""
    if not verdicts:
        return pd.DataFrame(columns=["run", *COLUMNS])
    return pd.concat(verdicts, names=["run"]).reset_index(level=0).reset_index(drop=True)
