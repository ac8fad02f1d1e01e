"""Figure 6: each pair's output over seeds, as in the authors' code. Panels D and E are ours.

With no sweep's folder, it draws the published table, which examples/studies/figure6.py makes.

python examples/figure6.py [SWEEP ...] [--out figure6.png]
"""

from pathlib import Path

import pandas as pd
from drawing import figure6, options, save

import ticircuits as tic

PUBLISHED = Path(__file__).parents[1] / "docs/results/figure6.csv"

for name, paths in options(6, __doc__, PUBLISHED):
    if name == PUBLISHED:
        table = pd.read_csv(PUBLISHED)
        tasks = {cell: tic.preset(cell).task.build() for cell in table.cell.unique()}
    else:
        sweep = tic.load_sweep(name)
        table, tasks = sweep.table, sweep.tasks
    inner = table.query("model == 'transformer' and measure == 'accuracy' and name == 'inner'")
    print(inner[["cell", "value", "low", "high"]].round(3))
    save(figure6(table, tasks), paths)
