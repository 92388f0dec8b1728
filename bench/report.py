"""Print saved benchmark results as Markdown, and plot time over floor against tokens.

Each file gets its own section and panels: times from different runs are never divided.
"""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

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


def ratios(cells: Iterable[Record], above: str, below: str) -> list[float]:
    """The ratio of two times in each cell that has both: a side's, "floor" or jmoe's in "bf16"."""
    times = (
        {"floor": cell.get("floor_us", 0), "bf16": cell.get("bf16_us", 0)}
        | {side: it["us"] for side, it in cell["sides"].items()}
        for cell in cells
    )
    return [time[above] / time[below] for time in times if time.get(above) and time.get(below)]


def _mean(values: Sequence[float]) -> str:
    return f"{statistics.geometric_mean(values):.2f}" if values else "-"


def _cell_row(cell: Record, sides: Sequence[str], rivals: Sequence[str], train: bool) -> Record:
    def figure(side: str, key: str, unit: float = 1, digits: int = 1) -> str:
        found = cell["sides"].get(side)
        return f"{found[key] / unit:.{digits}f}" if found else "failed"

    choices = cell["sides"].get("jmoe", {}).get("choices", [])
    sources = [
        c["source"] if c["backend"] == "pallas" else f"{c['source']} ({c['backend']})"
        for c in choices
    ]
    return {
        "model": cell["model"],
        "T": cell["tokens"],
        "floor": f"{cell['floor_us']:.1f}" if "floor_us" in cell else "-",
        **{side: figure(side, "us") for side in sides},
        **{f"{peer} / jmoe": _mean(ratios([cell], peer, "jmoe")) for peer in rivals},
        **{f"{side} MiB": figure(side, "peak_bytes", 2**20, 0) for side in sides if train},
        "tactic": ", ".join(dict.fromkeys(sources)) or "-",
        "first call, s": figure("jmoe", "compile_s"),
    }


def _summary_row(
    label: object, cells: Sequence[Record], sides: Sequence[str], rivals: Sequence[str]
) -> Record:
    row = {"T": label, "cells": len(cells)}
    for peer in rivals:
        gains = ratios(cells, peer, "jmoe")
        # A mean that leaves out failed cells must not pass for a mean over all of them.
        count = f" ({len(gains)} cells)" if 0 < len(gains) < len(cells) else ""
        row[f"{peer} / jmoe"] = _mean(gains) + count
        row[f"{peer} / jmoe, least"] = f"{min(gains):.2f}" if gains else "-"
    return row | {f"{side} / floor": _mean(ratios(cells, side, "floor")) for side in sides}


def _tabulate(rows: Sequence[Record]) -> str:
    return table(list(rows[0]), [list(row.values()) for row in rows])


def _title(cell: Record) -> str:
    return f"{cell['model']}, T = {cell['tokens']}, {cell['routing']}{_suffix(cell)}"


def _suffix(cell: Record) -> str:
    format = cell.get("format", "bf16")
    return "" if format == "bf16" else f", {format}"


def _kernel_tables(cell: Record) -> Iterable[str]:
    for side, result in cell["sides"].items():
        if kernels := result.get("kernels"):
            rows = [(k["name"][:48], f"{k['start_us']:.1f}", f"{k['us']:.1f}") for k in kernels]
            yield table([f"{side}: {_title(cell)}", "start", "time"], rows)


def grouped(cells: Iterable[Record], key: str) -> dict[object, list[Record]]:
    groups: dict[object, list[Record]] = {}
    for cell in cells:
        groups.setdefault(cell[key], []).append(cell)
    return groups


def sections(results: Record) -> dict[str, list[Record]]:
    """The cells by routing and format. A quantised one also gets jmoe's bf16 time in this run."""

    def place(cell: Record) -> tuple[object, ...]:
        return cell["model"], cell["tokens"], cell["routing"]

    plain = {place(c): c["sides"].get("jmoe", {}) for c in results["cells"] if not _suffix(c)}
    found: dict[str, list[Record]] = {}
    for cell in results["cells"]:
        baseline = plain.get(place(cell), {}).get("us") if _suffix(cell) else None
        found.setdefault(cell["routing"] + _suffix(cell), []).append(cell | {"bf16_us": baseline})
    return found


def markdown(results: Record) -> str:
    """Every cell, the geometric means, then any kernel profiles and failures."""
    limits, train = results["limits"], results["train"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{'Forward plus backward' if train else 'Forward'} in microseconds on {results['device']} "
        f"({limits['bytes_read'] / 1e6:.2f} TB/s read, {limits['flops'] / 1e6:.0f} TFLOP/s dense; "
        f"{versions})."
    ]
    for routing, cells in sections(results).items():
        entered = {side for cell in cells for side in (*cell["sides"], *cell["failures"])}
        sides = [side for side in results["sides"] if side in entered]
        rivals = sides[1:] + ["bf16"] * any(cell["bf16_us"] for cell in cells)
        groups = grouped(cells, "tokens")
        groups |= {"all": cells} if len(groups) > 1 else {}
        parts += [
            f"Routing: {routing}.",
            _tabulate([_cell_row(cell, sides, rivals, train) for cell in cells]),
            "Geometric means:",
            _tabulate([_summary_row(*group, sides, rivals) for group in groups.items()]),
        ]
    parts += [text for cell in results["cells"] for text in _kernel_tables(cell)]
    failures = [
        f"- {side} failed on {_title(cell)}: {reason}"
        for cell in results["cells"]
        for side, reason in cell["failures"].items()
    ]
    return "\n\n".join([*parts, "\n".join(failures)]).rstrip()


def plot(runs: Sequence[Record], path: Path) -> None:
    """A panel for each run, routing and format: a dot for each model, a line for their means."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install '.[bench]'") from None
    panels = [(run, *group) for run in runs for group in sections(run).items()]
    figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
    [row] = figure.subplots(1, len(panels), sharey=True, squeeze=False)
    sides = list(dict.fromkeys(side for run in runs for side in run["sides"]))
    for axes, (run, routing, cells) in zip(row, panels, strict=True):
        counts = sorted({cell["tokens"] for cell in cells})
        groups = grouped(cells, "tokens")
        for side in run["sides"]:
            colour, means = f"C{sides.index(side)}", {}
            for tokens in counts:
                if values := ratios(groups[tokens], side, "floor"):
                    axes.plot([tokens] * len(values), values, ".", color=colour, alpha=0.35)
                    means[tokens] = statistics.geometric_mean(values)
            axes.plot(list(means), list(means.values()), "o-", color=colour, label=side)
        axes.axhline(1, color="grey", linestyle="--", linewidth=1, label="floor")
        training = ", training" if run["train"] else ""
        axes.set(xscale="log", xlabel="tokens", title=f"{run['device']}, {routing}{training}")
        axes.set_xticks(counts, labels=[str(tokens) for tokens in counts])
        axes.minorticks_off()
        axes.legend()
    row[0].set_ylabel("time / floor")
    figure.savefig(path, dpi=150)


def load(path: Path) -> Record:
    try:
        results = json.loads(path.read_bytes())
        markdown(results)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} does not hold results from `python -m bench --json` ({error!r})"
        ) from None
    return results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="written by python -m bench --json")
    parser.add_argument("--plot", type=Path, help="an image to write: .svg, .png or .pdf")
    args = parser.parse_args(argv)
    try:
        runs = [load(path) for path in args.files]
        if args.plot:
            plot(runs, args.plot)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    print("\n\n".join(map(markdown, runs)))


if __name__ == "__main__":
    main()
