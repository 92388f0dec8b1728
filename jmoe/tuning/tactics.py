"""Tactics as JSON objects, by field name."""

import dataclasses
import types
import typing
from typing import Any


def encode(tactic: Any) -> dict[str, Any]:
    return dataclasses.asdict(tactic)


def decode(kind: Any, value: Any, name: str = "tactic") -> Any:
    """`value` as an instance of `kind`, or a ValueError.

    A missing field takes its default, so a tactic that was stored before the field existed still
    decodes. One that names an unknown field does not: without it, it is not what was timed.
    """
    if typing.get_origin(kind) in (types.UnionType, typing.Union):  # An optional field.
        options = typing.get_args(kind)
        if value is None and types.NoneType in options:
            return None
        return decode(
            next(option for option in options if option is not types.NoneType), value, name
        )
    if typing.get_origin(kind) is typing.Literal:
        if value not in typing.get_args(kind):
            raise ValueError(f"{name} must be one of {typing.get_args(kind)}, got {value!r}")
        return value
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        if type(value) is not kind:
            raise ValueError(f"{name} must be of type {kind.__name__}, got {value!r}")
        return value
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object, got {value!r}")
    hints = typing.get_type_hints(kind)
    if unknown := sorted(value.keys() - hints.keys()):
        raise ValueError(f"{name} has fields that this version does not know: {unknown}")
    try:
        return kind(**{f: decode(hints[f], v, f"{name}.{f}") for f, v in value.items()})
    except TypeError as error:
        raise ValueError(f"{name} is incomplete: {error}") from None


def describe(fields: dict[str, Any]) -> str:
    """An encoded tactic on one line, less the fields that are off or zero."""
    words = []
    for name, value in fields.items():
        if isinstance(value, dict):
            words.append(f"{name}({describe(value)})")
        elif value:
            words.append(name if value is True else f"{name}={value}")
    return " ".join(words)
