"""Figure 4: the induction circuit of the in-context model.

python examples/figure4.py [RUN_FOLDER]
"""

import sys

import ticircuits as tic
from ticircuits import circuits, viz

run = tic.load(sys.argv[1] if len(sys.argv) > 1 else "icl")
episodes = run.episodes(480, pairs="adjacent", source="context")

scores = circuits.head_scores(run.model, episodes)
attention = circuits.attention(run.model, episodes, heads=[scores.previous_token.idxmax()])

ablated = circuits.ablate_each(run.model, episodes)
essential = circuits.essential_set(run.model, episodes, layer=0)
kept = circuits.keep_each(run.model, episodes, beside=essential)

print(scores.assign(ablated=ablated.accuracy, kept=kept.accuracy).round(2))
print("Essential alone:", circuits.essential_heads(ablated))
print("Essential together, in the first layer:", essential)
figure = viz.figure4(attention, run.head_history, scores, ablated, kept)
print("Wrote", viz.save(figure, "figures/figure4.html"))
