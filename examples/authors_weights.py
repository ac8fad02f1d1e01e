"""Figures 3 and 4, drawn from the authors' own trained weights by their own protocol.

git clone https://github.com/jessegeerts/icl-generalization
python examples/authors_weights.py icl-generalization [--seed 3] [--out figures]
"""

import argparse
import re
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from drawing import components_plot, save
from transformer_lens import HookedTransformer, HookedTransformerConfig

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.intervals import mean_interval

N_HEADS, N_POSITIONS, N_CLASSES, ITEM_WIDTH = 8, 65, 32, 31
LABELS = torch.tensor(np.random.RandomState(0).normal(size=(N_CLASSES, 63)) / 63**0.5).float()
ITEMS = torch.randn(1024, ITEM_WIDTH, generator=torch.Generator().manual_seed(0)) / 63**0.5


def checkpoints(clone: Path, seed: int) -> dict[int, Path]:
    folder = clone / f"reddy_replication_torch/models/icl/h8_seed_{seed}"
    steps = {int(re.findall(r"\d+", path.stem)[-1]): path for path in folder.glob("*.pt")}
    if not steps:
        raise SystemExit(f"{folder} has no checkpoints. Give the path of the authors' repository.")
    return dict(sorted(steps.items()))


def converted(path: Path) -> HookedTransformer:
    """The file also holds MLPs and norms, which their model never ran."""
    theirs = torch.load(path, map_location="cpu", weights_only=True)
    sizes = {"n_layers": 2, "n_heads": N_HEADS, "d_head": 16, "d_model": 128, "n_ctx": N_POSITIONS}
    plain = {"attn_only": True, "normalization_type": None, "d_vocab": 1}
    model = HookedTransformer(HookedTransformerConfig(**sizes, **plain, d_vocab_out=N_CLASSES))
    ours = {"unembed.W_U": theirs["proj_head.weight"].T, "unembed.b_U": theirs["proj_head.bias"]}
    for layer in range(2):
        attn, net = f"blocks.{layer}.attn", f"blocks.{layer}.attention"
        for side in "qkv":
            weight = theirs[f"{net}.{side}_net.weight"].view(N_HEADS, -1, 128)
            ours[f"{attn}.W_{side.upper()}"] = weight.mT
            ours[f"{attn}.b_{side.upper()}"] = theirs[f"{net}.{side}_net.bias"].view(N_HEADS, -1)
        ours[f"{attn}.W_O"] = theirs[f"{net}.proj_net.weight"].T.reshape(N_HEADS, -1, 128)
        ours[f"{attn}.b_O"] = theirs[f"{net}.proj_net.bias"]
    for name, weight in ours.items():
        model.get_parameter(name).data.copy_(weight)
    return model


def as_learner(model: HookedTransformer, offset: int = 0, answers=(21, 5)) -> tic.Learner:
    def encode(examples, labels, queries):
        marks = LABELS[torch.where(labels > 0, *answers)]
        context = torch.stack([F.pad(examples, (0, 1)), marks], dim=2).flatten(1, 2)
        content = torch.cat([context, F.pad(queries, (0, 1))[:, None]], dim=1)
        positions = torch.eye(N_POSITIONS)[offset : offset + content.shape[1]]
        return torch.cat([positions.expand(len(content), -1, -1), content], dim=2)

    return tic.learner(model, encode, items=ITEMS, answers=answers)


def draws(model: HookedTransformer, count: int, pairs: str = "all") -> list[tic.TaskEpisodes]:
    """For each of that many draws of an offset and two classes, an episode of each pair."""
    random, n_pairs = np.random.default_rng(0), 42 if pairs == "all" else 12
    learners = (
        as_learner(model, random.integers(41), random.permutation(N_CLASSES)[:2].tolist())
        for _ in range(count)
    )
    return [each.episodes(n_pairs, pairs, seed=seed) for seed, each in enumerate(learners)]


def adjacent(model: HookedTransformer, count: int = 160) -> tic.Episodes:
    """Those of all the draws together."""
    parts = draws(model, count, "adjacent")
    tokens, targets, foils = (
        torch.cat([getattr(part, name) for part in parts])
        for name in ("tokens", "targets", "foils")
    )
    roles = {
        name: torch.cat([part.role(name) for part in parts])
        for name in ("matching_label", "mirrored_label")
    }
    return tic.Episodes(tokens, targets, roles, parts[0].is_label, foils=foils)


def answers_by_pair(model: HookedTransformer, count: int = 96) -> pd.DataFrame:
    """A row for each episode, with its pair, its draw, and whether the target beat the foil."""
    tables = [
        part.about().assign(right=circuits.per_episode(model, part).numpy(), draw=number)
        for number, part in enumerate(draws(model, count))
    ]
    return pd.concat(tables, ignore_index=True)


