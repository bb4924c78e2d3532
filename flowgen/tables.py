"""Tables as plain text."""

from collections.abc import Sequence


def aligned(lines: Sequence[Sequence[str]]) -> list[str]:
    """Never folded, so that a log keeps each row on its line. Empty columns are left out."""
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    first, *others = (max(map(len, column)) for column in columns)
    return [
        "  ".join([name.ljust(first), *map(str.rjust, figures, others)]).rstrip()
        for name, *figures in zip(*columns, strict=True)
    ]
