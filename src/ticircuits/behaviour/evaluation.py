"""Ask a model every pair, and tabulate its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.behaviour.effects import effect_weights
from ticircuits.boundary import checked
from ticircuits.config import GROUPS, Task
from ticircuits.errors import InputError, NotFiniteError
from ticircuits.intervals import mean_interval, share_interval
from ticircuits.items import ItemSource
from ticircuits.runtime import counting, generator, reuse_freed_memory
from ticircuits.tasks import PairBatch, World, correctness

Predictor = Callable[[PairBatch], Float[Tensor, "context query"]]
MAX_ANSWERS = 20_000_000
_CONTEXTS_A_DRAW, _QUERIES_A_PASS, _CONTEXTS_FOR_A_PREDICTOR = 256, 64, 128


@runtime_checkable
class AnyLearner(Protocol):
    """What can be evaluated: a `Run`, or a `Learner` such as a language model."""

    @property
    def source(self) -> str: ...

    @property
    def usual_contexts(self) -> int: ...

    def world(self, source: str | None, items: Any, extrapolate: bool, **changes: Any) -> World: ...

    def trained(self, task: Task, source: str) -> tuple[str, ...]: ...

    def answerer(self, sample: PairBatch) -> tuple[Predictor, int]:
        """For batches like the sample, and how many contexts to give it at a time."""


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `evaluate` returns: an output for each context and each of `task.pairs`.

    Its tables have `accuracy` and `margin`, each with a 95% interval whose unit is the context.
    A column `trained` appears if training asked pairs that the task does not show.
    """

    task: Task
    outputs: Float[np.ndarray, "context pair"]
    answers: Float[np.ndarray, " pair"]  # 0 where the pair is undetermined
    trained: tuple[str, ...] = ()  # for each pair: "yes", "on other items", "no" or "unknown"

    @property
    def limit(self) -> float:
        """The most that one output counts for in a mean: 5 times a typical context's largest."""
        return 5 * float(np.median(np.abs(self.outputs).max(axis=1))) or np.inf

    @property
    def limited_outputs(self) -> Float[np.ndarray, "context pair"]:
        """Linear attention has rare huge outputs, and one must not decide a mean."""
        return self.outputs.clip(-self.limit, self.limit)

    @cached_property
    def margins(self) -> Float[np.ndarray, "context pair"]:
        """The output times the true sign, or NaN where there is none."""
        return self.limited_outputs * np.where(self.answers == 0, np.nan, self.answers)

    @property
    def groups(self) -> list[str]:
        """Of each pair."""
        pairs = zip(self.task.pairs, self.answers, strict=True)
        return [self.task.group(pair) if answer else "undetermined" for pair, answer in pairs]

    def _distances(self) -> list[float]:
        return [abs(self.task.signed_distance(pair)) or np.nan for pair in self.task.pairs]

    def _table(self, level: str, keys: Sequence[Any], order: Sequence[Any]) -> pd.DataFrame:
        rows, of_pairs = {}, np.array(keys)
        for key in order:
            if (chosen := of_pairs == key).any():
                margins = self.margins[:, chosen]
                accuracy = share_interval(correctness(margins).mean(axis=1), chosen.sum())
                rows[key] = (*accuracy, *mean_interval(margins.mean(axis=1)))
        columns = [f"{m}{end}" for m in ("accuracy", "margin") for end in ("", "_low", "_high")]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis(level)
        if self._tests_trained_pairs():
            states = pd.Series(self.trained).groupby(pd.Series(keys), sort=False).unique()
            table["trained"] = [s[0] if len(s) == 1 else "partly" for s in states.loc[list(rows)]]
        return table

    def _tests_trained_pairs(self) -> bool:
        """Whether the groups' names would mislead: training asked other pairs than those shown."""
        shown, unshown = set[str](), set[str]()
        for pair, state in zip(self.task.pairs, self.trained, strict=False):
            if distance := abs(self.task.signed_distance(pair)):
                (unshown if distance > self.task.max_distance else shown).add(state)
        return len(shown) > 1 or bool(unshown - {"no"})

    def by_group(self) -> pd.DataFrame:
        """Accuracy and margin by group. Only `inner` pairs show transitive inference."""
        return self._table("group", self.groups, GROUPS)

    @checked
    def by_distance(self, inner_only: bool = False) -> pd.DataFrame:
        """Accuracy and margin by distance.

        Args:
            inner_only: Leave out the pairs that hold a terminal item.
        """
        keys = [
            distance * bool(answer and not (inner_only and self.task.terminal_items & set(pair)))
            for pair, distance, answer in zip(
                self.task.pairs, self._distances(), self.answers, strict=True
            )
        ]
        return self._table("distance", keys, range(1, self.task.n_items))

    @checked
    def by_pair(self, ordered: bool = True) -> pd.DataFrame:
        """Accuracy and margin for each pair, with its group and distance.

        Args:
            ordered: With False, "AB" and "BA" share a row.
        """
        names = [self.task.name(pair if ordered else sorted(pair)) for pair in self.task.pairs]
        table = self._table("pair", names, list(dict.fromkeys(names)))
        first = [names.index(name) for name in table.index]
        table.insert(0, "group", np.array(self.groups)[first])
        table.insert(1, "distance", np.array(self._distances())[first])
        if ordered:
            outputs = [mean_interval(column) for column in self.limited_outputs.T[first]]
            table[["output", "output_low", "output_high"]] = outputs
        return table

    def effects(self) -> pd.DataFrame:
        """The symbolic distance, terminal item and memorisation effects, in units of margin."""
        rows = {}
        for name, weights in effect_weights(self.task).items():
            values = self.margins[:, weights != 0] @ weights[weights != 0]
            if not np.isnan(values).any():
                rows[name] = mean_interval(values)
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high"])
        return table.rename_axis("effect")


