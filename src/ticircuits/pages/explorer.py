"""The numbers behind a report's explorer. They are computed here, and no model runs in the page."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from ticircuits import circuits
from ticircuits.circuits.intervening.ablation import scores_without
from ticircuits.circuits.subject import Model, subject_for
from ticircuits.tasks import Episodes
from ticircuits.tasks.counterfactuals import with_queries

_MOST_QUERIES, _MOST_NUMBERS = 90, 120_000


def _rounded(values: torch.Tensor) -> list:
    return values.double().round(decimals=2).tolist()


@torch.no_grad()
def one_context(model: Model, episode: Episodes, scores: pd.DataFrame) -> dict[str, Any]:
    """Every query after one context. The context's rows of attention are stored once."""
    task, n_tokens = episode.origin.task, episode.tokens.shape[1]
    pairs = task.pairs[:: 1 + (len(task.pairs) - 1) // _MOST_QUERIES]
    episodes = with_queries(episode, pairs)
    notable = scores.max(axis=1).nlargest(max(4, _MOST_NUMBERS // n_tokens**2))
    heads = sorted(circuits.Head(*head) for head in notable.index)
    layers = sorted({head.layer for head in heads})
    outputs, parts = [], []
    for chunk in episodes.chunks(16):
        said, kept = circuits.forward(model, chunk, keep=[("pattern", layer) for layer in layers])
        outputs += circuits.output(said, chunk).tolist()
        parts.append(torch.stack([kept["pattern", layer][:, head] for layer, head in heads], 1))
    patterns = torch.cat(parts).cpu()
    differs = (patterns - patterns[0]).abs().amax(dim=(0, 1, 3)) > 0.004
    shared = int(differs.int().argmax()) if differs.any() else n_tokens - 1
    queries = [
        {
            "pair": task.name(pair),
            "group": task.group(pair).replace("_", " "),
            "answer": task.answer(pair),
            "output": round(outputs[number], 2),
            "tokens": episodes.token_names(number),
            "rows": _rounded(patterns[number, :, shared:]),
        }
        for number, pair in enumerate(pairs)
    ]
    return {
        "heads": list(map(str, heads)),
        "all_heads": len(heads) == len(scores),
        "context": _rounded(patterns[0, :, :shared]),
        "limit": max(1.0, patterns.abs().max().item()),
        "causal": not patterns.triu(1).any(),
        "queries": queries,
    }


def switches(model: Model, episodes: Episodes) -> dict[str, Any]:
    """Each pair's margin, and how zeroing each last-layer head changes it.

    With nothing but the readout after those heads, the changes add up exactly.
    """
    subject = subject_for(model, episodes)
    heads, task = subject.graph.heads_of(subject.last), episodes.origin.task
    sets = [*([head] for head in heads), heads]
    margins = scores_without(subject, episodes, "zero", circuits.margin, [sets]).numpy()
    names = ["".join(sorted(pair)) for pair in episodes.pairs]
    means = pd.DataFrame(margins.T).groupby(np.array(names), sort=False).mean()
    changes = means.iloc[:, 1:].sub(means[0], axis=0).to_numpy()
    return {
        "episodes": len(episodes),
        "pairs": list(means.index),
        "groups": [task.group(pair) for pair in task.select(*means.index)],
        "margins": means[0].round(3).tolist(),
        "heads": list(map(str, heads)),
        "changes": changes[:, :-1].T.round(3).tolist(),
        "add_up": np.allclose(changes[:, :-1].sum(axis=1), changes[:, -1], atol=1e-3),
    }
