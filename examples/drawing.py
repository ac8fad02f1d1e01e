"""What the scripts of the paper's figures share: their command line, and their set-up panels."""

import argparse
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
from sklearn.decomposition import PCA

import ticircuits as tic
from ticircuits import viz

TALLEST = 199  # mm, which leaves a page room for a caption
MODELS = {
    "iwl": "Trained on one hierarchy",
    "icl": "Trained on new hierarchies",
    "classification": "Trained on classification",
    "regression": "After regression, softmax",
    "regression-linear": "After regression, linear",
}
# What a regime is trained on and tested on. The last token of a row is the query.
TEST = ("Test: new items, and any pair", "DE +1 CB −1 … BC +1 BD?")
SET_UPS = {
    "iwl": [
        ("Training: the same neighbours, after other items", "pq +1 sr −1 … uv +1 BC?"),
        ("Test: the same items, and any pair", "wx +1 ts −1 … qr +1 BD?"),
    ],
    "icl": [("Training: new items each time, and a shown pair", "DE +1 CB −1 … BC +1 CB?"), TEST],
    "classification": [("Training: new classes, with any of 32 labels", "x 7 y 21 … z 4 y?"), TEST],
    "regression": [("Training: a new linear function each time", "x₁ y₁ x₂ y₂ … xₙ yₙ x?"), TEST],
}


def set_up(run):
    """One episode of training, and one of the test."""
    figure = go.Figure().add_scatter(x=[0], y=[0], mode="none", hoverinfo="skip")
    for row, (heading, episode) in enumerate(SET_UPS[run.config.regime]):
        words = {"showarrow": False, "y": 3.3 - 2 * row}
        figure.add_annotation(x=-0.5, text=heading, xanchor="left", **words)
        for place, token in enumerate(episode.split()):
            is_label, is_query = place in (1, 3, 6), token.endswith("?")
            box = {
                "width": 30,
                "height": 22,
                "bgcolor": "#e3e6ea" if is_label else "white",
                "bordercolor": "white" if token == "…" else "#222" if is_query else "#999",
            }
            figure.add_annotation(x=place, text=token, yshift=-30, **words, **box)
    figure.update_xaxes(visible=False, range=[-0.5, 7.5])
    return figure.update_yaxes(visible=False, range=[0, 4])


def title(number, run):
    words = MODELS[run.config.regime]
    if run.config.regime == "regression":
        model = run.config.model
        words = f"After regression, {model.n_layers} layers of {model.attention} attention"
    return f"Figure {number}. {words} (one seed, with 95% intervals over episodes)"


def options(number, description, default):
    """Yields each run or sweep that was named, with the paths for its figure."""
    parser = argparse.ArgumentParser(description=description)
    meaning = "folders of sweeps" if number == 6 else "folders of runs, or shipped models"
    parser.add_argument("runs", nargs="*", default=[default], help=meaning)
    parser.add_argument("--out", type=Path, help="by default in figures/, as HTML and as PDF")
    given = parser.parse_args()
    usual = [Path(f"figures/figure{number}.{kind}") for kind in ("html", "pdf")]
    for place, name in enumerate(given.runs, 1):
        ending = f"-{place}-{Path(name).name}" if len(given.runs) > 1 else ""
        paths = [given.out] if given.out else usual
        yield name, [path.with_stem(path.stem + ending) for path in paths]


def save(figure, paths):
    for path in paths:
        size = {} if path.suffix == ".html" else {"width": 183}  # two columns of a journal, in mm
        if size and figure.layout.height / figure.layout.width > TALLEST / 183:
            size["height"] = TALLEST
        try:
            print("Wrote", viz.save(figure, path, **size))
        except tic.InputError as error:
            if path == paths[0]:
                raise
            print(error)


def components_plot(vectors, episodes):
    """Of each pair's mean vector. Unlike in `circuits.pca`, episodes keep their own labels."""
    means = pd.DataFrame(vectors).groupby(episodes.pairs, sort=False).mean().to_numpy()
    fitted, table = PCA(2).fit(means), episodes.about().groupby("pair", sort=False).first()
    table[["PC1", "PC2"]] = fitted.transform(means)
    table[["PC1_explained", "PC2_explained"]] = fitted.explained_variance_ratio_
    return viz.plot(table)


def figure6(table, tasks):
    """The paper's three regimes first, each as the authors' code has it."""
    first = ["iwl", "classification", "regression-linear"]
    plots = {
        MODELS.get(cell, cell): viz.cell_pairs(table[table.cell == cell], tasks[cell], "margin")
        for cell in dict.fromkeys([*first, *tasks])
        if cell in tasks
    }
    seeds = f"{table.seeds.max()} seeds, with 95% intervals over seeds"
    return viz.panels(plots, 3, 170, title=f"Figure 6. Each pair's margin ({seeds})")
