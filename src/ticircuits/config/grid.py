"""The cells of a sweep: recipes crossed with a grid of settings, all validated before any runs."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ticircuits.config.experiment import Experiment, deal_out, resolve
from ticircuits.config.sections import SECTION_OF
from ticircuits.config.settings import Config
from ticircuits.errors import InputError, require_choice

MAX_RUNS = 10_000
Recipe = str | Path | Config
Recipes = Recipe | Mapping[str, Recipe] | Sequence[Recipe]


def _label(name: str, values: Mapping[str, Any]) -> str:
    return ",".join([name, *(f"{key}={value}" for key, value in values.items())])


@dataclass(frozen=True)
class Cell:
    preset: str  # the recipe's name
    values: dict[str, Any]  # of the grid's keys
    experiment: Experiment

    @property
    def label(self) -> str:
        return _label(self.preset, self.values)

    @property
    def folder_name(self) -> str:
        return re.sub(r"[^\w.,=+-]", "_", self.label).lstrip(".")[:200]


def _named(recipes: Recipes) -> list[tuple[str, Recipe]]:
    if isinstance(recipes, Mapping):
        return list(recipes.items())
    listed = [recipes] if isinstance(recipes, str | Path | Config) else recipes
    return [(r.regime if isinstance(r, Config) else Path(r).stem, r) for r in listed]


def _plain(value: Any) -> Any:
    """A value as it stands in a table."""
    if value is None or value == ():
        return "none"
    return "+".join(map(str, value)) if isinstance(value, tuple) else value


def plan(
    recipes: Recipes,
    seeds: int | Iterable[int],
    grid: Mapping[str, Sequence[Any]],
    changes: dict[str, Any],
    own_sampler: bool = False,
) -> tuple[list[Cell], list[int]]:
    if "seed" in grid or "seed" in changes:
        raise InputError("A sweep takes its seeds from `seeds`, not from a setting.")
    for key, values in grid.items():
        require_choice("grid key", key, SECTION_OF)
        if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
            raise InputError(f"The grid needs a list of values for {key}.")
        if key in changes:
            raise InputError(f"{key} is both in the grid and set to one value.")
    named = _named(recipes)
    seeds = range(seeds) if isinstance(seeds, int) else list(seeds)
    n_runs = len(named) * len(seeds) * math.prod(map(len, grid.values()))
    if not 1 <= n_runs <= MAX_RUNS:
        raise InputError(f"A sweep takes 1 to {MAX_RUNS:,} runs, and this one has {n_runs:,}.")
    cells = []
    for (number, (name, recipe)), values in product(enumerate(named), product(*grid.values())):
        if not re.fullmatch(r"\w.*", name):
            raise InputError(f"A recipe's name must start with a letter or a digit, not {name!r}.")
        chosen = dict(zip(grid, values, strict=True))
        try:
            share = deal_out([each for _, each in named], changes, **chosen)[number]
            experiment = resolve(recipe, **share, **chosen)
            experiment.check(own_sampler)
        except InputError as error:
            raise InputError(f"In {_label(name, chosen)}: {error}") from None
        flat = experiment.config.flat()
        cells.append(Cell(name, {key: _plain(flat[key]) for key in grid}, experiment))
    checked = [Config().replace(seed=seed).seed for seed in seeds]
    folders = {cell.folder_name.lower() for cell in cells}
    if len(folders) < len(cells) or len(set(checked)) < len(checked):
        raise InputError(
            "This sweep lists a recipe's name, a grid value or a seed twice. To give recipes names "
            "of their own, pass a dictionary."
        )
    return cells, checked
