"""The fast subject: the same answers, without the work that a change cannot reach."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from ticircuits.circuits.nodes import EMBED, INPUTS, MLP, READOUT, Head, Reader
from ticircuits.circuits.subject.anatomy import Anatomy
from ticircuits.circuits.subject.cache import (
    AtAnswer,
    ByHead,
    Cache,
    Outputs,
    Patch,
    Resid,
    Site,
    Wiring,
    everywhere,
    first_true,
    position_first,
)
from ticircuits.circuits.subject.formulas import Formulas, normed, normed_for_each
from ticircuits.circuits.subject.plain import Subject
from ticircuits.circuits.subject.walk import Done, Walk, in_order
from ticircuits.model import has_hooks
from ticircuits.model.shortcuts import HEAD_BY_HEAD, allows
from ticircuits.tasks import Episodes, describing

_FLOATS_A_STACK = 2**20


def _first_patched(patch: Patch, cache: Cache) -> int:
    where, value = patch.spread()
    if value.requires_grad:  # its gradient is needed even where it changes nothing
        return first_true(where)
    return first_true(where & (value != position_first(patch.site[0], cache[patch.site])))


class FastSubject(Subject):
    def __init__(self, anatomy: Anatomy) -> None:
        super().__init__(anatomy)
        self._formulas, self._has_hooks = Formulas(anatomy), has_hooks(self.model)

    @cached_property
    def _splits_heads(self) -> bool:
        return allows(self.model, HEAD_BY_HEAD, lambda: True)

    def _embedding(self, episodes: Episodes) -> Resid:
        tokens = episodes.tokens
        if tokens.is_floating_point():
            tokens = tokens.to(self.anatomy.dtype)
            if self.anatomy.has_stock_entry:
                return tokens
        mask = episodes.real_tokens.long() if tokens.ndim == 2 else None
        return self.model.input_to_embed(tokens, attention_mask=mask)[0].detach()

    def require_additive(self, cache: Cache, analysis: str) -> None:
        if self._has_hooks:
            super().require_additive(cache, analysis)

    def first_change(self, clean: Episodes, corrupt: Episodes) -> int:
        return self._first_difference(clean, corrupt) if self._splits_heads else 0

    def _first_difference(self, episodes: Episodes, others: Episodes) -> int:
        """No later than any answer. Our own hooks treat episodes by their numbers and lengths."""
        real, their_real = episodes.real_tokens, others.real_tokens
        if self._has_hooks and (
            (episodes.numbers != others.numbers).any()
            or (real != their_real).any()
            or (episodes.answer_at != others.answer_at).any()
        ):
            return 0
        firsts = first_true(episodes.tokens != others.tokens), first_true(real != their_real)
        return min(*firsts, int(episodes.answer_at.min()))

    def _shared_opening(self, episodes: Episodes, keep: set[Site]) -> Cache | None:
        """The first episode's pass, where all begin alike for long enough to repay it."""
        n_tokens = episodes.tokens.shape[1]
        if not torch.equal(episodes.tokens[0, :2], episodes.tokens[-1, :2]):
            return None
        if len(episodes) * self._first_difference(episodes, episodes[0]) < 4 * n_tokens:
            return None
        sites = [*keep, *self.anatomy.sites("resid_pre", "k", "v")]
        return self.run(episodes[0], keep=sites, finish=False)

    def run(
        self,
        episodes: Episodes,
        patches: Sequence[Patch] = (),
        keep: Iterable[Site] = (),
        finish: bool = True,
        like: Cache | None = None,
    ) -> Cache:
        keep, start, same_until = set(keep), 0, None
        if like is None and not patches:
            like = self._shared_opening(episodes, keep)
        if like is not None and like.episodes is episodes and patches:
            start = min(int(episodes.answer_at.min()), *(_first_patched(p, like) for p in patches))
            same_until = min([*(patch.site for patch in patches), *keep], key=in_order)
        elif like is not None and not patches:
            start = self._first_difference(episodes, like.episodes)
        walk = Walk(self._formulas, episodes, start, like, same_until, patches, keep, not finish)
        outputs = torch.empty(0)
        with describing(episodes), suppress(Done):
            if like is not None and same_until is not None:
                first, resid = same_until[1], like["resid_pre", same_until[1]]
            else:
                first, resid = 0, self._embedding(episodes)
            outputs = self._formulas.read_out(walk.finish(first, resid[:, start:]))
        return Cache(episodes, outputs, walk.kept)

    def prepare(
        self, episodes: Episodes, names: Iterable[str] = (), like: Cache | None = None
    ) -> Cache:
        names = set(names)
        needed = INPUTS if names & {*INPUTS, "pattern"} else ("k", "v")
        return super().prepare(episodes, {*names, *needed}, like)

    def streams_at_answer(self, episodes: Episodes, sites: Sequence[Site]) -> list[AtAnswer]:
        before_last = [site for site in sites if site != ("resid_post", self.anatomy.last)]
        if len(before_last) == len(sites):
            return super().streams_at_answer(episodes, sites)
        walk = Walk(self._formulas, episodes, keep=before_last)
        with describing(episodes):
            final = walk.finish(0, self._embedding(episodes))
        return [episodes.at_answer(walk.kept[s]) if s in before_last else final for s in sites]

    def each_head_set(
        self, cache: Cache, patch: Patch, head_sets: Sequence[Sequence[int]]
    ) -> Iterator[Outputs]:
        """Heads of one layer do not see each other, so one pass gives every head's changed z."""
        if not self._splits_heads:
            yield from super().each_head_set(cache, patch, head_sets)
            return
        episodes, layer = cache.episodes, patch.site[1]
        site = "z", layer
        if patch.site == site:
            z = patch(cache[site])
        else:
            z = self.run(episodes, [patch], [site], finish=False, like=cache)[site]
        shift = z - cache[site]
        start = min(first_true(shift != 0), int(episodes.answer_at.min()))
        one = Walk(self._formulas, episodes, start, cache)
        pre, written, shift = (
            one.rows(site, each)
            for each in (cache["resid_pre", layer], cache["attn_out", layer], shift)
        )
        if not shift.any():  # as in the last layer, anywhere but at the answer
            yield from [cache.outputs] * len(head_sets)
            return
        # Small batches are stacked, so that a large model reads its weights fewer times.
        size = max(1, _FLOATS_A_STACK // max(pre.numel(), len(pre) * self.anatomy.d_out // 16))
        for first in range(0, len(head_sets), size):
            sets = [list(heads) for heads in head_sets[first : first + size]]
            walk = Walk(self._formulas, episodes, start, cache, copies=len(sets))
            changed = [self._written(layer, shift, heads).add_(written) for heads in sets]
            stacked = torch.cat(changed) if len(sets) > 1 else changed[0]
            resid = walk.finish(layer + 1, walk.after_heads(layer, walk.tiled(pre), stacked))
            yield from self._formulas.read_out(resid).split(len(episodes))

    def _written(self, layer: int, z: ByHead, heads: list[int]) -> Resid:
        if not heads:
            return z.new_zeros(*z.shape[:2], self.anatomy.cfg.d_model)
        return self.anatomy.written_together(layer, z[:, :, heads], heads)

    def each_reader(self, cache: Cache, change: Resid, readers: list[Reader]) -> Iterator[Outputs]:
        if not self._splits_heads:
            yield from super().each_reader(cache, change, readers)
            return
        (node, side), anatomy = readers[0], self.anatomy
        start = min(first_true(change != 0), change.shape[1] - 1)
        stream, change = anatomy.stream_at(node, cache)[:, start:], change[:, start:]

        def from_start(site: Site, rows: Tensor) -> Patch:
            return everywhere(site, torch.cat([cache[site][:, :start], rows], dim=1))

        if isinstance(node, Head):
            walk, norm = Walk(self._formulas, cache.episodes), self.model.blocks[node.layer].ln1
            seen = normed(norm, stream + change)
            value = self._formulas.read(node.layer, side, seen if side == "v" else walk.keyed(seen))
            heads = [[each.head] for each, _ in readers if isinstance(each, Head)]
            yield from self.each_head_set(cache, from_start((side, node.layer), value), heads)
        elif isinstance(node, MLP):
            written = self._formulas.mlp(node.layer, stream + change)
            yield self.outputs_with(cache, from_start(("mlp_out", node.layer), written))
        else:
            yield self.outputs_with(
                cache, from_start(("resid_post", anatomy.last), stream + change)
            )

    def outputs_rewired(self, episodes: Episodes, wiring: Wiring) -> Outputs:
        if not self._splits_heads:
            return super().outputs_rewired(episodes, wiring)
        walk = Walk(self._formulas, episodes, wiring.start, wiring.earlier)
        wiring.write([EMBED], self._embedding(episodes)[:, wiring.start :])
        for layer in range(self.graph.n_layers):
            heads = [head for head in self.graph.heads_of(layer) if wiring.runs(head)]
            z = self._rewired_heads(layer, heads, wiring, walk) if heads else None
            if layer == self.anatomy.last:
                rows = wiring.narrow(partial(walk.at_answer, start=wiring.start))
                z = None if z is None else rows(z)
            if z is not None:
                wiring.write(list(heads), z)
            if self.graph.has_mlps and wiring.runs(MLP(layer)):
                read = wiring.read([Reader(MLP(layer), "in")])[:, :, 0]
                wiring.write([MLP(layer)], self._formulas.mlp(layer, read))
        final = walk.at_answer(wiring.read([READOUT]), wiring.start)
        return self._formulas.read_out(final[:, 0, 0])

    def _rewired_heads(self, layer: int, nodes: list[Head], wiring: Wiring, walk: Walk) -> ByHead:
        anatomy, every = self.anatomy, len(nodes) == self.graph.n_heads
        heads = slice(None) if every else [node.head for node in nodes]

        readers = [Reader(node, side) for side in INPUTS for node in nodes]
        streams = normed_for_each(self.model.blocks[layer].ln1, wiring.read(readers))

        def projected(side: str, own: Tensor) -> ByHead:
            own = own if side == "v" else walk.keyed(own)
            rows = anatomy.project(layer, side, own, heads) + anatomy.bias(layer, side)[heads]
            if side == "q" or not wiring.start:
                return rows
            before = anatomy.per_head(wiring.earlier[side, layer][:, : wiring.start])
            return torch.cat([before[:, :, heads], rows], dim=1)

        q, k, v = map(projected, INPUTS, streams.chunk(3, dim=2))
        pattern = self._formulas.pattern(layer, q, k, walk.mask)
        return self._formulas.mixed(pattern, v)
