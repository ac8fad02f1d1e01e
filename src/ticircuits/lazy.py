"""Public names that are imported on first use, since TransformerLens takes seconds to load."""

import gc
from collections.abc import Callable
from typing import Any

import lazy_loader


def attach(package: str, file: str) -> tuple[Callable[[str], Any], Callable, list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`, from its `__init__.pyi`."""
    load, listing, names = lazy_loader.attach_stub(package, file)

    def without_collecting(name: str) -> Any:
        """Looking for garbage among the new modules would take a third of the time."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return load(name)
        finally:
            if was_enabled:
                gc.enable()

    return without_collecting, listing, names
