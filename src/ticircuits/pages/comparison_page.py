"""The page of people's or animals' trials, with the learners beside them if they were compared."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
import plotly.graph_objects as go

from ticircuits import files, viz
from ticircuits.config import SHIPPED
from ticircuits.pages.parts import as_text
from ticircuits.spreadsheets import to_csv
from ticircuits.training import load
from ticircuits.trials import Comparison, Trials
from ticircuits.trials.comparison import CEILING, UPPER_CEILING, compare_all
from ticircuits.trials.entrants import DEFAULT_LEARNERS, NULLS
from ticircuits.viz.pages import render
from ticircuits.viz.subjects import curves, learner_plot

_EFFECTS = {
    "distance": "Distance effect",
    "terminal": "Terminal item effect",
    "memorisation_residual": "Memorisation residual",
}
_MARKED = {name: f"{name} (null)" for name in NULLS}
_MARKED |= {name: f"{name} (ceiling)" for name in (CEILING, UPPER_CEILING)}


def _each_subject(trials: Trials) -> pd.DataFrame:
    measures = ["accuracy", "trials", "rt"] if trials.has_rt else ["accuracy", "trials"]
    parts = {name: trials.by_subject("group", name) for name in measures}
    parts["trials"] = parts["trials"].astype("Int64").fillna(0)
    table = pd.concat(parts, axis=1)
    return table.set_axis(["_".join(map(str, name)) for name in table.columns], axis=1)


def csv_tables(source: Trials | Comparison, by: str | None = None) -> dict[str, pd.DataFrame]:
    """By the name of each one's file, without .csv."""
    trials = source if isinstance(source, Trials) else source.trials
    tables = {
        "subjects": _each_subject(trials),
        "by_group": trials.by_group(by),
        "by_distance": trials.by_distance(by=by),
        "by_pair": trials.by_pair(by=by),
        "effects": trials.effects(by),
    }
    if not trials.are_summaries:
        tables["learning_curve"] = trials.learning_curve()
    if by is not None:
        tables["contrast"] = trials.contrast(by)
    if isinstance(source, Comparison):
        tables |= {"scores": source.scores, "fits": source.by_subject}
    return tables


