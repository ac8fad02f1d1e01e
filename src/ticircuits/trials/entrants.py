"""The learners that can enter a comparison, and how each gets its margins."""

from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ticircuits.behaviour import learners
from ticircuits.behaviour.evaluation import AnyLearner, Evaluation, Predictor, evaluate
from ticircuits.config import SHIPPED, Config, Task, TaskSettings, preset
from ticircuits.errors import InputError, require_choice
from ticircuits.items import prepare_items
from ticircuits.run import Run
from ticircuits.tasks import PairBatch, World
from ticircuits.training import load, train
from ticircuits.trials import fitting
from ticircuits.trials.fitting import Candidate, Choices
from ticircuits.trials.models import MODELS
from ticircuits.trials.table import Trials

# All that is kept of a learner: its margins on the task's pairs, or the name of a rule.
Entrant: TypeAlias = np.ndarray | str

NULLS = ("chance", "constant", "distance")
REFERENCES = {
    "gd_2": learners.gradient_descent(2),
    "ridge": learners.ridge(),
    "kernel": learners.kernel_model(),
}
DEFAULT_LEARNERS = (*SHIPPED, *REFERENCES, *MODELS)
_CONTEXTS = 256
_ABOUT = {
    "chance": "A null: it guesses.",
    "constant": "A null: it is equally accurate on every pair.",
    "distance": "A null: its margin is the number of steps between the two items.",
    "iwl": "A transformer that learned one hierarchy in its weights, from adjacent pairs.",
    "icl": "A transformer trained to answer adjacent pairs from examples in its context.",
    "icl-far": "A transformer trained to answer every pair from adjacent ones in its context.",
    "classification": "A transformer trained to copy an item's label from its context.",
    "regression": "A transformer trained on linear regression in context, and on no hierarchy.",
    "regression-linear": "A transformer with linear attention, trained on regression in context.",
    "gd_2": "Two steps of gradient descent on a linear map of the adjacent pairs.",
    "ridge": "Ridge regression on the adjacent pairs.",
    "kernel": "A kernel model in which pairs are alike if they share an item (Lippl et al., 2024).",
    "rl_elo": "Each trial's winner and loser move apart by the surprise (Kumaran et al., 2016).",
    "value_transfer": "Rescorla-Wagner learning, where the loser gains some of the winner's value.",
    "asymmetric_q": "Q-learning with rates for winners and for losers (Ciranka et al., 2022).",
    "bradley_terry": "The most probable values given the trials so far, under a Gaussian prior.",
}


def _size(config: Config) -> str:
    return (
        f"It has {config.model.n_layers} layers, and trained for {config.training.steps:,} steps."
    )


def about(learner: Any) -> str:
    """A line on what it is."""
    if isinstance(learner, str):
        return (
            f"{_ABOUT[learner]} {_size(preset(learner))}" if learner in SHIPPED else _ABOUT[learner]
        )
    if isinstance(learner, Run):
        return f"A transformer trained on {learner.name}. {_size(learner.config)}"
    if isinstance(learner, AnyLearner):
        return "A model that is shown the adjacent pairs in its context."
    return "A predictor of your own." if callable(learner) else "Margins that you supplied."


@dataclass(frozen=True)
class _WithoutModel:
    """A predictor as a learner. It needs items to be asked about, and no model."""

    predictor: Predictor
    source: str = "context"
    usual_contexts: int = _CONTEXTS

    def world(self, source: str | None, items: Any, extrapolate: bool, **changes: Any) -> World:
        return World(TaskSettings(**changes), prepare_items(None, Config()))

    def trained(self, task: Task, source: str) -> tuple[str, ...]:
        return ()

    def answerer(self, sample: PairBatch) -> tuple[Predictor, int]:
        return self.predictor, _CONTEXTS // 2


def _holds_another_size(learner: Any, n_items: int) -> bool:
    """Asked about fewer items than it learned, it would not take the last of them for an end."""
    in_weights = isinstance(learner, Run) and learner.source == "weights"
    return in_weights and learner.task.n_items != n_items


def _task_changes(learner: AnyLearner, n_items: int) -> dict[str, Any]:
    """A model that knows only longer contexts has the rest filled by a list of unrelated items."""
    if not isinstance(learner, Run) or learner.source == "weights":
        return {"n_items": n_items}
    own = learner.task
    needed = learner.config.asking({"n_items": n_items}).n_examples
    is_plain_line = own.is_line and own.max_distance == 1
    if needed in learner.experience.lengths or own.n_items < n_items or not is_plain_line:
        return {"n_items": n_items}
    links = [ascii_uppercase[at : at + 2] for at in range(own.n_items) if at != n_items - 1]
    return {"n_items": own.n_items + 1, "relations": links, "paradigm": "line"}


def _evaluation(learner: Any, n_items: int) -> Evaluation | Trials:
    if isinstance(learner, str):
        require_choice("learner", learner, (*NULLS, *DEFAULT_LEARNERS))
        learner = REFERENCES.get(learner) or load(f"shipped:{learner}")
        if _holds_another_size(learner, n_items):
            learner = train(learner.config, n_items=n_items, records=1, progress=False)
    if _holds_another_size(learner, n_items):
        raise InputError(
            f"It holds {learner.task.n_items} items in its weights. Train one with "
            f"n_items={n_items}."
        )
    if isinstance(learner, AnyLearner):
        contexts = min(_CONTEXTS, learner.usual_contexts)
        return evaluate(learner, contexts, **_task_changes(learner, n_items))
    if callable(learner):
        return evaluate(_WithoutModel(learner), n_items=n_items)
    if not isinstance(learner, Evaluation | Trials):
        raise InputError(
            f"A learner is a run, a predictor or a name, not {type(learner).__name__}."
        )
    return learner


def _starts_with(asked: Task, task: Task) -> bool:
    """Whether its first items are that line, with no link to any other item."""
    return tuple(link for link in asked.links if min(link) < task.n_items) == task.links


def enter(learner: Any, choices: Choices) -> Entrant:
    task = choices.trials.task
    if isinstance(learner, str) and learner == "distance":
        return np.abs([task.signed_distance(pair) for pair in task.pairs]).astype(float)
    if isinstance(learner, str) and learner in (*NULLS, *MODELS):
        return learner
    evaluation = _evaluation(learner, task.n_items)
    if not _starts_with(evaluation.task, task):
        raise InputError(f"It was not asked about a line of {task.n_items} items.")
    letters = evaluation.letters if isinstance(evaluation, Trials) else ascii_uppercase
    names = [letters[min(pair)] + letters[max(pair)] for pair in task.pairs]
    margins: pd.Series = evaluation.by_pair(ordered=False).margin.reindex(names)
    if margins.iloc[np.unique(choices.pair)].isna().any():
        raise InputError("It has no answer for some of the pairs in these trials.")
    return margins.fillna(0).to_numpy()


def candidate(entrant: Entrant, choices: Choices) -> Candidate:
    if not isinstance(entrant, str):
        return fitting.fixed_margins(choices, entrant[None])
    if entrant in MODELS:
        return fitting.trial_by_trial(choices, MODELS[entrant])
    return fitting.guessing(choices) if entrant == "chance" else fitting.one_accuracy(choices)
