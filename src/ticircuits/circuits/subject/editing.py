"""Hooks that last for one `with` block, fire for certain, and stay out of copies."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from ticircuits.errors import InputError

NamedEdit = tuple[str, Callable[[Tensor], Tensor | None]]


def _find(model: nn.Module, name: str) -> nn.Module:
    """By the model's live attributes: its `hook_dict` still lists a point that was replaced."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise InputError(f"This model has no hook point {name}.") from None


@contextmanager
def editing(model: nn.Module, edits: Iterable[NamedEdit]) -> Iterator[None]:
    """Add hooks for one block, and remove just those. They run after the user's own."""
    listed, fired = list(edits), set()

    def hook(point: nn.Module, number: int) -> Callable[..., Tensor | None]:
        def edit(module: nn.Module, _: Any, activation: Tensor) -> Tensor | None:
            if module is not point:  # a deep copy of the model shares this function
                return None
            fired.add(number)
            return listed[number][1](activation)

        return edit

    def at_the_end(module: nn.Module, *_: Any) -> None:
        silent = [name for number, (name, _) in enumerate(listed) if number not in fired]
        if module is model.unembed and silent:
            raise InputError(f"The hook point {silent[0]} never fires in this model.")
        fired.clear()

    at_the_end.only_checks = True  # type: ignore[attr-defined]  # so the fast pass may skip it
    with ExitStack() as handles:
        for number, (name, _) in enumerate(listed):
            point = _find(model, name)
            handles.enter_context(point.register_forward_hook(hook(point, number)))
        if listed:
            handles.enter_context(_find(model, "unembed").register_forward_hook(at_the_end))
        yield


@contextmanager
def setting(changes: Iterable[tuple[object, str, Any]]) -> Iterator[None]:
    """Give some (object, attribute) another value for one block."""
    with ExitStack() as undo:
        for owner, name, value in changes:
            undo.callback(partial(object.__setattr__, owner, name, getattr(owner, name)))
            object.__setattr__(owner, name, value)
        yield
