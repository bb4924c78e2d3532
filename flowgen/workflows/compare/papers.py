"""Repeats the tables of the FlowCache and MotionCache papers, with their figures beside ours."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

from yaml import safe_load

from flowgen.config.options import Options
from flowgen.config.presets import ROOT
from flowgen.engine.report import to_json
from flowgen.errors import InputError
from flowgen.io.files import FileSet
from flowgen.paths import PathLike, expand
from flowgen.workflows.batch.jobs import BatchOptions
from flowgen.workflows.compare.comparison import Comparison
from flowgen.workflows.compare.plan import PLAIN, CompareOptions
from flowgen.workflows.compare.tables import COLUMNS, as_markdown, positional

SCHEMA = 1
UNPUBLISHED = "Yours"  # in place of a paper, for a policy that the user adds
FORMS = {field: (heading, form) for heading, (field, form) in COLUMNS.items()}
FORMS |= {"peak_device_gb": ("Peak GB", "{:.2f}")}
NOTES = (
    "Each cell has our figure, and then the published one. The papers used one A800, and do not "
    "state every threshold. The benchmarks' scores come from --scores.",
    "Our speedups are over our own uncached run, which already skips work that the papers' "
    "baseline does. Its PFLOPs as the papers count them are in brackets.",
)
# Options that leave the papers' scenario as it is.
HARMLESS = {"device", "max_memory", "lossless", "metadata", "checkpoint", "text_encoder", "vae"}


def repeat_papers(
    model: str,
    folder: PathLike,
    own: CompareOptions,
    batch: BatchOptions,
    options: Options,
    comparison: Callable[[PathLike, CompareOptions, Options], Comparison],
) -> dict[str, Any]:
    """Run a comparison for each of the model's tables, and return the content of papers.json."""
    families = safe_load((ROOT / "papers.yaml").read_bytes())
    if (family := model.removesuffix("-mini")) not in families:
        raise InputError(f"The papers measure {' and '.join(families)}, not {model}.")
    if own.sweep or own.trace:
        raise InputError("--papers chooses the settings. Leave out --sweep and --trace.")
    physics = batch.layout if batch.layout == "physics-iq" else None
    tables = {name: t for name, t in families[family].items() if t.get("layout") == physics}
    if not tables:
        raise InputError("The papers have Physics-IQ only for magi. Leave out --layout.")
    given = {key: value for key, value in options.items() if value not in (None, {})}
    runs = {}
    for name, table in tables.items():  # all are checked before the first one runs
        usual = table["options"] | ({"frames": None} if "seconds" in given else {})
        overrides = usual.get("overrides", {}) | dict(options.get("overrides") or {})
        named = (row for rows in table["published"].values() for row in rows if row != PLAIN)
        rows = replace(
            own,
            policies=[*dict.fromkeys([*(table.get("policies") or named), *own.policies])],
            sweep=table.get("sweep"),
            same_seed=True,
            scores_within=name if len(tables) > 1 else None,
            merge=[other / name for other in own.merge],
        )
        chosen = cast(Options, usual | given | {"overrides": overrides})
        runs[name] = comparison(expand(folder) / name, rows, chosen)
    changes, notes = sorted(given.keys() - HARMLESS), list(NOTES)
    if model != family:
        changes.insert(0, model)
    if changes:
        notes.append(f"This is not the papers' scenario: it has {', '.join(changes)}.")
    read = [path for run in runs.values() for path in run.plan.files]
    outputs = [expand(folder) / f"papers.{kind}" for kind in ("json", "md")]
    for path in outputs:
        FileSet(read, dry_run=True).claim(path)

    results = {name: run.run() for name, run in runs.items()}
    if batch.dry_run:
        return {"schema": SCHEMA, "model": model, "comparisons": results}
    rows_found = [row for name in tables for row in _rows(name, tables[name], results[name])]
    counts = {name: result["counts"] for name, result in results.items()}
    notes += [
        f"Our figures for {name} cover {count['done']:,} of {count['jobs']:,} prompts and samples."
        for name, count in counts.items()
    ]
    content = {
        "schema": SCHEMA,
        "model": model,
        "counts": counts,
        "notes": notes,
        "rows": rows_found,
    }
    with FileSet(read) as files:
        files.claim(outputs[0]).write(to_json(content))
        files.claim(outputs[1]).write(as_markdown(side_by_side(rows_found), notes))
        files.publish()
    return content


def _rows(name: str, table: dict[str, Any], result: dict[str, Any]) -> Iterator[dict[str, Any]]:
    ours = {row["policy"]: row for row in result["rows"]}
    published = {policy for rows in table["published"].values() for policy in rows}
    added = [row["policy"] for row in result["rows"] if row["preset"] and not row["same_cost_as"]]
    unpublished = {
        policy: [None] * len(table["columns"]) for policy in added if policy not in published
    }
    for paper, rows in (table["published"] | {UNPUBLISHED: unpublished}).items():
        for policy, figures in rows.items():
            own = ours.get(policy, {})
            counted = [
                video["paper_baseline"] for video in own.get("videos", ()) if policy == PLAIN
            ]
            yield {
                "comparison": name,
                "paper": paper,
                "policy": policy,
                "ours": {key: own.get(key) for key in table["columns"]},
                "published": dict(zip(table["columns"], figures, strict=True)),
                "paper_baseline": sum(counted) / len(counted) if counted else None,
                "time_problem": own.get("time_problem"),
            }


def side_by_side(rows: list[dict[str, Any]]) -> list[list[str]]:
    def cell(row: dict[str, Any], key: str) -> str:
        ours, theirs = row["ours"][key], row["published"][key]
        if theirs is None and (ours is None or row["paper"] != UNPUBLISHED):
            return ""
        text = "-" if ours is None else positional(FORMS[key][1].format(ours))
        if key == "pflops" and row["paper_baseline"]:
            text += f" ({row['paper_baseline']:.4g})"
        doubt = "~" if key == "faster" and row["time_problem"] else ""
        return f"{doubt}{text}" + ("" if theirs is None else f" / {theirs:g}")

    keys = list(rows[0]["published"])
    lines = [["Paper and policy", *(FORMS[key][0] for key in keys)]]
    return lines + [[f"{r['paper']}: {r['policy']}", *(cell(r, key) for key in keys)] for r in rows]
