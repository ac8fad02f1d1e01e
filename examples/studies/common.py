"""What the study scripts share: their options, their runs, and where their results go."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

import ticircuits as tic
from ticircuits import viz
from ticircuits.study.measures import seed_interval

COLUMNS = ["cell", "model", "measure", "name", "value", "low", "high", "seeds"]


class Study:
    """Runs go to RUNS and resume. The table and figure go to RESULTS/NAME.csv and .png."""

    def __init__(self, script: str, question: str, seeds: int = 3, **more_options: str):
        parser = argparse.ArgumentParser(description=question)
        parser.add_argument("--seeds", type=int, default=seeds)
        parser.add_argument("--items", action="append", help="as for `ticircuits train`")
        parser.add_argument("--runs", type=Path, default=Path("runs/studies"))
        parser.add_argument("--results", type=Path, default=Path("docs/results"))
        for name, meaning in more_options.items():
            parser.add_argument(f"--{name}", required=True, help=meaning)
        self.name, self.options = Path(script).stem, parser.parse_args()
        self.items = tic.load_stimuli(self.options.items)

    def sweep(self, recipes, folder: str | None = None, **settings) -> tic.Sweep:
        out = self.options.runs / (folder or self.name)
        result = tic.sweep(recipes, out=out, seeds=self.options.seeds, items=self.items, **settings)
        print(result, result.select("accuracy").round(3).to_string(), sep="\n")
        if len(result.failures):
            print(result.failures.to_string())
        return result

    def runs(
        self, preset: str, folder: str | None = None, at_most: int | None = None, **options
    ) -> Iterator[tic.Run]:
        """One for each seed. Studies that name the same folder share its runs."""
        models = self.options.runs / ("on_items" if self.options.items else "models")
        for seed in range(self.options.seeds)[:at_most]:
            out = models / (folder or preset) / f"seed_{seed}"
            yield tic.train(preset, seed=seed, items=self.items, out=out, **options)

    def publish(self, table: pd.DataFrame, figure) -> None:
        """Keeps the transformer's numbers, and the reference models' accuracy and fit."""
        results = self.options.results
        print("Wrote", viz.save(figure, results / f"{self.name}.png", dpi=130, overwrite=True))
        wanted = (table.model == "transformer") | table.measure.isin(["accuracy", "fit"])
        table.loc[wanted, COLUMNS].round(4).to_csv(results / f"{self.name}.csv", index=False)


def over_seeds(results: list[dict]) -> pd.DataFrame:
    """From each seed's {(cell, measure): {name: value}}, a table like a sweep's."""
    rows = [
        (cell, "transformer", measure, str(name), value)
        for result in results
        for (cell, measure), numbers in result.items()
        for name, value in dict(numbers).items()
    ]
    values = pd.DataFrame(rows, columns=COLUMNS[:5]).dropna().groupby(COLUMNS[:4], sort=False).value
    means = [
        (*key, *seed_interval(each.to_numpy(float), "own", ""), len(each)) for key, each in values
    ]
    table = pd.DataFrame(means, columns=COLUMNS)
    print(table.drop(columns="model").round(3).to_string(index=False))
    return table


def bars(table: pd.DataFrame, measure: str, y_title: str, x_title: str = ""):
    """One measure of such a table, with a colour for each cell."""
    figure = None
    for number, (cell, rows) in enumerate(
        table[table.measure == measure].groupby("cell", sort=False)
    ):
        plot = viz.plot(rows)
        plot.update_traces(name=cell, showlegend=True, marker_color=viz.style.colour(number))
        figure = plot if figure is None else figure.add_traces(plot.data)
    return figure.update_layout(xaxis_title=x_title, yaxis_title=y_title)


def lines(table: pd.DataFrame, measure: str, names: dict[str, str], y_title: str, x_title: str):
    """One measure whose rows are named by numbers, with a line for each of those cells."""
    figure = go.Figure(layout={"xaxis_title": x_title, "yaxis_title": y_title})
    for number, (cell, name) in enumerate(names.items()):
        rows = table[(table.measure == measure) & (table.cell == cell)]
        error = {"array": rows.high - rows.value, "arrayminus": rows.value - rows.low, "width": 2}
        line = {"color": viz.style.colour(number)}
        figure.add_scatter(
            x=rows.name.astype(float), y=rows.value, error_y=error, name=name, line=line
        )
    return figure
