"""The fast subject: the same answers, without the work that a change cannot reach.

Each method says what its `Walk` may borrow: nothing, the tokens that two sets of episodes open
with, or all that comes before a patch.
"""

from collections.abc import Collection, Iterator, Sequence

import torch

from ticircuits.circuits.nodes import EMBED, INPUTS, MLP, READOUT, Head, Reader, head_numbers
from ticircuits.circuits.subject.anatomy import Anatomy
from ticircuits.circuits.subject.cache import (
    EMBEDDING,
    AtAnswer,
    ByHead,
    Cache,
    Outputs,
    Patch,
    Resid,
    Site,
    Values,
    Wiring,
    everywhere,
    first_true,
)
from ticircuits.circuits.subject.formulas import Formulas, normed, normed_for_each, visible
from ticircuits.circuits.subject.plain import Subject
from ticircuits.circuits.subject.walk import Walk
from ticircuits.model import has_hooks
from ticircuits.tasks import Episodes, describing

_FLOATS_A_STACK = 2**20


def _first_patched(patch: Patch, cache: Cache) -> int:
    if patch.value.requires_grad:  # its gradient is needed even where it changes nothing
        return first_true(patch.mask)
    return first_true(patch.mask & (patch.value != cache[patch.site]))


class FastSubject(Subject):
    def __init__(self, anatomy: Anatomy) -> None:
        super().__init__(anatomy)
        self._formulas = Formulas(anatomy)
        self._has_hooks = has_hooks(self.model)
        self.runs_heads_apart = not self._has_hooks

    # The three kinds of walk

    def _from_the_tokens(self, episodes: Episodes, keep: Collection[Site]) -> Walk:
        """An opening that all the episodes share is run once, if it is long enough to repay it."""
        first = episodes[0]
        if len(episodes) * self._first_difference(episodes, first) >= 4 * first.tokens.shape[1]:
            sites = {*keep, *self.anatomy.sites("resid_pre", "k", "v")}
            with describing(first):
                opening = Walk(self._formulas, first, keep=sites).kept()
            return self._beside(episodes, first, opening, keep)
        return Walk(self._formulas, episodes, keep=keep)

    def _beside(
        self, episodes: Episodes, others: Episodes, theirs: Values, keep: Collection[Site]
    ) -> Walk:
        start = self._first_difference(episodes, others)
        return Walk(self._formulas, episodes, start=start, earlier=theirs, keep=keep)

    def _after_patches(
        self, cache: Cache, patches: Sequence[Patch], keep: Collection[Site] = ()
    ) -> Walk:
        episodes = cache.episodes
        start = min([int(episodes.answer_at.min()), *(_first_patched(p, cache) for p in patches)])
        return Walk(
            self._formulas, episodes, start=start, earlier=cache.values, patches=patches, keep=keep
        )

    def _first_difference(self, episodes: Episodes, others: Episodes) -> int:
        """No later than any answer. Our own hooks treat episodes by their numbers and lengths."""
        is_padded_otherwise = episodes.real_tokens != others.real_tokens
        if self._has_hooks and (
            (episodes.numbers != others.numbers).any()
            or is_padded_otherwise.any()
            or (episodes.answer_at != others.answer_at).any()
        ):
            return 0
        differences = first_true(episodes.tokens != others.tokens), first_true(is_padded_otherwise)
        return min(*differences, int(episodes.answer_at.min()))

    def _finished(self, episodes: Episodes, walk: Walk) -> Cache:
        with describing(episodes):
            values = walk.kept()
            return Cache(episodes, self._formulas.read_out(walk.final()), values)

    # What analyses ask

    def run(self, episodes: Episodes, keep: Collection[Site] = ()) -> Cache:
        return self._finished(episodes, self._from_the_tokens(episodes, keep))

    def activations(self, episodes: Episodes, sites: Collection[Site]) -> Values:
        with describing(episodes):
            return self._from_the_tokens(episodes, sites).kept()

    def streams_at_answer(self, episodes: Episodes, sites: Sequence[Site]) -> list[AtAnswer]:
        final = self.anatomy.final
        walk = self._from_the_tokens(episodes, set(sites) - {final})
        with describing(episodes):
            kept = walk.kept()
            return [walk.final() if s == final else episodes.at_answer(kept[s]) for s in sites]

    def prepare(
        self, episodes: Episodes, names: Collection[str] = (), like: Cache | None = None
    ) -> Cache:
        keep = {*self.anatomy.stream_sites, *self.anatomy.sites(*names, *INPUTS)}
        if like is None:
            return self.run(episodes, keep)
        return self._finished(episodes, self._beside(episodes, like.episodes, like.values, keep))

    def traced(self, cache: Cache, sites: Collection[Site]) -> Cache:
        given = {EMBEDDING: cache[EMBEDDING].detach().requires_grad_()}
        walk = Walk(self._formulas, cache.episodes, given=given, keep=sites)
        return self._finished(cache.episodes, walk)

    def outputs_with(self, cache: Cache, *patches: Patch) -> Outputs:
        return self._finished(cache.episodes, self._after_patches(cache, patches)).outputs

    def z_with(self, cache: Cache, patch: Patch) -> ByHead:
        site = "z", patch.site[1]
        with describing(cache.episodes):
            return self._after_patches(cache, [patch], keep=[site]).kept()[site]

    # Without hooks, the heads of a layer can be changed apart

    def each_head_set(
        self, cache: Cache, patch: Patch, head_sets: Sequence[Sequence[int]]
    ) -> Iterator[Outputs]:
        """Heads of one layer do not see each other, so one pass gives every head's changed z."""
        if self._has_hooks:
            yield from super().each_head_set(cache, patch, head_sets)
            return
        episodes, layer = cache.episodes, patch.site[1]
        site = "z", layer
        changed = patch(cache[site]) if patch.site == site else self.z_with(cache, patch)
        shift = changed - cache[site]
        start = min(first_true(shift != 0), int(episodes.answer_at.min()))
        rows = Walk(self._formulas, episodes, start=start).rows
        shift = rows(site, shift)
        if not shift.any():  # as in the last layer, anywhere but at the answer
            yield from [cache.outputs] * len(head_sets)
            return
        pre = rows(site, cache["resid_pre", layer])
        mid = pre + rows(site, cache["attn_out", layer])
        # Small batches are stacked, so that a large model reads its weights fewer times.
        size = max(1, _FLOATS_A_STACK // max(pre.numel(), len(pre) * self.anatomy.d_out // 16))
        for first in range(0, len(head_sets), size):
            sets = head_sets[first : first + size]
            mids = [self._written(layer, shift, list(heads)).add_(mid) for heads in sets]
            given = {("resid_mid", layer): torch.cat(mids)}
            if self.graph.parallel:
                given["resid_pre", layer] = torch.cat([pre] * len(sets))
            walk = Walk(
                self._formulas,
                episodes,
                start=start,
                earlier=cache.values,
                given=given,
                copies=len(sets),
            )
            yield from self._formulas.read_out(walk.final()).split(len(episodes))

    def _written(self, layer: int, z: ByHead, heads: list[int]) -> Resid:
        if not heads:
            return z.new_zeros(*z.shape[:2], self.anatomy.d_model)
        return self.anatomy.written_together(layer, z[:, :, heads], heads)

    def each_reader(self, cache: Cache, change: Resid, readers: list[Reader]) -> Iterator[Outputs]:
        if self._has_hooks:
            yield from super().each_reader(cache, change, readers)
            return
        node, side = readers[0]
        start = min(first_true(change != 0), change.shape[1] - 1)
        stream = self.anatomy.stream_at(node, cache)[:, start:] + change[:, start:]

        def from_start(site: Site, rows: Resid | ByHead) -> Patch:
            return everywhere(site, torch.cat([cache[site][:, :start], rows], dim=1))

        if isinstance(node, Head):
            stream = normed(self.model.blocks[node.layer].ln1, stream)
            if side != "v":
                stream = Walk(self._formulas, cache.episodes).with_positions(stream)
            patch = from_start((side, node.layer), self._formulas.read(node.layer, side, stream))
            heads = [head_numbers([reader.node]) for reader in readers]
            yield from self.each_head_set(cache, patch, heads)
        elif isinstance(node, MLP):
            written = self._formulas.mlp(node.layer, stream)
            yield self.outputs_with(cache, from_start(("mlp_out", node.layer), written))
        else:
            yield self.outputs_with(cache, from_start(self.anatomy.final, stream))

    def first_change(self, clean: Episodes, corrupt: Episodes) -> int:
        return 0 if self._has_hooks else self._first_difference(clean, corrupt)

    def outputs_rewired(self, episodes: Episodes, wiring: Wiring) -> Outputs:
        if self._has_hooks:
            return super().outputs_rewired(episodes, wiring)
        walk = Walk(self._formulas, episodes, start=wiring.start)
        wiring.write([EMBED], self._formulas.embedded(episodes)[:, wiring.start :])
        for layer in range(self.graph.n_layers):
            heads = [head for head in self.graph.heads_of(layer) if wiring.runs(head)]
            is_last = layer == self.anatomy.last
            if heads:
                is_linear = is_last and self.anatomy.reads_linearly and not wiring.start
                attend = self._rewired_at_answer if is_linear else self._rewired_heads
                wiring.write(list(heads), attend(layer, heads, wiring, walk))
            if self.graph.has_mlps and wiring.runs(MLP(layer)):
                read = wiring.read_at_answer if is_last else wiring.read
                stream = read([Reader(MLP(layer), "in")])[:, :, 0]
                wiring.write([MLP(layer)], self._formulas.mlp(layer, stream))
        return self._formulas.read_out(wiring.read_at_answer([READOUT])[:, 0, 0])

    def _rewired_at_answer(
        self, layer: int, nodes: list[Head], wiring: Wiring, walk: Walk
    ) -> ByHead:
        """As `z_at_answer`. With no norm, no head's own stream need be formed."""
        anatomy, heads, episodes = self.anatomy, head_numbers(nodes), wiring.earlier.episodes
        queries, keys, values = ([Reader(node, side) for node in nodes] for side in INPUTS)
        q = anatomy.project(layer, "q", wiring.read_at_answer(queries), heads)[:, 0]
        q = (q + anatomy.bias(layer, "q")[heads]) / anatomy.scale(layer)
        scores = wiring.scores(
            keys, torch.einsum("bhe,hde->bhd", q, anatomy.weight(layer, "k", heads))
        )
        seen = visible(episodes.answer_at[:, None], scores.shape[1], walk.mask).mT
        pooled = wiring.pooled(values, scores.masked_fill(~seen, -torch.inf).softmax(dim=1))
        return anatomy.project(layer, "v", pooled[:, None], heads) + anatomy.bias(layer, "v")[heads]

    def _rewired_heads(self, layer: int, nodes: list[Head], wiring: Wiring, walk: Walk) -> ByHead:
        anatomy, heads = self.anatomy, head_numbers(nodes)
        readers = [Reader(node, side) for side in INPUTS for node in nodes]
        streams = normed_for_each(self.model.blocks[layer].ln1, wiring.read(readers))

        def projected(side: str, stream: ByHead) -> ByHead:
            stream = stream if side == "v" else walk.with_positions(stream)
            rows = anatomy.project(layer, side, stream, heads) + anatomy.bias(layer, side)[heads]
            if side == "q" or not wiring.start:
                return rows
            before = anatomy.per_head(wiring.earlier[side, layer][:, : wiring.start])
            return torch.cat([before[:, :, heads], rows], dim=1)

        q, k, v = map(projected, INPUTS, streams.chunk(3, dim=2))
        return self._formulas.mixed(self._formulas.pattern(layer, q, k, walk.mask), v)
