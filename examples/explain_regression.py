"""Does the regression model descend a gradient, and which layer carries rank inwards?

python examples/explain_regression.py [RUN_FOLDER]
"""

import sys

import pandas as pd

import ticircuits as tic
from ticircuits import circuits, reference, viz

run = tic.load(sys.argv[1] if len(sys.argv) > 1 else "regression")
fits = {on: reference.fit(run, on).r2 for on in ("regression", "hierarchy")}
print("R² of each reference model:", pd.DataFrame(fits).round(3), sep="\n")

# Neither CE nor EC shares an item with the end links AB and FG. Whatever flipping those links
# does to the answer has to pass through the tokens of BC and EF, or through the query.
links = {"ends": ["AB", "FG"], "next to ends": ["BC", "EF"], "middle": ["CD", "DE"]}
for pairs in (["BF", "FB"], ["CE", "EC"]):
    clean = run.episodes(4000, pairs).by_link(links)
    corrupt = circuits.flip_links(clean, *links["ends"])
    table = circuits.patch(run.model, clean, corrupt, "attn_out")
    print(
        "\n{}: margin {clean:.3f}, and {corrupt:.3f} with the end links flipped".format(
            pairs[0], **table.attrs
        )
    )
    print("Margin restored by each layer's output at each kind of token:")
    print(
        table.effect.unstack(sort=False).round(3),
        f"(standard errors up to {table.stderr.max():.3f})",
    )
    viz.save(viz.plot(table, "effect"), f"figures/regression_{pairs[0]}.html")
