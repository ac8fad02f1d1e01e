"""The geometry of activations: principal components, linear probes and steering."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.decomposition import PCA
from sklearn.linear_model import RidgeCV
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from torch import Tensor
from transformer_lens import HookedTransformer

from ticircuits.circuits.running import (
    HEAD_SITES,
    Metric,
    activations,
    check_heads,
    check_layer,
    chunks,
    forward,
    hook_name,
    labelled,
    metric_name,
    output,
    position_first,
    score,
)
from ticircuits.errors import InputError, require_choice
from ticircuits.runtime import generator
from ticircuits.tasks import Episodes

Values = Float[Tensor, " batch"] | None
_FOLDS = 5


def _role_mask(episodes: Episodes, role: str) -> Tensor:
    require_choice("role", role, episodes.roles)
    if not episodes.roles[role].any(dim=1).all():
        raise InputError(f"Some of these episodes have no '{role}' token.")
    return episodes.roles[role]


def site_vectors(
    model: HookedTransformer,
    episodes: Episodes,
    site: str = "resid_post",
    layer: int = -1,
    role: str = "query",
    head: int | None = None,
) -> Float[np.ndarray, "batch feature"]:
    """Each episode's mean over a role's tokens. Heads are joined unless one is named."""
    if head is not None:
        require_choice("site with heads", site, HEAD_SITES)
        check_heads(model, [(check_layer(model, layer), head)])
    rows = []
    for chunk in chunks(model, episodes):
        values = position_first(site, activations(model, chunk, site, layer))
        values = (values if head is None else values[:, :, head]).flatten(2).double()
        mask = _role_mask(chunk, role).cpu()[..., None]
        rows.append((values * mask).sum(dim=1) / mask.sum(dim=1))
    return torch.cat(rows).numpy()


def _correlation(first: pd.Series, second: pd.Series) -> float:
    return float(first.corr(second)) if first.std() > 0 and second.std() > 0 else np.nan


def pca(
    model: HookedTransformer,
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

    With `average`, our episodes are first averaged by query pair, which removes the variance
    due to the items that were drawn. `attrs` has the `explained` variance, and PC1's correlation
    with signed distance: `r` over all pairs and `r_inner` over inner ones.
    """
    vectors = pd.DataFrame(site_vectors(model, episodes, site, layer, role, head))
    about = pd.DataFrame({"target": episodes.answers.signs.tolist()}).rename_axis("episode")
    if episodes.has_origin:
        distances = episodes.signed_distances.tolist()
        about = about.assign(pair=episodes.pairs, group=episodes.groups, signed_distance=distances)
        if average:
            vectors = vectors.groupby(about.pair, sort=False).mean()
            about = about.groupby("pair", sort=False).first()
    if not 1 <= n_components <= min(len(vectors) - 1, vectors.shape[1]):
        raise InputError(f"Cannot take {n_components} components of {vectors.shape} activations.")
    if not vectors.var().sum() > 0:
        raise InputError("These activations are the same in every episode: there is no variance.")
    fitted = PCA(n_components, svd_solver="full").fit(vectors)
    names = [f"PC{number + 1}" for number in range(n_components)]
    table = about.join(pd.DataFrame(fitted.transform(vectors), about.index, names))
    guide = table.get("signed_distance", table.target)
    if _correlation(table.PC1, guide) < 0:  # a component's sign is arbitrary
        table["PC1"] *= -1
    inner = table.group == "inner" if episodes.has_origin else np.zeros(len(table), bool)
    return labelled(
        table,
        "pca",
        explained=fitted.explained_variance_ratio_.tolist(),
        r=_correlation(table.PC1, guide),
        r_inner=_correlation(table.PC1[inner], guide[inner]),
    )


def _values(episodes: Episodes, values: Values) -> np.ndarray:
    if values is None:
        values = episodes.signed_distances if episodes.has_origin else episodes.targets
        if episodes.has_origin and not episodes.targets.all():
            raise InputError("Undetermined pairs have no signed distance. Leave them out.")
    array = torch.as_tensor(values).cpu().double().numpy()
    if array.shape != (len(episodes),) or not array.std() > 0:
        raise InputError(f"values must have shape ({len(episodes)},), and not all be equal.")
    return array


def probe(
    model: HookedTransformer,
    episodes: Episodes,
    site: str = "resid_post",
    *,
    role: str = "query",
    values: Values = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Cross-validated R² of a ridge probe at each layer, beside one fitted to shuffled values.

    `values` defaults to signed distance, or to the targets of your own episodes. A pair is held
    out whole, in both orders, so a probe cannot pass by recognising the pair.
    """
    wanted = _values(episodes, values)
    groups = (
        ["".join(sorted(p)) for p in episodes.pairs] if episodes.has_origin else range(len(wanted))
    )
    if len(set(groups)) < 3:
        raise InputError("A cross-validated probe needs at least 3 different pairs.")
    folds = list(GroupKFold(min(_FOLDS, len(set(groups)))).split(wanted, groups=list(groups)))
    controls = {"r2": wanted, "shuffled_r2": np.random.default_rng(seed).permutation(wanted)}
    rows = []
    for layer in range(model.cfg.n_layers):
        vectors = site_vectors(model, episodes, site, layer, role)
        ridge = RidgeCV(np.logspace(-3, 4, 8) * (vectors.var(axis=0).mean() + 1e-12))
        rows.append(
            {
                n: r2_score(y, cross_val_predict(ridge, vectors, y, cv=folds))
                for n, y in controls.items()
            }
        )
    return labelled(pd.DataFrame(rows).rename_axis("layer"), "probe", site=site)


def find_direction(
    model: HookedTransformer,
    episodes: Episodes,
    site: str = "resid_post",
    layer: int = -1,
    *,
    role: str = "query",
    values: Values = None,
) -> Float[Tensor, " feature"]:
    """How the activations change, on average, with one unit of `values` (see `probe`)."""
    centred = _values(episodes, values) - _values(episodes, values).mean()
    vectors = site_vectors(model, episodes, site, layer, role)
    return torch.from_numpy(centred @ vectors / (centred @ centred)).float()


def _push(site: str, mask: Tensor, vector: Tensor, activation: Tensor) -> Tensor:
    values = position_first(site, activation)
    if vector.numel() != values[0, 0].numel():
        raise InputError(
            f"A direction at '{site}' has {values[0, 0].numel()} entries, not {len(vector)}."
        )
    return position_first(
        site, values + (mask[..., None] * vector.to(values)).reshape(values.shape)
    )


@torch.no_grad()
def steer(
    model: HookedTransformer,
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
    """The metric with strength * direction added, beside a random direction of equal length."""
    name, direction = (
        hook_name(model, site, layer),
        torch.as_tensor(direction).flatten().float().cpu(),
    )
    noise = torch.randn(len(direction), generator=generator(seed, "steering"))
    vectors = {"steered": direction, "random": noise * direction.norm() / noise.norm()}
    totals = np.zeros((len(strengths), len(vectors)))
    for chunk in chunks(model, episodes):
        for row, column in np.ndindex(totals.shape):
            vector = strengths[row] * list(vectors.values())[column]
            edit = (name, partial(_push, site, _role_mask(chunk, role), vector))
            totals[row, column] += (
                score(metric, forward(model, chunk.tokens, [edit])[0], chunk).sum().item()
            )
    table = pd.DataFrame(
        totals / len(episodes), pd.Index(strengths, name="strength"), list(vectors)
    )
    return labelled(table, "steering", metric=metric_name(metric))
