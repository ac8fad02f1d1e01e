"""What the commands have in common."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from ticircuits.config.sections import KEYS
from ticircuits.errors import InputError, TicircuitsError, require_choice

Device = Annotated[str | None, typer.Option(help="cpu or cuda. By default, cuda when present.")]


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (TicircuitsError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        print("Stopped. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


def assignments(texts: list[str] | None, **options: Any) -> dict[str, Any]:
    values = {key: value for key, value in options.items() if value is not None}
    for text in texts or []:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise InputError(f"Expected KEY=VALUE, got {text!r}.")
        require_choice("setting", key, KEYS)
        if key in values:
            raise InputError(f"{key} is given twice.")
        values[key] = value
    return values


def print_accuracy(name: str, groups: dict[str, dict[str, Any]]) -> None:
    """`groups` has the rows of `by_group`."""
    scored = {group: row for group, row in groups.items() if group != "undetermined"}
    print(
        f"{name:<14}", "  ".join(f"{group} {row['accuracy']:.3f}" for group, row in scored.items())
    )
    states = [f"{group}: {row['trained']}" for group, row in scored.items() if "trained" in row]
    if states:
        print(f"{'':<14}", f"Asked in training? {'; '.join(states)}.")
