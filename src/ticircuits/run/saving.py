"""Storing a run that is in memory."""

from dataclasses import replace
from typing import TYPE_CHECKING

from torch import nn

from ticircuits import files
from ticircuits.errors import InputError, RunFolderError
from ticircuits.folder import History, Identity, RunFolder, Weights, hook_probe
from ticircuits.model import Transformer
from ticircuits.model.hook_points import hooks_on
from ticircuits.model.hooks import attach
from ticircuits.model.precision import agree, require_full_precision

if TYPE_CHECKING:
    from ticircuits.run.record import Run


def rebuilt(run: "Run", weights: Weights) -> Transformer:
    model = Transformer(run.config, run.model.W_U.device)
    model.load_weights(weights)
    attach(model, run.hooks)
    return model


def _hooks(model: nn.Module) -> list[object]:
    return [hook for module in model.modules() for hook in hooks_on(module)]


def has_passing_hooks(run: "Run", twin: Transformer) -> bool:
    """Whether the model's hooks are other than the run's own, which its `rebuilt` twin has."""
    return _hooks(run.model) != _hooks(twin)


def require_storable(run: "Run") -> None:
    """Only weights and the run's own hooks can be carried over, so they must be the whole model."""
    require_full_precision(run.model)
    twin = rebuilt(run, run.model.weights())
    is_whole = not has_passing_hooks(run, twin)
    if is_whole and not run.hooks:  # a backstop, for a module that was swapped or patched
        tokens = run.episodes(4, extrapolate=True).tokens
        is_whole = agree(run.model(tokens.to(run.model.W_U)), twin(tokens), 1e-3)
    if not is_whole:
        raise InputError(
            "This model has a hook or an edit that its weights do not hold, such as an "
            "ablation. Remove it, or pass it to train as hooks=[...]."
        )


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
    target.check_usable(identity)
    with files.locked(target.path):
        target.claim(identity, run.items)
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
