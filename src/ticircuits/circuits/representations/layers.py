"""What the layers represent: a number line of items, their likeness, and a running answer."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from scipy.spatial.distance import pdist

from ticircuits.circuits.representations.geometry import (
    Vectors,
    correlation,
    held_out_predictions,
    role_vectors,
)
from ticircuits.circuits.subject import Model, plain_subject
from ticircuits.errors import InputError
from ticircuits.intervals import mean_interval
from ticircuits.tasks import Episodes
from ticircuits.tasks.counterfactuals import with_same_classes

_PARTS = 8


def _item_vectors(design: Float[np.ndarray, "batch item"], vectors: Vectors) -> Vectors:
    """Least squares for activation = constant + vector[first item] - vector[second item]."""
    return np.linalg.lstsq(design - design.mean(axis=0), vectors - vectors.mean(axis=0), 1e-8)[0]


def item_ranks(
    model: Model,
    episodes: Episodes,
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
        model, site, layer, role, head: As for `site_vectors`.
        episodes: Of ours, with pairs that link all the items.

    Returns:
        By item, its `position` with a 95% interval, scaled so that the ends are 1 apart and the
        top is positive. `attrs` has the share of the activations' variance that is `explained`,
        and `inner_span`: the distance from the second item to the last but one. That is 2/3 for
        seven evenly spaced items, and 0 for a model that knows only the ends.

    Examples:
        >>> iwl = tic.load("iwl")
        >>> circuits.item_ranks(iwl.model, iwl.episodes(840)).position.is_monotonic_decreasing
        True
    """
    task, asked = episodes.origin.task, episodes.origin.batch.asked[:, 0].numpy()
    design = np.eye(task.n_items)[asked[:, 0]] - np.eye(task.n_items)[asked[:, 1]]
    [vectors] = role_vectors(model, with_same_classes(episodes), [(site, layer)], role, head)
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
    return table


def _cka(first: Vectors, second: Vectors) -> float:
    """Linear centred kernel alignment (Kornblith et al., 2019)."""
    a, b = (centred @ centred.T for centred in (x - x.mean(axis=0) for x in (first, second)))
    return float((a * b).sum() / ((np.linalg.norm(a) * np.linalg.norm(b)) or np.nan))


def similarity(
    models: Mapping[str, tuple[Model, Episodes]], site: str = "resid_post", *, role: str = "query"
) -> pd.DataFrame:
    """How alike the layers of some models arrange the same queries.

    Our episodes are averaged by pair, so each model brings its own. Others are matched row by row.

    Args:
        models: By name, a model and its episodes.
        site, role: As for `site_vectors`.

    Returns:
        By model, layer, other_model and other_layer: linear `cka`, and `rsa`, the rank correlation
        between the two sets of distances.

    Examples:
        >>> circuits.similarity({"icl": (model, run.episodes(84))}).cka["icl", 1, "icl", 1].round(6)
        np.float64(1.0)
    """
    layers: dict[tuple[str, int], pd.DataFrame] = {}
    for name, (model, episodes) in models.items():
        sites = plain_subject(model).sites(site)
        for layer, vectors in enumerate(
            role_vectors(model, with_same_classes(episodes), sites, role)
        ):
            rows = pd.DataFrame(vectors)
            layers[name, layer] = (
                rows.groupby(np.array(episodes.pairs)).mean() if episodes.has_origin else rows
            )
    queries = {tuple(rows.index) for rows in layers.values()}
    if len(queries) != 1 or not 3 <= len(queries.pop()) <= 4096:
        raise InputError(
            "similarity needs the same 3 to 4,096 pairs, or episodes, for every model."
        )
    ranked = {key: pd.Series(pdist(rows)).rank() for key, rows in layers.items()}
    scores = {
        (*a, *b): (
            _cka(layers[a].to_numpy(), layers[b].to_numpy()),
            correlation(ranked[a], ranked[b]),
        )
        for a in layers
        for b in layers
    }
    index = pd.MultiIndex.from_tuples(
        scores, names=["model", "layer", "other_model", "other_layer"]
    )
    return pd.DataFrame(scores.values(), index, ["cka", "rsa"])


@torch.no_grad()
def running_answers(model: Model, episodes: Episodes) -> pd.DataFrame:
    """What the model would say if it stopped after each layer.

    The model's own readout misses an answer that a layer holds in other coordinates. So a linear
    lens is also fitted from each layer to the final output, and scored on episodes left out.

    Args:
        model: Any HookedTransformer.
        episodes: Several times as many as the model is wide, for the lens.

    Returns:
        By episode and layer: the answer through the `readout`, and through the `lens`.

    Examples:
        >>> circuits.running_answers(model, episodes).shape
        (96, 2)
    """
    subject = plain_subject(model, episodes)
    if len(episodes) < 10:
        raise InputError("A lens needs at least 10 episodes.")
    layers = role_vectors(model, episodes, subject.sites("resid_post"), "query")

    def said(vectors: Vectors) -> np.ndarray:
        rows = torch.from_numpy(vectors).to(subject.device, subject.dtype)
        pieces = zip(episodes.to(subject.device).chunks(256), rows.split(256), strict=True)
        outputs = [part.answers.output(subject.read_out(resid)) for part, resid in pieces]
        return torch.cat(outputs).double().cpu().numpy()

    readouts, fold = [said(vectors) for vectors in layers], np.arange(len(episodes)) % 5
    folds = [(np.flatnonzero(fold != n), np.flatnonzero(fold == n)) for n in range(5)]
    if (classes := episodes.answers.classes) is not None and len(classes.unique(dim=0)) > 1:
        # Each episode is read along its own direction, so the lens predicts the whole stream.
        lenses = [said(held_out_predictions(vectors, layers[-1], folds)) for vectors in layers]
    else:
        lenses = [held_out_predictions(vectors, readouts[-1], folds) for vectors in layers]
    index = pd.MultiIndex.from_product(
        [range(len(episodes)), range(len(layers))], names=["episode", "layer"]
    )
    columns = {"readout": np.stack(readouts, 1).ravel(), "lens": np.stack(lenses, 1).ravel()}
    return pd.DataFrame(columns, index)
