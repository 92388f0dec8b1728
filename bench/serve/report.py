"""The benchmark's tables, and what makes a run fail."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bench.results import table

Record = dict[str, Any]
# Each side rounds its intermediates in its own places, and with fp8 its activations too.
TOLERANCE, FP8_TOLERANCE = 2e-2, 6e-2
PROFILED_KERNELS = 16


def agreement(stock: Record, jmoe: Record) -> Record:
    """The block's largest relative error, and how often the first and both tokens are the same.

    The tokens decide nothing. Rounding breaks near ties, and a deep random gpt-oss amplifies it.
    """
    blocks = zip(stock["blocks"], jmoe["blocks"], strict=True)
    errors = [np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) for theirs, ours in blocks]
    same = np.equal(stock["tokens"], jmoe["tokens"]).cumprod(1).mean(0)
    return {"block_error": float(np.max(errors)), "same_tokens": same.tolist()}


def problems(records: Sequence[Record]) -> list[str]:
    found = []
    for record in records:
        name = f"{record['format']} on {record['side']}"
        bound = FP8_TOLERANCE if "fp8" in record["format"] else TOLERANCE
        if "error" in record:
            found.append(f"{name} failed: {record['error']}")
        elif record["kernel"].startswith("Jmoe") != record["side"].startswith("jmoe"):
            found.append(f"{name} ran {record['kernel']}. Is jmoe installed? See the engine's log.")
        elif record["side"] == "jmoe" and not record.get("block_error", 0) < bound:
            found.append(f"{name} differs from stock by {record['block_error']:.2g}, over {bound}")
    return found


def tables(records: Sequence[Record]) -> str:
    profiles = (
        _profile(f"{record['format']} on {record['side']}, {case}", profile)
        for record in records
        for case, profile in record.get("profiles", {}).items()
        if profile
    )
    return "\n\n".join([*profiles, _engines(records), _speeds(records)])


def _engines(records: Sequence[Record]) -> str:
    header = "engine", "layers", "kernel", "start, s", "in jmoe, s", "block's error", "same tokens"
    rows = (
        [
            f"{r['format']} on {r['side']}",
            *(r["layers"], r["kernel"], f"{r['start_s']:.1f}", f"{r['plugin_s']:.1f}"),
            f"{r['block_error']:.1e}" if "block_error" in r else "",
            ", ".join(f"{share:.0%}" for share in r.get("same_tokens", ())),
        ]
        for r in records
        if "kernel" in r
    )
    return table(header, rows)


def _speeds(records: Sequence[Record]) -> str:
    """jmoe over the fastest of stock's engines in each case."""
    rows = []
    for ours in (record for record in records if record["side"] == "jmoe"):
        stocks = [r for r in records if r["format"] == ours["format"] and r is not ours]
        for case, rate in ours.get("tokens_per_s", {}).items():
            timed = [r for r in stocks if case in r.get("tokens_per_s", {})]
            if timed:
                stock, kernel = max((r["tokens_per_s"][case], r["kernel"]) for r in timed)
                figures = f"{stock:.0f}", f"{rate:.0f}", f"{rate / stock:.2f}"
                rows.append([f"{ours['format']}, {case}", kernel, *figures])
    return table(["tokens a second", "stock's best", "stock", "jmoe", "ratio"], rows)


def _profile(title: str, profile: Record) -> str:
    kernels = list(profile["kernels_us"].items())
    rest = "all others", sum(us for _, us in kernels[PROFILED_KERNELS:])
    rows = ([name[:70], f"{us:.0f}"] for name, us in [*kernels[:PROFILED_KERNELS], rest])
    return table([f"{title}: the GPU is {profile['busy']:.0%} busy", "us a step"], rows)
