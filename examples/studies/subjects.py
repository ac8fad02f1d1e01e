"""Is any model more like people or macaques than a null learner is?"""

from pathlib import Path

import pandas as pd
from common import Study

import ticircuits as tic
from ticircuits.viz.subjects import learner_plot

WORDS = {
    "iwl": "in weights",
    "icl-far": "far pairs",
    "regression": "softmax regression",
    "regression-linear": "linear regression",
    "bradley_terry": "Bradley-Terry",
    "rl_elo": "RL-Elo",
    "asymmetric_q": "asymmetric Q",
    "value_transfer": "value transfer",
}
# It compares the shipped models, so it trains nothing.
study = Study(
    __file__,
    __doc__,
    data="the folder of Humans-TI.csv and RGMDL3-TI.csv, from the cogmods repository",
)
folder = Path(study.options.data)
columns = {"subject": "id", "first": "rightone", "second": "distractor", "choice": "response"}
groups = {
    "people": tic.read_trials(folder / "Humans-TI.csv", where="trial >= 0", **columns),
    # The file does not say whether the test trials gave feedback.
    "people, taught only in training": tic.read_trials(
        folder / "Humans-TI.csv", where="trial >= 0", feedback="trial < 0", **columns
    ),
    "macaques": tic.read_trials(
        folder / "RGMDL3-TI.csv",
        is_trial="phase <= 22",  # each session's first list
        where="phase == 22",
        session="Session",
        **columns,
    ),
}

rows, plots = [], {}
for cell, trials in groups.items():
    result = tic.compare(trials)
    print(trials.summary, result, sep="\n")
    measures = {
        "log_likelihood": result.scores.filter(like="log_likelihood"),
        "vs_ceiling": result.scores.filter(like="vs_ceiling"),
        "vs_constant": result.versus("constant"),
        "vs_distance": result.versus("distance"),
    }
    for measure, numbers in measures.items():
        rows += [(cell, measure, *row) for row in numbers.itertuples()]
    rows.append((cell, "nulls", "beaten_by", result.scores.beats_nulls.sum(), None, None))
    effects = result.effects[["value", "low", "high"]]
    rows += [(cell, effect, name, *row) for (name, effect), *row in effects.itertuples()]

    # If the subjects were one of these models, would this design have shown it?
    models = ["iwl", "regression"]
    told_apart = tic.compare(trials, models).recovery(studies=10).told_apart
    for name in models:
        rows.append((cell, "told_from_distance", name, told_apart.distance[name], None, None))

    near = measures["vs_distance"].query("difference > -0.06")
    above = list(result.scores.index[result.scores.beats_nulls])
    near = near.rename(index=lambda name: WORDS.get(name, name))
    above = [WORDS.get(name, name) for name in above]
    plots[cell.capitalize()] = learner_plot(near, "difference", "Log-likelihood gained", above)

table = pd.DataFrame(rows, columns=["cell", "measure", "name", "value", "low", "high"])
title = "The learners near distance alone (95% intervals over subjects; orange beats every null)"
study.publish(table.assign(model="transformer", seeds=1), plots, title)
