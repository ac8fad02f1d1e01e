"""From features of any width and unit to item vectors that a model can tell apart."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits
from torch import Tensor

from ticircuits.config import Config
from ticircuits.errors import InputError
from ticircuits.runtime import generator

Vectors = Float[Tensor, "item width"]
Projection = Float[Tensor, "d_in centre_and_d_out"]  # its first column is the centre
_RAW_LENGTHS = (1e-3, 1e4)


def random_map(d_in: int, d_out: int, seed: int) -> Float[Tensor, "d_in d_out"]:
    """Orthonormal: it keeps similarities exactly when it widens, and roughly when it narrows."""
    shape, random = (max(d_in, d_out), min(d_in, d_out)), generator(seed, "projection")
    basis = torch.linalg.qr(torch.randn(shape, generator=random, dtype=torch.float64)).Q
    return basis if d_in >= d_out else basis.T


def _narrowing(centred: Vectors, n_train: int, config: Config) -> Float[Tensor, "d_in d_out"]:
    width, d_in = config.stimuli.item_width, centred.shape[1]
    with threadpool_limits(1):  # the same bits in a worker as in the main process
        pca = PCA(min(width, d_in, n_train - 1), svd_solver="full").fit(centred[:n_train].numpy())
    # Whitening an empty direction would only blow up rounding errors.
    used = pca.explained_variance_ratio_ > 1e-10
    axes = torch.from_numpy(pca.components_[used].T)
    kept = (centred @ axes).square().sum(dim=1) / centred.square().sum(dim=1)
    if (kept[n_train:] < 0.1 * used.sum() / d_in).any():
        # Held-out items lie outside all that training spans, as one-hot vectors do. A random
        # map, no wider than the training items can fill, treats both kinds alike.
        return random_map(d_in, min(width, max(2, n_train // 2)), config.seed)
    if d_in <= width:
        return torch.eye(d_in, dtype=torch.float64)
    return axes / torch.from_numpy(pca.explained_variance_[used] ** 0.5)


def fit_projection(features: Vectors, n_train: int, config: Config) -> Projection:
    """It centres and narrows, going by the first `n_train` items alone."""
    scale = features.double().abs().max()
    vectors = features.double() / scale
    centre = vectors[:n_train].mean(dim=0)
    matrix = _narrowing(vectors - centre, n_train, config)
    return torch.cat([centre[:, None] * scale, matrix / scale], dim=1)


def _directions(vectors: Vectors, names: Sequence[str]) -> Vectors:
    lengths = vectors.norm(dim=1)
    if lengths.min() <= 1e-6 * lengths.median():
        raise InputError(
            f"The item {names[int(lengths.argmin())]} vanishes when the items are centred and "
            "projected. Leave it out, or keep your vectors as they are with raw_items=true."
        )
    directions = vectors / lengths[:, None]
    along_a_line = directions @ random_map(vectors.shape[1], 1, 0)
    order = along_a_line[:, 0].argsort()  # equals end up side by side
    gaps = directions[order].diff(dim=0).norm(dim=1)
    if gaps.min() < 1e-6:
        at = gaps.argmin()
        raise InputError(
            f"The items {names[order[at]]} and {names[order[at + 1]]} coincide when they are "
            "projected and brought to one length. Raise item_width, leave one out, or keep your "
            "vectors as they are with raw_items=true."
        )
    return directions


def _raw(features: Vectors, width: int) -> Vectors:
    if features.shape[1] > width:
        raise InputError(f"raw_items needs item_width={features.shape[1]} or more for these items.")
    if not _RAW_LENGTHS[0] <= (length := features.norm(dim=1).median()) <= _RAW_LENGTHS[1]:
        raise InputError(
            f"These vectors are about {length:.1g} long, which training cannot work with. "
            "Leave out raw_items to have them rescaled."
        )
    return features


def project_items(
    features: Vectors, names: Sequence[str], projection: Projection | None, config: Config
) -> Vectors:
    """Under `raw_items` there is no projection."""
    settings, vectors = config.stimuli, features.double()
    if projection is None:
        vectors = _raw(vectors, settings.item_width)
    else:
        vectors = (vectors - projection[:, 0]) @ projection[:, 1:]
        vectors = _directions(vectors, names) * settings.item_length
    return F.pad(vectors, (0, settings.item_width - vectors.shape[1])).float().contiguous()
