"""An immutable map from keys to tuned tactics."""

import copy
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jmoe.tuning import store
from jmoe.tuning.store import Record


class Table:
    """Tuned tactics, as `tune` returns them and `use_tactics` takes them.

    `a | b` holds the entries of both, and b's where they share a key. Tables are equal when they
    give the same tactics for the same keys, whatever times were measured. Iterating gives the
    entries as the file holds them: plain JSON, so those that only another device or another
    version of jmoe can use are carried along whole.
    """

    def __init__(self, entries: Iterable[Record] = ()) -> None:
        self._entries = {_canonical(entry["key"]): copy.deepcopy(entry) for entry in entries}

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Table":
        """Reads a table. A damaged file, one past 64 MB or a newer format is a ValueError."""
        return cls(store.read(Path(path).expanduser()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Merges this table into the file, atomically and under a lock.

        A file that `load` refuses is left as it is, with the same ValueError, unless it is empty.
        """
        store.update(Path(path).expanduser(), lambda entries: Table(entries) | self)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Record]:
        return map(copy.deepcopy, sorted(self._entries.values(), key=_order))

    def __or__(self, other: "Table") -> "Table":
        if not isinstance(other, Table):
            return NotImplemented
        merged = Table()
        merged._entries = self._entries | other._entries
        return merged

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<jmoe.Table of {len(self)} entries>"

    @functools.cached_property
    def _digest(self) -> bytes:
        """Comparing tables is part of every jitted call, so it must not walk the entries."""
        tactics = {key: entry["tactic"] for key, entry in self._entries.items()}
        return hashlib.sha256(json.dumps(tactics, sort_keys=True).encode()).digest()


def stored_tactic(table: Table, key: dict[str, Any]) -> dict[str, Any] | None:
    entry = table._entries.get(_canonical(key))
    return None if entry is None else entry["tactic"]


def load_or_warn(path: Path) -> Table | None:
    """For files that only make calls faster, and so must not stop them."""
    try:
        return Table.load(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"jmoe is ignoring a table and will not change it: {error}", stacklevel=2)
        return None


def _canonical(key: dict[str, Any]) -> str:
    return json.dumps({name: value for name, value in key.items() if value}, sort_keys=True)


def _order(entry: Record) -> tuple[str, int]:
    """Each layer's buckets together, ascending."""
    tokens = entry["key"].get("tokens")
    return _canonical({**entry["key"], "tokens": None}), tokens if isinstance(tokens, int) else 0
