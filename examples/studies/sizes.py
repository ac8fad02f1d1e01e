"""How do iwl and regression fare with other numbers of items?"""

import pandas as pd
from common import Study, groups, over_seeds

import ticircuits as tic

study = Study(__file__, __doc__, seeds=10)
taught = study.sweep("iwl", grid={"n_items": [5, 7, 9]}).table
# One regression model answers at every size, since it was trained on all those lengths.
asked = over_seeds(
    [
        {
            (f"regression,n_items={n}", "accuracy"): tic.evaluate(run, 512, n_items=n)
            .by_group()
            .accuracy
            for n in range(4, 11)
        }
        for run in study.runs("regression", records=10, checkpoints=0)
    ]
)
asked["n_items"] = asked.cell.str.split("=").str[1]
plots = {
    "In weights, trained at each size": groups(taught, "n_items", "Items"),
    "After regression, asked at each size": groups(asked, "n_items", "Items"),
}
study.publish(pd.concat([taught, asked]), plots, "Longer and shorter hierarchies")
