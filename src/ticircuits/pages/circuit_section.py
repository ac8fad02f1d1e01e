"""A report's section on the circuit: how it is found, and how it is drawn."""

from dataclasses import replace

import pandas as pd

from ticircuits import circuits, viz
from ticircuits.pages.parts import Figure
from ticircuits.run import Run
from ticircuits.study.verdicts import with_interval
from ticircuits.tasks import TaskEpisodes
from ticircuits.viz.diagram import not_drawn

_KEEP, _BUDGET, _MOST_LINES = 0.9, 80, 12
_COLUMNS = {"r2": "R²", "accuracy": "accuracy", "faithfulness": "mean kept"}
_CUT_EDGES = {
    "resample": "Another episode's values",
    "mean": "Their means",
    "zero": "Zero",
}
_ABOUT_THE_DRAWING = (
    "Read the drawing upwards from “embed”, the input tokens. A box holds heads of one layer, and "
    "“or” names heads that can stand in for them. A small label says which input of a head is read "
    "(query q, key k or value v) and at which tokens, and names the heads if it is not about all "
    "of a box. Thicker lines matter more."
)
_ABOUT_THE_TEST = (
    "The curve sets smaller and larger circuits beside random ones. In the search and the curve, "
    "the edges outside a circuit carry another episode's values; the table tries two other ways "
    "to cut them. Its episodes are fewer than those above, so it gives the whole model on them too."
)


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
    def cell(row: pd.Series, name: str) -> str:
        return with_interval(row[name], row[f"{name}_low"], row[f"{name}_high"], ".2f")

    rows = {
        _CUT_EDGES[str(baseline)]: [cell(row, name) for name in _COLUMNS]
        for baseline, row in circuit.baselines.iterrows()
    }
    whole = cell(circuit.baselines.iloc[0], "model_accuracy")
    rows["Their own values (the whole model)"] = ["1", whole, "1"]
    table = pd.DataFrame.from_dict(rows, orient="index", columns=list(_COLUMNS.values()))
    return table.rename_axis("the other edges carry").reset_index()


def _finding(circuit: circuits.Circuit) -> str:
    opening = "" if circuit.sparse else "No small circuit was found. "
    # Rounded as it is shown, so that the sentence cannot say that 0.90 is short of 0.9.
    aim = f", short of the {_KEEP} that was sought" if round(circuit.r2, 2) < _KEEP else ""
    return (
        f"{opening}The search kept {len(circuit):,} of the model's {circuit.n_model_edges:,} "
        f"edges, through {len(circuit.heads)} of its {circuit.n_model_heads} heads. On new "
        f"episodes they give the model's own output with an R² of {circuit.r2:z.2f}{aim}."
    )


def circuit_figure(circuit: circuits.Circuit, pairs: str) -> Figure:
    title, statements = f"Its circuit for {pairs.replace('_', ' ')} pairs", circuit.statements
    plots = {"Agreement with the model, by size": viz.plot(circuit.curve)}
    lead, lines, caption = _finding(circuit), [], _ABOUT_THE_TEST
    if not circuit.sparse and len(statements) > _MOST_LINES:
        lead += " They are too many to list or draw."
    elif len(statements):
        plots = {"The circuit": viz.plot(circuit), **plots}
        lead += " Each line says who writes, and who reads it at which tokens:"
        lines = list(statements.text)
        caption = f"{_ABOUT_THE_DRAWING} {not_drawn(statements)} {caption}"
    return Figure(title, plots, caption, lead=lead, lines=lines, tables=[_baselines(circuit)])
