"""How long a chain can L layers order? Linear attention has a limit of 3^L items."""

import pandas as pd
from common import Study, bars, lines, over_seeds

import ticircuits as tic

LINEAR = {
    "regime": "icl",
    "orthogonal_items": True,
    "n_heads": 2,
    "label_scale": 1,
    "contexts": 16,
    "steps": 1500,
    "init_scale": 0.3,
    "lr": 6e-3,
    "warmup_steps": 50,
    "records": 1,
    "checkpoints": 0,
}
SIZES = {1: range(3, 13), 2: range(3, 13), 3: [*range(3, 13), 14, 16]}
SOFTMAX_SIZES, SOFTMAX_SEEDS = (7, 9, 11, 13), 3
RIGHT = 0.1  # a link is ordered if its margin reaches this. Training asks for 1.


def linear_runs(cell, n_items, item_width, **changes):
    sizes = {"n_items": n_items, "item_width": item_width, "d_head": 2 * item_width + 1}
    return study.runs("regression-linear", f"reach/{cell}", **LINEAR | sizes | changes)


def from_the_ends(evaluation, distance, column):
    """The mean over the pairs of that distance, by how many items lie beyond the nearer end."""
    values = evaluation.by_pair(ordered=False).query(f"distance == {distance}")[column]
    places = pd.RangeIndex(len(values))
    return values.groupby([min(place, places[-1] - place) for place in places]).mean()


def chain(n_layers, n_items):
    cell = f"layers={n_layers},items={n_items}"
    for run in linear_runs(cell, n_items, max(8, n_items + 1), n_layers=n_layers):
        margins = from_the_ends(tic.evaluate(run, 128), 1, "margin")
        summary = {"middle": margins.iloc[-1], "all_ordered": margins.min() >= RIGHT}
        yield {(cell, "link_margin"): margins, (cell, "chain"): summary}


def control(attention, sees_itself):
    cell = f"{attention},{'sees' if sees_itself else 'does not see'} itself"
    changes = {"n_layers": 2, "attention": attention, "query_sees_itself": sees_itself}
    for run in linear_runs(cell, 7, 12, **changes):
        evaluation = tic.evaluate(run, 256)
        yield {
            (cell, "pair_margin"): evaluation.by_pair(ordered=False).margin[["CD", "CE", "AG"]],
            (cell, "accuracy"): evaluation.by_group().accuracy[["adjacent", "inner"]],
        }


def softmax(n_items):
    """As many queries on a context as the preset has. Shown pairs can be copied, so ask others."""
    cell, changes = f"icl-far,items={n_items}", {"records": 10, "checkpoints": 0}
    folder = "icl-far"
    if n_items != 7:
        folder, changes = f"reach/{cell}", changes | {"n_items": n_items, "queries": 42}
    for run in study.runs("icl-far", folder, at_most=SOFTMAX_SEEDS, **changes):
        evaluation = tic.evaluate(run, 512)
        yield {
            (cell, "two_apart_accuracy"): from_the_ends(evaluation, 2, "accuracy"),
            (cell, "three_apart_accuracy"): from_the_ends(evaluation, 3, "accuracy"),
            (cell, "accuracy"): evaluation.by_group().accuracy[["adjacent", "inner"]],
        }


study = Study(__file__, __doc__, seeds=10)
results = [each for layers in SIZES for n in SIZES[layers] for each in chain(layers, n)]
for attention in ("linear", "softmax"):
    results += [*control(attention, sees_itself=False), *control(attention, sees_itself=True)]
results += [each for n_items in SOFTMAX_SIZES for each in softmax(n_items)]
table = over_seeds(results)

ACROSS = "Items from the nearer end"
plots = {}
for layers, sizes in {1: (4, 12), 2: (9, 10, 12), 3: (10, 12, 14)}.items():
    names = {f"layers={layers},items={n}": f"{n} items" for n in sizes}
    plot = lines(table, "link_margin", names, "Margin on a link", ACROSS)
    plots[f"Linear, {layers} layer{'s' * (layers > 1)}"] = plot.update_yaxes(range=[-0.15, 1.2])
names = {f"icl-far,items={n}": f"{n} items" for n in SOFTMAX_SIZES}
for name in ("two", "three"):
    plot = lines(table, f"{name}_apart_accuracy", names, "Accuracy", ACROSS)
    plots[f"Softmax, pairs {name} apart"] = plot
for plot in plots.values():
    plot.update_xaxes(dtick=1)
    for number, line in enumerate(plot.data):
        line.x = line.x + 0.08 * (number - 1)  # so that equal lines can all be seen
rows = table[table.name == "CE"].assign(name=lambda rows: rows.cell.str.split(",").str[0])
rows["cell"] = rows.cell.str.replace(r".*,", "the query ", regex=True)
plot = bars(rows, "pair_margin", "Margin on CE", "Attention")
for trace, grey in zip(plot.data, ("#555", "#bbb"), strict=True):
    trace.marker.color = grey
plots["Two layers, the control"] = plot
study.publish(table, plots, "How far from the ends a chain is ordered", columns=3, height=160)
