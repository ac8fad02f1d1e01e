"""One pass that computes only what is asked for, and only what a change can reach.

Under causal attention the tokens before the first change stay as they were, and so do the sites
before the first patch. Both are borrowed from an earlier pass. In the last layer only the answer's
token matters.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ticircuits.circuits.subject.cache import (
    AtAnswer,
    ByHead,
    Patch,
    Resid,
    Site,
    answer_rows,
    depth,
    turned,
)
from ticircuits.circuits.subject.formulas import Formulas, normed
from ticircuits.model.hook_points import is_hooked, through
from ticircuits.tasks import Episodes


class Walk:
    """Its rows are the tokens from `start` on, of `copies` copies of the episodes.

    Args:
        earlier: The activations of an earlier pass, for the tokens before `start`: of each episode,
            or of one for all.
        patches: Changes to that pass, which is then of these very episodes.
        given: Activations of these rows, to go on from.
        keep: The sites that `kept` gives.
    """

    def __init__(
        self,
        formulas: Formulas,
        episodes: Episodes,
        *,
        start: int = 0,
        earlier: Mapping[Site, Tensor] = {},
        patches: Sequence[Patch] = (),
        given: Mapping[Site, Tensor] = {},
        keep: Collection[Site] = (),
        copies: int = 1,
    ) -> None:
        self._formulas = formulas
        self._anatomy = formulas.anatomy
        self._episodes = episodes
        self._start = start
        self._earlier = earlier
        self._patches = patches
        self._values = dict(given)
        self._keep = keep
        self._size = len(episodes) * copies
        self._answer_at = self._tiled(episodes.answer_at)
        self.mask = None if episodes.real_tokens.all() else self._tiled(episodes.real_tokens.long())
        positions = self._anatomy.shortformer_positions(episodes)
        self._positions = None if positions is None else self._tiled(positions)
        last = self._anatomy.last
        needs_every_row = any(depth(site) > depth(("resid_pre", last)) for site in keep)
        self._narrows = not needs_every_row and not is_hooked(*formulas.blocks[last].modules())

    def _computed(self, name: str, layer: int) -> Tensor:
        """A layer, from top to bottom. Each site asks for those that it is made of."""
        formulas, graph, at = self._formulas, self._anatomy.graph, self._at
        match name:
            case "resid_pre" if layer == 0:
                return formulas.embedded(self._episodes)[:, self._start :]
            case "resid_pre":
                return at("resid_post", layer - 1)
            case "normed":
                return normed(formulas.blocks[layer].ln1, at("resid_pre", layer))
            case "q" | "k":
                return formulas.read(layer, name, self.with_positions(at("normed", layer)))
            case "v":
                return formulas.read(layer, name, at("normed", layer))
            case "pattern":
                return formulas.pattern(layer, at("q", layer), self._seen("k", layer), self.mask)
            case "z" if self._attends_at_answer_alone(layer):
                return self._z_at_answer(layer)
            case "z":
                z = formulas.mixed(at("pattern", layer), self._seen("v", layer))
                return self._narrowed(layer, z)
            case "attn_out":
                return formulas.attn_out(layer, at("z", layer))
            case "resid_mid":
                return self._narrowed(layer, at("resid_pre", layer)) + at("attn_out", layer)
            case "post" if graph.parallel:
                return formulas.neurons(layer, self._narrowed(layer, at("resid_pre", layer)))
            case "post":
                return formulas.neurons(layer, at("resid_mid", layer))
            case "mlp_out":
                return formulas.mlp_out(layer, at("post", layer))
            case "resid_post" if graph.has_mlps:
                return at("resid_mid", layer) + at("mlp_out", layer)
        return at("resid_mid", layer)

    def _at(self, name: str, layer: int) -> Tensor:
        """A site's rows, after the model's hooks and then the patches."""
        site = name, layer
        if site in self._values:
            return self._values[site]
        if self._is_as_before(site):
            value = self.rows(site, self._earlier[site])
        else:
            value = self._computed(name, layer)
            if self._anatomy.has_site(name):
                value = turned(name, through(self._anatomy.hook_point(site), turned(name, value)))
        for patch in self._patches:
            if patch.site == site:
                value = self.rows(site, patch.value).where(self.rows(site, patch.mask), value)
        if name == "resid_post":  # nothing else of this layer is read again
            self._values.clear()
        self._values[site] = value
        return value

    def kept(self) -> dict[Site, Tensor]:
        """For all the tokens."""
        return {site: self._whole(*site) for site in sorted(self._keep, key=depth)}

    def final(self) -> AtAnswer:
        """The last residual stream. Ask for `kept` first, or it is computed twice."""
        return self.at_answer(self._at(*self._anatomy.final))[:, 0]

    # What is borrowed

    def _is_as_before(self, site: Site) -> bool:
        if not self._patches or site not in self._earlier:
            return False
        return depth(site) <= min(depth(patch.site) for patch in self._patches)

    def _tiled(self, values: Tensor) -> Tensor:
        if len(values) in (1, self._size):
            return values.expand(self._size, *values.shape[1:])
        return torch.cat([values] * (self._size // len(values)))

    def _whole(self, name: str, layer: int) -> Tensor:
        """With the tokens before `start` put back in front."""
        rows = self._at(name, layer)
        if not self._start:
            return rows
        return torch.cat([self._tiled(self._earlier[name, layer][:, : self._start]), rows], dim=1)

    def _seen(self, side: str, layer: int) -> ByHead:
        """The keys or values of every token, for every head."""
        return self._anatomy.per_head(self._whole(side, layer))

    def with_positions(self, stream: Resid | ByHead) -> Tensor:
        """A shortformer adds them to what queries and keys read. `stream` is of the last tokens."""
        if self._positions is None:
            return stream
        positions = self._positions[:, -stream.shape[1] :]
        return stream + (positions if stream.ndim == 3 else positions[:, :, None])

    # The last layer, which from `z` on has one row: the answer's

    def at_answer(self, rows: Tensor) -> Tensor:
        return answer_rows(rows, self._answer_at - self._start)

    def _narrowed(self, layer: int, rows: Tensor) -> Tensor:
        return self.at_answer(rows) if self._narrows and layer == self._anatomy.last else rows

    def rows(self, site: Site, whole: Tensor) -> Tensor:
        """Those of an activation that this walk computes."""
        rows, layer = whole[:, self._start :], site[1]
        return self._narrowed(layer, rows) if depth(site) >= depth(("z", layer)) else rows

    def _attends_at_answer_alone(self, layer: int) -> bool:
        if layer != self._anatomy.last or not self._narrows or self._anatomy.is_rotary:
            return False
        attention = [(name, layer) for name in ("q", "k", "v", "pattern")]
        return not any(patch.site in attention for patch in self._patches)

    def _z_at_answer(self, layer: int) -> ByHead:
        stream = normed(self._formulas.blocks[layer].ln1, self._whole("resid_pre", layer))
        keyed = self.with_positions(stream)
        return self._formulas.z_at_answer(layer, keyed, stream, self._answer_at, self.mask)
