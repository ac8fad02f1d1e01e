"""Figure 4: the induction circuit. It also writes circuitsvis's view of the model's attention.

As in the authors' code, panels C and D mask a head's index in every layer, and a classifier is
scored by its top class. Panels E and F are ours: they take one head of one layer at a time.

python examples/figure4.py [RUN ...] [--out figure4.png]
"""

import pandas as pd
from drawing import options, save, title

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.intervals import share_interval
from ticircuits.viz.heads import ablation_scatter


def top_class(outputs, episodes):
    return (outputs.argmax(dim=1) == episodes.targets).float()


def as_accuracy(table):
    return table.rename(columns=lambda name: name.replace("top_class", "accuracy"))


def kept_beside(model, episodes, first, metric):
    """Two indices stay, each in every layer: `first`, and each of the others in turn."""
    layers, indices = range(model.cfg.n_layers), set(range(model.cfg.n_heads))
    intact, rows = circuits.measure(model, episodes, metric), {}
    for other in sorted(indices - {first}):
        with circuits.keep_only(model, [(n, index) for n in layers for index in (first, other)]):
            right = circuits.per_episode(model, episodes, metric).numpy()
        rows[other] = (*share_interval(right), right.mean() - intact)
    columns = ["accuracy", "accuracy_low", "accuracy_high", "change"]
    return pd.DataFrame.from_dict(rows, "index", columns=columns).rename_axis("head")


for name, paths in options(4, __doc__, "classification"):
    run = tic.load(name)
    model, episodes = run.model, run.episodes(480, pairs="adjacent", source="context")
    scores = circuits.head_scores(model, episodes)
    metric = top_class if model.cfg.d_vocab_out > 1 else circuits.accuracy
    by_index = as_accuracy(circuits.ablate_each_index(model, episodes, metric=metric))
    costliest = by_index.accuracy.idxmin()
    ablated = as_accuracy(circuits.ablate_each(model, episodes, metric=metric))
    essential = circuits.essential_set(model, episodes, layer=0)
    kept = as_accuracy(circuits.keep_each(model, episodes, beside=essential, metric=metric))
    print(run, scores.assign(ablated=ablated.accuracy, kept=kept.accuracy).round(2), sep="\n")

    attention = circuits.attention(model, episodes, heads=[scores.previous_token.idxmax()])
    *first, one_ablated, one_kept = viz.figure4_panels(
        attention, run.head_history, scores, ablated, kept
    ).items()
    two_kept = kept_beside(model, episodes, costliest, metric)
    theirs = {
        "One head index ablated in every layer": by_index,
        f"One head index kept beside index {costliest}": two_kept,
    }
    scatters = [(words, ablation_scatter(table, scores)) for words, table in theirs.items()]
    plots = dict([*first, *scatters, one_ablated, one_kept])
    save(viz.panels(plots, title=title(4, run)), paths)
    view = viz.attention_view(circuits.attention(model, episodes))
    save(view, [paths[0].with_name(f"{paths[0].stem}-attention.html")])
