"""The report page for one run or a few."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from ticircuits import circuits, viz
from ticircuits.config import GROUPS, PRESETS, Config, preset
from ticircuits.study.claims import judge_all, with_interval
from ticircuits.study.explanation import Explanation
from ticircuits.viz.pages import render
from ticircuits.viz.style import head_name

_TITLES = {
    "iwl": "Learning in weights",
    "icl": "Learning in context",
    "mixture": "Learning in weights and in context",
    "regression": "After in-context linear regression",
    "nonlinear": "After in-context non-linear regression",
}
_PAIR_NOTE = (
    "Pairs pool both orders, with 95% intervals. In the PCA each point is one ordered pair's "
    "mean, and diamonds are inner pairs."
)
Captioned = tuple[go.Figure, str]


def _intervals(table: pd.DataFrame, *columns: str) -> pd.DataFrame:
    """Each column with its interval, as text, and the index as the first column."""
    merged = {
        column: [
            with_interval(*row)
            for row in table[[column, f"{column}_low", f"{column}_high"]].to_numpy()
        ]
        for column in columns
    }
    return pd.DataFrame(merged, table.index).reset_index()


def _paper_figures(run: Explanation) -> list[Captioned]:
    measures, regime = run.measures, run.config.regime
    pairs = measures.evaluation.by_pair(ordered=False)

    def numbered(for_regime: dict[str, int]) -> str:
        return f"Figure {for_regime[regime]}. " if run.is_standard and regime in for_regime else ""

    if regime in ("regression", "nonlinear"):
        curves = {"Training loss": "loss", "Accuracy through training": "train_accuracy"}
        training = viz.panels({k: viz.plot(run.history, v) for k, v in curves.items()}, letters="")
        figure = viz.figure5(pairs, run.head_history, measures.pca)
        return [
            (figure, numbered({"regression": 5}) + _PAIR_NOTE),
            (training, "Accuracy by group is on hierarchies, which are only ever a test here."),
        ]
    figure = viz.learning_figure(run.history, pairs, measures.pca)
    figures = [(figure, numbered({"iwl": 2, "icl": 3}) + _PAIR_NOTE)]
    if measures.ablations:
        attention = run.attention.xs(measures.scores.previous_token.idxmax(), drop_level=False)
        figure = viz.figure4(attention, run.head_history, measures.scores, *measures.ablations)
        essential = ", ".join(map(head_name, circuits.essential_heads(measures.ablations[0])))
        caption = (
            "A is the best previous-token head. C and D zero head outputs, on adjacent pairs. "
            f"Heads whose loss alone costs half the lead over chance: {essential or 'none'}. "
            "D also keeps the first-layer heads that cost that much when ablated together. "
            "A mirror head reads the label of the reversed pair, which the induction score misses."
        )
        figures.append((figure, numbered({"icl": 4}) + caption))
    return figures


def _circuit_figures(run: Explanation) -> list[Captioned]:
    plots = {
        title + ("" if table.attrs["has_gap"] else " (no gap)"): viz.plot(table)
        for title, table in run.maps.items()
    }
    height = max(260, 17 * len(run.measures.scores))
    caption = (
        f"Activation patching on {run.pairs} pairs: how much of the clean margin returns when one "
        "head's clean activations, at the tokens of one role, go into the corrupt run."
    )
    figures = [(viz.panels(plots, height=height, letters=""), caption)]
    if isinstance(run.circuit, circuits.Circuit):
        performance = run.circuit.performance
        size = (
            "the smallest set"
            if run.circuit.proven_smallest
            else "the smallest set that the search found"
        )
        caption = (
            "The circuit for {pairs} pairs: {size}. It keeps 95% of what the heads add when "
            "the others are mean-ablated. Mean {metric} on fresh episodes: {intact:.3f} intact, "
            "{circuit:.3f} with the circuit alone, {without:.3f} without it. Arrows are paths "
            "that carry a tenth of the margin or more."
        ).format(pairs=run.pairs, size=size, metric=performance.name, **performance)
        figures.append((viz.plot(run.circuit), caption))
    return figures


def _section(label: str, run: Explanation) -> dict[str, Any]:
    measures, evaluation = run.measures, run.measures.evaluation
    effects = evaluation.effects().set_axis(["margin", "margin_low", "margin_high"], axis=1)
    fits = measures.fits.r2.rename("R² of fit").rename_axis("reference_model").reset_index()
    tables = [
        _intervals(evaluation.by_group(), "accuracy", "margin"),
        _intervals(effects, "margin"),
        fits,
    ]
    for source, probe in measures.probes.items():
        tables.append(_intervals(probe.by_group().rename_axis(f"source: {source}"), "accuracy"))
    return {
        "name": label,
        "title": f"{label}: {_TITLES[run.config.regime] if run.is_standard else run.name}",
        "about": f"Seed {run.config.seed}. {run.items}.",
        "item_names": run.item_names,
        "tables": [table for table in tables if len(table)],
        "figures": _paper_figures(run) + _circuit_figures(run),
        "notes": [f"No circuit is shown. {run.circuit}"] if isinstance(run.circuit, str) else [],
        "pairs": _intervals(evaluation.by_pair(), "accuracy", "margin", "output"),
        "view": viz.attention_view(run.attention),
    }


def _as_text(config: Config) -> dict[str, str]:
    values = {**config.flat(), "d_head": config.d_head, "queries": config.sampler.queries or "all"}
    return {
        key: f"{value:.3g}" if isinstance(value, float) else str(value).lower()
        for key, value in values.items()
        if key not in ("seed", "records", "checkpoints", "ranking")
    }


def _setup(runs: Mapping[str, Explanation]) -> pd.DataFrame:
    """Each setting that is not the paper's, as "ours (the paper's)"."""
    columns = {}
    for label, run in runs.items():
        name = f"{run.config.regime}-paper"
        ours, paper = (
            _as_text(run.config),
            _as_text(preset(name if name in PRESETS else "icl-paper")),
        )
        differing = {key: f"{ours[key]} ({paper[key]})" for key in ours if ours[key] != paper[key]}
        columns[f"Our {label} (the paper's)"] = differing
    return pd.DataFrame(columns).fillna("as in the paper").rename_axis("setting").reset_index()


def run_page(runs: Mapping[str, Explanation]) -> str:
    accuracy = {
        label: _intervals(run.measures.evaluation.by_group(), "accuracy")
        .set_index("group")
        .accuracy
        for label, run in runs.items()
    }
    overview = pd.DataFrame(accuracy).T
    overview = overview[[group for group in GROUPS[:-1] if group in overview]].fillna("–")
    claims = judge_all(
        {k: (r.config, r.measures.table()) for k, r in runs.items() if r.is_standard}
    )
    depths = [r.config.model.n_layers for r in runs.values() if r.config.regime == "regression"]
    return render(
        "report.html",
        overview=overview.rename_axis("run").reset_index(),
        claims=claims,
        setup=_setup(runs),
        shares_contexts=any(run.config.sampler.queries != 1 for run in runs.values()),
        deep_regression=next(({3: "three"}.get(n, n) for n in depths if n > 2), None),
        runs=[_section(label, run) for label, run in runs.items()],
    )
