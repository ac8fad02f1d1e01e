"""Which regime is most like people, and which most like macaques?"""

from pathlib import Path

import pandas as pd
from common import Study, bars

import ticircuits as tic
from ticircuits import viz
from ticircuits.trials.comparison import DEFAULT_LEARNERS

study = Study(
    __file__,
    __doc__,
    data="the folder of Humans-TI.csv and RGMDL3-TI.csv, from the cogmods repository",
)
folder = Path(study.options.data)
columns = {"subject": "id", "first": "rightone", "second": "distractor", "choice": "response"}
monkeys = pd.read_csv(folder / "RGMDL3-TI.csv").query("phase <= 22")  # each session's first list
groups = {
    "people": tic.read_trials(folder / "Humans-TI.csv", where="trial >= 0", **columns),
    "macaques": tic.read_trials(monkeys, where="phase == 22", session="Session", **columns),
}

learners = {name: name for name in DEFAULT_LEARNERS}
for name in ("iwl", "icl", "classification", "regression", "icl-far"):
    # The contexts of all seeds are pooled, so that no one seed's quirks stand for a regime.
    each = [tic.evaluate(run, 256) for run in study.runs(name)]
    outputs = pd.concat([pd.DataFrame(evaluation.outputs) for evaluation in each]).to_numpy()
    learners[name] = tic.Evaluation(each[0].task, outputs, each[0].answers)

rows = []
for cell, trials in groups.items():
    result = tic.compare(trials, learners)
    print(trials.summary, result, sep="\n")
    for measure in ("log_likelihood", "vs_ceiling"):
        numbers = result.scores[[measure, f"{measure}_low", f"{measure}_high"]]
        rows += [(cell, measure, *row) for row in numbers.itertuples()]
    rows += [(cell, effect, name, *row) for (name, effect), *row in result.effects.itertuples()]
table = pd.DataFrame(rows, columns=["cell", "measure", "name", "value", "low", "high"])
table = table.assign(model="transformer", seeds=study.options.seeds)
plots = {
    cell.capitalize(): bars(
        part, "vs_ceiling", "Log-likelihood, minus the ceiling's"
    ).update_traces(showlegend=False)
    for cell, part in table.groupby("cell", sort=False)
}
study.publish(table, viz.panels(plots))
