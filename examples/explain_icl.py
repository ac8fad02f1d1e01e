"""The in-context model's circuit, and what its mirror heads do.

python examples/explain_icl.py [RUN_FOLDER]
"""

import sys

import ticircuits as tic
from ticircuits import circuits, viz

run = tic.load(sys.argv[1] if len(sys.argv) > 1 else "icl")
model, clean = run.model, run.episodes(480, "adjacent")

circuit = circuits.find_circuit(model, clean, fresh=run.episodes(1200, "adjacent", seed=1))
print(circuit, circuit.edges, circuit.performance, sep="\n")
print("Wrote", viz.save(viz.plot(circuit), "figures/icl_circuit.html"))

# A mirror head should write the right answer, and turn with the mirrored label alone.
heads = circuits.head_scores(model, clean)
for label in (circuits.flip_matching_label, circuits.flip_mirrored_label):
    heads[label.__name__] = circuits.patch(model, clean, label(clean), by=None).effect
heads["ablated_alone"] = circuits.ablate_each(model, clean).accuracy
heads["shapley"] = circuits.shapley_values(model, clean).shapley
print(heads.round(2).to_string())

for kind in ("induction", "mirror"):
    with circuits.ablate(model, heads.index[heads[kind] > 0.3]):
        print(f"Accuracy without the {kind} heads: {circuits.measure(model, clean):.3f}")

# Through the previous-token head, which slot of the query is compared with which of the key?
blocks = circuits.qk_blocks(model, through=heads.previous_token.idxmax()).identity
print(blocks.xs("first_item", level="query").unstack()[["first_item", "second_item"]].round(2))

for site in ("z", "v", "q"):
    corrupt = circuits.reverse_query(clean) if site == "q" else circuits.flip_links(clean)
    agreement = circuits.attribution_agreement(model, clean, corrupt, site=site)
    print(f"Attribution against exact patching of {site}: r = {agreement.attrs['correlation']:.3f}")
