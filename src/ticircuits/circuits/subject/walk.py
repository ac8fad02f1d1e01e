"""One pass that computes only what a change can reach.

Under causal attention the tokens before the first change stay as they were, so their keys and
values are borrowed from an earlier pass. So is all that comes before the first changed site. In
the last layer only the answer's token matters.
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from ticircuits.circuits.subject.cache import (
    SITES,
    AtAnswer,
    ByHead,
    Cache,
    Patch,
    Resid,
    Site,
    position_first,
)
from ticircuits.circuits.subject.formulas import Formulas, Pattern, normed
from ticircuits.model.hook_points import is_hooked, through
from ticircuits.tasks import Episodes

_BEFORE_Z = ("q", "k", "v", "pattern")


class Done(Exception):
    """The walk has kept all that was wanted of it."""


def in_order(site: Site) -> tuple[int, int]:
    return site[1], SITES.index(site[0])


class Walk:
    """Its rows are the tokens from `start` on, of `copies` copies of the episodes.

    `earlier` has the tokens before `start`: for each episode, or once for all. It also has these
    very rows at every site up to `same_until`.
    """

    def __init__(
        self,
        formulas: Formulas,
        episodes: Episodes,
        start: int = 0,
        earlier: Cache | None = None,
        same_until: Site | None = None,
        patches: Sequence[Patch] = (),
        keep: Collection[Site] = (),
        stop_when_kept: bool = False,
        copies: int = 1,
    ) -> None:
        self.formulas, self.anatomy = formulas, formulas.anatomy
        self.start, self._earlier, self._same_until = start, earlier, same_until
        self._patches, self._keep, self._stop_when_kept = patches, keep, stop_when_kept
        self.kept: dict[Site, Tensor] = {}
        self._size = len(episodes) * copies
        self._answer_at = self.tiled(episodes.answer_at)
        real, positions = episodes.real_tokens, self.anatomy.shortformer_positions(episodes)
        self.mask = None if real.all() else self.tiled(real.long())
        self.positions = None if positions is None else self.tiled(positions)
        last = self.anatomy.last
        needs_rows = any(layer == last and name != "resid_pre" for name, layer in keep)
        self._narrows = not needs_rows and not is_hooked(*formulas.blocks[last].modules())

    def tiled(self, values: Tensor) -> Tensor:
        if len(values) in (1, self._size):
            return values.expand(self._size, *values.shape[1:])
        return torch.cat([values] * (self._size // len(values)))

    def at_answer(self, values: Tensor, start: int = 0) -> Tensor:
        """With a position axis of length 1. Values that have one already are at the answer."""
        if values.shape[1] == 1:
            return values
        episodes = torch.arange(len(values), device=values.device)
        return values[episodes, self._answer_at[: len(values)] - start][:, None]

    def rows(self, site: Site, whole: Tensor) -> Tensor:
        """Those of an activation that this walk computes. Both have the position first."""
        is_narrowed = self._narrows and in_order(site) >= in_order(("z", self.anatomy.last))
        return self.at_answer(whole) if is_narrowed else whole[:, self.start :]

    def whole(self, site: Site, rows: Tensor) -> Tensor:
        """With the earlier tokens put back in front."""
        if not self.start or self._earlier is None:
            return rows
        name = site[0]
        before = position_first(name, self._earlier[site])[:, : self.start]
        return position_first(name, torch.cat([self.tiled(before), position_first(name, rows)], 1))

    def at(self, site: Site, compute: Callable[[], Tensor]) -> Tensor:
        """A site's activation, after the model's hooks and then the patches."""
        name, layer = site
        earlier, block = self._earlier, self.formulas.blocks[layer]
        is_same = self._same_until is not None and in_order(site) <= in_order(self._same_until)
        if is_same and earlier is not None and site in earlier.values:
            value = self.rows(site, position_first(name, earlier[site]))
        else:
            point = getattr(block.attn if name in (*_BEFORE_Z, "z") else block, f"hook_{name}")
            value = position_first(name, through(point, compute()))
        for patch in self._patches:
            if patch.site == site:
                where, patched = (self.rows(site, each) for each in patch.spread())
                value = torch.where(where, patched, value)
        value = position_first(name, value)
        if site in self._keep:
            self.kept[site] = self.whole(site, value)
            if self._stop_when_kept and len(self.kept) == len(self._keep):
                raise Done
        return value

    def keyed(self, stream: Tensor) -> Tensor:
        """What queries and keys read: a shortformer adds its positions to the last tokens given."""
        if self.positions is None:
            return stream
        positions = self.positions[:, -stream.shape[1] :]
        return stream + (positions if stream.ndim == 3 else positions[:, :, None])

    def _read(self, layer: int, side: str, stream: Resid) -> ByHead:
        """Queries for these rows, and keys or values for all the tokens and every head."""
        site, stream = (side, layer), stream if side == "v" else self.keyed(stream)
        rows = self.at(site, lambda: self.formulas.read(layer, side, stream))
        if side == "q":
            return rows
        return self.anatomy.per_head(
            self.kept[site] if site in self.kept else self.whole(site, rows)
        )

    def z(self, layer: int, resid: Resid) -> ByHead:
        formulas, norm = self.formulas, self.formulas.blocks[layer].ln1
        is_narrowed = self._narrows and layer == self.anatomy.last
        is_patched = any(p.site[0] in _BEFORE_Z and p.site[1] == layer for p in self._patches)
        if is_narrowed and not is_patched and not self.anatomy.is_rotary:
            stream = normed(norm, self.whole(("resid_pre", layer), resid))
            return formulas.z_at_answer(
                layer, self.keyed(stream), stream, self._answer_at, self.mask
            )
        stream = normed(norm, resid)

        def pattern() -> Pattern:
            q, k = (self._read(layer, side, stream) for side in "qk")
            return formulas.pattern(layer, q, k, self.mask)

        z = formulas.mixed(self.at(("pattern", layer), pattern), self._read(layer, "v", stream))
        return self.at_answer(z, self.start) if is_narrowed else z

    def after_heads(self, layer: int, pre: Resid, attn_out: Resid) -> Resid:
        """The stream after a layer, from that before it and what its heads write."""
        graph, resid = self.anatomy.graph, pre + attn_out
        if graph.has_mlps:
            mid = resid if graph.parallel else self.at(("resid_mid", layer), lambda: resid)
            read = pre if graph.parallel else mid
            resid = mid + self.at(("mlp_out", layer), lambda: self.formulas.mlp(layer, read))
        return self.at(("resid_post", layer), lambda: resid)

    def layer(self, layer: int, resid: Resid) -> Resid:
        pre = self.at(("resid_pre", layer), lambda: resid)

        def attn_out() -> Resid:
            return self.formulas.attn_out(layer, self.at(("z", layer), lambda: self.z(layer, pre)))

        written = self.at(("attn_out", layer), attn_out)
        is_narrowed = self._narrows and layer == self.anatomy.last
        return self.after_heads(
            layer, self.at_answer(pre, self.start) if is_narrowed else pre, written
        )

    def finish(self, first: int, resid: Resid) -> AtAnswer:
        """The final stream, from the stream before the layer `first`."""
        for layer in range(first, self.anatomy.graph.n_layers):
            resid = self.layer(layer, resid)
        return self.at_answer(resid, self.start)[:, 0]
