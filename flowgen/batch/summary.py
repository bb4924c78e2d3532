"""summary.json and summary.csv: every job with its state and its figures."""

import csv
import io
import json
import re
from collections import Counter
from statistics import fmean
from typing import Any

from flowgen.batch.folder import BatchFolder, Status
from flowgen.batch.job import Job
from flowgen.version import __version__

SCHEMA = 1
STATES = ("done", "pending", "failed", "different")
# Where a spreadsheet would find a formula, whichever separator its locale splits cells at.
FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def summarise(
    jobs: list[Job], statuses: list[Status], folder: BatchFolder, warnings: list[str]
) -> dict[str, Any]:
    rows = [_row(job, status, folder) for job, status in zip(jobs, statuses, strict=True)]
    counts = Counter(status.state for status in statuses)
    done, rest = ([row for row in rows if (row["status"] == "done") == side] for side in (1, 0))
    return {
        "schema": SCHEMA,
        "version": __version__,
        "model": jobs[0].variant.settings.model if jobs else None,
        "output_dir": str(folder.videos),
        "report_dir": str(folder.reports),
        "counts": {"jobs": len(jobs), **{state: counts[state] for state in STATES}},
        "pflops": {"done": _cost(done), "remaining": _cost(rest)},
        "mean_latency_s": fmean(row["latency_s"] for row in done) if done else None,
        "warnings": warnings,
        "jobs": rows,
    }


def to_text(summary: dict[str, Any]) -> str:
    """JSON with a job on each line, for grep."""
    jobs = ",\n    ".join(map(json.dumps, summary["jobs"]))
    rest = json.dumps(summary | {"jobs": []}, indent=2).removesuffix("[]\n}")
    return f"{rest}[\n    {jobs}\n  ]\n}}\n"


def to_csv(summary: dict[str, Any]) -> bytes:
    """With the mark by which Excel knows UTF-8."""
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(summary["jobs"][0])
    for row in summary["jobs"]:
        writer.writerow(FORMULA.sub("'", v) if isinstance(v, str) else v for v in row.values())
    return stream.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _row(job: Job, status: Status, folder: BatchFolder) -> dict[str, Any]:
    report, settings = status.report or {}, job.variant.settings
    pflops, seconds = report.get("pflops", job.variant.pflops), report.get("latency_s", {})
    return {
        "prompt": job.prompt,
        "seed": job.seed,
        "output": f"{folder.shown}/{job.name}",
        "line": job.line,
        "policy": settings.policy,
        "status": status.state,
        "message": status.message,
        "pflops": pflops["executed"],
        "pflops_no_reuse": pflops["no_reuse"],
        "latency_s": seconds.get("total"),
        "denoise_s": seconds.get("denoise"),
        "peak_device_gb": report.get("peak_memory_gb", {}).get("device"),
    }


def _cost(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    executed = [row["pflops"] for row in rows]
    return {
        "executed": None if None in executed else sum(executed),
        "no_reuse": sum(row["pflops_no_reuse"] for row in rows),
    }
