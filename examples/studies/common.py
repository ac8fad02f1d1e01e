"""What the study scripts share: their options, and where their results go."""

import argparse
from pathlib import Path

import pandas as pd

import ticircuits as tic
from ticircuits import viz


class Study:
    """Sweeps go to RUNS/NAME and resume. The table and figure go to RESULTS/NAME.csv and .png."""

    def __init__(self, script: str, question: str, seeds: int = 3):
        parser = argparse.ArgumentParser(description=question)
        parser.add_argument("--seeds", type=int, default=seeds)
        parser.add_argument("--items", action="append", help="as for `ticircuits train`")
        parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
        parser.add_argument("--results", type=Path, default=Path("docs/results"))
        self.name, self.options = Path(script).stem, parser.parse_args()

    def sweep(self, recipes, folder: str | None = None, **settings) -> tic.Sweep:
        options = self.options
        out = options.runs / (folder or self.name)
        result = tic.sweep(recipes, out=out, seeds=options.seeds, items=options.items, **settings)
        print(result, result.select("accuracy").round(3).to_string(), sep="\n")
        if len(result.failures):
            print(result.failures.to_string())
        return result

    def publish(self, table: pd.DataFrame, figure) -> None:
        """Keeps the transformer's numbers, and the reference models' accuracy and fit."""
        print("Wrote", viz.save(figure, self.options.results / f"{self.name}.png", overwrite=True))
        wanted = (table.model == "transformer") | table.measure.isin(["accuracy", "fit"])
        rows = table.loc[
            wanted, ["cell", "model", "measure", "name", "value", "low", "high", "seeds"]
        ]
        rows.round(4).to_csv(self.options.results / f"{self.name}.csv", index=False)
