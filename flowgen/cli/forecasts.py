"""Puts a dry run's forecast into a few sentences."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flowgen.engine.report import Report

UNKNOWN_TIME = "Time: unknown without that GPU. For an estimate, name one, as in --card rtx4090."


def of_campaigns(campaigns: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Describe the work that is left of a batch, or of one or more comparisons."""

    def total(key: str) -> list[float]:
        return [sum(each[key][side] for each in campaigns) for side in (0, 1)]

    def most(key: str) -> float:
        return max(each[key] or 0 for each in campaigns)

    videos = sum(each["videos"] for each in campaigns)
    yield f"Left to do: {counted(videos, 'video')}, of {span(*total('pflops'))} PFLOPs."
    if not videos:
        return
    if all(each["hours"] for each in campaigns):
        low, high = total("hours")
        unit = "GPU-hours" if most("needs_gb") else "hours"
        time = f"{span(low, high)} {unit}" if high >= 1 else _duration(3600 * low, 3600 * high)
        source = next(filter(None, (each["source"] for each in campaigns)))
        yield f"Time: {time}, estimated from {source}."
    else:
        yield UNKNOWN_TIME
    yield f"Disk: about {size(sum(each['disk_gb'] for each in campaigns))}."
    card = f"{size(most('needs_gb'))} on the card, and " if most("needs_gb") else ""
    yield f"Memory: {card}{size(most('host_gb'))} on the host, for each worker."


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def span(low: float, high: float) -> str:
    ends = (f"{value:,.0f}" if value >= 1000 else f"{value:.3g}" for value in (low, high))
    return " to ".join(dict.fromkeys(ends))


def of_video(report: "Report") -> Iterator[str]:
    estimate, plan, peaks = report["estimate_s"], report["memory_plan"], report["peak_memory_gb"]
    if estimate["low"] is None:
        yield UNKNOWN_TIME
    else:
        time = _duration(estimate["low"], estimate["high"])
        yield f"Time: {time}, estimated from {estimate['source']}."
    download = report["download_gb"]
    yield "Download: " + {0: "nothing.", None: "its size is unknown."}.get(
        download, f"about {download} GB first."
    )
    written = plan["state_written_gb"] or 0
    total = f", and {written:.3g} GB written in all" if written > plan["disk_gb"] + 1 else ""
    yield f"Disk: {size(plan['disk_gb'])} for the state that a run resumes from{total}."
    card = "" if peaks["device"] is None else f"{size(plan['needs_gb'])} on the card, and "
    yield f"Memory: {card}{size(plan['host_gb'])} on the host."
    layers = {"KV cache": plan["offload_kv"], "weights": plan["offload_weights"]}
    moved = [f"the {name} of {count} layers" for name, count in layers.items() if count]
    yield f"Offloaded to the host: {' and '.join(moved) or 'nothing'}."


def _duration(low: float, high: float) -> str:
    unit, name = (
        (1, "seconds") if high < 100 else (60, "minutes") if high < 10_000 else (3600, "hours")
    )
    digits = int(unit > 1 and high < 10 * unit)
    return f"{low / unit:.{digits}f} to {high / unit:.{digits}f} {name}"


def size(gigabytes: float) -> str:
    if gigabytes >= 0.1:
        return f"{gigabytes:.3g} GB"
    return f"{1e3 * gigabytes:.3g} MB" if gigabytes >= 1e-4 else f"{1e6 * gigabytes:.3g} kB"
