"""Figure 6: the four regimes over ten seeds. For Omniglot, pass --items."""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__, seeds=10)
result = study.sweep(["iwl", "icl", "classification", "regression"])
study.publish(result.table, viz.figure6(result.table, result.tasks, columns=2))
result.claims().to_csv(study.options.results / "claims.csv", index=False)
seeds = result.by_seed.query("model == 'transformer' or measure == 'fit'")
seeds = seeds[seeds.measure.isin(["accuracy", "effect", "heads", "ablation", "fit"])]
seeds.round(4).to_csv(study.options.results / "figure6_by_seed.csv", index=False)
print("Wrote", tic.report(result))
