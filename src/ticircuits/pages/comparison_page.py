"""The page that sets learners beside people or animals."""

import pandas as pd

from ticircuits import viz
from ticircuits.pages.parts import as_text
from ticircuits.trials.comparison import CEILING, UPPER_CEILING, Comparison
from ticircuits.viz.pages import render

_EFFECTS = {
    "distance": "Distance effect",
    "terminal": "Terminal item effect",
    "memorisation_residual": "Memorisation effect",
}


def _verdict(comparison: Comparison) -> str:
    scores = comparison.scores.drop([CEILING, UPPER_CEILING], errors="ignore")
    best = f"{scores.index[0]} predicts these choices best."
    if CEILING not in comparison.scores.index:
        return f"{best} With one subject there are no intervals."
    close = list(scores.index[scores.vs_ceiling_high >= 0])
    if not close:
        return f"{best} Every learner is clearly below the noise ceiling."
    return f"{best} Not clearly below the noise ceiling: {', '.join(close)}."


def comparison_page(comparison: Comparison) -> str:
    trials, pairs = comparison.trials, comparison.trials.by_pair()
    profiles = {
        name: viz.pair_plot(pairs, "accuracy", {name: pairs.assign(accuracy=predicted)})
        for name, predicted in comparison.profile.drop(columns="data").items()
    }
    effects = {
        title: viz.plot(comparison.effects.xs(name, level="effect")).update_yaxes(title="Margin")
        for name, title in _EFFECTS.items()
        if name in comparison.effects.index.unique("effect")
    }
    ceiling = viz.plot(comparison.scores, "vs_ceiling")
    parameters = comparison.by_subject.groupby("learner", sort=False).median().iloc[:, 2:]
    return render(
        "comparison.html",
        summary=trials.summary,
        ranking=dict(zip(map(trials.task.name, zip(range(26))), trials.ranking, strict=False)),
        verdict=_verdict(comparison),
        groups=as_text(trials.by_group(), "accuracy"),
        scores=as_text(comparison.scores, "log_likelihood", "vs_ceiling").assign(
            BIC=comparison.scores.bic.round(1).astype(str).to_numpy()
        ),
        overview={
            "The subjects": viz.plot(pairs, "accuracy"),
            "Each learner against the noise ceiling": ceiling.update_yaxes(
                title="Log-likelihood of a choice"
            ),
        },
        effects=effects,
        profiles=profiles,
        curve={"Accuracy through a session": viz.plot(trials.learning_curve())},
        parameters=pd.DataFrame(parameters).reset_index(),
        left_out=comparison.left_out,
    )
