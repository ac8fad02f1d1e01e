"""The subject of an analysis: every answer comes from the model's own forward pass, with hooks."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, TypeVar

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
    Values,
    Wiring,
    at_heads,
    turned,
)
from ticircuits.circuits.subject.editing import editing, never_fires, reading, setting
from ticircuits.errors import InputError, NotFiniteError
from ticircuits.model.hook_points import has_undeclared_hooks, is_hooked
from ticircuits.model.precision import agree
from ticircuits.runtime import counting, reuse_freed_memory
from ticircuits.tasks import Episodes, describing

Result = TypeVar("Result")
_FLOATS_A_CHUNK = 2**20
_MOST_FLOATS_AT_ONCE = 2**27  # of one site, over all the layers
_LARGE_VOCABULARY = 256  # more outputs than this are computed at the answer alone


def finite(outputs: Outputs) -> Outputs:
    if not outputs.sum().isfinite():
        raise NotFiniteError("The model's outputs on these episodes hold NaN or infinity.")
    return outputs


def _as_edit(patch: Patch) -> Edit:
    name = patch.site[0]
    return patch.site, lambda activation: turned(name, patch(turned(name, activation)))


class Subject:
    """All that an analysis may ask of a model. It is right for any model, and hooks apply."""

    runs_heads_apart = False  # so that what one head gave can be kept, while the others change

    def __init__(self, anatomy: Anatomy) -> None:
        self.anatomy, self.model, self.graph = anatomy, anatomy.model, anatomy.graph
        self._is_steady = False

    @cached_property
    def needs_all_episodes(self) -> bool:
        """A hook that is not declared may go by an episode's place in the batch."""
        return has_undeclared_hooks(self.model)

    def require_free_order(self, analysis: str) -> None:
        if self.needs_all_episodes:
            raise InputError(
                f"{analysis} runs the episodes a part at a time, and a hook that is not declared "
                "must see them all, in order. If yours treats each token alone, declare it with "
                "tic.tokenwise."
            )

    def chunks(self, episodes: Episodes, most: int | None = None) -> Iterator[Episodes]:
        """In order, on the model's device: pieces that stay in cache, or all that a hook needs."""
        reuse_freed_memory()
        anatomy, n_tokens = self.anatomy, episodes.tokens.shape[1]
        each = n_tokens * max(anatomy.d_model, self.graph.n_heads * n_tokens)
        floats = len(episodes) * max(each, anatomy.d_out // 4)
        if floats * self.graph.n_layers > _MOST_FLOATS_AT_ONCE:
            self.require_free_order(f"An analysis of as many as {len(episodes):,} episodes")
        budget = _FLOATS_A_CHUNK * (16 if anatomy.device.type == "cuda" else 1)
        size = math.ceil(len(episodes) / max(1, round(floats / budget)))  # with no small rest
        size = min(size, most or size)
        if size < len(episodes) and self.needs_all_episodes:
            size = len(episodes)
        return (chunk.to(anatomy.device) for chunk in episodes.chunks(size))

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

    # The model's own pass

    def _forward(self, episodes: Episodes) -> Outputs:
        anatomy, tokens = self.anatomy, episodes.tokens
        options: dict[str, Any] = {}
        if not episodes.real_tokens.all() or self.model.tokenizer is not None:
            options["attention_mask"] = episodes.real_tokens.long()
        if tokens.is_floating_point():
            # A copy, since a user's hook may edit the first activation in place.
            tokens = tokens.to(anatomy.dtype, copy=True)
            if anatomy.has_stock_entry:
                positions = anatomy.shortformer_positions(episodes)
                options |= {"start_at_layer": 0, "shortformer_pos_embed": positions}
        is_large = anatomy.has_stock_pass and anatomy.d_out > _LARGE_VOCABULARY
        if not is_large or is_hooked(self.model, *self.model.unembed.modules()):
            logits = self.model(tokens, **options)
            return logits[:, 0] if logits.shape[1] == 1 else episodes.at_answer(logits)

        def at_answers(_: Any, inputs: tuple[Resid]) -> Resid:
            return episodes.at_answer(inputs[0])[:, None]

        with self.model.unembed.register_forward_pre_hook(at_answers):
            return self.model(tokens, **options)[:, 0]

    def run_edited(
        self, episodes: Episodes, edits: Iterable[Edit], keep: Collection[Site] = ()
    ) -> Cache:
        """The model's own pass, whatever the subject, since an edit may do anything."""
        values = Values()

        def keeper(site: Site, activation: Tensor) -> Tensor:
            values[site] = turned(site[0], activation)
            return turned(site[0], values[site]).clone()  # a later hook may edit it in place

        keepers = [(site, partial(keeper, site)) for site in set(keep)]
        # Dropout is off, since it would pass for an effect of whatever was patched.
        steady = setting((m, "training", False) for m in self.model.modules() if m.training)
        with editing(self.anatomy, [*edits, *keepers]), describing(episodes), steady:
            outputs = self._forward(episodes)
        if missing := set(keep) - values.keys():
            raise never_fires(self.anatomy, missing.pop())
        return Cache(episodes, finite(outputs), values)

    # Watching

    def run(self, episodes: Episodes, keep: Collection[Site] = ()) -> Cache:
        return self.run_edited(episodes, (), keep)

    def activations(self, episodes: Episodes, sites: Collection[Site]) -> Values:
        return self.run(episodes, sites).values

    def streams_at_answer(self, episodes: Episodes, sites: Sequence[Site]) -> list[AtAnswer]:
        """Each of those "resid_pre" or "resid_post", at each episode's answer position."""
        values = self.activations(episodes, sites)
        return [episodes.at_answer(values[site]) for site in sites]

    # Changing

    def prepare(
        self, episodes: Episodes, names: Collection[str] = (), like: Cache | None = None
    ) -> Cache:
        """A pass that the methods below can change, with those sites of every layer kept.

        `like` is such a pass on aligned episodes, to borrow from.
        """
        cache = self.run(episodes, [*self.anatomy.stream_sites, *self.anatomy.sites(*names)])
        if not self._is_steady and not agree(self.run(episodes).outputs, cache.outputs):
            raise InputError(
                "This model answers the same episodes differently each time, which would pass for "
                "an effect. Remove its random hook or dropout."
            )
        self._is_steady = True
        return cache

    def traced(self, cache: Cache, sites: Collection[Site]) -> Cache:
        """The same pass again, with outputs that have a gradient at those sites."""
        leaf = EMBEDDING, lambda resid: resid.detach().requires_grad_().clone()
        return self.run_edited(cache.episodes, [leaf], sites)

    def outputs_with(self, cache: Cache, *patches: Patch) -> Outputs:
        return self.run_edited(cache.episodes, map(_as_edit, patches)).outputs

    def z_with(self, cache: Cache, patch: Patch) -> ByHead:
        """What the heads of a patch's own layer then give."""
        site = "z", patch.site[1]
        return self.run_edited(cache.episodes, [_as_edit(patch)], [site])[site]

    def each_head_set(
        self, cache: Cache, patch: Patch, head_sets: Sequence[Sequence[int]]
    ) -> Iterator[Outputs]:
        """For each set of heads, the outputs if they alone took a patch of their layer."""
        name, layer = patch.site
        value, group_size = patch(cache[patch.site]), self.anatomy.group_size(name)
        for heads in head_sets:
            own = at_heads(patch.site, value, [head // group_size for head in heads])
            if group_size > 1:  # the others that share the row keep the output that they had
                own = at_heads(("z", layer), self.z_with(cache, own), heads)
            yield self.outputs_with(cache, own)

    def each_reader(self, cache: Cache, change: Resid, readers: list[Reader]) -> Iterator[Outputs]:
        """The outputs if one reader at a time saw `change` added to the stream: a patched edge.

        The readers are the output, one MLP, or the same input of some heads of one layer.
        """
        stream = self.anatomy.stream_at(readers[0].node, cache) + change
        for reader in readers:
            node, site = reader.node, self.anatomy.site_of(reader.node)
            own_stream = reading(self.anatomy, lambda _: stream[:, :, None], [reader])
            if isinstance(node, Head) and self.anatomy.group_size(reader.input) > 1:
                with own_stream:  # the others that share the row keep the output that they had
                    z = self.run_edited(cache.episodes, (), [site])[site]
                yield self.outputs_with(cache, at_heads(site, z, [node.head]))
            else:
                with own_stream:
                    outputs = self.run_edited(cache.episodes, ()).outputs
                yield outputs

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
            return self.run_edited(episodes, edits).outputs


def _write_heads(wiring: Wiring, heads: list[Head], z: ByHead) -> None:
    wiring.write(list(heads), z[:, :, [head.head for head in heads]])
