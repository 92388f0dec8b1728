"""Print tables of tuned tactics.

With no file it prints those that every call consults: the ones in $JMOE_TUNED_CONFIG_FOLDER, then
the shipped ones.
"""

import argparse
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jmoe.tuning import folders, key, tactics
from jmoe.tuning.store import Record
from jmoe.tuning.table import Table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", metavar="PATH", nargs="*", type=Path, help="a table or a folder")


def run(args: argparse.Namespace) -> int:
    paths = args.paths or [path for path in (folders.user_folder(), folders.SHIPPED) if path]
    files = [f for p in paths for f in (folders.table_files(p) if p.is_dir() else [p])]
    if not files:
        print(f"No tables in {' or '.join(map(str, paths))}. `jmoe tune` makes one.")
    refusals = []
    for file in files:
        try:
            table = Table.load(file)
        except (OSError, ValueError) as error:
            refusals.append(str(error))
        else:
            print(f"{file}: {len(table)} {'entry' if len(table) == 1 else 'entries'}\n")
            print_entries(table)
    if refusals:
        raise ValueError("\n".join(refusals))
    return 0


def print_entries(entries: Iterable[Record]) -> None:
    """A block for each layer, with a line for each of its buckets."""
    for layer, group in itertools.groupby(entries, _layer):
        _print(layer)
        print(f"{'tokens':>8} {'us':>10} {'heuristic':>10}  tactic")
        for entry in group:
            measured = entry["measured"] if isinstance(entry.get("measured"), dict) else {}
            times = [_time(measured.get(name)) for name in ("us", "heuristic_us")]
            skipped = entry.get("skipped")
            note = f"  [{len(skipped)} skipped]" if skipped and isinstance(skipped, list) else ""
            tokens, tactic = entry["key"].get("tokens", "-"), tactics.describe(entry["tactic"])
            _print(f"{tokens!s:>8} {times[0]:>10} {times[1]:>10}  {tactic}{note}")
        print()


def _layer(entry: Record) -> str:
    return key.describe({name: value for name, value in entry["key"].items() if name != "tokens"})


def _time(value: Any) -> str:
    return f"{value:.1f}" if isinstance(value, int | float) and 0 <= value < 1e12 else "-"


def _print(line: str) -> None:
    """A file's strings may hold control characters, or halves of characters."""
    print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))
