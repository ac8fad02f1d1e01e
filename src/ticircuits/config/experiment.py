"""From a preset's name, a TOML file or a `Config` to the settings of a run."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ticircuits.config.presets import REGIMES, preset
from ticircuits.config.settings import KEYS, SECTIONS, Config
from ticircuits.errors import InputError, require_choice

MAX_FILE_BYTES = 2**20


@dataclass(frozen=True)
class Experiment:
    config: Config
    changes: dict[str, Any]  # the keys that the user set, as opposed to the preset
    items: list[str | Path] | None = None
    start: str | Path | None = None

    def continuing(self, earlier: Config) -> Config:
        """Fine-tuning keeps the architecture and the items' form, whatever the preset says."""
        kept = {**vars(earlier.model), **vars(earlier.stimuli)}
        asked = earlier.replace(**{k: v for k, v in self.changes.items() if k in kept}).flat()
        if changed := [key for key in kept if asked[key] != kept[key]]:
            raise InputError(
                f"{changed[0]} cannot change in fine-tuning: it is {kept[changed[0]]}."
            )
        return self.config.replace(**kept)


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
    changes = {**values, **changes}
    return Experiment(
        preset(name, **changes), changes, items, start and beside_file(start, REGIMES)
    )


def resolve(recipe: str | Path | Config, /, **changes: Any) -> Experiment:
    if isinstance(recipe, Config):
        return Experiment(recipe.replace(**changes), changes)
    if Path(recipe).suffix.lower() == ".toml":
        return _from_file(Path(recipe).expanduser(), changes)
    return Experiment(preset(str(recipe), **changes), changes)
