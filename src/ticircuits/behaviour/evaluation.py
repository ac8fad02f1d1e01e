"""Ask a model every pair, and tabulate its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.behaviour.effects import effect_weights
from ticircuits.config import GROUPS, Pair, Task
from ticircuits.errors import InputError
from ticircuits.intervals import mean_interval, share_interval
from ticircuits.items import ItemSource
from ticircuits.model import choose_forward, fast_forward, predict
from ticircuits.run import Run
from ticircuits.runtime import generator
from ticircuits.tasks import PairBatch, correctness

Predictor = Callable[[PairBatch], Float[Tensor, "context query"]]
MAX_ANSWERS = 20_000_000
_CONTEXTS_A_DRAW, _QUERIES_A_PASS, _ROWS_A_PASS = 256, 64, 4096


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Outputs for each of `task.pairs`. Intervals are 95%, with the context as the unit."""

    task: Task
    outputs: Float[np.ndarray, "context pair"]
    answers: Float[np.ndarray, " pair"]  # 0 where the pair is undetermined
    trained: tuple[str, ...] = ()  # for each pair: "yes", "on other items" or "no"

    @property
    def margins(self) -> Float[np.ndarray, "context pair"]:
        """The output times the true sign, or NaN where there is none."""
        return self.outputs * np.where(self.answers == 0, np.nan, self.answers)

    def _groups(self) -> list[str]:
        pairs = zip(self.task.pairs, self.answers, strict=True)
        return [self.task.group(pair) if answer else "undetermined" for pair, answer in pairs]

    def _distances(self) -> list[float]:
        return [abs(self.task.signed_distance(pair)) or np.nan for pair in self.task.pairs]

    def _table(self, level: str, keys: Sequence[Any], order: Sequence[Any]) -> pd.DataFrame:
        margins, rows = self.margins, {}
        for key in order:
            if (chosen := np.array([each == key for each in keys])).any():
                correct = correctness(margins[:, chosen]).mean(axis=1)
                rows[key] = (*share_interval(correct), *mean_interval(margins[:, chosen].mean(1)))
        columns = [f"{m}{end}" for m in ("accuracy", "margin") for end in ("", "_low", "_high")]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis(level)
        if self._tests_trained_pairs():
            states = pd.Series(self.trained).groupby(pd.Series(keys), sort=False).unique()
            table["trained"] = [s[0] if len(s) == 1 else "partly" for s in states.loc[list(rows)]]
        return table

    def _tests_trained_pairs(self) -> bool:
        """Whether the groups' names would mislead: a pair is not shown, and yet it was trained."""
        pairs = zip(self.task.pairs, self.trained, strict=False)
        beyond = self.task.max_distance
        return any(s != "no" and abs(self.task.signed_distance(p)) > beyond for p, s in pairs)

    def by_group(self) -> pd.DataFrame:
        """Accuracy and margin by group. Only `inner` pairs show transitive inference."""
        return self._table("group", self._groups(), GROUPS)

    def by_distance(self, inner_only: bool = False) -> pd.DataFrame:
        """Accuracy and margin by distance, optionally without pairs that hold a terminal item."""
        keys = [
            distance * bool(answer and not (inner_only and self.task.terminal_items & set(pair)))
            for pair, distance, answer in zip(
                self.task.pairs, self._distances(), self.answers, strict=True
            )
        ]
        return self._table("distance", keys, range(1, self.task.n_items))

    def by_pair(self, ordered: bool = True) -> pd.DataFrame:
        """One row for each ordered pair, or with `ordered=False` for "AB" and "BA" together."""
        names = [self.task.name(pair if ordered else sorted(pair)) for pair in self.task.pairs]
        table = self._table("pair", names, list(dict.fromkeys(names)))
        first = [names.index(name) for name in table.index]
        table.insert(0, "group", np.array(self._groups())[first])
        table.insert(1, "distance", np.array(self._distances())[first])
        if ordered:
            outputs = [mean_interval(column) for column in self.outputs.T]
            table[["output", "output_low", "output_high"]] = outputs
        return table

    def effects(self) -> pd.DataFrame:
        """The symbolic distance, terminal item and memorisation effects, in units of margin."""
        rows = {
            name: mean_interval(self.margins[:, weights != 0] @ weights[weights != 0])
            for name, weights in effect_weights(self.task).items()
        }
        table = pd.DataFrame.from_dict(rows, orient="index", columns=["value", "low", "high"])
        return table.dropna(subset="value").rename_axis("effect")


