"""Puts a dry run's report into a few sentences."""

from collections.abc import Iterator
from typing import Any


def describe(report: dict[str, Any]) -> Iterator[str]:
    estimate, plan, peaks = report["estimate_s"], report["memory_plan"], report["peak_memory_gb"]
    if estimate["low"] is None:
        yield "Time: unknown without that GPU. For an estimate, name one, as in --card rtx4090."
    else:
        span = _duration(estimate["low"], estimate["high"])
        yield f"Time: {span}, estimated from {estimate['source']}."
    size = report["download_gb"]
    yield "Download: " + {0: "nothing.", None: "its size is unknown."}.get(
        size, f"about {size} GB first."
    )
    written = plan["state_written_gb"] or 0
    total = f", and {written:.3g} GB written in all" * (written > plan["disk_gb"] + 1)
    yield f"Disk: {_size(plan['disk_gb'])} for the state that a run resumes from{total}."
    card = "" if peaks["device"] is None else f"{_size(plan['needs_gb'])} on the card, and "
    yield f"Memory: {card}{_size(plan['host_gb'])} on the host."
    layers = {"KV cache": plan["offload_kv"], "weights": plan["offload_weights"]}
    moved = [f"the {name} of {count} layers" for name, count in layers.items() if count]
    yield f"Offloaded to the host: {' and '.join(moved) or 'nothing'}."


def _duration(low: float, high: float) -> str:
    unit, name = (
        (1, "seconds") if high < 100 else (60, "minutes") if high < 10_000 else (3600, "hours")
    )
    digits = int(unit > 1 and high < 10 * unit)
    return f"{low / unit:.{digits}f} to {high / unit:.{digits}f} {name}"


def _size(gigabytes: float) -> str:
    return f"{gigabytes:.3g} GB" if gigabytes >= 0.1 else f"{1000 * gigabytes:.3g} MB"
