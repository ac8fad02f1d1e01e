"""`compare`: which learner's answers are most like the subjects'?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from ticircuits.behaviour import Evaluation, evaluate, learners
from ticircuits.behaviour.evaluation import Learner
from ticircuits.config import SHIPPED, preset
from ticircuits.errors import InputError, require_choice
from ticircuits.intervals import mean_interval
from ticircuits.items import prepare_items
from ticircuits.model import Transformer
from ticircuits.run import Run
from ticircuits.training import load, train
from ticircuits.trials.fitting import Choices, Fit, fit_margins, fit_trial_model
from ticircuits.trials.models import MODELS
from ticircuits.trials.table import Trials

CEILING, UPPER_CEILING = "other subjects", "all subjects"
REFERENCES = {
    "gd_2": learners.gradient_descent(2),
    "ridge": learners.ridge(),
    "kernel": learners.kernel_model(),
}
DEFAULT_LEARNERS = (*SHIPPED, *REFERENCES, *MODELS)
_EFFECTS = ("distance", "terminal", "memorisation_residual")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """What `compare` returns. Intervals are 95%, over subjects.

    Attributes:
        scores: By learner, best first: the cross-validated `log_likelihood` of one choice (guessing
            gives -0.693), that minus the ceiling's as `vs_ceiling`, and the mean `bic`. The noise
            ceiling is the row "other subjects", whose mean profile goes through the same choice
            rule. "all subjects" includes the subject, and so flatters it.
        by_subject: By (learner, subject): the log-likelihood, and the fitted parameters.
        effects: By (learner, effect), with "data" first: the distance, terminal and memorisation
            effects in the choices that each learner predicts.
        profile: By pair, the accuracy of the "data" and that which each learner predicts.
        left_out: Default learners that do not apply to these trials, and why.
    """

    trials: Trials
    scores: pd.DataFrame
    by_subject: pd.DataFrame
    effects: pd.DataFrame
    profile: pd.DataFrame
    left_out: dict[str, str]

    def __repr__(self) -> str:
        return self.scores.round(3).to_string()


def _holds_another_size(learner: Any, n_items: int) -> bool:
    """Asked about fewer items than it learned, it would not take the last of them for an end."""
    in_weights = isinstance(learner, Run) and learner.source == "weights"
    return in_weights and learner.task.n_items != n_items


def _evaluation(learner: Any, trials: Trials) -> Evaluation:
    n_items = trials.task.n_items
    if isinstance(learner, str):
        require_choice("learner", learner, DEFAULT_LEARNERS)
        learner = REFERENCES.get(learner) or load(f"shipped:{learner}")
        if _holds_another_size(learner, n_items):
            learner = train(learner.config, n_items=n_items, records=1, progress=False)
    if _holds_another_size(learner, n_items):
        raise InputError(
            f"It holds {learner.task.n_items} items in its weights. Train one with "
            f"n_items={n_items}."
        )
    if isinstance(learner, Learner):
        return evaluate(learner, min(256, learner.usual_contexts), n_items=n_items)
    if callable(learner):  # a predictor, which needs only items to be asked about
        config = preset("icl", n_items=n_items, n_positions=4 * n_items, n_layers=1)
        host = Run(config, Transformer(config), prepare_items(None, config))
        return evaluate(host, 256, predictor=learner)
    if not isinstance(learner, Evaluation):
        raise InputError(
            f"A learner is a run, a predictor or a name, not {type(learner).__name__}."
        )
    return learner


def _fit(learner: Any, choices: Choices, seed: int) -> Fit:
    if isinstance(learner, str) and learner in MODELS:
        return fit_trial_model(choices, MODELS[learner], learner, seed)
    evaluation, task = _evaluation(learner, choices.trials), choices.trials.task
    if (evaluation.task.n_items, evaluation.task.links) != (task.n_items, task.links):
        raise InputError(f"It was not asked about a line of {task.n_items} items.")
    margins = evaluation.by_pair(ordered=False).margin.reindex(
        [task.name(sorted(p)) for p in task.pairs]
    )
    if margins.iloc[np.unique(choices.pair)].isna().any():
        raise InputError("It has no answer for some of the pairs in these trials.")
    return fit_margins(choices, margins.fillna(0).to_numpy()[None])


def _ceilings(choices: Choices) -> dict[str, Fit]:
    """Group profiles as learners. Half a trial is added each way, so that none is certain."""
    margins, count = choices.trials.pooled()
    right = (margins + count) / 2
    profiles = {UPPER_CEILING: (right.sum(axis=0)[None], count.sum(axis=0)[None])}
    if choices.n_subjects > 1:
        profiles[CEILING] = (right.sum(axis=0) - right, count.sum(axis=0) - count)
    return {k: fit_margins(choices, logit((r + 0.5) / (n + 1))) for k, (r, n) in profiles.items()}


def _named(given: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        named = dict(given)
    else:
        listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
        named = {getattr(each, "name", each): each for each in listed}
        if len(named) < len(listed) or not all(isinstance(name, str) for name in named):
            raise InputError("These learners need names of their own: pass a dictionary.")
    if not named or named.keys() & {"data", CEILING, UPPER_CEILING}:
        raise InputError(
            f"Give at least one learner, and call none 'data', '{CEILING}' or '{UPPER_CEILING}'."
        )
    return named


def compare(
    trials: Trials, learners: Sequence[Any] | Mapping[str, Any] | None = None, seed: int = 0
) -> Comparison:
    """Fit each learner to each subject, and score it on choices that the fit did not see.

    A learner's margin on a pair becomes a choice by a logistic function with a temperature, and
    on a share `lapse` of trials it guesses. Each subject's trials are dealt into five folds.

    Args:
        trials: From `read_trials`.
        learners: A list, or a dictionary by name, of runs, language models, predictors,
            `Evaluation`s, and names. The names are those of the shipped models; "gd_2", "ridge" and
            "kernel"; and the trial-by-trial models "rl_elo", "value_transfer", "asymmetric_q" and
            "bradley_terry". By default, all the names that apply to these trials.
        seed: Deals the folds, and starts the fits.

    Returns:
        A `Comparison`, with `scores`, `effects` and `profile`. `report` writes its page.

    Examples:
        >>> tic.compare(trials, ["ridge", "rl_elo"]).scores.shape
        (4, 7)
    """
    if not isinstance(trials, Trials):
        raise InputError("compare needs Trials. Read your table with read_trials first.")
    if learners is None:
        return compare_all(trials, {}, DEFAULT_LEARNERS, seed)
    return compare_all(trials, _named(learners), (), seed)


def compare_all(
    trials: Trials, required: Mapping[str, Any], optional: Sequence[str], seed: int = 0
) -> Comparison:
    """An optional learner that does not apply to these trials is left out, with the reason."""
    choices, fits, left_out = Choices(trials, seed), {}, {}
    for name, learner in {**{name: name for name in optional}, **required}.items():
        try:
            fits[name] = _fit(learner, choices, seed)
        except InputError as error:
            if name in required:
                raise InputError(f"Cannot compare {name}. {error}") from None
            left_out[name] = str(error)
    fits |= _ceilings(choices)

    n_trials, subjects = choices.n_trials, pd.Index(trials.subjects, name="subject")
    per_choice = {
        name: choices.log_likelihood(fit.held_out) / n_trials for name, fit in fits.items()
    }
    ceiling = per_choice.get(CEILING, per_choice[UPPER_CEILING])
    scores, by_subject, predicted = {}, {}, {"data": trials}
    for name, fit in fits.items():
        bic = fit.parameters.shape[1] * np.log(n_trials) - 2 * choices.log_likelihood(fit.fitted)
        scores[name] = (
            *mean_interval(per_choice[name]),
            *mean_interval(per_choice[name] - ceiling),
            bic.mean(),
        )
        own = pd.DataFrame({"log_likelihood": per_choice[name], "bic": bic})
        by_subject[name] = own.join(fit.parameters).set_axis(subjects)
        if name not in (CEILING, UPPER_CEILING):
            predicted[name] = Trials.from_table(
                choices.rows.assign(correct=fit.fitted), trials.ranking, {}
            )
    columns = [
        f"{m}{end}" for m in ("log_likelihood", "vs_ceiling") for end in ("", "_low", "_high")
    ]
    table = pd.DataFrame.from_dict(scores, orient="index", columns=[*columns, "bic"])
    effects = {name: each.effects().filter(_EFFECTS, axis=0) for name, each in predicted.items()}
    return Comparison(
        trials,
        table.sort_values("log_likelihood", ascending=False).rename_axis("learner"),
        pd.concat(by_subject, names=["learner", "subject"]),
        pd.concat(effects, names=["learner", "effect"]),
        pd.DataFrame({name: each.by_pair().accuracy for name, each in predicted.items()}),
        left_out,
    )
