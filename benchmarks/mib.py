"""Circuits of GPT-2 for indirect objects, by the protocol of MIB (Mueller et al., 2025).

    python benchmarks/mib.py

Faithfulness is the mean margin kept, on fresh prompts, at ten shares of the edges. CMD is the area
between that curve and 1, with edges ranked by absolute score. CPR is the area under it, with edges
ranked by signed score. A refined circuit aims at the model's own outputs, so its one curve serves
for both. The error is the rms difference from the model's margin, over the rms gap between the
clean and the corrupt prompts. The prompts are ours, so these are not MIB's scores.
"""

import numpy as np
import pandas as pd
from indirect_objects import prompts

import ticircuits as tic
from ticircuits import circuits

SHARES = np.array([0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]) / 100

model = tic.language_model("openai-community/gpt2").model
clean, corrupt = prompts(model, 96, seed=0)
fresh, fresh_corrupt = prompts(model, 96, seed=1)
is_new = ~(fresh.tokens[:, None] == clean.tokens).all(dim=2).any(dim=1)
fresh, fresh_corrupt = fresh[is_new], fresh_corrupt[is_new]
effects = circuits.score_edges(model, clean, corrupt).effect


def best(scores, size):
    return [(key[:2], key[2:4], key[4]) for key in scores.nlargest(size).index]


def refined(size):
    if size == len(effects):
        return best(effects, size)
    few = fresh[:4], fresh_corrupt[:4]  # its own evidence is not used here
    return circuits.find_circuit(model, clean, few, corrupt=corrupt, size=size)


def measured(circuit):
    table = circuits.run_circuit(model, fresh, circuit, fresh_corrupt)
    error, gap = ((table[name] - table.model).pow(2).mean() ** 0.5 for name in ("circuit", "empty"))
    return {"faithfulness": circuits.circuit_agreement(table).faithfulness, "error": error / gap}


rows = {}
for size in (SHARES * len(effects)).round().astype(int).tolist():
    found = {"absolute": best(effects.abs(), size), "signed": best(-effects, size)}
    rows[size] = pd.DataFrame(
        {name: measured(each) for name, each in {**found, "refined": refined(size)}.items()}
    ).stack()
table = pd.DataFrame(rows).T.rename_axis("edges")
print(table.round(3).to_string())
curves = table.faithfulness
for name, for_cmd, for_cpr in (
    ("Ranking", "absolute", "signed"),
    ("Refined", "refined", "refined"),
):
    cmd = np.trapezoid((curves[for_cmd] - 1).abs(), SHARES)
    print(f"{name}: CMD {cmd:.3f}, CPR {np.trapezoid(curves[for_cpr], SHARES):.2f}")
print("Reported for EAP-IG on MIB's own prompts, in secondary sources: CMD 0.03, CPR 1.85")
