"""The tables that apply without being asked for: the user's folder, and those shipped."""

import functools
import os
import warnings
from pathlib import Path

from jmoe.tuning.table import Table, load_or_warn

VARIABLE = "JMOE_TUNED_CONFIG_FOLDER"
SHIPPED = Path(__file__).with_name("tables")


def user_folder() -> Path | None:
    name = os.environ.get(VARIABLE)
    return Path(name).expanduser() if name else None


def user_tables() -> list[Table]:
    folder = user_folder()
    if folder is None:
        return []
    if not folder.is_dir():
        warnings.warn(f"{VARIABLE} is {folder}, which is not a folder. Ignoring it.", stacklevel=2)
        return []
    return _tables_in(folder)


@functools.cache
def shipped_tables() -> list[Table]:
    return _tables_in(SHIPPED)


def table_files(folder: Path) -> list[Path]:
    """In the order in which they are consulted. Hidden files are editors' and macOS's litter."""
    return sorted(p for p in folder.glob("[!.]*.json", case_sensitive=False) if p.is_file())


def _tables_in(folder: Path) -> list[Table]:
    tables = []
    for path in table_files(folder):
        status = path.stat()
        if table := _load(path, (status.st_ino, status.st_mtime_ns, status.st_size)):
            tables.append(table)
    return tables


@functools.lru_cache(maxsize=1024)
def _load(path: Path, revision: object) -> Table | None:
    return load_or_warn(path)
