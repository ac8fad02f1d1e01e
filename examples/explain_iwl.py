"""Where does the in-weights model store its ranks?

python examples/explain_iwl.py [RUN_FOLDER]
"""

import sys

import ticircuits as tic
from ticircuits import circuits

run = tic.load(sys.argv[1] if len(sys.argv) > 1 else "iwl")
model, clean = run.model, run.episodes(420)
corrupt = circuits.reverse_query(clean)

parts = circuits.direct_attribution(model, clean).margin
print(
    "Margin written by each layer (-1 is the embedding, and the last the biases):",
    parts.groupby("layer").sum().round(3),
    sep="\n",
)

# Ranks could be in what the query token's values carry, or in where it looks.
for site in ("q", "k", "v", "pattern"):
    table = circuits.patch_together(model, clean, corrupt, site, roles=["query"])
    print(
        f"Share of the gap restored by the query's {site}, all heads: {table.normalised.item():.2f}"
    )

with circuits.keep_only(model, []):
    print("With every head zeroed:", tic.evaluate(run).by_group()[["accuracy", "margin"]], sep="\n")

print("Probe for signed distance:", circuits.probe(model, clean, "attn_out").round(3), sep="\n")
direction = circuits.find_direction(model, clean, layer=0)
print(
    "Mean output, steered after layer 0:",
    circuits.steer(model, clean, direction, layer=0).round(2),
    sep="\n",
)
