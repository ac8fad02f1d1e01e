"""Figure 6: the three regimes over ten seeds. For Omniglot, pass --items."""

from common import Study

import ticircuits as tic
from ticircuits import viz

study = Study(__file__, __doc__, seeds=10)
result = study.sweep(["iwl", "icl", "regression"])
study.publish(result.table, viz.figure6(result.table, result.tasks, columns=3))
result.claims().to_csv(study.options.results / "claims.csv", index=False)
print("Wrote", tic.report(result))
