"""What the subcommands share."""

import argparse
from collections.abc import Mapping


def positive(text: str) -> int:
    """An argparse type for counts."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def print_fields(fields: Mapping[str, object]) -> None:
    for name, value in fields.items():
        print(f"{name:<12} {value}", flush=True)
