"""Figure 5: transitive inference after in-context linear regression.

The crosses are the margins of the paper's Figure 5B (Geerts et al., 2025), read by eye. Panels E
and F are ours. They test its claim that the mechanism is distributed, on the head that looks at
fewest tokens and on every head.

python examples/figure5.py [RUN ...] [--out figure5.png]
"""

import re
from pathlib import Path

import pandas as pd
from drawing import options, save, set_up, title

import ticircuits as tic
from ticircuits import circuits, viz
from ticircuits.viz.heads import ablation_scatter

PAPER = pd.read_csv(Path(__file__).with_name("paper_figure5.csv"), index_col="pair", comment="#")
THEIRS = "Geerts et al."


def sharpest_head(attention):
    """The head that gives the largest share of a token's attention to one other token."""
    sizes = attention.abs()
    return (sizes.max(axis=1) / sizes.sum(axis=1)).groupby(["layer", "head"]).mean().idxmax()


def recoloured(plots):
    """The groups of pairs have the palette's first colours, so here heads take others, by layer."""
    for plot in plots.values():
        plot.update_traces(line_color="black", marker_line_color="black", selector={"name": THEIRS})
        for trace in plot.data:
            if head := re.match(r"L(\d+)(H\d+$| heads)", trace.legendgroup or ""):
                name, shade = f"heads of layer {head[1]}", viz.style.colour(3 + int(head[1]) % 5)
                trace.update(name=name, line_color=shade, visible=not trace.fill)
    return plots


for name, paths in options(5, __doc__, "regression-linear"):
    run = tic.load(name)
    model, evaluation = run.model, tic.evaluate(run)
    print(run, evaluation.by_group().round(3), sep="\n")
    adjacent, inner = run.episodes(480, "adjacent", source="context"), run.episodes(480, "inner")
    layer, head = sharpest_head(circuits.attention(model, adjacent))
    pca = circuits.pca(model, run.episodes(64 * len(run.task.pairs)))
    is_papers_task = run.task == tic.preset("regression").task.build()
    marks = {THEIRS: PAPER} if is_papers_task else {}
    plots = {
        "The set-up": set_up(run),
        **viz.figure5_panels(evaluation.by_pair(ordered=False), run.head_history, pca, marks),
        f"The sharpest attention, of L{layer}H{head}": viz.plot(
            circuits.attention(model, adjacent, heads=[(layer, head)])
        ),
        "One head ablated, on inner pairs": ablation_scatter(
            circuits.ablate_each(model, inner), circuits.head_scores(model, adjacent)
        ).update_traces(marker_color="white"),
    }
    save(viz.panels(recoloured(plots), title=title(5, run)), paths)
