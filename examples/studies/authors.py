"""Which head is essential in the authors' own five models, and is their circuit ours?"""

import runpy
import sys
from pathlib import Path

import pandas as pd
from common import Study, bars, over_seeds

import ticircuits as tic
from ticircuits import circuits
from ticircuits.intervals import share_interval

sys.path.append(str(Path(__file__).parents[1]))
theirs = runpy.run_module("authors_weights")
study = Study(__file__, __doc__, seeds=5, clone="the path of the authors' repository")


def numbers_of(model) -> tuple[dict, list]:
    """Also the 95% interval of each accuracy, over its episodes."""
    groups = theirs["answers_by_pair"](model).groupby("group").right
    episodes = theirs["adjacent"](model)
    scores, alone = circuits.head_scores(model, episodes), circuits.ablate_each(model, episodes)
    best = scores.previous_token.idxmax()
    intervals = {
        **{group: share_interval(each.to_numpy()) for group, each in groups},
        "without_previous_token": tuple(alone.loc[best].filter(like="accuracy")),
        "worst_other": tuple(alone.loc[alone.accuracy.drop(best).idxmin()].filter(like="accuracy")),
    }
    heads = {
        "previous_token": scores.previous_token[best],
        "previous_token_layer": best[0],
        "previous_token_head": best[1],
        "only_it_is_essential": circuits.essential_heads(alone) == [best],
        "least_induction": scores.induction[1].min(),
        "most_induction": scores.induction[1].max(),
        "r_figure_4d": theirs["kept_beside"](model, episodes, best[1]).corr(scores.induction[1]),
    }
    return heads, intervals


def circuit_of(learner) -> circuits.Circuit:
    searched, fresh = (learner.episodes(600, "adjacent", seed=seed).by_part() for seed in (0, 1))
    return circuits.find_circuit(learner.model, searched, fresh, by="role", method="resample")


def edges_by_role(circuit: circuits.Circuit) -> dict:
    """The edges of the induction circuit by kind, and how many others there are."""

    def depth(node):
        return node if isinstance(node, str) else node.layer

    kinds = {
        ("embed", 0, "v", "pair"): "pairs_to_layer_0",
        (0, 1, "k", "label"): "layer_0_to_keys",
        ("embed", 1, "q", "query"): "query_to_queries",
        ("embed", 1, "v", "label"): "labels_to_values",
        (1, "output", "readout", None): "layer_1_to_output",
    }
    counts = dict.fromkeys([*kinds.values(), "other"], 0)
    for sender, receiver, side, role in circuit.links:
        counts[kinds.get((depth(sender), depth(receiver), side, role), "other")] += 1
    in_first_layer = sum(head.layer == 0 for head in circuit.heads)
    return counts | {"edges": len(circuit), "layer_0_heads": in_first_layer, "r2": circuit.r2}


results, by_seed = [], []
for seed in range(study.options.seeds):
    paths = theirs["checkpoints"](Path(study.options.clone), seed)
    model = theirs["converted"](paths[max(paths)])
    heads, intervals = numbers_of(model)
    circuit = circuit_of(theirs["as_learner"](model))
    accuracies = {name: interval[0] for name, interval in intervals.items()}
    measures = {"accuracy": accuracies, "heads": heads, "circuit": edges_by_role(circuit)}
    results.append({("authors", measure): each for measure, each in measures.items()})
    cell = f"seed {seed}", "transformer"
    by_seed += [(*cell, "accuracy", name, *each, 1) for name, each in intervals.items()]
    by_seed += [(*cell, "heads", name, float(x), None, None, 1) for name, x in heads.items()]

ours = circuit_of(tic.load("classification"))
results.append({("classification", "circuit"): edges_by_role(ours)})
table = over_seeds(results)
table = table[~table.name.isin(["previous_token_head"])]
edges = table[~table.name.isin(["edges", "layer_0_heads", "r2"])]
edges = edges.assign(name=edges.name.str.replace("_", " "))
words = {"authors": "the authors' five models", "classification": "our shipped classifier"}
plots = {"By kind": bars(edges, "circuit", "Edges", words=words)}
table = pd.concat([table, pd.DataFrame(by_seed, columns=table.columns)])
study.publish(table, plots, "The edges of the circuit for adjacent pairs")
