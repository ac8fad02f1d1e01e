"""Give the model a previous-token head from the start. Does the plateau go?"""

import ticircuits as tic
from ticircuits import circuits, viz

plots = {}
for name, hooks in {"Free": [], "L0H0 clamped": [circuits.clamp_to_previous_token(0, 0)]}.items():
    run = tic.train("icl", hooks=hooks, steps=1200, decay_share=0)
    episodes = run.episodes(96, "adjacent")
    scores = run.over_checkpoints(lambda at, e=episodes: circuits.induction_scores(at.model, e))
    print(
        name,
        "best induction score by step:",
        scores.induction.groupby("step").max().round(2).to_dict(),
    )
    plots[name] = viz.plot(run.history)
print("Wrote", viz.save(viz.panels(plots), "figures/clamped_head.html"))
