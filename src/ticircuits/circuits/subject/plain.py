"""The subject of an analysis: every answer comes from the model's own forward pass, with hooks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ticircuits.circuits.nodes import EMBED, MLP, READOUT, Head, Reader
from ticircuits.circuits.subject.anatomy import Anatomy
from ticircuits.circuits.subject.cache import (
    EMBEDDING,
    AtAnswer,
    ByHead,
    Cache,
    Edit,
    Outputs,
    Patch,
    Resid,
    Site,
    Wiring,
    at_heads,
)
from ticircuits.circuits.subject.editing import editing, never_fires, reading, setting
from ticircuits.errors import InputError, NotFiniteError
from ticircuits.model.hook_points import is_hooked
from ticircuits.runtime import counting, reuse_freed_memory
from ticircuits.tasks import Episodes, describing

Result = TypeVar("Result")
_FLOATS_A_CHUNK = 2**20
# Above this many outputs, they are computed at the answer position alone.
LARGE_VOCABULARY = 256


class _Enough(Exception):
    """Ends a pass that has given all that was wanted of it."""


def finite(outputs: Outputs) -> Outputs:
    if not outputs.sum().isfinite():
        raise NotFiniteError("The model's outputs on these episodes hold NaN or infinity.")
    return outputs


class Subject:
    """All that an analysis may ask of a model. It is right for any model, and hooks apply."""

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.model, self.graph = anatomy, anatomy.model, anatomy.graph

    def chunks(self, episodes: Episodes, most: int | None = None) -> Iterator[Episodes]:
        """Pieces small enough to stay in cache, on the device where the model now is."""
        reuse_freed_memory()
        cfg, device, n_tokens = self.anatomy.cfg, self.anatomy.device, episodes.tokens.shape[1]
        floats = max(n_tokens * max(cfg.d_model, cfg.n_heads * n_tokens), self.anatomy.d_out // 4)
        budget = _FLOATS_A_CHUNK * (16 if device.type == "cuda" else 1)
        n_chunks = max(1, round(len(episodes) * floats / budget))  # of one size, with no small rest
        size = min(math.ceil(len(episodes) / n_chunks), most or len(episodes))
        return (chunk.to(device) for chunk in episodes.chunks(size))

    def map_chunks(self, episodes: Episodes, work: Callable[[Episodes], Result]) -> list[Result]:
        """What `work` gives for each of `chunks`, with a bar if that takes long."""
        results = []
        with counting("Running episodes", len(episodes)) as advance:
            for chunk in self.chunks(episodes):
                results.append(work(chunk))
                advance(len(chunk))
        return results

    def ungrouped(self) -> AbstractContextManager[None]:
        """Heads that share keys and values then have a copy each, at the hooks."""
        for block in self.model.blocks if self.anatomy.group_size("k") > 1 else ():
            attn = block.attn
            is_across_heads = attn.k_norm is not None and not self.anatomy.cfg.use_qk_norm
            points = (attn.hook_k, attn.hook_v, getattr(attn, "hook_rot_k", attn.hook_k))
            if is_across_heads or is_hooked(*points):
                raise InputError(
                    "This needs keys and values for each head, but a hook or a norm of this model "
                    "acts on those that its heads share. Use `patch`, or write your hook for "
                    "model.set_ungroup_grouped_query_attention(True)."
                )
        return setting([(self.anatomy.cfg, "ungroup_grouped_query_attention", True)])

    def _running(self, episodes: Episodes) -> ExitStack:
        """Dropout is off, since it would pass for an effect of whatever was patched."""
        undo = ExitStack()
        undo.enter_context(describing(episodes))
        in_training = [module for module in self.model.modules() if module.training]
        undo.enter_context(setting((module, "training", False) for module in in_training))
        return undo

    def _forward(self, episodes: Episodes) -> Outputs:
        anatomy, tokens, options = self.anatomy, episodes.tokens, dict[str, Any]()
        if not episodes.real_tokens.all() or self.model.tokenizer is not None:
            options["attention_mask"] = episodes.real_tokens.long()
        if tokens.is_floating_point():
            # A copy, since a user's hook may edit the first activation in place.
            tokens = tokens.to(anatomy.dtype, copy=True)
            if anatomy.has_stock_entry:
                positions = anatomy.shortformer_positions(episodes)
                options |= {"start_at_layer": 0, "shortformer_pos_embed": positions}
        is_large = anatomy.has_stock_pass and anatomy.d_out > LARGE_VOCABULARY
        if not is_large or is_hooked(*self.model.unembed.children()):
            logits = self.model(tokens, **options)
            return logits[:, 0] if logits.shape[1] == 1 else episodes.at_answer(logits)

        def at_answers(_: Any, inputs: tuple[Resid]) -> Resid:
            return episodes.at_answer(inputs[0])[:, None]

        with self.model.unembed.register_forward_pre_hook(at_answers):
            return self.model(tokens, **options)[:, 0]

    def run_edited(
        self, episodes: Episodes, edits: Iterable[Edit], keep: Iterable[Site], finish: bool = True
    ) -> Cache:
        """The model's own pass, whatever the subject, since an edit may do anything."""
        wanted, outputs, values = set(keep), torch.empty(0), dict[Site, Tensor]()

        def keeper(site: Site, activation: Tensor) -> Tensor:
            values[site] = activation
            if not finish and len(values) == len(wanted):
                raise _Enough
            return activation.clone()  # a later hook that edits in place must not reach the cache

        hooks = editing(self.anatomy, [*edits, *((s, partial(keeper, s)) for s in wanted)])
        with hooks, self._running(episodes), suppress(_Enough):
            outputs = self._forward(episodes)
        if missing := wanted - values.keys():
            raise never_fires(self.anatomy, missing.pop())
        return Cache(episodes, finite(outputs), values)

    def run(
        self,
        episodes: Episodes,
        patches: Sequence[Patch] = (),
        keep: Iterable[Site] = (),
        finish: bool = True,
        like: Cache | None = None,
    ) -> Cache:
        """One pass. Without `finish` it ends once it has all of `keep`, and gives no outputs.

        `like` is a pass from `prepare`, on these episodes or on aligned ones, to borrow from.
        """
        return self.run_edited(episodes, [(patch.site, patch) for patch in patches], keep, finish)

    def prepare(
        self, episodes: Episodes, names: Iterable[str] = (), like: Cache | None = None
    ) -> Cache:
        """A pass that the methods below can change, with those sites of every layer kept."""
        keep = [*self.anatomy.stream_sites, *self.anatomy.sites(*names)]
        return self.run(episodes, keep=keep, like=like)

    def streams_at_answer(self, episodes: Episodes, sites: Sequence[Site]) -> list[AtAnswer]:
        """Each of those "resid_pre" or "resid_post", at each episode's answer position."""
        cache = self.run(episodes, keep=sites, finish=False)
        return [episodes.at_answer(cache[site]) for site in sites]

    def outputs_with(self, cache: Cache, *patches: Patch) -> Outputs:
        return self.run(cache.episodes, patches, like=cache).outputs

    def each_head_set(
        self, cache: Cache, patch: Patch, head_sets: Sequence[Sequence[int]]
    ) -> Iterator[Outputs]:
        """For each set of heads, the outputs if they alone took a patch of their layer."""
        (name, layer), value = patch.site, patch(cache[patch.site])
        group_size, z_site = self.anatomy.group_size(name), ("z", layer)
        for heads in head_sets:
            own = at_heads(patch.site, value, [head // group_size for head in heads])
            if group_size > 1:  # the others that share the row keep the output that they had
                z = self.run(cache.episodes, [own], [z_site], finish=False, like=cache)[z_site]
                own = at_heads(z_site, z, heads)
            yield self.outputs_with(cache, own)

    def each_reader(self, cache: Cache, change: Resid, readers: list[Reader]) -> Iterator[Outputs]:
        """The outputs if one reader at a time saw `change` added to the stream: a patched edge.

        The readers are the output, one MLP, or the same input of some heads of one layer.
        """
        stream = self.anatomy.stream_at(readers[0].node, cache) + change
        for reader in readers:
            node, is_shared = reader.node, self.anatomy.group_size(reader.input) > 1
            keep = [self.anatomy.site_of(node)] if is_shared else []
            with reading(self.anatomy, lambda _: stream[:, :, None], [reader]):
                changed = self.run_edited(cache.episodes, (), keep, finish=not is_shared)
            if is_shared and isinstance(node, Head):  # the others keep the output that they had
                yield self.outputs_with(cache, at_heads(keep[0], changed[keep[0]], [node.head]))
            else:
                yield changed.outputs

    def require_additive(self, cache: Cache, analysis: str) -> None:
        """Only a hook or a module of the user's can edit the stream, and only its passes tell."""
        self.anatomy.require_additive(cache, analysis)

    def first_change(self, clean: Episodes, corrupt: Episodes) -> int:
        """The first token that a `Wiring` between these must cover."""
        return 0

    def outputs_rewired(self, episodes: Episodes, wiring: Wiring) -> Outputs:
        """The outputs if every input read what `wiring` gives it, and not the residual stream."""
        graph = self.graph
        edits: list[Edit] = [(EMBEDDING, partial(wiring.write, [EMBED]))]
        for layer in range(graph.n_layers):
            if heads := [head for head in graph.heads_of(layer) if wiring.runs(head)]:
                edits.append((("z", layer), partial(_write_heads, wiring, heads)))
            if graph.has_mlps and wiring.runs(MLP(layer)):
                edits.append((("mlp_out", layer), partial(wiring.write, [MLP(layer)])))
        readers = [r for r in graph.readers if r == READOUT or wiring.runs(r.node)]
        with self.ungrouped(), reading(self.anatomy, wiring.read, readers):
            return self.run_edited(episodes, edits, ()).outputs


def _write_heads(wiring: Wiring, heads: list[Head], z: ByHead) -> None:
    wiring.write(list(heads), z[:, :, [head.head for head in heads]])