def top_class(outputs, episodes):
    """The authors' score: the argmax over all 32 classes."""
    return outputs.argmax(dim=1) == episodes.targets


def kept_beside(model: HookedTransformer, episodes: tic.Episodes, first: int) -> pd.Series:
    """As in their Figure 4D: two head indices stay, each in both layers."""
    scores = {}
    for other in sorted(set(range(N_HEADS)) - {first}):
        with circuits.keep_only(model, [(n, head) for n in (0, 1) for head in (first, other)]):
            scores[other] = circuits.measure(model, episodes, top_class)
    return pd.Series(scores).rename_axis("head")


def outputs_plot(model: HookedTransformer):
    """Their "output" is 2 · accuracy - 1."""
    rows = answers_by_pair(model, 256)
    rows["pair"] = ["".join(sorted(pair)) for pair in rows.pair]
    by_draw = rows.groupby(["pair", "draw"], sort=False).right.mean() * 2 - 1
    intervals = by_draw.groupby("pair", sort=False).apply(lambda x: mean_interval(x.to_numpy()))
    table = rows.groupby("pair", sort=False).first()
    table[["margin", "margin_low", "margin_high"]] = list(intervals)
    plot = viz.pair_plot(table.assign(distance=table.signed_distance.abs()))
    return plot.update_yaxes(title="2 · accuracy − 1")


def pca_plot(model: HookedTransformer):
    """Of each pair's mean over 1,000 episodes, with mixed classes."""
    parts = draws(model, 1000)
    vectors = np.mean([circuits.site_vectors(model, part) for part in parts], axis=0)
    return components_plot(vectors, parts[0])


def against_induction(scores: pd.Series, induction: pd.Series):
    table = pd.DataFrame({"induction": induction, "accuracy": scores}).dropna()
    plot = viz.plot(table, x="induction", y="accuracy")
    plot.update_traces(mode="markers+text", text=table.index.map(str), textposition="top center")
    plot.update_xaxes(title="Induction score of that head in layer 1")
    return plot.update_yaxes(title="Accuracy, of 32 classes", range=[0, 1.08])


def through_training(models: dict[int, HookedTransformer]):
    """Plots of the loss, the accuracy and each head's induction."""

    def loss(outputs, episodes):
        return F.cross_entropy(outputs, episodes.targets, reduction="none")

    curves, heads = {}, {}
    for step, model in models.items():
        episodes = adjacent(model, 32)
        groups = answers_by_pair(model).groupby("group").right.mean()
        curves[step] = {"loss": circuits.measure(model, episodes, loss), **groups}
        heads[step] = circuits.head_scores(model, episodes)
    history = pd.DataFrame(curves).T.rename_axis("step")
    accuracy = viz.plot(history.drop(columns="loss")).add_hline(0.5, line_dash="dot")
    return (
        viz.plot(history[["loss"]]).update_yaxes(title="Cross-entropy on adjacent pairs"),
        accuracy.update_yaxes(title="Accuracy, target against foil"),
        viz.plot(pd.concat(heads, names=["step"])),
    )


def figures(paths: dict[int, Path]):
    models = {step: converted(path) for step, path in paths.items()}
    model, (loss, accuracy, induction) = models[max(models)], through_training(models)
    figure3 = {
        "Loss": loss,
        "Accuracy": accuracy,
        "Output for each pair": outputs_plot(model),
        "Final residual stream at the query": pca_plot(model),
    }
    episodes = adjacent(model)
    scores = circuits.head_scores(model, episodes)
    layer, head = scores.previous_token.idxmax()
    ablated = circuits.ablate_each_index(model, episodes, metric=top_class).top_class
    alone = circuits.ablate_each(model, episodes)
    print(scores.assign(accuracy_without=alone.accuracy).round(2))
    one = as_learner(model).episodes(1, "BC")
    figure4 = {
        f"Attention of L{layer}H{head}": viz.plot(circuits.attention(model, one, [(layer, head)])),
        "Induction through training": induction,
        "One head index ablated in both layers": against_induction(ablated, scores.induction[1]),
        f"One head index kept beside {head}": against_induction(
            kept_beside(model, episodes, head), scores.induction[1]
        ),
        "One head ablated in one layer": viz.plot(alone),
    }
    title = "Figure {}, from the authors' own weights (one seed)"
    return (
        viz.panels(figure3, letters="BCDE", title=title.format(3)),
        viz.panels(figure4, title=title.format(4)),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path)
    parser.add_argument("--seed", type=int, default=3, choices=range(5))
    parser.add_argument("--out", type=Path, default=Path("figures"))
    parser.add_argument("--format", default="html", choices=["html", "png", "svg", "pdf"])
    options = parser.parse_args()
    for number, figure in enumerate(figures(checkpoints(options.clone, options.seed)), 3):
        save(figure, [options.out / f"authors_figure{number}.{options.format}"])
