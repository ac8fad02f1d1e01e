"""A report's section on the circuit: how it is found, and how it is drawn."""

from dataclasses import replace

import pandas as pd

from ticircuits import circuits, viz
from ticircuits.pages.parts import Figure
from ticircuits.run import Run
from ticircuits.study.verdicts import with_interval
from ticircuits.tasks import TaskEpisodes
from ticircuits.viz.diagram import description

_KEEP, _BUDGET, _MOST_LINES = 0.9, 80, 12
_COLUMNS = {"r2": "R²", "accuracy": "accuracy", "faithfulness": "mean kept"}


def circuit_of(
    run: Run, clean: TaskEpisodes, fresh: TaskEpisodes, scores: pd.DataFrame
) -> circuits.Circuit:
    """Its heads get their roles from `scores`, which the rest of the page shows."""
    circuit = circuits.find_circuit(
        run.model,
        clean.by_part(),
        fresh.by_part(),
        by="role",
        method="resample",
        keep=_KEEP,
        budget=_BUDGET,
    )
    return replace(circuit, scores=scores)


def _baselines(circuit: circuits.Circuit) -> pd.DataFrame:
    rows = {
        baseline: [with_interval(*row[[n, f"{n}_low", f"{n}_high"]]) for n in _COLUMNS]
        for baseline, row in circuit.baselines.iterrows()
    }
    table = pd.DataFrame.from_dict(rows, orient="index", columns=list(_COLUMNS.values()))
    return table.rename_axis("cut edges carry").reset_index()


def circuit_figure(circuit: circuits.Circuit, pairs: str) -> Figure:
    plots = {"Agreement with the model, by size": viz.plot(circuit.curve)}
    title, statements = f"Its circuit for {pairs.replace('_', ' ')} pairs", circuit.statements
    caption = (
        "An edge outside the circuit carries what it did in another episode; the table also tries "
        "its mean, and zero. R² says how closely the circuit gives the model's own output on each "
        f"episode, and the search aimed at {_KEEP}."
    )
    if not circuit.sparse and len(statements) > _MOST_LINES:
        caption = f"{circuit.summary} It is too large to state or draw. {caption}"
        return Figure(title, plots, caption, tables=[_baselines(circuit)])
    caption = (
        f"{description(circuit)} A box holds heads with the same edges. A small label gathers its "
        "senders' lines, names the input that reads them (query q, key k or value v) and the "
        f"tokens at which it does, and points to its receivers. Thicker lines matter more."
        f" {caption}"
    )
    plots = {"The circuit": viz.plot(circuit), **plots}
    return Figure(title, plots, caption, lines=list(statements.text), tables=[_baselines(circuit)])
