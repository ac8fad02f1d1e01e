"""On GPT-2: our map of head outputs against TransformerLens's own, and `find_circuit`.

python benchmarks/gpt2.py
"""

import runpy
from pathlib import Path

import numpy as np
import plain
import psutil
from timing import timed

import ticircuits as tic
from ticircuits import circuits

example = runpy.run_path(str(Path(__file__).parents[1] / "examples/gpt2_circuits.py"))
model = tic.language_model("openai-community/gpt2").model
clean, corrupt = example["indirect_objects"](model, 16)

ours, _, table = timed(lambda: circuits.patch(model, clean, corrupt, by=None))
theirs, _, expected = timed(lambda: plain.patch(model, clean, corrupt))
error = np.abs(table.effect + table.attrs["corrupt"] - expected.flatten().cpu().numpy()).max()
print(
    f"144 heads on {clean}: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.1f} times as fast"
)
print(f"Largest difference: {error:.1e}")

agreement = circuits.edge_agreement(model, clean, corrupt, top=40)
print(
    f"The 40 largest edge scores against exact patching: r = {agreement.attrs['correlation']:.2f}"
)

clean, corrupt = example["indirect_objects"](model, 48)
before = psutil.Process().memory_info().rss / 2**20
seconds, added, circuit = timed(
    lambda: circuits.find_circuit(model, clean, corrupt=corrupt, metric=circuits.margin, keep=0.7)
)
print(f"find_circuit: {seconds:.0f} s, {(before + added) / 1024:.1f} GB. {circuit.summary}")
print(circuit.heads, circuit.curve.round(2), sep="\n")
