"""Storing a run that is in memory."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import nn

from ticircuits import files
from ticircuits.errors import InputError, RunFolderError
from ticircuits.folder import History, Identity, RunFolder, hook_probe
from ticircuits.folder.identity import RANDOM
from ticircuits.model import Transformer
from ticircuits.model.hook_points import hooks_on
from ticircuits.model.hooks import attach
from ticircuits.model.precision import agree, require_full_precision

if TYPE_CHECKING:
    from ticircuits.run.record import Run


def _hooks(model: nn.Module) -> list[object]:
    return [hook for module in model.modules() for hook in hooks_on(module)]


@torch.no_grad()
def _is_patched(run: "Run", twin: Transformer) -> bool:
    """A backstop, for a module that was swapped or patched. Hooks that vary hide that from it."""
    tokens = run.episodes(4, extrapolate=True).tokens
    first, twins, again = (model(tokens.to(model.W_U)) for model in (run.model, twin, run.model))
    if agree(first, twins, 1e-3):
        return False
    return not run.hooks or (
        torch.equal(first, again) and hook_probe(run.config, run.hooks, tokens.device) != RANDOM
    )


def rebuilt(run: "Run", way_out: str) -> Transformer:
    """A model from the run's weights and own hooks, which must be all there is to its model."""
    twin = Transformer(run.config, run.model.W_U.device)
    twin.load_weights(run.model.weights())
    attach(twin, run.hooks)
    if _hooks(run.model) != _hooks(twin) or _is_patched(run, twin):
        raise InputError(
            "This model has a hook or an edit that its weights do not hold, such as an "
            f"ablation. {way_out}"
        )
    return twin


def require_storable(run: "Run") -> None:
    require_full_precision(run.model)
    rebuilt(run, "Remove it, or pass it to train as hooks=[...].")


def _identity(run: "Run") -> Identity:
    """Of the run as it now is: `load` may have given it more hooks than it was trained with."""
    identity = replace(
        run.identity or Identity(run.config, run.items.digest),
        hooks=tuple(name for name, _ in run.hooks),
        hook_probe=hook_probe(run.config, run.hooks, run.model.W_U.device),
    )
    if run.is_edited:
        return replace(identity, edited=files.checksum(run.model.weights()))
    return identity


def _history(run: "Run") -> History:
    history = History.of(run.history, run.head_history, run.pair_history)
    try:
        history.tables()
    except KeyError as error:
        raise InputError(f"A history has lost its index, and would not open: {error}.") from None
    return history


def save(run: "Run", target: RunFolder) -> "Run":
    require_storable(run)
    identity, history, weights = _identity(run), _history(run), run.model.weights()
    target.check_usable(identity, run.items)
    with files.locked(target.path):
        target = target.claim(identity, run.items)
        if not target.finished:
            for step, read in run.checkpoints.items():
                target.write_checkpoint(step, read())
            target.finish(weights, history, identity)
        elif not target.holds(weights, history):
            raise RunFolderError(
                f"{target.path} holds a finished run with other weights or another history. "
                "Choose a new or empty folder."
            )
    return replace(run, folder=target.path, identity=identity, checkpoints=target.checkpoints())
