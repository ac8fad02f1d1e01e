"""The report page for one run or a few."""

from collections.abc import Mapping

import pandas as pd

from ticircuits import circuits, viz
from ticircuits.config import Config, preset
from ticircuits.pages.circuit_section import circuit_figure
from ticircuits.pages.explanation import Explanation
from ticircuits.pages.parts import (
    RUN_TERMS,
    Figure,
    Section,
    as_text,
    behaviour_tables,
    report_page,
)
from ticircuits.pages.story import (
    headline,
    plain_headline,
    sentence,
    shares_right,
    training,
    what_was_tested,
)
from ticircuits.study.measures import COLUMNS, HEAD_EPISODES, Measures
from ticircuits.study.verdicts import accuracies, with_interval
from ticircuits.viz.figures import effect_panels, figure5_panels, learning_panels


def _learning_caption(measures: Measures) -> str:
    outputs, limit = measures.evaluation.outputs, measures.evaluation.limit
    caption = (
        "The margin is the output times the true sign. Pairs pool both orders, with 95% intervals "
        f"over {len(outputs):,} contexts. The curves through training rest on far fewer, so they "
        "may end a little off those values. The principal components (PCs) are the main axes of "
        "the last layer's activations, and each point is one ordered pair's mean."
    )
    if n_huge := (abs(outputs) > limit).sum():
        caption += (
            f" Huge outputs ({n_huge:,} of {outputs.size:,}) count as ±{limit:.3g}, so "
            "that they do not decide a mean."
        )
    return caption


def _copying_caption(scores: pd.DataFrame, ablated: pd.DataFrame, kept: pd.DataFrame) -> str:
    essential, beside = (
        ", ".join(str(circuits.Head(*head)) for head in heads)
        for heads in (circuits.essential_heads(ablated), scores.index.difference(kept.index))
    )
    caption = (
        "The first panel is the head with the best previous-token score. To ablate a head is to "
        "set its output to zero. A head is essential if that costs half of the model's lead over "
        f"chance. Essential here: {essential or 'none'}. The last panel ablates all heads but one"
    )
    if beside:
        caption += f", and spares what matters most in the first layer: {beside}"
    return (
        f"{caption}. Scores and accuracies are on {HEAD_EPISODES} episodes of adjacent pairs, and "
        "the scores through training on far fewer."
    )


def _paper_figures(run: Explanation) -> list[Figure]:
    measures, rules, verdicts = run.measures, run.config.rules, run.verdicts()
    pairs = measures.evaluation.by_pair(ordered=False)

    def figure(which: int, title: str, plots: dict, caption: str) -> Figure:
        number = rules.figures[which] if which < len(rules.figures) else None
        if number and run.learned and not run.departure:
            title = f"The paper's Figure {number}: {title[0].lower()}{title[1:]}"
        return Figure(title, plots, caption, verdicts[verdicts.figure == number])

    plots = learning_panels(run.history, pairs, measures.pca)
    if not (rules.trains_on or rules.copies):
        plots |= figure5_panels(pairs, run.head_history, measures.pca)
        plots["Accuracy for each pair"] = viz.pair_plot(pairs, "accuracy")
    caption = _learning_caption(measures)
    if effects := effect_panels(run.history):
        plots |= effects
        caption += (
            " Of the effects through training, memorisation is the paper's (distance 1 minus "
            "distance 2), and “above the trend” is our stricter measure."
        )
    figures = [figure(0, "What it learns", plots, caption)]
    if measures.ablations:
        plots = viz.figure4_panels(
            run.attention, run.head_history, measures.scores, *measures.ablations
        )
        caption = _copying_caption(measures.scores, *measures.ablations)
        figures.append(figure(1, "How it copies", plots, caption))
    return figures


