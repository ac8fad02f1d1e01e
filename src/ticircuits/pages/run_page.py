"""The report page for one run or a few."""

from collections.abc import Mapping

import pandas as pd

from ticircuits import circuits, viz
from ticircuits.config import REGIMES, Config, preset
from ticircuits.pages.circuit_section import circuit_figure
from ticircuits.pages.explanation import Explanation
from ticircuits.pages.parts import Figure, Section, as_text, behaviour_tables, report_page
from ticircuits.pages.story import sentence
from ticircuits.pages.task_box import task_box
from ticircuits.viz.figures import figure5_panels, learning_panels
from ticircuits.viz.style import head_name

_PAIR_NOTE = (
    "The margin is the output times the true sign; pairs pool both orders, with 95% intervals. "
    "The principal components (PCs) are the main axes of the last layer's activations, and each "
    "point is one ordered pair's mean."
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
    figures = [figure(0, "What it learns", plots, _PAIR_NOTE)]
    if measures.ablations:
        plots = viz.figure4_panels(
            run.attention, run.head_history, measures.scores, *measures.ablations
        )
        essential = ", ".join(map(head_name, circuits.essential_heads(measures.ablations[0])))
        caption = (
            "The first panel is the best previous-token head. To ablate a head is to set its "
            "output to zero; accuracy is on adjacent pairs. A head is essential if that costs half "
            f"of the lead over chance. Essential here: {essential or 'none'}. The last panel also "
            "keeps the first-layer heads that cost that much together."
        )
        figures.append(figure(1, "How it copies", plots, caption))
    return figures


def _mechanism(run: Explanation) -> list[Figure]:
    figures = [circuit_figure(run.circuit, run.pairs)] if run.circuit else []
    plots = {
        title + ("" if table.attrs["has_gap"] else " (no gap)"): viz.plot(table)
        for title, table in run.maps.items()
    }
    caption = (
        "One head's activations, at one kind of token, go from an ordinary episode into a changed "
        "one. Blue is the share of the margin that comes back."
    )
    if plots:
        figures.append(Figure(f"Patching, on {run.pairs.replace('_', ' ')} pairs", plots, caption))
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


def _in_words(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return "none" if value == () else str(value).lower()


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


def _section(label: str, run: Explanation) -> Section:
    measures = run.measures
    fits = measures.fits.r2.rename("fit (R²)").rename_axis("reference_model").reset_index()
    probes = [
        as_text(probe.by_group().rename_axis(f"source: {source}"), "accuracy")
        for source, probe in measures.probes.items()
    ]
    return Section(
        name=label,
        title=run.config.rules.title if run.name in REGIMES else f"Trained by {run.name}",
        sentence=sentence(measures.evaluation.by_group(), measures.scores, run.learned),
        about=_about(run),
        task=task_box(measures.evaluation.task, run.config.task),
        evaluation=measures.evaluation,
        tables=[*behaviour_tables(measures.evaluation), fits, *probes],
        figures=[*_paper_figures(run), *_mechanism(run)],
        explorer=run.explorer,
        switches=run.switches,
        left_out=run.left_out,
        item_names=run.item_names,
        settings=_settings(run.config),
    )


def run_page(runs: Mapping[str, Explanation], left_out: Mapping[str, str] | None = None) -> str:
    return report_page([_section(label, run) for label, run in runs.items()], left_out)
