"""The report page for a language model."""

import pandas as pd

from ticircuits import circuits, viz
from ticircuits.behaviour import Evaluation
from ticircuits.language import LanguageModel
from ticircuits.pages.explorer import one_context, switches
from ticircuits.pages.parts import Figure, Section, behaviour_tables, report_page
from ticircuits.pages.story import sentence
from ticircuits.tasks import Episodes

_TOP = 12


def _direct_effects(lm: LanguageModel, episodes: Episodes) -> pd.DataFrame:
    """Each pair is asked both ways, since a part's lean to one answer would swamp its effect."""
    one_way, other_way = (
        circuits.contributions(lm.model, each)
        for each in (episodes, circuits.reverse_query(episodes))
    )
    margins = (one_way - other_way).mul(episodes.answers.signs.tolist(), axis=0) / 2
    return pd.DataFrame({"margin": margins.mean(), "stderr": margins.sem()})


def language_page(lm: LanguageModel, evaluation: Evaluation) -> str:
    shown = lm.episodes(24, "adjacent")
    scores, direct = circuits.head_scores(lm.model, shown), _direct_effects(lm, shown)
    plots = {
        "Margin for each pair": viz.plot(evaluation.by_pair(ordered=False)),
        f"The {_TOP} best induction scores": viz.plot(scores.nlargest(_TOP, "induction")),
        "Largest direct effects on adjacent pairs": viz.plot(direct.nlargest(_TOP, "margin")),
    }
    cfg, every = lm.model.cfg, lm.episodes(len(lm.task.pairs))
    section = Section(
        name=lm.name,
        title="A pretrained language model",
        sentence=sentence(evaluation.by_group(), scores),
        about=f"{cfg.n_layers} layers of {cfg.n_heads} heads. {len(evaluation.outputs)} contexts.",
        evaluation=evaluation,
        tables=behaviour_tables(evaluation),
        figures=[Figure("What it answers, and which heads look up the answer", plots, "")],
        explorer=one_context(lm.model, every[0], scores),
        switches=switches(lm.model, every),
        prompt=lm.prompt(),
    )
    return report_page([section])
