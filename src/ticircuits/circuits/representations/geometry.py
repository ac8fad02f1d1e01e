"""The geometry of activations: principal components, linear probes and steering.

Where classes stand for the answers at random, every episode is first given the same two.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from torch import Tensor

from ticircuits.boundary import checked
from ticircuits.circuits.metrics import Metric, metric_name, output, score
from ticircuits.circuits.subject import Anatomy, Model, subject_for
from ticircuits.circuits.subject.cache import HEAD_SITES, Patch, Site
from ticircuits.errors import InputError, require_choice
from ticircuits.runtime import generator
from ticircuits.tasks import Episodes

Values = Float[Tensor, " batch"] | None
Vectors = Float[np.ndarray, "batch feature"]
_FOLDS = 5


def role_mean(values: Tensor, episodes: Episodes, role: str) -> Float[Tensor, "batch feature"]:
    mask = episodes.role(role)
    shares = mask.to(values) / mask.sum(dim=1, keepdim=True)
    return (shares[:, None] @ values.flatten(2))[:, 0]


def require_features(episodes: Episodes, site: str, role: str) -> None:
    """Every episode must have a vector there, and its entries must mean the same in all."""
    episodes.require_role(role)
    if site == "pattern" and not episodes.real_tokens.all():
        raise InputError(
            "A pattern has an entry for each token, so as a vector it needs prompts of one length."
        )


@torch.no_grad()
def role_vectors(
    model: Model, episodes: Episodes, sites: Sequence[Site], role: str, head: int | None = None
) -> list[Vectors]:
    """`site_vectors` for several sites, from one pass."""
    subject = subject_for(model, episodes)
    keys = [subject.anatomy.site(*site) for site in sites]
    for name, layer in keys:
        require_features(episodes, name, role)
        if head is not None:
            require_choice("site with heads", name, HEAD_SITES)
            subject.graph.check_heads([(layer, head)])

    def means(chunk: Episodes) -> list[Tensor]:
        if role == "query" and all(name in ("resid_pre", "resid_post") for name, _ in keys):
            return [each.cpu() for each in subject.streams_at_answer(chunk, keys)]
        values = subject.activations(chunk, keys)
        if head is not None:
            values = {key: subject.anatomy.per_head(values[key])[:, :, head] for key in keys}
        return [role_mean(values[key], chunk, role).cpu() for key in keys]

    parts = subject.map_chunks(episodes, means)
    return [torch.cat(found).double().numpy() for found in zip(*parts, strict=True)]


@checked
def site_vectors(
    model: Model,
    episodes: Episodes,
    site: str = "resid_post",
    layer: int = -1,
    role: str = "query",
    head: int | None = None,
) -> Vectors:
    """One vector for each episode: a site's mean over the tokens of a role.

    Args:
        model: Any HookedTransformer.
        episodes: Each must have a token of that role.
        site: As for `activations`.
        layer: Negative ones count back from the last.
        role: Whose tokens to average.
        head: At a site with heads, which one. By default they are joined.

    Returns:
        A NumPy array with a row for each episode.

    Examples:
        >>> circuits.site_vectors(model, episodes, "z", 1, head=0).shape
        (48, 16)
    """
    return role_vectors(model, episodes, [(site, layer)], role, head)[0]


def by_pair(vectors: Vectors, about: pd.DataFrame) -> pd.DataFrame:
    """The mean for each query pair, of episodes that have pairs."""
    rows = pd.DataFrame(vectors, about.index)
    return rows.groupby(about.pair, sort=False).mean() if "pair" in about else rows


def correlation(first: pd.Series, second: pd.Series) -> float:
    return float(first.corr(second)) if first.std() > 0 and second.std() > 0 else np.nan


@checked
def pca(
    model: Model,
    episodes: Episodes,
    site: str = "resid_post",
    layer: int = -1,
    *,
    role: str = "query",
    head: int | None = None,
    n_components: int = 2,
    average: bool = True,
) -> pd.DataFrame:
    """Principal components, centred but not scaled. The defaults are the paper's A.6.

    Args:
        model: Any HookedTransformer.
        episodes: Each must have a token of that role.
        site: As for `activations`.
        layer: Negative ones count back from the last.
        role: Whose tokens to average.
        head: At a site with heads, which one. By default they are joined.
        n_components: How many.
        average: First average our episodes by query pair. That removes the variance due to the
            items drawn, so PC1's share grows with the number of episodes.

    Returns:
        By pair or episode: `PC1`, `PC2`, ..., the `target`, and for our episodes the `group` and
        `signed_distance`. Every row also has each component's share of the variance, such as
        `PC1_explained`, and PC1's correlation with signed distance: `r` over all pairs, and
        `r_inner` over inner ones. So does `attrs`.

    Examples:
        >>> circuits.pca(model, run.episodes(84)).shape
        (42, 9)
    """
    rows = site_vectors(model, episodes.with_same_classes(), site, layer, role, head)
    about = episodes.about()
    vectors = by_pair(rows, about) if average else pd.DataFrame(rows)
    if average and "pair" in about:
        about = about.groupby("pair", sort=False).first()
    if not 1 <= n_components <= min(len(vectors) - 1, vectors.shape[1]):
        raise InputError(f"Cannot take {n_components} components of {vectors.shape} activations.")
    if not vectors.var().sum() > 0:
        raise InputError("These activations are the same in every episode: there is no variance.")
    fitted = PCA(n_components, svd_solver="full").fit(vectors.to_numpy())
    names = [f"PC{number + 1}" for number in range(n_components)]
    table = about.join(pd.DataFrame(fitted.transform(vectors.to_numpy()), about.index, names))
    are_classes = episodes.foils is not None  # whose numbers are in no order
    guide = table.get("signed_distance", table.target * (np.nan if are_classes else 1))
    if correlation(table.PC1, guide) < 0:  # a component's sign is arbitrary
        table["PC1"] *= -1
    inner = table.group == "inner" if "group" in table else []
    explained = fitted.explained_variance_ratio_.tolist()
    order = {
        "r": correlation(table.PC1, guide),
        "r_inner": correlation(table.PC1[inner], guide[inner]),
    }
    shares = {f"{name}_explained": share for name, share in zip(names, explained, strict=True)}
    table = table.assign(**shares, **order)
    table.attrs = {"explained": explained, **order}
    return table


def _values(episodes: Episodes, values: Values) -> np.ndarray:
    array = (
        (episodes.default_values() if values is None else values).detach().cpu().double().numpy()
    )
    if array.shape != (len(episodes),) or not array.std() > 0:
        raise InputError(f"values must have shape ({len(episodes)},), and not all be equal.")
    return array


def folds_of(episodes: Episodes) -> list[tuple[np.ndarray, np.ndarray]]:
    """A pair is held out whole, in both orders, so a fit cannot pass by recognising the pair."""
    about = episodes.about()
    if "pair" in about:
        groups = ["".join(sorted(pair)) for pair in about.pair]
    else:
        groups = episodes.fingerprints.tolist()
    if len(set(groups)) < 3:
        raise InputError("A cross-validated probe needs at least 3 different pairs.")
    return list(GroupKFold(min(_FOLDS, len(set(groups)))).split(groups, groups=groups))


def held_out_predictions(vectors: Vectors, wanted: np.ndarray, folds: list) -> np.ndarray:
    """Of a ridge regression for each column of `wanted`."""
    penalties = np.logspace(-3, 4, 8) * (vectors.var(axis=0).mean() + 1e-12)
    ridge = RidgeCV(penalties, alpha_per_target=True)
    predicted = cross_val_predict(ridge, vectors, wanted, cv=folds)
    return predicted.reshape(wanted.shape)


@checked
def probe(
    model: Model,
    episodes: Episodes,
    site: str = "resid_post",
    *,
    role: str = "query",
    values: Values = None,
    seed: int = 0,
) -> pd.DataFrame:
    """How well a ridge regression reads a value from each layer, beside two controls.

    A probe shows what can be read, and not what the model uses. Where an untrained model scores
    as well, it shows nothing about training.

    Args:
        model: Any HookedTransformer.
        episodes: Each must have a token of that role.
        site: As for `activations`.
        role: Whose tokens to average.
        values: One for each episode. By default signed distance, or your own episodes' targets.
        seed: For the controls.

    Returns:
        By layer, the cross-validated `r2`, `shuffled_r2` for shuffled values, and `untrained_r2`
        for the same architecture with initial weights.

    Examples:
        >>> list(circuits.probe(model, run.episodes(84)))
        ['r2', 'shuffled_r2', 'untrained_r2']
    """
    anatomy, folds = Anatomy(model), folds_of(episodes)
    wanted = _values(episodes, values)
    episodes = episodes.with_same_classes()
    both = np.stack([wanted, np.random.default_rng(seed).permutation(wanted)], axis=1)

    def scores(of: Model, targets: np.ndarray) -> np.ndarray:
        layers = role_vectors(of, episodes, anatomy.sites(site), role)
        fits = (held_out_predictions(vectors, targets, folds) for vectors in layers)
        return np.array([r2_score(targets, fit, multioutput="raw_values") for fit in fits])

    columns = np.hstack(
        [scores(model, both), scores(anatomy.description.untrained(seed), both[:, :1])]
    )
    return pd.DataFrame(columns, columns=["r2", "shuffled_r2", "untrained_r2"]).rename_axis("layer")


@checked
def find_direction(
    model: Model,
    episodes: Episodes,
    site: str = "resid_post",
    layer: int = -1,
    *,
    role: str = "query",
    values: Values = None,
) -> Float[Tensor, " feature"]:
    """How the activations change, on average, with one unit of a value.

    Args:
        model: Any HookedTransformer.
        episodes: Each must have a token of that role.
        site: As for `activations`.
        layer: Negative ones count back from the last.
        role: Whose tokens to average.
        values: One for each episode. By default signed distance, or your own episodes' targets.

    Returns:
        A vector, for `steer` or `interchange`.

    Examples:
        >>> circuits.find_direction(model, run.episodes(84)).shape
        torch.Size([128])
    """
    wanted = _values(episodes, values)
    centred = wanted - wanted.mean()
    vectors = site_vectors(model, episodes.with_same_classes(), site, layer, role)
    return torch.from_numpy(centred @ vectors / (centred @ centred)).float()


@checked
@torch.no_grad()
def steer(
    model: Model,
    episodes: Episodes,
    direction: Float[Tensor, " feature"],
    site: str = "resid_post",
    layer: int = -1,
    *,
    strengths: Sequence[float] = (-4, -2, -1, 0, 1, 2, 4),
    role: str = "query",
    metric: Metric = output,
    seed: int = 0,
) -> pd.DataFrame:
    """Add a direction to the activations, to see if the model uses it.

    Args:
        model: Any HookedTransformer.
        episodes: Each must have a token of that role.
        direction: Such as from `find_direction`.
        site: As for `activations`.
        layer: Negative ones count back from the last.
        strengths: The multiples of it to add.
        role: At whose tokens to add it.
        metric: By default the output, since steering pushes one way whatever the answer.
        seed: For the control.

    Returns:
        By strength, the mean metric when `steered`, and with a `random` direction of equal length.

    Examples:
        >>> circuits.steer(model, episodes, torch.ones(128), strengths=[0, 1]).shape
        (2, 2)
    """
    episodes = episodes.with_same_classes()
    subject = subject_for(model, episodes)
    key, direction = subject.anatomy.site(site, layer), direction.flatten().float().cpu()
    noise = torch.randn(len(direction), generator=generator(seed, "steering"))
    vectors = {"steered": direction, "random": noise * direction.norm() / noise.norm()}
    require_features(episodes, site, role)

    def sums(chunk: Episodes) -> np.ndarray:
        cache = subject.prepare(chunk, [site])
        values = cache[key]
        if len(direction) != (width := values[0, 0].numel()):
            raise InputError(f"A direction at '{site}' has {width} entries, not {len(direction)}.")

        def total(push: Tensor) -> float:
            patch = Patch(key, values + push.to(values).view(values.shape[2:]), chunk.role(role))
            return score(metric, subject.outputs_with(cache, patch), chunk).sum().item()

        return np.array([[total(each * v) for v in vectors.values()] for each in strengths])

    means = sum(subject.map_chunks(episodes, sums)) / len(episodes)
    table = pd.DataFrame(means, pd.Index(strengths, name="strength"), list(vectors))
    table.attrs = {"metric": metric_name(metric)}
    return table
