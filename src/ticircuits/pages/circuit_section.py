"""A report's section on the circuit: how it is found, and how it is drawn."""

from dataclasses import replace

import pandas as pd

from ticircuits import circuits, viz
from ticircuits.pages.parts import Figure
from ticircuits.run import Run
from ticircuits.tasks import Episodes
from ticircuits.viz.diagram import description


def circuit_of(
    run: Run, pairs: str, clean: Episodes, fresh: Episodes, scores: pd.DataFrame
) -> circuits.Circuit:
    """Its heads get their roles from `scores`, which the rest of the page shows."""
    # On inner pairs accuracy is too noisy, or too near its ceiling, to tell sets of heads apart.
    metric = circuits.margin if pairs == "inner" else circuits.accuracy
    circuit = circuits.find_circuit(run.model, clean, fresh, metric=metric, budget=60)
    return replace(circuit, scores=scores)


def circuit_figure(circuit: circuits.Circuit, pairs: str) -> Figure:
    plots = {"The circuit": viz.plot(circuit), "Faithfulness by size": viz.plot(circuit.curve)}
    performance = circuit.performance
    intact, alone, without = performance[["intact", "circuit", "without"]]
    caption = (
        f"{description(circuit)} A box holds heads with the same edges. A small label gathers its "
        "senders' lines, names the input that reads them (query q, key k or value v), and points "
        "to its receivers. Thicker lines matter more, and paths outside the circuit carry only "
        f"their mean. Mean {performance.name} on those episodes: {intact:z.3f} intact, "
        f"{alone:z.3f} with the circuit alone, {without:z.3f} without it."
    )
    return Figure(f"Its circuit for {pairs.replace('_', ' ')} pairs", plots, caption)
