"""What the study scripts share: their options, their runs, and where their results go."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

import ticircuits as tic
from ticircuits import viz
from ticircuits.intervals import share_interval
from ticircuits.study.measures import seed_interval
from ticircuits.viz.style import colour, guide_line

COLUMNS = ["cell", "model", "measure", "name", "value", "low", "high", "seeds"]
_COLOURS: dict[str, str] = {}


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

    def publish(self, table: pd.DataFrame, plots: dict, title: str, **layout) -> None:
        seeds = table.groupby("cell").seeds.max()
        if seeds.max() > 1:
            title += f" ({'up to ' * (seeds.nunique() > 1)}{seeds.max()} seeds, with 95% intervals)"
        letters = {} if len(plots) > 1 else {"letters": ""}
        self.draw(viz.panels(plots, title=title, **letters, **layout), self.name)
        self.store(table)

    def store(self, table: pd.DataFrame) -> None:
        """Keeps the transformer's numbers, and the reference models' accuracy and fit."""
        path = self.options.results / f"{self.name}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        wanted = (table.model == "transformer") | table.measure.isin(["accuracy", "fit"])
        table.loc[wanted, COLUMNS].round(4).to_csv(path, index=False)

    def draw(self, figure: go.Figure, name: str) -> None:
        path = self.options.results / f"{name}.png"
        print("Wrote", viz.save(figure, path, width=183, dpi=180, overwrite=True))


def interval(values: pd.Series, measure: str) -> tuple[float, float, float]:
    """True and False make a share of seeds. Only accuracies have a known range."""
    if len(values) > 1 and values.map(pd.api.types.is_bool).all():
        return share_interval(values.to_numpy(float))
    is_accuracy = measure.endswith("accuracy")
    return seed_interval(values.to_numpy(float), "accuracy" if is_accuracy else "margin", "")


def over_seeds(results: list[dict]) -> pd.DataFrame:
    """From each seed's {(cell, measure): {name: value}}, a table like a sweep's."""
    rows = [
        (cell, "transformer", measure, str(name), value)
        for result in results
        for (cell, measure), numbers in result.items()
        for name, value in dict(numbers).items()
    ]
    values = pd.DataFrame(rows, columns=COLUMNS[:5]).dropna().groupby(COLUMNS[:4], sort=False).value
    means = [(*key, *interval(each, key[2]), len(each)) for key, each in values]
    table = pd.DataFrame(means, columns=COLUMNS)
    print(table.drop(columns="model").round(3).to_string(index=False))
    return table


def colour_of(name: str) -> str:
    """The same in every panel of a study."""
    return _COLOURS.setdefault(name, colour(len(_COLOURS)))


def with_chance(figure: go.Figure) -> go.Figure:
    is_share = figure.layout.yaxis.title.text.startswith(("Accuracy", "Share"))
    guide_line(figure, 0.5 if is_share else 0)
    if is_share:
        figure.update_shapes(layer="above", line_color="#444")
    return figure


def bars(table: pd.DataFrame, measure: str, y_title: str, x_title: str = "", words=None):
    """One measure of such a table, with a colour for each cell. `words` rename cells and rows."""
    rows = table[table.measure == measure].replace({"cell": words or {}, "name": words or {}})
    figure = None
    for cell, own in rows.groupby("cell", sort=False):
        plot = viz.plot(own).update_traces(marker_color="#999")
        if rows.cell.nunique() > 1:
            plot.update_traces(name=cell, showlegend=True, marker_color=colour_of(cell))
        figure = plot if figure is None else figure.add_traces(plot.data)
    return with_chance(figure.update_layout(xaxis_title=x_title, yaxis_title=y_title))


def lines(table: pd.DataFrame, measure: str, names: dict[str, str], y_title: str, x_title: str):
    """One measure whose rows are named by numbers, with a line for each of those cells."""
    figure = go.Figure(layout={"xaxis_title": x_title, "yaxis_title": y_title})
    for cell, name in names.items():
        rows = table[(table.measure == measure) & (table.cell == cell)]
        error = {"array": rows.high - rows.value, "arrayminus": rows.value - rows.low}
        figure.add_scatter(
            x=rows.name.astype(float),
            y=rows.value,
            error_y=error | {"width": 2, "thickness": 1},
            name=name,
            line_color=colour_of(name),
        )
    return with_chance(figure)


def groups(table: pd.DataFrame, key: str = "cell", x_title: str = "", words=None):
    """Accuracy in each group of pairs."""
    return viz.group_plot(table.replace({key: words or {}}), key).update_xaxes(title=x_title)
