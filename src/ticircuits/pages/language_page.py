"""The report page for a language model."""

import pandas as pd

from ticircuits import circuits, viz
from ticircuits.behaviour import Evaluation
from ticircuits.config import TaskSettings
from ticircuits.language import LanguageModel
from ticircuits.pages.explorer import one_context, switches
from ticircuits.pages.parts import Figure, Section, behaviour_tables, optional, report_page
from ticircuits.pages.story import sentence
from ticircuits.pages.task_box import task_box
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
    shown, every = lm.episodes(24, "adjacent"), lm.episodes(len(lm.task.pairs))
    scores = circuits.head_scores(lm.model, shown)
    plots = {
        "Margin for each pair": viz.plot(evaluation.by_pair(ordered=False)),
        f"The {_TOP} best induction scores": viz.plot(scores.nlargest(_TOP, "induction")),
    }
    explorer = switched = None
    left_out: dict[str, str] = {}
    with optional("The plot of direct effects", left_out):
        direct = _direct_effects(lm, shown).nlargest(_TOP, "margin")
        plots["Largest direct effects on adjacent pairs"] = viz.plot(direct)
    with optional("The explorer", left_out):
        explorer = one_context(lm.model, every[0], scores)
    with optional("Switching heads off", left_out):
        switched = switches(lm.model, every)
    cfg = lm.model.cfg
    section = Section(
        name=lm.name,
        title="A pretrained language model",
        sentence=sentence(evaluation.by_group(), scores),
        about=f"{cfg.n_layers} layers of {cfg.n_heads} heads. {len(evaluation.outputs)} contexts.",
        task=task_box(evaluation.task, TaskSettings()),
        evaluation=evaluation,
        tables=behaviour_tables(evaluation),
        figures=[Figure("What it answers, and which heads look up the answer", plots, "")],
        explorer=explorer,
        switches=switched,
        left_out=left_out,
        prompt=lm.prompt(),
    )
    return report_page([section])
