"""How well a circuit agrees with its model, in numbers and in words."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from ticircuits.boundary import checked
from ticircuits.circuits.edges.bench import null_errors
from ticircuits.circuits.metrics import Metric, PerEpisode, margin, metric_name
from ticircuits.circuits.nodes import Graph, Head
from ticircuits.errors import InputError
from ticircuits.intervals import Interval, share_interval, with_ends
from ticircuits.tasks import correctness

_RESAMPLES = 500
_UNKNOWN = np.nan, np.nan, np.nan


def by_episode(
    model: PerEpisode, circuit: PerEpisode, empty: PerEpisode, metric: Metric
) -> pd.DataFrame:
    table = pd.DataFrame({"model": model, "circuit": circuit, "empty": empty})
    table = table.rename_axis("episode")
    return table if metric is margin else table.assign(metric=metric_name(metric))


def _ratio(above: np.ndarray, below: np.ndarray) -> Interval:
    """Of two means over the episodes, with a bootstrap interval."""
    random = np.random.default_rng(0)
    draws = (random.integers(len(above), size=len(above)) for _ in range(_RESAMPLES))
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = [above[rows].sum() / below[rows].sum() for rows in draws]
        value = above.sum() / below.sum()
    low, high = np.nanquantile(ratios, [0.025, 0.975], method="nearest")
    return value, min(low, value), max(high, value)


@checked
def circuit_agreement(table: pd.DataFrame) -> pd.Series:
    """How closely a circuit follows its model, episode by episode.

    R² is 1 minus the circuit's squared error from the model, as a share of that of the circuit with
    no edges. For a margin or an output, a prediction of zero takes its place if it is better. A
    circuit can keep the mean and still have a low R².

    Args:
        table: From `run_circuit`.

    Returns:
        `r2`; the circuit's `accuracy` and the `model_accuracy`, which are the shares of positive
        margins; and `faithfulness`, the mean kept. Each has a 95% interval, as `_low` and `_high`.
        Accuracy is NaN under another metric, the mean kept where the model's mean is not clear of
        the empty circuit's, and R² where cutting every edge changes nothing.

    Examples:
        >>> table = circuits.run_circuit(model, episodes, [("embed", "output", "readout")])
        >>> circuits.circuit_agreement(table).r2.item() < 0.1
        True
    """
    if not {"model", "circuit", "empty"} <= set(table):
        raise InputError("circuit_agreement needs a table from run_circuit.")
    model, circuit, empty = (table[name].to_numpy(float) for name in ("model", "circuit", "empty"))
    metric = table["metric"].iloc[0] if "metric" in table else "margin"
    blind = null_errors(torch.tensor(model), torch.tensor(empty), metric).numpy()
    gaps, are_margins = model - empty, metric == "margin"
    has_gap = blind.any() and abs(gaps.mean()) > 2 * gaps.std() / len(gaps) ** 0.5
    rows = {
        "r2": _ratio(blind - (circuit - model) ** 2, blind) if blind.any() else _UNKNOWN,
        "accuracy": share_interval(correctness(circuit)) if are_margins else _UNKNOWN,
        "model_accuracy": share_interval(correctness(model)) if are_margins else _UNKNOWN,
        "faithfulness": _ratio(circuit - empty, gaps) if has_gap else _UNKNOWN,
    }
    numbers = (with_ends(name, interval) for name, interval in rows.items())
    return pd.Series({key: x for each in numbers for key, x in each.items()}, name="value")


def _with_interval(row: pd.Series, name: str) -> str:
    return f"{row[name]:z.2f} [{row[name + '_low']:z.2f}, {row[name + '_high']:z.2f}]"


@dataclass(frozen=True)
class Evidence:
    """The tables are those that `Circuit` documents. The lists have an entry for each edge."""

    keep: float
    performance: pd.Series
    baselines: pd.DataFrame
    curve: pd.DataFrame
    lost: list[float]
    estimates: list[float]
    stand_ins: dict[Head, list[Head]]
    irreducible: bool

    def in_words(self, size: int) -> str:
        own = self.baselines.iloc[0]
        parts = [f"R² {_with_interval(own, 'r2')}"]
        if pd.notna(own.accuracy):
            circuit, model = (_with_interval(own, name) for name in ("accuracy", "model_accuracy"))
            parts.append(f"accuracy {circuit} beside the model's {model}")
        if pd.notna(own.faithfulness):
            parts.append(f"mean kept {_with_interval(own, 'faithfulness')}")
        sentences = [f"On fresh episodes, with the baseline '{own.name}': {'; '.join(parts)}."]
        if not own.r2 >= self.keep - 1e-9:
            sentences.append(f"That misses keep={self.keep:g}.")
        passing = self.curve.index[(self.curve.r2 >= self.keep) & (self.curve.index < size)]
        if len(passing):
            sentences.append(
                f"Its best {passing.min():,} edges also reach keep={self.keep:g} here."
            )
        return " ".join(sentences)

    def as_json(self) -> dict[str, Any]:
        def plain(table: pd.DataFrame | pd.Series) -> Any:
            return json.loads(table.to_json(orient="split", double_precision=15))

        return {
            "keep": self.keep,
            "irreducible": self.irreducible,
            "stand_ins": {
                str(head): [*map(str, others)] for head, others in self.stand_ins.items()
            },
            "by_edge": plain(pd.DataFrame({"lost": self.lost, "estimates": self.estimates})),
            **{name: plain(getattr(self, name)) for name in ("performance", "baselines", "curve")},
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], graph: Graph) -> "Evidence":
        by_edge = pd.DataFrame(**stored["by_edge"], dtype=float)
        return cls(
            keep=stored["keep"],
            performance=pd.Series(**stored["performance"], dtype=float),
            baselines=pd.DataFrame(**stored["baselines"], dtype=float).rename_axis("baseline"),
            curve=pd.DataFrame(**stored["curve"], dtype=float).rename_axis("n_edges"),
            lost=by_edge.lost.tolist(),
            estimates=by_edge.estimates.tolist(),
            stand_ins={
                graph.check_heads([head])[0]: graph.check_heads(others)
                for head, others in stored["stand_ins"].items()
            },
            irreducible=stored["irreducible"],
        )
