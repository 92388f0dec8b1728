"""Reading a run's results: its sections, and the ratios of times within a cell."""

import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence

from bench.models import HELD_OUT, Model
from bench.runner import Record
from bench.sides import OWN


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table that also lines up in a terminal. All but its first column align right."""
    lines = [list(header), *([str(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    padded = (
        [first.ljust(widths[0]), *map(str.rjust, others, widths[1:])] for first, *others in lines
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def as_they_come[R: Mapping[str, object]](rows: Iterable[R]) -> list[R]:
    """Also shows each row on stderr, so that a run that is stopped loses none."""
    done = []
    for row in rows:
        print(", ".join(f"{name}: {value}" for name, value in row.items()), file=sys.stderr)
        done.append(row)
    return done


def tabulate(rows: Sequence[Record]) -> str:
    return table(list(rows[0]), [list(row.values()) for row in rows])


def best_peer(cell: Record) -> str | None:
    peers = [side for side in cell["sides"] if all(side != own.name for own in OWN)]
    return min(peers, key=lambda side: cell["sides"][side]["us"], default=None)


def ratios(cells: Iterable[Record], above: str, below: str) -> list[float]:
    """The ratio of two times in each cell that has both.

    Each is named by a side, "best peer", "floor", or "bf16" or "rounded" as `cells_of` adds them.
    """
    times = (
        {name: cell.get(f"{name}_us", 0) for name in ("floor", "bf16", "rounded")}
        | {side: it["us"] for side, it in cell["sides"].items()}
        | {"best peer": cell["sides"].get(best_peer(cell), {}).get("us")}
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
    """A cell also gets jmoe's times in this run for bf16, and for widths rounded up to 64."""
    defaults = {"format": "bf16", "adapters": 0, "train": results.get("train", False)}
    cells = [defaults | cell for cell in results["cells"]]

    def place(cell: Record, *, rounded: bool = False, format: str | None = None) -> object:
        model = Model(**results["models"][cell["model"]])._replace(format=format or cell["format"])
        rest = (cell[key] for key in ("tokens", "routing", "adapters", "train"))
        return (model.rounded_up if rounded else model)[1:], *rest

    times = {place(cell): cell["sides"].get("jmoe", {}).get("us") for cell in cells}
    for cell in cells:
        twins = {"bf16_us": place(cell, format="bf16"), "rounded_us": place(cell, rounded=True)}
        cell |= {
            key: None if twin == place(cell) else times.get(twin) for key, twin in twins.items()
        }
    return cells


def section_of(cell: Record) -> str:
    words = [cell["routing"], *[cell["format"]] * (cell["format"] != "bf16")]
    return ", ".join(words + ["LoRA"] * bool(cell["adapters"]) + ["training"] * cell["train"])


def title(cell: Record) -> str:
    return f"{cell['model']}, T = {cell['tokens']}, {section_of(cell)}"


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


def is_sustained(cell: Record) -> bool:
    return any("burst_us" in result for result in cell["sides"].values())


def sides_in(results: Record, cells: Sequence[Record]) -> list[str]:
    entered = {side for cell in cells for side in (*cell["sides"], *cell["failures"])}
    return [side for side in results["sides"] if side in entered]


def heading(results: Record) -> str:
    limits = results["limits"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    caller = " from JAX" * results.get("from_jax", False)
    sustained = sum(map(is_sustained, results["cells"]))
    return (
        f"Microseconds{caller} on {results['device']} ({limits['bytes_read'] / 1e6:.2f} TB/s read, "
        f"{limits['flops'] / 1e6:.0f} TFLOP/s dense; {versions}). "
        f"Sustained runs timed {sustained} of the {len(results['cells'])} cells."
    )
