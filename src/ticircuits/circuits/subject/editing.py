"""Hooks that last for one `with` block, fire for certain, and stay out of copies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from ticircuits.circuits.nodes import INPUTS, MLP, READOUT, Head, Reader
from ticircuits.circuits.subject.anatomy import Anatomy, Model
from ticircuits.circuits.subject.cache import ByHead, Edit, Resid, Site
from ticircuits.errors import InputError
from ticircuits.model.hook_points import Bookkeeping, Episodewise
from ticircuits.tasks.rows import Rows, rows_of_call

Read = Callable[[list[Reader]], Float[Tensor, "batch pos reader d_model"]]


def never_fires(anatomy: Anatomy, site: Site) -> InputError:
    return InputError(f"The hook point {anatomy.hook_name(site)} never fires in this model.")


@contextmanager
def editing(anatomy: Anatomy, edits: Iterable[Edit], first: bool = False) -> Iterator[None]:
    """Add hooks for one block, and remove just those. They run after the user's own, or `first`."""
    model, fired = anatomy.model, set[Site]()

    def hook(point: nn.Module, site: Site, change: Callable) -> Callable[..., Any]:
        def edit(module: nn.Module, _: Any, activation: Tensor) -> Tensor | None:
            if module is not point:  # a deep copy of the model shares this function
                return None
            fired.add(site)
            return change(activation)

        return type(change)(edit) if isinstance(change, Episodewise) else edit

    def check(block: nn.Module, site: Site) -> Bookkeeping:
        def after_block(module: nn.Module, *_: Any) -> None:
            if module is block and site not in fired:
                raise never_fires(anatomy, site)
            fired.discard(site)

        return Bookkeeping(after_block)

    with ExitStack() as undo:
        # Compiled code would go on without hooks that are added later.
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        sites = set()
        for site, change in edits:
            point = anatomy.hook_point(site)
            undo.enter_context(
                point.register_forward_hook(hook(point, site, change), prepend=first)
            )
            sites.add(site)
        for site in sites:
            block = model.blocks[site[1]]
            undo.enter_context(block.register_forward_hook(check(block, site)))
        yield


@contextmanager
def reading(anatomy: Anatomy, read: Read, readers: Iterable[Reader]) -> Iterator[None]:
    """Those readers get streams of their own. A user's hooks on q, k and v then act on these."""
    chosen, blocks = set(readers), anatomy.model.blocks
    streams: dict[int, Resid] = {}

    def note_stream(layer: int, resid: Resid) -> None:
        streams[layer] = resid

    def into_heads(layer: int, side: str, heads: list[int], values: ByHead) -> ByHead:
        norm, own = blocks[layer].ln1, read([Reader(Head(layer, head), side) for head in heads])
        seen = torch.stack([norm(each.clone()) for each in own.unbind(dim=2)], dim=2)
        seen = seen - norm(streams[layer].clone())[:, :, None]
        rows = torch.tensor(heads, device=values.device) // anatomy.group_size(side)
        return values.index_add(2, rows, anatomy.project(layer, side, seen, heads))

    def own_stream(reader: Reader, *_: Any) -> Resid:
        return read([reader])[:, :, 0].clone()

    edits: list[Edit] = []
    with ExitStack() as undo:
        for layer, block in enumerate(blocks):
            for side in INPUTS:
                heads = [h.head for h in anatomy.graph.heads_of(layer) if Reader(h, side) in chosen]
                if heads:
                    edits.append(((side, layer), partial(into_heads, layer, side, heads)))
            if (reader := Reader(MLP(layer), "in")) in chosen:
                undo.enter_context(block.ln2.register_forward_pre_hook(partial(own_stream, reader)))
        if READOUT in chosen:
            edits.append((anatomy.final, partial(own_stream, READOUT)))
        notes = [(site, partial(note_stream, site[1])) for site in anatomy.sites("resid_pre")]
        with editing(anatomy, notes), editing(anatomy, edits, first=True):
            yield


def _unpadded(tokens: Tensor, pad_token: int | None) -> Tensor | None:
    """The mask that TransformerLens leaves out when it pads strings on the right."""
    if pad_token is None or tokens.is_floating_point():
        return None
    is_real = (tokens != pad_token).flip(1).cumsum(dim=1).flip(1) > 0
    is_real[:, 0] = True
    if not is_real[:, -1].any():
        raise InputError(
            "Every prompt ends with the model's padding token, so an ablation cannot tell where "
            "they end. Give the model an attention_mask."
        )
    return is_real


@contextmanager
def watching_calls(model: Model) -> Iterator[Callable[[], Rows]]:
    """Gives the rows of the latest call, for edits that run when the user calls the model."""
    seen: dict[str, Any] = {}

    def note_tokens(_: nn.Module, inputs: tuple[Tensor]) -> None:
        seen["next"] = inputs[0]

    def note_call(_: nn.Module, inputs: tuple[Resid], options: dict[str, Any]) -> None:
        seen["call"] = seen.pop("next", inputs[0]).detach(), options.get("attention_mask")

    def rows() -> Rows:
        tokens, mask = seen["call"]
        if mask is None:
            mask = _unpadded(tokens, getattr(model.tokenizer, "pad_token_id", None))
        return rows_of_call(tokens, mask)

    with (
        model.embed.register_forward_pre_hook(Bookkeeping(note_tokens)),
        model.blocks[0].register_forward_pre_hook(Bookkeeping(note_call), with_kwargs=True),
    ):
        yield rows


@contextmanager
def setting(changes: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Give some (object, attribute) another value for one block."""
    with ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(partial(object.__setattr__, owner, name, getattr(owner, name)))
            object.__setattr__(owner, name, value)
        yield
