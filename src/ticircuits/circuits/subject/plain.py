"""The plain subject: every answer comes from the model's own forward pass, with hooks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ticircuits.circuits.nodes import EMBED, INPUTS, MLP, READOUT, Head, Reader
from ticircuits.circuits.subject.anatomy import Anatomy, Model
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
from ticircuits.circuits.subject.editing import editing, setting
from ticircuits.errors import InputError, NotFiniteError
from ticircuits.model import Transformer, has_hooks
from ticircuits.tasks import Episodes, describing

# Above this many outputs, they are computed at the answer position alone.
_LARGE_VOCABULARY = 256


class _Enough(Exception):
    """Ends a pass that has given all that was wanted of it."""


class PlainSubject(Anatomy):
    """All that an analysis may ask of a model. It is right for any model, and hooks apply."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.has_hooks = has_hooks(model)
        self._in_training = [module for module in model.modules() if module.training]

    def check(self, episodes: Episodes) -> None:
        tokens = episodes.tokens
        if episodes.has_origin:
            tokenizer = getattr(episodes.origin.layout, "tokenizer", None)
            if tokenizer is not None and tokenizer is not self.model.tokenizer:
                raise InputError("These episodes are text in the tokens of another model.")
            if isinstance(self.model, Transformer):
                self.model.require_own(episodes.origin)
        if (classes := episodes.answers.classes) is not None and classes.max() >= self.d_out:
            raise InputError(f"These episodes name output {classes.max()} of {self.d_out}.")
        if not self.has_stock_entry:
            return
        if tokens.is_floating_point() and tokens.shape[2] != self.cfg.d_model:
            raise InputError(
                f"This model reads tokens {self.cfg.d_model} wide, not {tokens.shape[2]}."
            )
        if not tokens.is_floating_point() and tokens.max() >= self.cfg.d_vocab:
            raise InputError(f"These episodes hold token {tokens.max()} of {self.cfg.d_vocab}.")
        if tokens.shape[1] > self.cfg.n_ctx:
            raise InputError(
                f"Got {tokens.shape[1]} tokens; the model has {self.cfg.n_ctx} positions."
            )

    def editing(self, edits: Iterable[Edit]) -> AbstractContextManager[None]:
        """For a whole `with` block, in which the user may run the model in any way."""
        return editing(self.model, [(self.hook_name(site), edit) for site, edit in edits])

    def evaluating(self) -> AbstractContextManager[None]:
        """Dropout would pass for an effect of whatever was patched."""
        return setting((module, "training", False) for module in self._in_training)

    def ungrouped(self) -> AbstractContextManager[None]:
        """Heads that share keys and values then have a copy each, at the hooks."""
        return setting([(self.cfg, "ungroup_grouped_query_attention", True)])

    def _forward(self, episodes: Episodes) -> Outputs:
        tokens, options = episodes.tokens, dict[str, Any]()
        if episodes.attention_mask is not None:
            options["attention_mask"] = episodes.attention_mask
        if tokens.is_floating_point():
            # A copy, since a user's hook may edit the first activation in place.
            tokens = tokens.to(self.dtype, copy=True)
            if self.has_stock_entry:
                positions = self.shortformer_positions(episodes)
                options |= {"start_at_layer": 0, "shortformer_pos_embed": positions}
        if not self.has_stock_pass or self.d_out <= _LARGE_VOCABULARY:
            logits = self.model(tokens, **options)
            return logits[:, 0] if logits.shape[1] == 1 else episodes.at_answer(logits)

        def answers_only(_: Any, inputs: tuple[Resid]) -> Resid:
            return episodes.at_answer(inputs[0])[:, None]

        with self.model.unembed.register_forward_pre_hook(answers_only):
            return self.model(tokens, **options)[:, 0]

    def run(
        self,
        episodes: Episodes,
        edits: Iterable[Edit] = (),
        keep: Iterable[Site] = (),
        finish: bool = True,
    ) -> Cache:
        """One pass. Without `finish` it ends once it has all of `keep`, and gives no outputs."""
        edits, wanted, outputs = list(edits), set(keep), torch.empty(0)
        values: dict[Site, Tensor] = {}

        def keeper(site: Site, activation: Tensor) -> Tensor:
            values[site] = activation
            if not finish and len(values) == len(wanted):
                raise _Enough
            # A later hook that edits in place must not reach the cache.
            return activation.clone() if self.has_hooks or edits else activation

        keepers = [(site, partial(keeper, site)) for site in wanted]
        hooks = self.editing([*edits, *keepers])
        with hooks, self.evaluating(), describing(episodes), suppress(_Enough):
            outputs = self._forward(episodes)
        if not outputs.isfinite().all():
            raise NotFiniteError("The model's outputs on these episodes hold NaN or infinity.")
        return Cache(episodes, outputs, values)

    def streams_at_answer(self, episodes: Episodes, sites: Sequence[Site]) -> list[AtAnswer]:
        """Each of those "resid_pre" or "resid_post", at each episode's answer position."""
        cache = self.run(episodes, keep=sites, finish=False)
        return [episodes.at_answer(cache[site]) for site in sites]

    def prepare(self, episodes: Episodes, names: Iterable[str] = ()) -> Cache:
        """A pass that the methods below can change, with those sites of every layer kept."""
        return self.run(episodes, keep=[*self.stream_sites, *self.sites(*names)])

    def outputs_with(self, cache: Cache, edits: Sequence[Edit]) -> Outputs:
        """The outputs under any edits. They must return new tensors."""
        return self.run(cache.episodes, edits).outputs

    def z_if(self, cache: Cache, site: Site, value: Tensor) -> ByHead:
        """A layer's head outputs, if its q, k, v or pattern were `value`."""
        z = ("z", site[1])
        return self.run(cache.episodes, [(site, lambda _: value.clone())], [z], finish=False)[z]

    def outputs_shifted(
        self, cache: Cache, layer: int, shift: ByHead, head_sets: Sequence[list[int]]
    ) -> Iterator[Outputs]:
        """For each set of heads, the outputs if `shift` were added to their z."""
        for heads in head_sets:
            z = cache["z", layer].clone()
            z[:, :, heads] += shift[:, :, heads]
            yield self.outputs_if(cache, ("z", layer), z)

    def outputs_rewired(self, episodes: Episodes, wiring: Wiring) -> Outputs:
        """The outputs if every input read what `wiring` gives it, and not the residual stream."""
        streams: dict[int, Resid] = {}

        def remember(layer: int, resid: Resid) -> None:
            streams[layer] = self.normed(layer, resid)

        def into_heads(layer: int, side: str, heads: list[int], values: ByHead) -> ByHead:
            own = wiring.read([Reader(Head(layer, head), side) for head in heads])
            values = values.clone()
            values[:, :, heads] += self.project(
                layer, side, self.normed(layer, own) - streams[layer], heads
            )
            return values

        def from_heads(layer: int, heads: list[int], z: ByHead) -> None:
            nodes = [Head(layer, head) for head in heads]
            wiring.write(list(nodes), self.written(layer, z[:, :, heads], heads))

        def into_mlp(layer: int, *_: Any) -> Resid:
            return wiring.read([Reader(MLP(layer), "in")])[0]

        def from_mlp(layer: int, written: Resid) -> None:
            wiring.write([MLP(layer)], written[None])

        edits: list[Edit] = [(EMBEDDING, lambda resid: wiring.write([EMBED], resid[None]))]
        with ExitStack() as undo:
            for layer, block in enumerate(self.model.blocks):
                heads = [head.head for head in self.graph.heads_of(layer) if wiring.runs(head)]
                if heads:
                    edits.append((("resid_pre", layer), partial(remember, layer)))
                    edits += [((s, layer), partial(into_heads, layer, s, heads)) for s in INPUTS]
                    edits.append((("z", layer), partial(from_heads, layer, heads)))
                if self.graph.has_mlps and wiring.runs(MLP(layer)):
                    undo.enter_context(
                        block.ln2.register_forward_pre_hook(partial(into_mlp, layer))
                    )
                    edits.append((("mlp_out", layer), partial(from_mlp, layer)))
            edits.append((("resid_post", self.last), lambda _: wiring.read([READOUT])[0].clone()))
            undo.enter_context(self.ungrouped())
            return self.run(episodes, edits).outputs

    # What follows is the same for every subject.

    def outputs_if(self, cache: Cache, site: Site, value: Tensor) -> Outputs:
        """The outputs if a whole activation were `value`."""
        return self.outputs_with(cache, [(site, lambda _: value.clone())])

    def each_head_if(
        self, cache: Cache, site: Site, value: Tensor, heads: Iterable[int] | None = None
    ) -> Iterator[Outputs]:
        """The outputs if one head at a time took its part of `value`.

        Heads of one layer do not see each other, so one pass gives every head's changed z.
        """
        name, layer = site
        z = value if name == "z" else self.z_if(cache, site, value)
        chosen = range(self.graph.n_heads) if heads is None else heads
        return self.outputs_shifted(cache, layer, z - cache["z", layer], [[h] for h in chosen])

    def each_reader_if(
        self, cache: Cache, change: Resid, readers: Sequence[Reader]
    ) -> Iterator[Outputs]:
        """The outputs if one reader at a time saw `change` added to the stream: a patched edge.

        The readers are the output, one MLP, or the same input of some heads of one layer.
        """
        node, side = readers[0]
        stream = self.stream_at(node, cache)
        if isinstance(node, Head):
            seen = self.normed(node.layer, stream + change) - self.normed(node.layer, stream)
            before = cache[side, node.layer]
            one_of_each_group = slice(None, None, self.graph.n_heads // before.shape[2])
            value = before + self.project(node.layer, side, seen, one_of_each_group)
            heads = [each.head for each, _ in readers if isinstance(each, Head)]
            yield from self.each_head_if(cache, (side, node.layer), value, heads)
        elif isinstance(node, MLP):
            with self.evaluating(), describing(cache.episodes):
                written = self.mlp(node.layer, stream + change)
            yield self.outputs_if(cache, ("mlp_out", node.layer), written)
        else:
            yield self.outputs_if(cache, ("resid_post", self.last), stream + change)
