"""Storing a run that is in memory."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import Tensor

from ticircuits import files
from ticircuits.errors import InputError
from ticircuits.folder import History, Identity, RunFolder, Weights
from ticircuits.model import Transformer
from ticircuits.model.hooks import attach, repeatable_outputs
from ticircuits.model.precision import agree, require_full_precision

if TYPE_CHECKING:
    from ticircuits.run.record import Run


def rebuilt(run: "Run", weights: Weights) -> Transformer:
    model = Transformer(run.config, run.model.W_U.device)
    model.load_weights(weights)
    attach(model, run.hooks)
    return model


def require_storable(run: "Run") -> None:
    """Only weights and training hooks can be carried over, so they must be the whole model."""
    require_full_precision(run.model)
    tokens, twin = run.episodes(4).tokens, rebuilt(run, run.model.weights())
    ours, theirs = (repeatable_outputs(each, tokens) for each in (twin, run.model))
    if ours is not None and (theirs is None or not agree(ours, theirs, 1e-3)):
        raise InputError(
            "This model has a hook or an edit that its weights do not hold, such as an "
            "ablation. Remove it, or pass it to train as hooks=[...]."
        )


def hooked_tokens(run: "Run") -> Tensor | None:
    return run.episodes(4).tokens if run.hooks else None


def save(run: "Run", target: RunFolder) -> "Run":
    require_storable(run)
    names = tuple(name for name, _ in run.hooks)
    identity = run.identity or Identity(run.config, run.items.digest, hooks=names)
    if run.is_edited:
        identity = replace(identity, edited=files.checksum(run.model.weights()))
    tables = (run.history, run.head_history, run.pair_history)
    target.check_usable(identity)
    with files.locked(target.path):
        target.claim(identity, run.items)
        for step, read in run.checkpoints.items():
            target.write_checkpoint(step, read())
        if not target.finished:
            target.finish(run.model, History(*map(History.rows, tables)), hooked_tokens(run))
    return replace(run, folder=target.path, identity=identity, checkpoints=target.checkpoints())
