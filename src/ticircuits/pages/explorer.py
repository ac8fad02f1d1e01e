"""The numbers behind a report's explorer. They are computed here, and no model runs in the page."""

from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from ticircuits import circuits
from ticircuits.behaviour.evaluation import Evaluation
from ticircuits.behaviour.own_model import Learner
from ticircuits.circuits.counterfactuals import with_queries
from ticircuits.circuits.edges.circuit import with_roles
from ticircuits.config import Pair
from ticircuits.language import LanguageModel
from ticircuits.run import Run
from ticircuits.tasks import TaskEpisodes

_CONTEXTS, _MOST_QUERIES, _MOST_NUMBERS = 3, 90, 60_000
_FLOATS_A_PASS = 50_000_000


def _in_percent(patterns: Float[Tensor, "head row key"]) -> list:
    """Whole numbers keep the page small."""
    return (100 * patterns).round().long().tolist()


def _heads(scores: pd.DataFrame, first: tuple[int, int], n_tokens: int) -> list[circuits.Head]:
    """As many as the page has room for, from the top of each score."""
    notable = (
        scores.rank(ascending=False).min(axis=1).nsmallest(max(4, _MOST_NUMBERS // n_tokens**2))
    )
    return sorted(circuits.Head(*head) for head in {first, *notable.index})


def _context(
    learner: Run | Learner,
    episode: TaskEpisodes,
    pairs: list[Pair],
    heads: list[circuits.Head],
) -> dict[str, Any]:
    """Every query after one context. The rows of attention that they share are stored once."""
    episodes, layers = with_queries(episode, pairs), sorted({head.layer for head in heads})
    outputs, parts = [], []
    cfg, n_tokens = learner.model.cfg, episodes.tokens.shape[1]
    at_once = max(1, _FLOATS_A_PASS // (len(layers) * cfg.n_heads * n_tokens**2))
    for chunk in episodes.chunks(at_once):  # the queries of a chunk share their context's pass
        said, kept = circuits.forward(learner.model, chunk, keep=[("pattern", n) for n in layers])
        outputs += circuits.output(said, chunk).tolist()
        parts.append(torch.stack([kept["pattern", layer][:, head] for layer, head in heads], 1))
    patterns = torch.cat(parts).cpu()
    differs = (patterns - patterns[0]).abs().amax(dim=(0, 1, 3)) > 0.004
    shared = int(differs.int().argmax()) if differs.any() else len(differs) - 1
    queries = [
        {
            "output": float(f"{outputs[number]:.4g}"),
            "tokens": episodes.token_names(number),
            "rows": _in_percent(patterns[number, :, shared:]),
        }
        for number in range(len(pairs))
    ]
    words = {}
    if isinstance(learner, LanguageModel):
        numbers = episode.origin.batch.vectors[0, : learner.task.n_items, 0].long().tolist()
        words = {learner.task.name([n]): learner.layout.words[w] for n, w in enumerate(numbers)}
    return {"rows": _in_percent(patterns[0, :, :shared]), "queries": queries, "words": words}


@torch.no_grad()
def explorer(
    learner: Run | Learner,
    evaluation: Evaluation,
    scores: pd.DataFrame,
    first: tuple[int, int],
    why_first: str,
) -> dict[str, Any]:
    """A few contexts with every query, and each pair's accuracy. It opens on the head `first`."""
    task, table = evaluation.task, evaluation.by_pair()
    pairs = list(task.pairs[:: 1 + (len(task.pairs) - 1) // _MOST_QUERIES])
    episodes = learner.episodes(_CONTEXTS, hold_out_query=False)
    heads = _heads(scores, first, episodes.tokens.shape[1])
    roles = with_roles(scores).role.replace("other", "").str.replace("_", " ")
    accuracies = table.accuracy.dropna().map("{:.1%}".format)
    return {
        "heads": [{"name": str(head), "role": roles[head]} for head in heads],
        "first": str(circuits.Head(*first)),
        "why_first": why_first,
        "all_heads": len(heads) == len(scores),
        "pairs": [
            {
                "name": task.name(pair),
                "group": task.group(pair).replace("_", " "),
                "answer": task.answer(pair),
                "accuracy": accuracies.get(task.name(pair)),
            }
            for pair in pairs
        ],
        "evaluated": len(evaluation.outputs),
        "holds_out": isinstance(learner, Run) and learner.config.task.hold_out_query,
        "in_weights": learner.source == "weights",
        "removes_bias": isinstance(learner, LanguageModel) and learner.removes_bias,
        "contexts": [_context(learner, episodes[n], pairs, heads) for n in range(_CONTEXTS)],
    }