def _mechanism(run: Explanation) -> list[Figure]:
    figures = [circuit_figure(run.circuit, run.pairs)] if run.circuit is not None else []
    plots = {
        title + ("" if table.attrs["has_gap"] else " (no gap)"): viz.plot(table)
        for title, table in run.maps.items()
    }
    caption = (
        "Each title names a change to the episode, which opens a gap in the margin. One head's "
        "activations, at the tokens of one role, are then put back as they were. A cell gives the "
        "share of the gap that this closes: blue restores the answer, and red works against it."
    )
    if not all(table.attrs["has_gap"] for table in run.maps.values()):
        caption += " Where a change opens no gap, the cells give the change in the margin instead."
    if plots:
        figures.append(Figure(f"Patching, on {run.pairs.replace('_', ' ')} pairs", plots, caption))
    return figures


def _about(run: Explanation) -> str:
    made_of = f"Items: {run.items}. Seed {run.config.seed}."
    if run.departure:
        return f"{what_was_tested(run.config, run.departure)} {made_of}"
    about = f"{training(run.config)} {made_of}"
    if not run.learned:
        return (
            f"{about} It did not learn its training task: its loss is "
            f"{run.measures.final_loss:.2f} of a guesser's. No claim is judged on it."
        )
    if run.measures.answers_once:
        about += " It ignores its context, so the intervals of its verdicts are over pairs."
    return about


def _in_words(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, tuple):
        return ", ".join(map(str, value)) or "none"
    return str(value).lower()


def _as_words(config: Config) -> dict[str, str]:
    values = {**config.flat(), "d_head": config.d_head, "queries": config.sampler.queries or "all"}
    return {
        key: _in_words(value)
        for key, value in values.items()
        if key not in ("seed", "records", "checkpoints", "ranking")
    }


def _settings(config: Config) -> pd.DataFrame:
    """Those that are not the paper's."""
    ours, paper = _as_words(config), _as_words(preset(config.rules.as_in_paper))
    keys = [key for key in ours if ours[key] != paper[key] and not config.why_unread(key)]
    return pd.DataFrame(
        [(key, ours[key], paper[key]) for key in keys], columns=["setting", "here", "paper"]
    )


_SOURCES = {
    "context": "new items",
    "weights": "trained items, after an unrelated context",
    "agree": "trained items, shown in their order",
    "conflict": "trained items, shown reversed: the context counts as right",
}


def _section(label: str, run: Explanation) -> Section:
    measures = run.measures
    groups = accuracies(measures.table())
    tables = behaviour_tables(measures.evaluation)
    judged = {name: with_interval(*row) for name, *row in groups[COLUMNS[3:]].itertuples()}
    tables[0]["accuracy"] = tables[0].group.map(judged).fillna("–")
    if measures.answers_once:
        tables[0] = tables[0].rename(columns={"accuracy": "accuracy [interval over pairs]"})
    if run.departure:
        title, words = "Not the paper's kind of run", plain_headline(groups, run.config)
        summary = f"It {words}."
        if measures.probes:
            own = measures.probes["agree"].by_group().rename(columns={"accuracy": "value"})
            summary += f" On its trained items, shown in their order, it {shares_right(own)}."
    else:
        title, words = run.config.rules.title, headline(groups, run.learned)
        is_softmax = run.config.model.attention == "softmax"
        summary = sentence(groups, measures.scores if is_softmax else None, run.learned)
    fits = measures.fits.r2.rename("fit (R²)").rename_axis("reference_model").reset_index()
    probes = [
        as_text(probe.by_group().rename_axis(_SOURCES[source]), "accuracy")
        for source, probe in measures.probes.items()
    ]
    return Section(
        name=label,
        title=title,
        headline=words,
        sentence=summary,
        about=_about(run),
        is_plain=not run.departure,
        evaluation=measures.evaluation,
        tables=[*tables, fits, *probes],
        figures=[*_paper_figures(run), *_mechanism(run)],
        explorer=run.explorer,
        switches=run.switches,
        left_out=run.left_out,
        item_names=run.item_names,
        settings=_settings(run.config),
    )


def run_page(runs: Mapping[str, Explanation], left_out: Mapping[str, str] | None = None) -> str:
    sections = [_section(label, run) for label, run in runs.items()]
    return report_page(sections, (*RUN_TERMS, "Circuit", "Patching", "Role"), left_out)
