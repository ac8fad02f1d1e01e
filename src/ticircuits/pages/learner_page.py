"""The report page for a model that we did not train: a language model, or the user's own."""

from ticircuits import circuits, viz
from ticircuits.behaviour.evaluation import Evaluation, evaluate
from ticircuits.behaviour.own_model import Learner
from ticircuits.language import LanguageModel
from ticircuits.pages.explorer import explorer
from ticircuits.pages.parts import TERMS, Figure, Section, behaviour_tables, optional, report_page
from ticircuits.pages.story import headline, sentence, shares_right

_TOP = 12
_CAPTION = (
    "Margins pool both orders of a pair. The heads are measured on adjacent pairs, which the "
    "context shows. A score says where a head looks, and a direct effect says what it writes."
)


def _about(lm: Learner, evaluation: Evaluation) -> str:
    about = (
        f"It has {lm.model.cfg.n_layers} layers of {lm.model.cfg.n_heads} heads, and was given no "
        f"training here. It read {len(evaluation.outputs)} contexts"
    )
    if not isinstance(lm, LanguageModel):
        return f"{about}, in its own tokens. What its training asked is not known."
    wins, loses = lm.layout.answers
    about += (
        f" as text, with words for items, “{wins}” for +1 and “{loses}” for −1. Its output is the "
        "logit of the one minus that of the other."
    )
    if not lm.removes_bias:
        return about
    return (
        f"{about} Its bias towards one answer is removed: each pair is asked in both orders, and "
        "the mean of the two outputs is taken from each."
    )


def learner_page(lm: Learner, contexts: int | None = None) -> tuple[str, Evaluation]:
    """The page, and the evaluation that it shows."""
    evaluation = evaluate(lm, contexts)
    shown = lm.episodes(lm.usual_contexts, "adjacent")
    groups = evaluation.by_group().iloc[:, :3].set_axis(["value", "low", "high"], axis=1)
    scores = circuits.head_scores(lm.model, shown)
    plots = {
        "Margin for each pair": viz.plot(evaluation.by_pair(ordered=False)),
        "The heads with the best induction scores": viz.plot(scores.nlargest(_TOP, "induction")),
    }
    explored = None
    first, why_first = scores.induction.idxmax(), "it has the best induction score"
    left_out: dict[str, str] = {}
    with optional("The plot of direct effects", left_out):
        direct = circuits.direct_attribution(lm.model, shown)
        plots["Largest direct effects on adjacent pairs"] = viz.plot(
            direct.nlargest(_TOP, "margin")
        )
        first = direct.margin[scores.index].idxmax()
        why_first = "it has the largest direct effect on adjacent pairs"
    with optional("The explorer", left_out):
        explored = explorer(lm, evaluation, scores, first, why_first)
    is_text = isinstance(lm, LanguageModel)
    section = Section(
        name=lm.name,
        title="A pretrained language model" if is_text else "A model that was trained elsewhere",
        headline=headline(groups) if is_text else shares_right(groups),
        sentence=sentence(groups, scores) if is_text else f"It {shares_right(groups)}.",
        about=_about(lm, evaluation),
        is_plain=True,
        evaluation=evaluation,
        tables=behaviour_tables(evaluation),
        figures=[Figure("What it answers, and which heads look up the answer", plots, _CAPTION)],
        explorer=explored,
        left_out=left_out,
        prompt=lm.prompt() if isinstance(lm, LanguageModel) else "",
    )
    return report_page([section], (*TERMS, "Direct effect")), evaluation
