"""One JSON object of a config, read key by key with errors that name the key."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from attngen.base import checks, files
from attngen.base.errors import InputError, UnsupportedError

_LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """As in transformers, a default stands in for an omitted key, and not for a null.

    Attributes:
        path: Where the object lies in the config, such as "text_config.".
        spellings: What the file calls a key, where that differs.
    """

    given: Mapping[Any, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    path: str = ""
    spellings: Mapping[str, str] = field(default_factory=dict)

    def name(self, key: str) -> str:
        return f"The config's {self.path}{self.spellings.get(key, key)}"

    def get(self, key: str) -> Any:
        return self.given.get(key, self.defaults.get(key))

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def required(self, key: str) -> Any:
        if not self.has(key):
            self.check_spelling([key])
            raise InputError(f"{self.name(key)} is missing or null, and this model needs it.")
        return self.get(key)

    def count(self, key: str, low: int = 1, high: int = _LARGEST) -> int:
        value = self.required(key)
        whole = int(value) if isinstance(value, float) and value.is_integer() else value
        return checks.integer(self.name(key), whole, low, high)

    def number(self, key: str) -> float:
        return checks.finite(self.name(key), self.required(key))

    def positive(self, key: str) -> float:
        return checks.positive(self.name(key), self.required(key))

    def positive_or_none(self, key: str) -> float | None:
        return self.positive(key) if self.has(key) else None

    def flag(self, key: str) -> bool:
        # Llama 4 was first published with attn_temperature_tuning set to 4.
        value = self.get(key)
        if value is None or isinstance(value, int):
            return bool(value)
        return checks.boolean(self.name(key), value)

    def listed(self, key: str) -> Sequence[Any]:
        return checks.listed(self.name(key), self.required(key))

    def by_layer(self, key: str) -> Sequence[Any]:
        values, layers = self.listed(key), self.count("num_hidden_layers")
        if len(values) < layers:
            raise InputError(
                f"{self.name(key)} needs an entry for each of {layers} layers; found {len(values)}."
            )
        return values[:layers]

    def section(self, key: str, **defaults: Any) -> "Settings":
        """The object under `key`, which is empty if that is omitted or null."""
        if not isinstance(inner := self.get(key), Mapping | None):
            raise InputError(f"{self.name(key)} must be an object; found {checks.shown(inner)}.")
        return Settings(inner or {}, defaults, f"{self.path}{key}.")

    def overridden(self, values: Mapping[str, Any]) -> "Settings":
        return replace(self, given={**self.given, **values})

    def aliased(self, aliases: Mapping[str, str]) -> "Settings":
        """Read each of a family's own names as the usual name that `aliases` maps it to."""
        given, spellings = dict(self.given), {}
        for own, usual in aliases.items():
            if (value := given.get(own)) is None:
                continue
            if given.get(usual) not in (None, value):
                raise InputError(
                    f"{self.name(own)} and its {usual} name one setting, and differ: "
                    f"{checks.shown(value)} and {checks.shown(given[usual])}. Remove one."
                )
            given[usual], spellings[usual] = value, own
        return replace(self, given=given, spellings=spellings)

    def check_spelling(self, read: Collection[str]) -> None:
        """Refuses a key that is nearly one of `read`, whose default would silently stand in."""
        omitted = [key for key in read if key not in self.given]
        for key in self.given:
            # transformers saves some settings as _key, too.
            if not isinstance(key, str) or key in read or key.startswith("_"):
                continue
            for meant in omitted:
                if checks.is_slip(key, meant):
                    raise InputError(
                        f"{self.name(checks.shown(key))} is not read. Did you mean {meant!r}? "
                        "Rename the key, or remove it."
                    )

    def refuse(self, key: str, reason: str = "which attngen does not model here") -> NoReturn:
        raise UnsupportedError(
            f"{self.name(key)} is {checks.shown(self.get(key))}, {reason}. Remove the key if the "
            "model does not use it, or write the Spec yourself."
        )


def load(config: object) -> Settings:
    if isinstance(config, str | os.PathLike):
        path = Path(config)
        if os.path.isdir(path):
            path /= "config.json"
        config = files.read_json(path)
    elif not isinstance(config, Mapping | type) and hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise InputError(
            "config must be a JSON object: the path of a config.json or of its folder, a mapping, "
            f"or an object with to_dict(). Found {checks.shown(config)}."
        )
    return Settings(config)