def _with_counts(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    shown = as_text(table, *(name for name in columns if name in table))
    counts = table.filter(["subjects", "trials", "paired"]).reset_index(drop=True)
    return shown.join(counts).rename(columns={"rt": "reaction time"})


def _subjects_plots(trials: Trials, tables: dict[str, pd.DataFrame]) -> dict[str, go.Figure]:
    plots, pairs = {}, trials.by_pair()
    if len(trials.lengths) == 1:
        plots["Accuracy by pair"] = viz.pair_plot(pairs, "accuracy")
    else:
        for n_items, part in pairs.groupby("n_items"):
            plot = viz.pair_plot(part.droplevel("n_items"), "accuracy")
            plots[f"Accuracy by pair, in lists of {n_items}"] = plot
    distances = tables["by_distance"]
    plots["Accuracy by distance"] = curves(distances, "accuracy", "distance", "Symbolic distance")
    if trials.has_rt:
        plots["Reaction time by distance"] = curves(
            distances, "rt", "distance", "Symbolic distance"
        )
    if "learning_curve" in tables:
        plots["Accuracy through a session"] = curves(
            tables["learning_curve"], "accuracy", "trial", "Trial, at the end of its block"
        )
    return plots


def _scores_table(comparison: Comparison) -> pd.DataFrame:
    """With a dash where a learner would be set against itself."""
    scores = comparison.scores
    table = as_text(scores, "log_likelihood", "vs_best", "vs_ceiling")
    table.loc[table.learner == comparison.best[0], "vs_best"] = "–"
    table.loc[table.learner == CEILING, "vs_ceiling"] = "–"
    table["BIC"] = [f"{bic:,.1f}" for bic in scores.bic]
    table.insert(1, "beats_nulls", ["yes" if beats else "no" for beats in scores.beats_nulls])
    table.loc[table.learner.isin(list(_MARKED)), "beats_nulls"] = "–"
    return table.replace({"learner": _MARKED})


def _cards(comparison: Comparison) -> dict[str, pd.DataFrame]:
    """Each subject's fits, best first, under a line on how they did."""
    scored, cards = comparison.trials.table.query("scored"), {}
    for subject, answers in scored.groupby("subject", sort=False).correct:
        fits = comparison.by_subject.xs(subject, level="subject")
        fits = fits.sort_values("log_likelihood", ascending=False)
        best = fits.index.drop([CEILING, UPPER_CEILING], errors="ignore")[0]
        line = f"{subject}: {answers.mean():.1%} right in {answers.count():,} trials"
        line += f"; of the learners, {_MARKED.get(best, best)} scores highest"
        cards[line] = fits.rename(index=_MARKED).reset_index()
    return cards


def _over_the_data(pairs: pd.DataFrame, predicted: pd.Series) -> go.Figure:
    plot = viz.pair_plot(pairs, "accuracy", {"predicted": pairs.assign(accuracy=predicted)})
    # Larger than the data's dots, which would hide a prediction that is right.
    return plot.update_traces(marker_size=10, marker_line_width=1.5, selector={"name": "predicted"})


def _learners(comparison: Comparison) -> dict[str, Any]:
    scores, effects, pairs = comparison.scores, comparison.effects, comparison.trials.by_pair()
    best = comparison.best if len(comparison.trials.subjects) > 1 else []
    marked = [_MARKED.get(name, name) for name in best]
    unit = "Difference in log-likelihood"
    plots = {
        "Against the best learner": learner_plot(scores.rename(_MARKED), "vs_best", unit, marked)
    }
    if comparison.best[0] != "distance":
        against = comparison.versus("distance").rename(_MARKED)
        plots["Against the null learner distance"] = learner_plot(
            against, "difference", unit, marked
        )
    return {
        "verdict": comparison.verdict,
        "feedback": comparison.feedback,
        "plots": plots,
        "scores": _scores_table(comparison),
        "about": {name: comparison.about[name] for name in scores.index},
        "left_out": comparison.left_out,
        "effects": {
            title: learner_plot(effects.xs(name, level="effect"), "value", "Margin", ["data"])
            for name, title in _EFFECTS.items()
            if name in effects.index.unique("effect")
        },
        "profiles": {
            name: _over_the_data(pairs, predicted)
            for name, predicted in comparison.profile.drop(columns="data").items()
        },
        "fits": _cards(comparison),
    }


def comparison_page(source: Trials | Comparison, by: str | None = None) -> str:
    trials = source if isinstance(source, Trials) else source.trials
    tables = csv_tables(source, by)
    effects = tables["effects"].rename(
        columns={"value": "margin", "low": "margin_low", "high": "margin_high"}
    )
    return render(
        "comparison.html",
        summary=trials.summary,
        ranking=dict(zip(trials.letters, trials.ranking, strict=False)),
        has_rt=trials.has_rt,
        is_linked=trials.link is not None,
        plots=_subjects_plots(trials, tables),
        groups=_with_counts(tables["by_group"], "accuracy", "rt"),
        effects=_with_counts(effects, "margin"),
        contrast=_with_counts(tables["contrast"], "accuracy", "rt") if by else None,
        subjects=tables["subjects"].reset_index(),
        files={f"{name}.csv": quote(to_csv(each.reset_index())) for name, each in tables.items()},
        learners=_learners(source) if isinstance(source, Comparison) else None,
    )


def write_comparison(
    trials: Trials, runs: Sequence[str] | None, by: str | None, out: Path
) -> Trials | Comparison:
    """Beside those runs, or if there are none the shipped models, and whichever other learners
    apply. With `runs=None` nothing is fitted."""
    names = [*csv_tables(trials, by), *(() if runs is None else ("scores", "fits"))]
    for path in (out / "report.html", *(out / f"{name}.csv" for name in names)):
        files.require_writable(path)
    result: Trials | Comparison = trials
    if runs is not None:
        usual = [name for name in DEFAULT_LEARNERS if not (runs and name in SHIPPED)]
        result = compare_all(trials, {name: load(name) for name in runs}, usual)
    for name, table in csv_tables(result, by).items():
        files.write(out / f"{name}.csv", to_csv(table.reset_index()))
    files.write(out / "report.html", comparison_page(result, by))
    return result
