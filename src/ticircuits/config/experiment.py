"""From a preset's name, a TOML file or a `Config` to the settings of a run."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ticircuits.config.idle import require_effect
from ticircuits.config.presets import PRESETS, SHIPPED, SHIPPED_PREFIX, preset
from ticircuits.config.sections import KEYS, SECTION_OF, SECTIONS
from ticircuits.config.settings import Config
from ticircuits.errors import InputError, require_choice

MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Experiment:
    config: Config
    base: Config  # before the user's changes
    changes: dict[str, Any]  # the keys that the user set, as opposed to the preset
    items: list[str | Path] | None = None
    start: str | Path | None = None
    stored: dict[str, Any] = field(default_factory=dict)  # the config.json that it is from

    def check(self, own_sampler: bool = False) -> None:
        """Refuse a change that would do nothing. A user's sampler may read what it likes."""
        changed = self.config.differences(self.base)
        if own_sampler:
            changed = [key for key in changed if SECTION_OF.get(key) != "sampler"]
        require_effect(self.config, changed)

    def require_given(self, digest: str, **given: Any) -> None:
        """A config.json only names what else made its run. `digest` is of the items at hand."""
        needed = {**self.stored, "items": self.stored.get("items", digest) != digest}
        if lacking := [name for name, value in given.items() if needed.get(name) and not value]:
            raise InputError(
                f"The run of this config.json had its own {' and '.join(lacking)}, which that file "
                "does not hold. Give that again, or pass the run's `config` for its settings alone."
            )

    def continuing(self, earlier: Config) -> Config:
        """Fine-tuning keeps the architecture and the items' form, whatever the preset says."""
        if self.config.rules.has_classes != earlier.rules.has_classes:
            raise InputError(
                f"A {earlier.regime} model cannot be fine-tuned on {self.config.regime}: "
                "one has an output for each class, and the other a single output."
            )
        kept = _architecture(earlier)
        chosen = {**self._chosen_in_config(earlier), **self.changes}
        asked = earlier.updated({k: v for k, v in chosen.items() if k in kept})
        if keys := asked.differences(earlier):
            raise InputError(f"{keys[0]} cannot change in fine-tuning: it is {kept[keys[0]]}.")
        if idle := {"init", "init_scale"} & set(self.config.differences(self.base)):
            raise InputError(f"{min(idle)} would do nothing in fine-tuning: the weights are kept.")
        return self.config.updated(kept)

    def _chosen_in_config(self, earlier: Config) -> dict[str, Any]:
        """A `Config` keeps no record of what was set, but it shows in how it leaves its preset."""
        ours = _architecture(self.base)
        departures = (
            {key: value for key, value in ours.items() if value != theirs[key]}
            for theirs in map(_architecture, [earlier, *map(preset, PRESETS)])
        )
        return min(departures, key=len)


def _architecture(config: Config) -> dict[str, Any]:
    return {**vars(config.model), **vars(config.stimuli), "n_classes": config.sampler.n_classes}


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("it is larger than the limit of 1 MB")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"Cannot read {path}: save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    flat: dict[str, Any] = {}
    for name, value in document.items():
        if isinstance(value, dict):
            require_choice("section", name, SECTIONS)
        for key, each in value.items() if isinstance(value, dict) else [(name, value)]:
            require_choice("setting", key, ("preset", "items", "start", *KEYS))
            if key in flat:
                raise InputError(f"{path} sets {key} twice.")
            flat[key] = each
    return flat


def _from_file(path: Path, changes: dict[str, Any]) -> Experiment:
    values = _read_toml(path)
    name, items, start = (values.pop(key, None) for key in ("preset", "items", "start"))
    if not isinstance(name, str):
        raise InputError(f'{path} must name the preset to start from, such as preset = "icl".')

    def beside_file(entry: Any, keywords: tuple[str, ...]) -> str | Path:
        if not isinstance(entry, str):
            raise InputError(f"{path}: items and start take paths in quotes, not {entry!r}.")
        return entry if entry in keywords else path.parent / Path(entry).expanduser()

    if items is not None:
        entries = items if isinstance(items, list) else [items]
        items = [beside_file(entry, ("gaussian", "omniglot")) for entry in entries]
    base, changes = preset(name), {**values, **changes}
    if start in SHIPPED and (path.parent / start).exists():
        raise InputError(
            f"{path}: '{start}' is both a shipped model and a folder beside this file. Write "
            f"'./{start}' or '{SHIPPED_PREFIX}{start}'."
        )
    start = start and beside_file(start, (*SHIPPED, *(SHIPPED_PREFIX + n for n in SHIPPED)))
    return Experiment(base.updated(changes), base, changes, items, start)


def _from_run(path: Path, changes: dict[str, Any]) -> Experiment:
    try:
        stored = json.loads(path.read_bytes())
        base = Config.parse(stored["config"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read {path} as a run's config.json: {error}.") from None
    return Experiment(base.updated(changes), base, changes, stored=stored)


def resolve(recipe: str | Path | Config, /, **changes: Any) -> Experiment:
    if not isinstance(recipe, Config) and Path(recipe).suffix.lower() == ".json":
        return _from_run(Path(recipe).expanduser(), changes)
    if not isinstance(recipe, Config) and Path(recipe).suffix.lower() == ".toml":
        return _from_file(Path(recipe).expanduser(), changes)
    base = recipe if isinstance(recipe, Config) else preset(str(recipe))
    return Experiment(base.updated(changes), base, changes)


def deal_out(
    recipes: Sequence[str | Path | Config], changes: dict[str, Any], /, **of_all: Any
) -> list[dict]:
    """Deal out settings given for several recipes, each to those that read it."""
    configs = [resolve(recipe, **changes, **of_all).config for recipe in recipes]
    dealt = [{k: v for k, v in changes.items() if not config.why_unread(k)} for config in configs]
    unread = {key: value for key, value in changes.items() if not any(key in d for d in dealt)}
    return [{**each, **unread} for each in dealt]  # what nobody reads is left to be refused
