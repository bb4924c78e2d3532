"""A comparison's rows as text, for the terminal and the page."""

from typing import Any

HEADINGS = (
    "Policy",
    "PFLOPs",
    "Fewer FLOPs",
    "Seconds",
    "Faster",
    "PSNR dB",
    "Worst",
    "Moving",
    "SSIM",
    "LPIPS",
)


def title(row: dict[str, Any]) -> str:
    return f"none, {row['steps']:.3g} steps" if row["same_cost_as"] else row["policy"]


def table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """The headings, then a line for each row. A column that says nothing is left out."""
    lines = [HEADINGS, *(_cells(row, plain=row is rows[0]) for row in rows)]
    filled = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*filled, strict=True)]


def _cells(row: dict[str, Any], plain: bool) -> tuple[str, ...]:
    def shown(key: str, form: str) -> str:
        return "" if plain or row[key] is None else form.format(row[key])

    return (
        title(row),
        f"{row['pflops']:.4g}",
        shown("fewer_flops", "{:.2f}x"),
        f"{row['latency_s']:.1f}",
        shown("faster", "{:.2f}x"),
        shown("psnr", "{:.1f}") + shown("psnr_spread", " ± {:.1f}"),
        shown("psnr_worst", "{:.1f}") if len(row["videos"]) > 1 else "",
        shown("psnr_moving", "{:.1f}"),
        shown("ssim", "{:.4f}"),
        shown("lpips", "{:.4f}"),
    )
