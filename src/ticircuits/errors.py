"""Errors whose message is meant for the user, and which the command line prints as one line."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class TicircuitsError(Exception):
    """Base class of every error that the package raises on purpose."""


class InputError(TicircuitsError, ValueError):
    """A setting, file or argument cannot be used."""


class CallError(TicircuitsError, TypeError):
    """An argument is missing, or is not one that the function has."""


class NotFiniteError(InputError):
    """A model holds or gives NaN or infinity."""


class RunFolderError(TicircuitsError):
    """A run folder is missing, damaged, in use, or holds a different run."""


class KeptFileError(RunFolderError):
    """A file of the user's is in the way."""


class DivergedError(TicircuitsError):
    """Training blew up."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    known = list(known)
    nearest = get_close_matches(str(name).lower(), known, n=1)
    hint = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def require_choice(kind: str, name: object, known: Iterable[str]) -> None:
    known = list(known)
    if name not in known:
        raise unknown(kind, name, known)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
