"""Ask a model every pair, and tabulate its answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits.behaviour.effects import effect_weights
from ticircuits.behaviour.intervals import mean_interval, share_interval
from ticircuits.config import GROUPS, Task
from ticircuits.errors import InputError
from ticircuits.model import can_go_fast, predict
from ticircuits.run import Run
from ticircuits.runtime import generator
from ticircuits.tasks import PairBatch

Predictor = Callable[[PairBatch], Float[Tensor, "context query"]]
MAX_ANSWERS = 20_000_000
_CONTEXTS_A_DRAW, _QUERIES_A_PASS, _ROWS_A_PASS = 256, 64, 4096


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Outputs for each of `task.pairs`. Intervals are 95%, with the context as the unit."""

    task: Task
    outputs: Float[np.ndarray, "context pair"]
    answers: Float[np.ndarray, " pair"]  # 0 where the pair is undetermined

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
                # An output of exactly 0 is a guess, and counts as half right.
                correct = ((np.sign(margins[:, chosen]) + 1) / 2).mean(axis=1)
                rows[key] = (*share_interval(correct), *mean_interval(margins[:, chosen].mean(1)))
        columns = [f"{m}{end}" for m in ("accuracy", "margin") for end in ("", "_low", "_high")]
        table = pd.DataFrame.from_dict(rows, orient="index", columns=columns).rename_axis(level)
        table.attrs["analysis"] = f"by_{level}"
        return table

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
        table = table.dropna(subset="value").rename_axis("effect")
        table.attrs["analysis"] = "effects"
        return table


@torch.no_grad()
def evaluate(
    run: Run,
    contexts: int = 1024,
    *,
    seed: int = 0,
    source: str | None = None,
    predictor: Predictor | None = None,
    **task_changes: Any,
) -> Evaluation:
    """Ask every ordered pair after each of `contexts` held-out contexts.

    Hooks on `run.model`, such as those of `circuits.ablate`, apply. `predictor` answers in the
    model's place (see `reference`). The other arguments are those of `Run.episodes`.
    """
    world = run.world(source, **task_changes)
    pairs = world.pair_tensor(world.task.pairs)
    if not 1 <= contexts <= MAX_ANSWERS // len(pairs):
        raise InputError(f"Ask for 1 to {MAX_ANSWERS // len(pairs):,} contexts, not {contexts:,}.")
    shares_rows = predictor is not None or can_go_fast(run.model)
    predictor = predictor or partial(predict, run.model)
    random, n_tokens = generator(seed, "evaluation"), world.config.n_tokens
    outputs, answers = [], []
    # A context that leaves out the queried pair can serve only that pair.
    for asked in pairs.split(1 if world.config.task.hold_out_query else _QUERIES_A_PASS):
        rows = n_tokens + len(asked) if shares_rows else n_tokens * len(asked)
        size, parts = max(1, _ROWS_A_PASS // rows), []
        for start in range(0, contexts, _CONTEXTS_A_DRAW):
            count = min(_CONTEXTS_A_DRAW, contexts - start)
            batch = world.pose(asked.expand(count, -1, -1), random, source or run.source)
            parts += [predictor(batch[at : at + size]).cpu() for at in range(0, count, size)]
        outputs.append(torch.cat(parts))
        answers.append(batch.targets[0])
    return Evaluation(
        world.task, torch.cat(outputs, 1).double().numpy(), torch.cat(answers).numpy()
    )
