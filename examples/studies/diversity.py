"""From weights to context: what does icl learn from a pool of few or many fixed hierarchies?"""

from common import Study, lines, over_seeds

import ticircuits as tic
from ticircuits import circuits

POOLS = {3000: (1, 8, 64, 512, 1024, 2048, 4096, 16384), 9000: (2048, 4096, 16384)}
LONG_SEEDS = 3


def analyse(cell, run):
    own, reversed_, new = (
        tic.evaluate(run, 512, source=source).by_group().accuracy
        for source in ("agree", "conflict", "context")
    )
    scores = circuits.head_scores(run.model, run.episodes(240, "adjacent"))
    unaided = tic.evaluate(run, 512, source="weights").by_group().accuracy
    numbers = {
        "own_adjacent": own["adjacent"],
        "own_inner": own["inner"],
        "own_inner_without_context": unaided["inner"],
        "follows_reversed": reversed_["adjacent"],
        "new_adjacent": new["adjacent"],
        "new_inner": new["inner"],
    }
    return {(cell, "accuracy"): numbers, (cell, "heads"): {"induction": scores.induction.max()}}


study = Study(__file__, __doc__, seeds=5)
results = []
for steps, sizes in POOLS.items():
    for size in sizes:
        cell = f"steps={steps},pool={size}"
        changes = {"n_hierarchies": size, "steps": steps, "records": 10, "checkpoints": 0}
        at_most = LONG_SEEDS if steps > min(POOLS) else None
        runs = study.runs("icl", f"diversity/{cell}", at_most=at_most, **changes)
        results += [analyse(cell, run) for run in runs]
table = over_seeds(results)

PANELS = {
    "Inference on its own hierarchies": "own_inner",
    "Following a reversed context": "follows_reversed",
    "Recall of new items": "new_adjacent",
    "Inference on new items": "new_inner",
    "The best induction score": "induction",
}
plots = {}
for title, name in PANELS.items():
    rows = table[table.name == name].copy()
    rows[["cell", "name"]] = rows.cell.str.extract(r"steps=(\d+),pool=(\d+)")
    measure = rows.measure.iloc[0]
    names = {str(steps): f"{steps:,} steps" for steps in POOLS}
    y_title = "Accuracy" if measure == "accuracy" else "Score"
    plot = lines(rows, measure, names, y_title, "Hierarchies in the pool").update_xaxes(type="log")
    plot.update_yaxes(range=[-0.05, 1.05])
    plots[title] = plot.update_xaxes(tickvals=[1, 8, 64, 512, 4096])
study.publish(table, plots, "From weights to context", columns=3, height=160)
