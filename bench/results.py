"""Reading a run's results: its sections, and the ratios of times within a cell."""

import statistics
from collections.abc import Iterable, Sequence

from bench.models import HELD_OUT
from bench.runner import Record


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table that also lines up in a terminal. All but its first column align right."""
    lines = [list(header), *([str(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = (
        [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])] for first, *others in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def tabulate(rows: Sequence[Record]) -> str:
    return table(list(rows[0]), [list(row.values()) for row in rows])


def ratios(cells: Iterable[Record], above: str, below: str) -> list[float]:
    """The ratio of two times in each cell that has both: a side's, "floor" or jmoe's in "bf16"."""
    times = (
        {"floor": cell.get("floor_us", 0), "bf16": cell.get("bf16_us", 0)}
        | {side: it["us"] for side, it in cell["sides"].items()}
        for cell in cells
    )
    return [time[above] / time[below] for time in times if time.get(above) and time.get(below)]


def mean(values: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(values):.2f}" if values else "-"


def grouped(cells: Iterable[Record], key: str) -> dict[object, list[Record]]:
    groups: dict[object, list[Record]] = {}
    for cell in cells:
        groups.setdefault(cell[key], []).append(cell)
    return groups


def cells_of(results: Record) -> list[Record]:
    """A quantised cell also gets jmoe's bf16 time in this run."""
    defaults = {"format": "bf16", "adapters": 0, "train": results.get("train", False)}
    cells = [defaults | cell for cell in results["cells"]]

    def place(cell: Record) -> tuple[object, ...]:
        return tuple(cell[key] for key in ("model", "tokens", "routing", "adapters", "train"))

    plain = {place(c): c["sides"].get("jmoe", {}) for c in cells if c["format"] == "bf16"}
    for cell in cells:
        cell["bf16_us"] = plain.get(place(cell), {}).get("us") if cell["format"] != "bf16" else None
    return cells


def section_of(cell: Record) -> str:
    words = [cell["routing"], *[cell["format"]] * (cell["format"] != "bf16")]
    return ", ".join(words + ["LoRA"] * bool(cell["adapters"]) + ["training"] * cell["train"])


def sections(results: Record) -> dict[str, list[Record]]:
    """The cells that differ only in model and token count, with shares and held-out ones apart."""
    found: dict[str, list[Record]] = {}
    for cell in cells_of(results):
        share = ", one GPU's share" * is_share(results, cell)
        held_out = ", held-out" * any(cell["model"] == model.name for model in HELD_OUT)
        found.setdefault(section_of(cell) + share + held_out, []).append(cell)
    return found


def is_share(results: Record, cell: Record) -> bool:
    return results["models"][cell["model"]].get("shards", 1) > 1


def sides_in(results: Record, cells: Sequence[Record]) -> list[str]:
    entered = {side for cell in cells for side in (*cell["sides"], *cell["failures"])}
    return [side for side in results["sides"] if side in entered]


def heading(results: Record) -> str:
    limits = results["limits"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return (
        f"Microseconds on {results['device']} ({limits['bytes_read'] / 1e6:.2f} TB/s read, "
        f"{limits['flops'] / 1e6:.0f} TFLOP/s dense; {versions})."
    )
