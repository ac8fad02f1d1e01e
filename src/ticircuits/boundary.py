"""The one check of what users pass in: `@checked` holds each argument to its annotation."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from numbers import Integral, Real
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ticircuits.errors import CallError, InputError

Function = TypeVar("Function", bound=Callable[..., Any])


class _Misfit(Exception):
    pass


def _require(fits: bool) -> None:
    if not fits:
        raise _Misfit


def _listed(value: Any) -> list:
    """From a list, an array, an index or a generator."""
    items = value.tolist() if hasattr(value, "tolist") else value
    _require(isinstance(items, Iterable) and not isinstance(items, str | Mapping))
    return list(items)


def _require_call(function: Any, args: Sequence[Any], keywords: Iterable[str] = ()) -> None:
    """It must take these arguments, which would otherwise be found deep in the work."""
    try:
        inspect.signature(function, follow_wrapped=False).bind(*args, **dict.fromkeys(keywords))
    except TypeError:
        raise _Misfit from None
    except ValueError:  # a built-in function may have no signature
        pass


def _fitted_to_class(value: Any, kind: type) -> Any:
    if kind in (bool, int, float):
        number = value.item() if getattr(value, "ndim", None) == 0 else value
        _require(isinstance(number, Real if kind is float else Integral))
        return number
    if kind.__name__ == "Tensor" and not isinstance(value, kind):
        try:
            return sys.modules["torch"].as_tensor(getattr(value, "values", value))
        except (TypeError, ValueError, RuntimeError):
            raise _Misfit from None
    if getattr(kind, "_is_protocol", False) and "__call__" in vars(kind):
        call = inspect.getfullargspec(kind.__call__)
        _require_call(value, call.args[1:], call.kwonlyargs)
    else:
        _require(isinstance(value, kind))
    return value


def _fitted(value: Any, hint: Any) -> Any:
    """The value as the annotation has it, so that a NumPy number or array does as a plain one."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:  # the extra is a function that reads other spellings
        return _fitted(parts[1](value) if inspect.isfunction(parts[1]) else value, parts[0])
    if origin in (Union, UnionType):
        if type(value) in parts:
            return value
        for option in parts:
            with suppress(_Misfit):
                return _fitted(value, option)
        raise _Misfit
    if origin is Literal:
        _require(value in parts)
    elif origin is Callable and parts and parts[0] is not ...:
        _require_call(value, parts[0])
    elif origin is Mapping:
        _require(hasattr(value, "items"))
        return {_fitted(key, parts[0]): _fitted(each, parts[1]) for key, each in value.items()}
    elif origin is tuple and parts[-1] is not ...:
        _require(len(items := _listed(value)) == len(parts))
        return tuple(map(_fitted, items, parts))
    elif origin in (Sequence, Iterable, list):
        _require(origin is Iterable or not isinstance(value, set | frozenset))  # it has no order
        is_one_name = isinstance(value, str) and parts[0] is str
        return value if is_one_name else [_fitted(item, parts[0]) for item in _listed(value)]
    elif isinstance(kind := getattr(hint, "array_type", origin or hint), type) and kind is not Any:
        return _fitted_to_class(value, kind)
    return value


def _refusal(function: Callable, name: str, value: Any) -> InputError:
    """It quotes the argument's entry in the docstring."""
    is_short = isinstance(value, str | Real | list | tuple | None) and len(repr(value)) < 60
    given = repr(value) if is_short else f"this {type(value).__name__}"
    owner = function.__qualname__.removesuffix(".__init__")
    text = function.__doc__ or getattr(function.__globals__.get(owner), "__doc__", "")  # type: ignore[attr-defined]
    entry = re.search(rf"(?m)^( +){name}: (.*(?:\n\1 +.*)*)", text or "")
    expected = f" {name}: {' '.join(entry[2].split())}" if entry else ""
    return InputError(f"{owner} cannot take {given} as `{name}`.{expected}")


def _require_cpu_as_default() -> None:
    """Items and episodes are drawn on the CPU, so that a seed gives the same on every machine."""
    torch = sys.modules.get("torch")
    if torch and not torch.empty(0).is_cpu:
        raise InputError(
            "ticircuits needs the CPU as PyTorch's default device. Call "
            "torch.set_default_device(None), and choose a GPU with device= when you train or load."
        )


def checked(function: Function) -> Function:
    """For every public function and method. An argument of the wrong kind is refused by name."""
    signature, inner = inspect.signature(function), inspect.unwrap(function)
    hints = cache(lambda: get_type_hints(inner, include_extras=True))

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        _require_cpu_as_default()
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CallError(f"{inner.__qualname__}: {error}.") from None
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if name in hints() and parameter.kind is not parameter.VAR_KEYWORD:
                is_many = parameter.kind is parameter.VAR_POSITIONAL
                try:
                    fitted = [_fitted(v, hints()[name]) for v in (value if is_many else [value])]
                except _Misfit:
                    raise _refusal(inner, name, value) from None
                bound.arguments[name] = tuple(fitted) if is_many else fitted[0]
        return function(*bound.args, **bound.kwargs)

    return call  # type: ignore[return-value]
