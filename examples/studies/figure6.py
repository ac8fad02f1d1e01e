"""Figure 6: the four regimes, and linear attention, over ten seeds.

For Omniglot, pass --items. examples/figure6.py draws its table.
"""

from common import Study

import ticircuits as tic

study = Study(__file__, __doc__, seeds=10)
result = study.sweep(["iwl", "icl", "classification", "regression", "regression-linear"])
study.store(result.table)
result.claims().to_csv(study.options.results / "claims.csv", index=False)
seeds = result.by_seed.query("model == 'transformer' or measure == 'fit'")
seeds = seeds[seeds.measure.isin(["accuracy", "effect", "heads", "ablation", "fit"])]
seeds.round(4).to_csv(study.options.results / "figure6_by_seed.csv", index=False)
print("Wrote", tic.report(result))
