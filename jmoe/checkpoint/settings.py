"""A JSON object from a checkpoint, whose values are checked as they are read."""

import dataclasses
import reprlib
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

REQUIRED = ...
LARGEST = 2**20  # Far above any model's sizes, and few enough layers to list.


class Key(NamedTuple):
    """A value under any of `names`. With no names it is always the default."""

    names: tuple[str, ...]
    default: Any


def key(*names: str, default: Any = REQUIRED) -> Key:
    return Key(names, default)


def always(value: Any) -> Key:
    return Key((), value)


def is_count(value: Any, least: int = 0) -> bool:
    return type(value) in (int, float) and least <= value <= LARGEST and value % 1 == 0


@dataclasses.dataclass(frozen=True)
class Settings:
    values: dict[str, Any]
    place: str

    def get(self, key: Key, expected: str, fits: Callable[[Any], bool]) -> Any:
        found = {name: self.values[name] for name in key.names if name in self.values}
        if not found and key.default is REQUIRED:
            raise self.error(f"{key.names[0]} must be {expected}, but it is missing.")
        first = next(iter(found.values()), key.default)
        for name, value in found.items():
            if not (value is None and key.default is None) and not fits(value):
                raise self.error(f"{name} must be {expected}, got {reprlib.repr(value)}.")
            if value != first:
                raise self.error(f"{' and '.join(found)} name one setting, but they differ.")
        return first

    def require(self, name: str, only: Any) -> None:
        """Allows only one value, or none."""
        self.get(key(name, default=only), repr(only), lambda value: value == only)

    def choice(self, key: Key, choices: Collection[str]) -> Any:
        expected = f"one of {', '.join(choices)}"
        return self.get(key, expected, lambda value: isinstance(value, str) and value in choices)

    def flag(self, key: Key) -> bool:
        return self.get(key, "true or false", lambda value: isinstance(value, bool))

    def count(self, key: Key, least: int = 1) -> int:
        expected = f"a whole number from {least} to {LARGEST}"
        return int(self.get(key, expected, lambda value: is_count(value, least)))

    def positive(self, key: Key) -> float:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and 0 < value <= LARGEST

        return float(self.get(key, f"a positive number up to {LARGEST}", fits))

    def items(self, key: Key, expected: str, fits: Callable[[Any], bool]) -> list[Any] | None:
        return self.get(
            key, f"a list of {expected}", lambda v: isinstance(v, list) and all(map(fits, v))
        )

    def names(self, *spellings: str) -> list[str]:
        """A list of strings, which may be absent."""
        return self.items(key(*spellings, default=None), "names", lambda v: type(v) is str) or []

    def section(self, name: str, default: Any = REQUIRED) -> "Settings":
        """A nested object. With a default of None, one that is absent is empty."""
        values = self.get(key(name, default=default), "an object", lambda v: isinstance(v, dict))
        return Settings(values or {}, f"the {name} of {self.place}")

    def error(self, message: str) -> ValueError:
        return ValueError(f"In {self.place}, {message}")