def _trained(run: Run, task: Task, source: str) -> tuple[str, ...]:
    def state(pair: Pair) -> str:
        if pair in task.learned or pair[::-1] in task.learned:
            return "yes"
        asked = abs(task.signed_distance(pair)) in run.experience.distances
        return "on other items" if asked and source != "weights" else "no"

    return tuple(map(state, task.pairs))


def _in_pieces(predictor: Predictor, batch: PairBatch, size: int) -> Tensor:
    parts = []
    for at in range(0, len(batch), size):
        piece = batch[at : at + size]
        parts.append(torch.as_tensor(predictor(piece)).cpu())
        if parts[-1].shape != piece.targets.shape:
            raise InputError(
                "A predictor must return the shape (contexts, queries), here "
                f"{tuple(piece.targets.shape)}; got {tuple(parts[-1].shape)}."
            )
    return torch.cat(parts)


@torch.no_grad()
def evaluate(
    run: Run,
    contexts: int = 1024,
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
        run: What `train` or `load` returned.
        contexts: How many. They are the unit of the intervals.
        seed: Another seed gives other contexts.
        source: Where the answer lies, as in `Run.episodes`.
        predictor: Answers in the model's place; see `reference`. It learns from the context, so
            beside a model that learned in its weights it is shown that model's training pairs.
        items: Your own images or vectors to test on.
        extrapolate: Allow a context of a length that the model was never trained on.
        task_changes: Task settings to differ from training, such as `n_items=5`.

    Returns:
        An `Evaluation`, with the tables `by_group`, `by_pair`, `by_distance` and `effects`.

    Example:
        >>> tic.evaluate(tic.load("iwl"), 16).by_group().accuracy["adjacent"].item()
        1.0
    """
    source = source or (run.source if predictor is None else shown_source(run))
    world = run.world(source, items, extrapolate or predictor is not None, **task_changes)
    pairs = world.pair_tensor(world.task.pairs)
    if not 1 <= contexts <= MAX_ANSWERS // len(pairs):
        raise InputError(f"Ask for 1 to {MAX_ANSWERS // len(pairs):,} contexts, not {contexts:,}.")
    trained = () if predictor else _trained(run, world.task, source)
    shares_rows = True
    if predictor is None:
        sample = world.pose(pairs.expand(8, -1, -1), generator(seed, "sample"), source)
        forward = choose_forward(run.model, sample)
        predictor = partial(predict, run.model, forward=forward)
        shares_rows = forward is fast_forward
    random = generator(seed, "evaluation")
    n_tokens = world.config.layout.n_tokens(world.n_examples(source))
    columns, answers = [], []
    # A context that leaves out the queried pair can serve only that pair.
    for asked in pairs.split(1 if world.config.task.hold_out_query else _QUERIES_A_PASS):
        rows = n_tokens + len(asked) if shares_rows else n_tokens * len(asked)
        size, parts = max(1, _ROWS_A_PASS // rows), []
        for start in range(0, contexts, _CONTEXTS_A_DRAW):
            count = min(_CONTEXTS_A_DRAW, contexts - start)
            batch = world.pose(asked.expand(count, -1, -1), random, source)
            batch = replace(batch, numbers=torch.arange(start, start + count))
            parts.append(_in_pieces(predictor, batch, size))
        columns.append(torch.cat(parts))
        answers.append(batch.targets[0])
    outputs = torch.cat(columns, dim=1).double().numpy()
    if not np.isfinite(outputs).all():
        raise InputError("Some answers are NaN or infinite, so they cannot be scored.")
    return Evaluation(world.task, outputs, torch.cat(answers).numpy(), trained)


def shown_source(run: Run) -> str:
    """The source that shows, in the context, what the run's answers rest on."""
    return "agree" if run.source == "weights" else "context"
