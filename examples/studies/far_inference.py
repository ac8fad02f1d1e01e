"""Does icl-far infer at other sizes, and what does it say when the chain is cut?"""

from itertools import permutations

import torch
from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits


def share_of_orders(batch):
    """Of all the orders that fit the first context, the share in which C beats E."""
    items, shown = batch.shown[0].unique(return_inverse=True)
    ranks = torch.tensor(list(permutations(range(len(items)))))
    fits = ((ranks[:, shown[:, 1]] - ranks[:, shown[:, 0]]).sign() == batch.labels[0]).all(dim=1)
    return (ranks[fits, 2] < ranks[fits, 4]).float().mean().item()


def cut_chain(run):
    """With CD cut, nothing says how C and E compare. Ridge regression still has an opinion."""
    model, ce = run.model, run.episodes(256, ["CE", "EC"])
    found = {}
    for name, episodes in {"whole": ce, "CD cut": circuits.break_link(ce, "CD")}.items():
        ridge = tic.reference.ridge()(episodes.origin.batch)[:, 0] * ce.targets.cpu()
        found.setdefault(("model", "broken"), {})[name] = circuits.measure(model, episodes)
        found.setdefault(("ridge", "broken"), {})[name] = (ridge > 0).float().mean().item()
        found.setdefault(("all orders", "broken"), {})[name] = share_of_orders(
            episodes.origin.batch
        )
    return found


def other_sizes(run):
    """Eight items are left out. Adjacent pairs show whether the new length alone is the trouble."""
    folder = study.options.runs / "models/icl-far-sizes" / f"seed_{run.config.seed}"
    settings = {"train_sizes": "5+6+9", "steps": 1600, "lr": 4e-3, "seed": run.config.seed}
    tuned = tic.train("icl-far", start=run, out=folder, **settings)
    found = {}
    for name, each in {"trained on 7": run, "also on 5, 6, 9": tuned}.items():
        for n_items in (5, 6, 7, 8, 9):
            accuracy = (
                tic.evaluate(each, 256, n_items=n_items, extrapolate=True).by_group().accuracy
            )
            for group in ("adjacent", "inner"):
                found.setdefault((name, group), {})[n_items] = accuracy[group]
    return found


study = Study(__file__, __doc__)
runs = study.runs("icl-far", records=10, checkpoints=0)
table = over_seeds([cut_chain(run) | other_sizes(run) for run in runs])
words = {"model": "the model", "ridge": "ridge regression", "all orders": "all orders that fit"}
plots = {
    "Inner pairs at other sizes": bars(table, "inner", "Accuracy", "Items"),
    "A broken chain": bars(table, "broken", "Share that say C beats E", words=words),
}
study.publish(table, plots, "The limits of training on far pairs")
