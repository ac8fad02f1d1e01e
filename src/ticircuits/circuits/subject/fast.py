"""The fast subject: the same answers, without the work that a change cannot affect.

Layers before a change are not run again, the last layer runs for the answer alone, and heads
that nothing reads are skipped. `reproduces` checks all this against the model's own pass.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from ticircuits.circuits.nodes import EMBED, INPUTS, MLP, READOUT, Head, Reader
from ticircuits.circuits.subject.anatomy import ALL, Heads
from ticircuits.circuits.subject.cache import (
    EMBEDDING,
    AtAnswer,
    ByHead,
    Cache,
    Edit,
    Outputs,
    Resid,
    Site,
    Wiring,
)
from ticircuits.circuits.subject.plain import PlainSubject
from ticircuits.model.precision import agree
from ticircuits.tasks import Episodes, describing

_FLOATS_A_STACK = 2**20
_SITES_RESUMED_FROM = ("resid_pre", "z", "attn_out", "resid_mid", "mlp_out", "resid_post")


@dataclass(frozen=True)
class _Tokens:
    """What attention needs to know of a batch, besides its residual stream."""

    answer_at: Int[Tensor, " batch"]
    mask: Int[Tensor, "batch pos"] | None
    positions: Resid | None  # of a shortformer

    def times(self, copies: int) -> "_Tokens":
        fields = (self.answer_at, self.mask, self.positions)
        answer_at, mask, positions = (t if t is None else torch.cat([t] * copies) for t in fields)
        assert answer_at is not None
        return _Tokens(answer_at, mask, positions)

    def at_answer(self, values: Tensor) -> Tensor:
        """With a position axis of length 1. Values that have one already are at the answer."""
        if values.shape[1] == 1:
            return values
        return values[torch.arange(len(values), device=values.device), self.answer_at][:, None]

    def visible(self, n_tokens: int, answer_only: bool) -> Bool[Tensor, "#batch 1 row key"]:
        """A padding token sees itself, so that no row is empty."""
        keys = torch.arange(n_tokens, device=self.answer_at.device)
        rows = self.answer_at[:, None, None] if answer_only else keys[None, :, None]
        earlier = keys < rows if self.mask is None else (keys < rows) & self.mask[:, None].bool()
        return (earlier | (keys == rows))[:, None]


class FastSubject(PlainSubject):
    def _tokens(self, episodes: Episodes) -> _Tokens:
        positions = self.shortformer_positions(episodes)
        return _Tokens(episodes.answer_at, episodes.attention_mask, positions)

    def _bias(self, layer: int, side: str, heads: Heads = ALL) -> Float[Tensor, "head d_head"]:
        return getattr(self.model.blocks[layer].attn, f"b_{side.upper()}")[heads]

    def _read(self, layer: int, side: str, normed: Tensor, tokens: _Tokens, heads: Heads) -> ByHead:
        if tokens.positions is not None and side != "v":
            normed = normed + tokens.positions
        return self.project(layer, side, normed, heads) + self._bias(layer, side, heads)

    def _attend(self, layer: int, q: ByHead, k: ByHead, v: ByHead, tokens: _Tokens) -> ByHead:
        if self.is_rotary:
            rotate = self.model.blocks[layer].attn.apply_rotary
            q, k = rotate(q, 0, tokens.mask), rotate(k, 0, tokens.mask)
        hidden = torch.where(tokens.visible(q.shape[1], answer_only=False), 0.0, -torch.inf)
        q, k, v = (values.transpose(1, 2) for values in (q, k, v))
        # On sequences this short, PyTorch's fused attention takes nearly twice as long.
        scores = (q @ k.contiguous().mT).div_(self.scale(layer)).add_(hidden)
        return (scores.softmax(dim=-1) @ v).transpose(1, 2)

    def _attend_at_answer(self, layer: int, normed: Resid, tokens: _Tokens) -> ByHead:
        """For one row, the query can be taken through W_K, so no key or value is ever formed."""
        keyed = normed if tokens.positions is None else normed + tokens.positions
        q = self.project(layer, "q", tokens.at_answer(keyed))[:, 0] + self._bias(layer, "q")
        sought = torch.einsum("bhe,hde->bhd", q / self.scale(layer), self.weight(layer, "k"))
        scores = sought.contiguous() @ keyed.mT  # b_K would shift them all alike
        visible = tokens.visible(normed.shape[1], answer_only=True)[:, 0]
        pooled = scores.masked_fill(~visible, -torch.inf).softmax(dim=-1) @ normed
        z = torch.einsum("bhd,hde->bhe", pooled, self.weight(layer, "v")) + self._bias(layer, "v")
        return z[:, None]

    def _z(self, layer: int, resid: Resid, tokens: _Tokens, answer_only: bool) -> ByHead:
        normed = self.normed(layer, resid)
        if answer_only and not self.is_rotary:
            return self._attend_at_answer(layer, normed, tokens)
        q, k, v = (self._read(layer, side, normed, tokens, ALL) for side in INPUTS)
        z = self._attend(layer, q, k, v, tokens)
        return tokens.at_answer(z) if answer_only else z

    def _after_heads(self, layer: int, pre: Resid, mid: Resid) -> Resid:
        if not self.graph.has_mlps:
            return mid
        return mid + self.mlp(layer, pre if self.graph.parallel else mid)

    def _streams(self, first: int, resid: Resid, tokens: _Tokens) -> Iterator[AtAnswer]:
        """From the residual stream before the layer `first`: that, and it after each layer."""
        yield tokens.at_answer(resid)[:, 0]
        for layer in range(first, self.graph.n_layers):
            z = self._z(layer, resid, tokens, answer_only=layer == self.last)
            resid = tokens.at_answer(resid) if layer == self.last else resid
            mid = self.written_together(layer, z).add_(resid).add_(self.shared_bias(layer))
            resid = self._after_heads(layer, resid, mid)
            yield tokens.at_answer(resid)[:, 0]

    def _finish(self, first: int, resid: Resid, tokens: _Tokens) -> Outputs:
        *_, last = self._streams(first, resid, tokens)
        return self.read_out(last)

    def _embedding(self, episodes: Episodes) -> Resid:
        return self.run(episodes, keep=[EMBEDDING], finish=False)[EMBEDDING]

    def reproduces(self, episodes: Episodes) -> bool:
        """Whether these formulas give the model's own head outputs and answers."""
        cache, tokens = self.prepare(episodes), self._tokens(episodes)
        real = episodes.real_tokens
        try:
            with self.evaluating():
                for layer in range(self.graph.n_layers):
                    z = self._z(layer, cache["resid_pre", layer], tokens, answer_only=False)
                    if not agree(z[real], cache["z", layer][real]):
                        return False
                return agree(self._finish(0, cache[EMBEDDING], tokens), cache.outputs)
        except (AttributeError, RuntimeError):  # a part was replaced by one of another kind
            return False

    def streams_at_answer(self, episodes: Episodes, sites: Sequence[Site]) -> list[AtAnswer]:
        depths = [layer + (name == "resid_post") for name, layer in sites]
        with self.evaluating():
            streams = self._streams(0, self._embedding(episodes), self._tokens(episodes))
            found = list(islice(streams, max(depths) + 1))
        return [found[depth] for depth in depths]

    def prepare(self, episodes: Episodes, names: Iterable[str] = ()) -> Cache:
        names = set(names)
        needed = INPUTS if names & {*INPUTS, "pattern"} else ()
        return super().prepare(episodes, {*names, *needed})

    def outputs_with(self, cache: Cache, edits: Sequence[Edit]) -> Outputs:
        if not edits or any(name not in _SITES_RESUMED_FROM for (name, _), _ in edits):
            return super().outputs_with(cache, edits)
        layers, tokens = [layer for (_, layer), _ in edits], self._tokens(cache.episodes)

        def edited(name: str, layer: int, value: Tensor) -> Tensor:
            for edit in (edit for site, edit in edits if site == (name, layer)):
                value = value if (new := edit(value)) is None else new
            return value

        resid = cache["resid_pre", min(layers)]
        with self.evaluating(), describing(cache.episodes):
            for layer in range(min(layers), max(layers) + 1):
                pre = edited("resid_pre", layer, resid)
                if not any(site != ("resid_pre", layer) and site[1] >= layer for site, _ in edits):
                    return self._finish(layer, pre, tokens)
                unchanged = pre is cache["resid_pre", layer]
                z = cache["z", layer] if unchanged else self._z(layer, pre, tokens, False)
                written = self.written_together(layer, edited("z", layer, z))
                resid = pre + edited("attn_out", layer, written + self.shared_bias(layer))
                if self.graph.has_mlps:
                    resid = edited("resid_mid", layer, resid)
                    written = self.mlp(layer, pre if self.graph.parallel else resid)
                    resid = resid + edited("mlp_out", layer, written)
                resid = edited("resid_post", layer, resid)
            return self._finish(max(layers) + 1, resid, tokens)

    def outputs_if(self, cache: Cache, site: Site, value: Tensor) -> Outputs:
        name, layer = site
        if name not in ("mlp_out", "resid_post"):
            return super().outputs_if(cache, site, value)
        if name == "mlp_out":
            value = value + cache["resid_pre", layer] + cache["attn_out", layer]
        with self.evaluating():
            return self._finish(layer + 1, value, self._tokens(cache.episodes))

    def z_if(self, cache: Cache, site: Site, value: Tensor) -> ByHead:
        name, layer = site
        q, k, v = (self.per_head(value if s == name else cache[s, layer]) for s in INPUTS)
        if name == "pattern":
            return torch.einsum("bhqk,bkhe->bqhe", value, v)
        return self._attend(layer, q, k, v, self._tokens(cache.episodes))

    def outputs_shifted(
        self, cache: Cache, layer: int, shift: ByHead, head_sets: Sequence[list[int]]
    ) -> Iterator[Outputs]:
        tokens = self._tokens(cache.episodes)
        pre, attn_out = cache["resid_pre", layer], cache["attn_out", layer]
        if layer == self.last:
            pre, attn_out, shift = map(tokens.at_answer, (pre, attn_out, shift))
        if not shift.any():  # as in the last layer, anywhere but at the answer
            yield from [cache.outputs] * len(head_sets)
            return
        mid = pre + attn_out
        # Small batches are stacked, so that a large model reads its weights fewer times.
        size = max(1, _FLOATS_A_STACK // max(mid.numel(), len(mid) * self.d_out // 16))
        for start in range(0, len(head_sets), size):
            sets = head_sets[start : start + size]
            changed = [self.written_together(layer, shift[:, :, h], h).add_(mid) for h in sets]
            stacked = torch.cat(changed) if len(sets) > 1 else changed[0]
            before = torch.cat([pre] * len(sets)) if self.graph.parallel else pre
            with self.evaluating():
                resid = self._after_heads(layer, before, stacked)
                outputs = self._finish(layer + 1, resid, tokens.times(len(sets)))
            yield from outputs.split(len(mid))

    def outputs_rewired(self, episodes: Episodes, wiring: Wiring) -> Outputs:
        tokens = self._tokens(episodes)
        wiring.write([EMBED], self._embedding(episodes)[None])
        with self.evaluating():
            for layer in range(self.graph.n_layers):
                nodes = [head for head in self.graph.heads_of(layer) if wiring.runs(head)]
                if nodes:
                    wiring.write(list(nodes), self._run_heads(layer, nodes, wiring, tokens))
                if self.graph.has_mlps and wiring.runs(MLP(layer)):
                    read = wiring.read([Reader(MLP(layer), "in")])
                    wiring.write([MLP(layer)], self.mlp(layer, read[0])[None])
            return self.read_out(episodes.at_answer(wiring.read([READOUT])[0]))

    def _run_heads(self, layer: int, nodes: list[Head], wiring: Wiring, tokens: _Tokens) -> Tensor:
        heads = [node.head for node in nodes]

        def read(side: str) -> ByHead:
            streams = wiring.read([Reader(node, side) for node in nodes])
            return self._read(layer, side, self.normed(layer, streams), tokens, heads)

        return self.written(
            layer, self._attend(layer, read("q"), read("k"), read("v"), tokens), heads
        )
