"""What the layers represent: a number line of items, their likeness, and a running answer."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.stats import rankdata
from sklearn.model_selection import PredefinedSplit

from ticircuits.boundary import checked
from ticircuits.circuits.metrics import output
from ticircuits.circuits.representations.geometry import (
    Vectors,
    by_pair,
    held_out_predictions,
    role_vectors,
)
from ticircuits.circuits.subject import Anatomy, Model
from ticircuits.errors import InputError
from ticircuits.intervals import mean_interval
from ticircuits.tasks import Episodes, TaskEpisodes

_PARTS = 8
_ROWS_AT_ONCE = 256
MAX_QUERIES = 4096


def _item_vectors(design: Float[np.ndarray, "batch item"], vectors: Vectors) -> Vectors:
    """Least squares for activation = constant + vector[first item] - vector[second item]."""
    return np.linalg.lstsq(design - design.mean(axis=0), vectors - vectors.mean(axis=0), 1e-8)[0]


@checked
def item_ranks(
    model: Model,
    episodes: TaskEpisodes,
    site: str = "resid_post",
    layer: int = -1,
    *,
    role: str = "query",
    head: int | None = None,
) -> pd.DataFrame:
    """The number line on which a site places the items, without being told their order.

    Each place in the hierarchy gets a vector, such that the activation is about the first item's
    minus the second's. So it works where the items are new in every episode. The line is the
    main axis of those vectors, found on half of the episodes and measured on the other half.

    Args:
        model: Any HookedTransformer.
        episodes: From `run.episodes`, with pairs that link all the items.
        site: As for `activations`.
        layer: Negative ones count back from the last.
        role: Whose tokens to average.
        head: At a site with heads, which one. By default they are joined.

    Returns:
        By item, its `position` with a 95% interval, scaled so that the ends are 1 apart and the
        top is positive. Every row also has the share of the activations' variance that is
        `explained`, and `inner_span`: the distance from the second item to the last but one. That
        is 2/3 for seven evenly spaced items, and 0 for a model that knows only the ends.

    Examples:
        >>> iwl = tic.load("iwl")
        >>> circuits.item_ranks(iwl.model, iwl.episodes(840)).position.is_monotonic_decreasing
        True
    """
    task, asked = episodes.origin.task, episodes.origin.batch.asked[:, 0].numpy()
    design = np.eye(task.n_items)[asked[:, 0]] - np.eye(task.n_items)[asked[:, 1]]
    [vectors] = role_vectors(model, episodes.with_same_classes(), [(site, layer)], role, head)
    turn = pd.Series(episodes.pairs).groupby(episodes.pairs).cumcount().to_numpy()
    parts = [turn % (2 * _PARTS) == 2 * number + 1 for number in range(_PARTS)]
    parts = [p for p in parts if p.any() and np.linalg.matrix_rank(design[p]) == task.n_items - 1]
    if not parts or not vectors.var(axis=0).sum() > 0:
        raise InputError(
            "item_ranks needs pairs that link all the items, each at least twice, and activations "
            "that differ between them. Try run.episodes(840)."
        )
    first, second = turn % 2 == 0, turn % 2 == 1
    axis = np.linalg.svd(_item_vectors(design[first], vectors[first]), full_matrices=False).Vh[0]
    positions = np.array([_item_vectors(design[part], vectors[part]) @ axis for part in parts])
    mean = positions.mean(axis=0)
    rows = [mean_interval(column) for column in (positions / (mean[0] - mean[-1])).T]
    names = pd.Index([task.name([item]) for item in range(task.n_items)], name="item")
    table = pd.DataFrame(rows, names, ["position", "position_low", "position_high"])
    table.attrs = {
        "explained": float((design[second] @ mean).var() / vectors[second].var(axis=0).sum()),
        "inner_span": float(table.position.iloc[1] - table.position.iloc[-2]),
    }
    return table.assign(**table.attrs)


def _arrangement(vectors: Vectors) -> tuple[Vectors, Float[np.ndarray, " pair_of_rows"]]:
    """Scaled so that a product of two gives linear centred kernel alignment (Kornblith et al.,
    2019), and the rank correlation of their distances."""
    centred = vectors - vectors.mean(axis=0)
    ranks = rankdata(torch.pdist(torch.tensor(vectors).contiguous()))
    ranks -= ranks.mean()
    size = np.linalg.norm(centred.T @ centred) ** 0.5
    return centred / (size or np.nan), ranks / (np.linalg.norm(ranks) or np.nan)


def _queries(episodes: Episodes) -> tuple:
    about = episodes.about()
    return tuple(sorted(set(about.pair)) if "pair" in about else about.index)


@checked
def similarity(
    models: Mapping[str, tuple[Model, Episodes]], site: str = "resid_post", *, role: str = "query"
) -> pd.DataFrame:
    """How alike the layers of some models arrange the same queries.

    Our episodes are averaged by pair, so each model brings its own. Others are matched row by row.

    Args:
        models: By name, a tuple of a HookedTransformer and its episodes.
        site: As for `activations`.
        role: Whose tokens to average.

    Returns:
        By model, layer, other_model and other_layer: linear `cka`, and `rsa`, the rank correlation
        between the two sets of distances.

    Examples:
        >>> circuits.similarity({"icl": (model, run.episodes(84))}).cka["icl", 1, "icl", 1].round(6)
        np.float64(1.0)
    """
    queries = {_queries(episodes) for _, episodes in models.values()}
    if len(queries) != 1 or not 3 <= len(order := queries.pop()) <= MAX_QUERIES:
        raise InputError(
            f"similarity needs the same 3 to {MAX_QUERIES:,} pairs, or episodes, for every model."
        )
    layers = {}
    for name, (model, episodes) in models.items():
        sites, about = Anatomy(model).sites(site), episodes.about()
        for layer, rows in enumerate(
            role_vectors(model, episodes.with_same_classes(), sites, role)
        ):
            layers[name, layer] = _arrangement(by_pair(rows, about).loc[list(order)].to_numpy())
    scores = {
        (*a, *b): (((first.T @ second) ** 2).sum(), first_ranks @ second_ranks)
        for a, (first, first_ranks) in layers.items()
        for b, (second, second_ranks) in layers.items()
    }
    index = pd.MultiIndex.from_tuples(
        scores, names=["model", "layer", "other_model", "other_layer"]
    )
    return pd.DataFrame(scores.values(), index, ["cka", "rsa"])


@checked
@torch.no_grad()
def running_answers(model: Model, episodes: Episodes, top: int = 0) -> pd.DataFrame:
    """The logit lens: what the model would say if it stopped after each layer.

    The model's own readout misses an answer that a layer holds in other coordinates. So where
    there are twice as many episodes as the model is wide, a linear lens is also fitted from each
    layer to the final output, and scored on episodes left out.

    Args:
        model: Any HookedTransformer.
        episodes: Any.
        top: How many of the leading tokens, or classes, to name.

    Returns:
        By episode and layer: the answer through the `readout`, its `margin`, any answer through
        the `lens`, and with `top` a tuple of that name.

    Examples:
        >>> list(circuits.running_answers(model, episodes))
        ['margin', 'readout']
    """
    anatomy = Anatomy(model)
    if not 0 <= top <= anatomy.d_out:
        raise InputError(f"top must be from 0 to the model's {anatomy.d_out} outputs, got {top}.")
    layers = role_vectors(model, episodes, anatomy.sites("resid_post"), "query")

    def outputs(vectors: Vectors) -> Iterator[torch.Tensor]:
        rows = torch.from_numpy(vectors).to(anatomy.device, anatomy.dtype)
        return map(anatomy.read_out, rows.split(_ROWS_AT_ONCE))

    def said(vectors: Vectors) -> np.ndarray:
        parts = map(output, outputs(vectors), episodes.chunks(_ROWS_AT_ONCE))
        return torch.cat(list(parts)).double().cpu().numpy()

    def leading(vectors: Vectors) -> list[tuple]:
        name = model.tokenizer.decode if model.tokenizer else int
        rows = torch.cat([each.topk(top).indices for each in outputs(vectors)])
        return [tuple(map(name, row)) for row in rows.tolist()]

    readouts, signs = list(map(said, layers)), episodes.answers.signs.cpu().numpy()
    columns: dict[str, list] = {
        "margin": [each * np.where(signs, signs, np.nan) for each in readouts],
        "readout": readouts,
    }
    if len(episodes) >= 2 * anatomy.d_model:
        folds = list(PredefinedSplit(np.arange(len(episodes)) % 5).split())
        if (classes := episodes.answers.classes) is not None and len(classes.unique(dim=0)) > 1:
            # Each episode is read along its own direction, so the lens predicts the whole stream.
            columns["lens"] = [said(held_out_predictions(v, layers[-1], folds)) for v in layers]
        else:
            columns["lens"] = [held_out_predictions(v, readouts[-1], folds) for v in layers]
    if top:
        columns["top"] = list(map(leading, layers))
    by_layer = {name: pd.DataFrame(dict(enumerate(each))) for name, each in columns.items()}
    table = pd.concat(by_layer, axis=1).stack(future_stack=True)
    return table.rename_axis(["episode", "layer"])
