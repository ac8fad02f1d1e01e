"""Hooks that a shortcut may run, and how a shortcut runs them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

from ticircuits.boundary import checked


class HookFunction(Protocol):
    def __call__(self, activation: Any, /, *, hook: Any) -> Any: ...


@dataclass(frozen=True)
class Episodewise:
    """A hook that treats each episode alone, and so may be given any of them in any order."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class Declared(Episodewise):
    """A hook that does not need whole sequences either."""


class Ours(Declared):
    """A hook of this package, whose code a user does not edit."""


class Bookkeeping(Declared):
    """A hook of ours that changes nothing, and that only the model's own pass needs."""


@checked
def tokenwise(hook: HookFunction) -> Callable[..., Any]:
    """Declare that a hook treats each token alone, so that the fast passes may run it.

    What it does to a token must depend on that token's activation only: not on its position, on
    other tokens, or on the episode's place in the batch. It is then given any of the tokens, in
    any arrangement. A hook that is not declared gets the model's own pass, over all the episodes
    at once.

    Args:
        hook: A function `(activation, hook)`, without the name of its hook point.

    Returns:
        A hook to use in its place.

    Examples:
        >>> halve = tic.tokenwise(lambda z, hook: z / 2)
        >>> with model.hooks([("blocks.1.attn.hook_z", halve)]):
        ...     tic.evaluate(run, 8).by_group().margin["adjacent"].item() < 0.7
        True
    """
    return Declared(hook)


def hooks_on(module: nn.Module) -> list[Callable[..., Any]]:
    """As they were given. TransformerLens wraps each of its own in a PyTorch hook."""
    hooks = {**module._forward_hooks, **module._forward_pre_hooks}
    hooks |= {**module._backward_hooks, **module._backward_pre_hooks}
    if not hooks:
        return []
    given = {handle.hook.id: handle.user_hook for handle in vars(module).get("fwd_hooks", ())}
    return [given.get(n, hook) for n, hook in hooks.items() if not isinstance(hook, Bookkeeping)]


def has_hooks(model: nn.Module) -> bool:
    return any(map(hooks_on, model.modules()))


def has_undeclared_hooks(model: nn.Module) -> bool:
    hooks = (hook for module in model.modules() for hook in hooks_on(module))
    return not all(isinstance(hook, Episodewise) for hook in hooks)


def is_hooked(*points: nn.Module) -> bool:
    return any(point._forward_hooks for point in points)


def through(point: nn.Module, activation: Tensor) -> Tensor:
    """A copy goes in, since a hook may edit it in place."""
    return point(activation.clone()) if point._forward_hooks else activation
