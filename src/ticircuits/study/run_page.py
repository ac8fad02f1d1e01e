"""The report page for one run or a few."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from ticircuits import circuits, viz
from ticircuits.config import GROUPS, REGIMES, Config, preset
from ticircuits.study.explanation import Explanation
from ticircuits.study.verdicts import stacked, with_interval
from ticircuits.viz.pages import render
from ticircuits.viz.style import head_name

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
    return pd.DataFrame(merged, table.index).join(table.filter(["trained"])).reset_index()


def _paper_figures(run: Explanation) -> list[Captioned]:
    measures, rules = run.measures, run.config.rules
    pairs = measures.evaluation.by_pair(ordered=False)

    def numbered(which: int) -> str:
        is_papers = run.learned and not run.departure and which < len(rules.figures)
        return f"Figure {rules.figures[which]}. " if is_papers else ""

    if not (rules.trains_on or rules.copies):
        curves = {"Training loss": "loss", "Accuracy through training": "train_accuracy"}
        training = viz.panels({k: viz.plot(run.history, v) for k, v in curves.items()}, letters="")
        figure = viz.figure5(pairs, run.head_history, measures.pca)
        return [
            (figure, numbered(0) + _PAIR_NOTE),
            (training, "Accuracy by group is on hierarchies, which are only ever a test here."),
        ]
    figures = [(viz.learning_figure(run.history, pairs, measures.pca), numbered(0) + _PAIR_NOTE)]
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
        figures.append((figure, numbered(1) + caption))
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
        caption = (
            "The circuit for {pairs} pairs: edges that keep 95% of what the model gains over one "
            "whose edges all carry their mean. Mean {metric} on fresh episodes: {intact:.3f} "
            "intact, {circuit:.3f} with the circuit alone, {without:.3f} without it."
        ).format(pairs=run.pairs, metric=performance.name, **performance)
        figures.append((viz.plot(run.circuit), caption))
    return figures


def _about(run: Explanation) -> str:
    model = run.config.model
    about = (
        f"{model.n_layers} layers of {model.n_heads} heads. Seed {run.config.seed}. {run.items}."
    )
    if run.departure:
        return f"{about} It was {run.departure}, so the paper's claims are not about it."
    if not run.learned:
        return (
            f"{about} It did not learn its training task: its loss is "
            f"{run.measures.final_loss:.2f} of a guesser's. No claim is judged on it."
        )
    return about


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
        "title": f"{label}: {run.config.rules.title if run.name in REGIMES else run.name}",
        "about": _about(run),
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
        ours, paper = _as_text(run.config), _as_text(preset(run.config.rules.as_in_paper))
        keys = (key for key in ours if ours[key] != paper[key] and not run.config.why_unread(key))
        differing = {key: f"{ours[key]} ({paper[key]})" for key in keys}
        columns[f"Our {label} (the paper's)"] = differing
    return pd.DataFrame(columns).fillna("as in the paper").rename_axis("setting").reset_index()


def run_page(runs: Mapping[str, Explanation], left_out: Mapping[str, str] | None = None) -> str:
    accuracy = {
        label: _intervals(run.measures.evaluation.by_group(), "accuracy")
        .set_index("group")
        .accuracy
        for label, run in runs.items()
    }
    overview = pd.DataFrame(accuracy).T
    overview = overview[[group for group in GROUPS[:-1] if group in overview]].fillna("–")
    trained = [k for k, run in runs.items() if "trained" in run.measures.evaluation.by_group()]
    return render(
        "report.html",
        overview=overview.rename_axis("run").reset_index(),
        trained_on_far_pairs=trained,
        left_out=left_out or {},
        claims=stacked({label: run.verdicts() for label, run in runs.items()}),
        setup=_setup(runs),
        shares_contexts=any(run.config.sampler.queries != 1 for run in runs.values()),
        runs=[_section(label, run) for label, run in runs.items()],
    )
