"""The standard measurements of a run, as tables and as one flat list of numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ticircuits import circuits
from ticircuits.behaviour import reference
from ticircuits.behaviour.effects import effect_weights
from ticircuits.behaviour.evaluation import AnyLearner, Evaluation, evaluate
from ticircuits.circuits.representations.geometry import correlation
from ticircuits.config.claims import ROLE_SCORE
from ticircuits.intervals import Interval, mean_interval, share_interval
from ticircuits.run import Run
from ticircuits.tasks import SAMPLERS, SOURCES, TaskEpisodes
from ticircuits.training.recording import score_episodes
from ticircuits.training.step import typical_loss

COLUMNS = ["model", "measure", "name", "value", "low", "high"]
HEAD_EPISODES, _PCA_EPISODES_A_PAIR, _MOST_PCA_EPISODES = 240, 64, 6000
_CONTEXTS, _MOST_ANSWERS = 1024, 250_000  # which leaves fewer contexts above 16 items

Row = tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Measures:
    evaluations: dict[str, Evaluation]  # "transformer", then the reference models
    fits: pd.DataFrame
    scores: pd.DataFrame
    pca: pd.DataFrame
    ablations: tuple[pd.DataFrame, pd.DataFrame] | None  # each head removed, and each kept
    probes: dict[str, Evaluation]  # of a mixture or a pool, by where the answer lies
    losses: pd.Series  # through training, as shares of a guesser's loss
    final_loss: float  # in the same unit, or NaN after a sampler of the user's
    answers_once: bool  # for each pair, since its items and its answer are always the same

    @property
    def evaluation(self) -> Evaluation:
        return self.evaluations["transformer"]

    def table(self) -> pd.DataFrame:
        """One row for each number, with the interval that a verdict on it uses, if it has one."""
        return self._table.copy()

    @cached_property
    def _table(self) -> pd.DataFrame:
        rows = [(model, *row) for model, e in self.evaluations.items() for row in _behaviour(e)]
        for source, evaluation in self.probes.items():
            rows += [("transformer", *r) for r in _rows(evaluation.by_group(), "accuracy", source)]
        for (model, name), value in self.fits.stack().items():
            rows.append((model, "fit", name, value, np.nan, np.nan))
        plain = {
            "heads": _head_numbers(self.scores),
            "pca": _pca_numbers(self.pca),
            "learning": {**loss_drop(self.losses), "final_loss": self.final_loss},
            "ablation": _ablation_numbers(*self.ablations, self.scores) if self.ablations else {},
        }
        for measure, numbers in plain.items():
            rows += [("transformer", measure, *item, np.nan, np.nan) for item in numbers.items()]
        keyed = {row[:3]: row for row in rows}
        for key, interval in (over_pairs(self.evaluation) if self.answers_once else {}).items():
            keyed["transformer", *key] = ("transformer", *key, *interval)
        table = pd.DataFrame(keyed.values(), columns=COLUMNS)
        return table.dropna(subset="value").reset_index(drop=True)


def _rows(table: pd.DataFrame, column: str, prefix: str = "") -> list[Row]:
    measure = f"{prefix}_{column}" if prefix else column
    numbers = table[[column, f"{column}_low", f"{column}_high"]]
    return [(measure, str(name), *values) for name, *values in numbers.itertuples()]


def _behaviour(evaluation: Evaluation) -> list[Row]:
    tables = {
        "": evaluation.by_group(),
        "pair": evaluation.by_pair(ordered=False),
        "distance": evaluation.by_distance(),
    }
    rows = [r for p, t in tables.items() for c in ("accuracy", "margin") for r in _rows(t, c, p)]
    if "trained" in tables[""] and "unknown" not in evaluation.trained:
        shares = pd.Series(evaluation.trained).ne("no").groupby(pd.Series(evaluation.groups)).mean()
        rows += [("trained", group, share, np.nan, np.nan) for group, share in shares.items()]
    return rows + [("effect", *row) for row in evaluation.effects().itertuples()]


def over_pairs(evaluation: Evaluation) -> dict[tuple[str, str], Interval]:
    """A model that ignores its context gives one answer for each pair, however often it is asked.

    An effect's interval comes from how the margins of like pairs scatter.
    """
    task, pairs = evaluation.task, evaluation.by_pair(ordered=False).dropna(subset="accuracy")
    groups = pairs.groupby("group", sort=False).accuracy
    intervals = {("accuracy", str(g)): share_interval(each.to_numpy()) for g, each in groups}
    alike = pairs.groupby([pairs.distance, pairs.group.str.contains("terminal")]).margin
    freedom = len(pairs) - alike.ngroups
    scatter = ((pairs.margin - alike.transform("mean")) ** 2).sum() / (freedom or np.nan)
    values = evaluation.effects().value
    for name, weights in effect_weights(task).items():
        half = stdtrit(freedom, 0.975) * (2 * scatter * weights @ weights) ** 0.5  # both orders
        if name in values:
            intervals["effect", name] = values[name], values[name] - half, values[name] + half
    return intervals


def _head_numbers(scores: pd.DataFrame) -> dict[str, float]:
    last = scores.loc[scores.index[-1][0]]
    numbers = {f"max_{name}": scores[name].max() for name in scores}
    return numbers | {"weakest_last_induction": last.induction.min()}


def _pca_numbers(pca: pd.DataFrame) -> dict[str, float]:
    first = pca.iloc[0]
    shares = {"pc1_variance": first.PC1_explained, "pc2_variance": first.PC2_explained}
    # The answer's sign alone gives `r_inner` 0.96.
    inner = pca.loc[pca.group == "inner", ["PC1", "signed_distance"]]
    within = inner - inner.groupby(np.sign(inner.signed_distance)).transform("mean")
    r_within_sign = correlation(within.PC1, within.signed_distance)
    return shares | {"r": first.r, "r_inner": first.r_inner, "r_within_sign": r_within_sign}


def loss_drop(losses: pd.Series) -> dict[str, float]:
    """How long the loss stayed above 0.9 (guessing gives 1), and then took to fall below 0.5.

    `plateau_fall` leaves out the first steps, which fix the outputs' scale, and the drop's onset.
    """
    fallen = losses.index[losses < 0.5]
    if fallen.empty:
        return {}
    level = losses.index[(losses > 0.9) & (losses.index < fallen[0])]
    plateau = level[-1] if len(level) else 0
    early, late = np.interp([plateau / 4, 3 * plateau / 4], losses.index, losses)
    return {
        "plateau_steps": plateau,
        "plateau_over_drop": plateau / (fallen[0] - plateau),
        "plateau_fall": abs(early - late) if plateau else np.nan,
    }


def _ablation_numbers(
    ablated: pd.DataFrame, kept: pd.DataFrame, scores: pd.DataFrame
) -> dict[str, float]:
    last = scores.index[-1][0]
    heads = circuits.essential_heads(ablated)
    essential = [layer for layer, _ in heads]
    without_head = ablated.accuracy.reindex(scores.index)  # `ablated` has the MLPs too
    both = kept.join(scores).query(f"layer == {last}")
    with np.errstate(invalid="ignore"):  # equal accuracies have no correlation
        return {
            "essential_heads": len(essential),
            "essential_previous_token": (scores.previous_token[heads] >= ROLE_SCORE).sum(),
            "essential_in_first_layer": essential.count(0),
            "essential_in_last_layer": essential.count(last),
            "essential_set_size": len(scores) - len(kept),
            "worst_first_layer": without_head[0].min(),
            "worst_last_layer": without_head[last].min(),
            "r_induction": both.accuracy.corr(both.induction),
            "r_induction_or_mirror": both.accuracy.corr(both[["induction", "mirror"]].max(axis=1)),
        }


def without_huge(run: Run, episodes: TaskEpisodes, limit: float) -> TaskEpisodes:
    """Linear attention is a polynomial of high degree, which a rare context blows up."""
    if run.config.model.attention != "linear":
        return episodes
    return episodes[circuits.per_episode(run.model, episodes, circuits.output).abs() <= limit]


def measure_run(run: Run, watched: AnyLearner | None = None) -> Measures:
    """`watched` answers in the run's place, for a caller who needs more of the same passes."""
    episodes, ablations = score_episodes(run, HEAD_EPISODES), None
    if run.config.rules.copies and run.model.cfg.n_layers > 1:
        ablated = circuits.ablate_each(run.model, episodes)
        beside = circuits.essential_set(run.model, episodes)
        ablations = ablated, circuits.keep_each(run.model, episodes, beside)
    n_pairs, fits = len(run.task.pairs), reference.fit(run)
    n_episodes = n_pairs * min(_PCA_EPISODES_A_PAIR, _MOST_PCA_EPISODES // n_pairs)
    sources = SOURCES if len(run.config.trains_on) > 1 and run.experience.in_weights else ()
    final_loss = np.nan if run.sampler_name else typical_loss(run, SAMPLERS[run.config.regime])
    contexts = min(_CONTEXTS, _MOST_ANSWERS // n_pairs)
    own = evaluate(watched or run, contexts)
    return Measures(
        evaluations={"transformer": own, **reference.evaluate_fitted(run, fits, contexts)},
        fits=fits,
        scores=circuits.head_scores(run.model, episodes),
        pca=circuits.pca(run.model, without_huge(run, run.episodes(n_episodes), own.limit)),
        ablations=ablations,
        probes={source: evaluate(run, source=source) for source in sources},
        losses=run.history.get("loss", pd.Series()).dropna() / run.config.guessing_loss,
        final_loss=final_loss / run.config.guessing_loss,
        answers_once=run.source == "weights" and run.config.layout.n_hierarchies == 1,
    )


def _range(measure: str, name: str) -> tuple[float, float]:
    """The values that one of our numbers can take."""
    is_share = name.endswith("_variance") or name.startswith("worst_")
    if measure.endswith("accuracy") or measure == "trained" or name == "conjunctivity" or is_share:
        return 0, 1
    if measure in ("pca", "heads") or name.startswith("r_"):
        return -1, 1
    if (measure, name) == ("fit", "r2"):
        return -np.inf, 1
    return 0 if measure in ("learning", "ablation", "fit") else -np.inf, np.inf


def seed_interval(values: np.ndarray, measure: str, name: str) -> Interval:
    """Of the mean over seeds, inside its range."""
    is_yes_or_no = measure in ("own", "trained") or name.startswith("essential_")
    if is_yes_or_no and len(values) > 1 and np.isin(values, (0, 1)).all():
        return share_interval(values)
    mean, low, high = mean_interval(values)
    least, most = _range(measure, name)
    # Users' numbers have no known range, and linear attention's scores can pass 1.
    if measure != "own" and least <= values.min() and values.max() <= most:
        low, high = np.clip([low, high], least, most)
    return mean, low, high


def over_seeds(by_seed: pd.DataFrame, keys: Sequence[str] = ()) -> pd.DataFrame:
    """The mean of each number, for each value of `keys`."""
    by = [*keys, *COLUMNS[:3]]
    rows = [
        (*key, *seed_interval(values.to_numpy(float), *map(str, key[-2:])), len(values))
        for key, values in by_seed.groupby(by, sort=False).value
    ]
    return pd.DataFrame(rows, columns=[*by, *COLUMNS[3:], "seeds"])