def _answered(predictor: Predictor, batch: PairBatch) -> Float[Tensor, "context query"]:
    outputs = torch.as_tensor(predictor(batch)).cpu()
    if outputs.shape != batch.targets.shape:
        raise InputError(
            "A predictor must return the shape (contexts, queries), here "
            f"{tuple(batch.targets.shape)}; got {tuple(outputs.shape)}."
        )
    if not outputs.isfinite().all():
        raise NotFiniteError("Some answers are NaN or infinite, so they cannot be scored.")
    return outputs


@checked
@torch.no_grad()
def evaluate(
    run: AnyLearner,
    contexts: int | None = None,
    *,
    seed: int = 0,
    source: str | None = None,
    predictor: Predictor | None = None,
    items: ItemSource = None,
    extrapolate: bool = False,
    **task_changes: Any,
) -> Evaluation:
    """Ask every ordered pair after each of many held-out contexts.

    Hooks on `run.model`, such as those of `circuits.ablate`, apply.

    Args:
        run: What `train`, `load`, `learner` or `language_model` returned.
        contexts: The unit of the intervals. By default 1,024 for a run, 256 for a model of
            your own, and 24 for a language model.
        seed: Another seed gives other contexts.
        source: Where the answer lies, as in `Run.episodes`.
        predictor: Answers in the model's place; see `reference`. It learns from the context, so
            beside a model that learned in its weights it is shown that model's training pairs.
        items: Your own images or vectors to test on.
        extrapolate: Allow a context of a length that the model was never trained on.
        task_changes: Task settings to differ from training, such as `n_items=5`.

    Returns:
        An `Evaluation`, with the tables `by_group`, `by_pair`, `by_distance` and `effects`.

    Examples:
        >>> tic.evaluate(tic.load("iwl"), 16).by_group().accuracy["adjacent"].item()
        1.0
    """
    source = source or (run.source if predictor is None else shown_source(run))
    world = run.world(source, items, extrapolate or predictor is not None, **task_changes)
    pairs = world.pair_tensor(world.task.pairs)
    contexts = run.usual_contexts if contexts is None else contexts
    if not 1 <= contexts <= MAX_ANSWERS // len(pairs):
        raise InputError(f"Ask for 1 to {MAX_ANSWERS // len(pairs):,} contexts, not {contexts:,}.")
    trained = () if predictor else run.trained(world.task, source)
    # A context that leaves out the queried pair can serve only that pair.
    groups = pairs.split(1 if world.settings.hold_out_query else _QUERIES_A_PASS)
    size = _CONTEXTS_FOR_A_PREDICTOR
    if predictor is None:
        sample = world.pose(groups[0].expand(4, -1, -1), generator(seed, "sample"), source)
        predictor, size = run.answerer(sample)
    reuse_freed_memory()
    random, columns, answers = generator(seed, "evaluation"), [], []
    with counting("Evaluating", contexts * len(groups)) as advance:
        for asked in groups:
            parts = []
            for numbers in torch.arange(contexts).split(_CONTEXTS_A_DRAW):
                batch = world.pose(asked.expand(len(numbers), -1, -1), random, source)
                batch = replace(batch, numbers=numbers)
                for at in range(0, len(batch), size):
                    parts.append(_answered(predictor, batch[at : at + size]))
                    advance(len(parts[-1]))
            columns.append(torch.cat(parts))
            answers.append(batch.targets[0])
    outputs = torch.cat(columns, dim=1).double().numpy()
    return Evaluation(world.task, outputs, torch.cat(answers).numpy(), trained)


def shown_source(run: AnyLearner) -> str:
    """The source that shows, in the context, what the run's answers rest on."""
    return "agree" if run.source == "weights" else "context"
