"""CSV and TSV, as spreadsheets save them."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from typing import NamedTuple

from flowgen.errors import LineError
from flowgen.prompts.row import Record, proper_key

SEPARATORS = "\t;,|"
WHOLE_LINE = "\x1f"  # a separator that no text has, since a lone column needs no quotes
TITLE_LINES = 30  # that may stand above the header


class Header(NamedTuple):
    line: int
    separator: str
    names: list[str]
    titled: bool  # there is text above it

    @property
    def is_plain(self) -> bool:
        """Whether it cannot be a prompt itself, such as "a sign, text, neon"."""
        keys = [proper_key(name) for name in self.names if name.strip()]
        if len(keys) == 1:
            return not self.titled
        return self.separator == "\t" or "prompt" in keys or all(keys)


def find_header(text: str) -> Header | None:
    """The first of the lines that name a prompt and most other keys."""
    best, most, titled = None, 0, False
    for line, content in enumerate(islice(io.StringIO(text), TITLE_LINES + 1), start=1):
        for separator in SEPARATORS:
            with suppress(csv.Error):
                names = next(csv.reader([content], delimiter=separator, skipinitialspace=True))
                # A wrong separator leaves the right one inside a name.
                keys = {proper_key(name) for name in names if not {*SEPARATORS} & {*name}} - {None}
                # Further down, a lone `text` may well be a cell of a row.
                names_prompt = "prompt" in keys or ("caption" in keys and len(keys) > titled)
                if names_prompt and len(keys) > most:
                    best = Header(line, separator if names[1:] else WHOLE_LINE, names, titled)
                    most = len(keys)
        titled = titled or bool(content.strip())
    return best


def records(text: str, header: Header) -> Iterator[Record]:
    keys = list(map(proper_key, header.names))
    for line, cells in _rows(text, header.separator, header.line):
        if max(map(len, cells)) < 40 and list(map(proper_key, cells)) == keys:  # a second header
            continue
        pairs = list(zip_longest(header.names, cells, fillvalue=""))
        # A first column without a name holds row numbers.
        if any(cell.strip() and not name.strip() for name, cell in pairs[1:]):
            raise LineError(
                line,
                f"it has more cells than the header has names. If its prompt holds "
                f"{header.separator!r}, put the prompt in double quotes.",
            )
        yield Record(line, [(name, cell) for name, cell in pairs if name.strip()])


def lone_column(text: str) -> Iterator[Record]:
    """A table without a header can only be a column of prompts."""
    for line, cells in _rows(text, ",", 0):
        if any(map(str.strip, cells[1:])) or {"\t", ";"} & {*cells[0]}:
            raise LineError(
                line,
                "it may hold several columns, and no header names one of them `prompt`. Add a "
                "first line such as `prompt,seed`, or only `prompt`.",
            )
        yield Record(line, [("prompt", cells[0])])


def _rows(text: str, separator: str, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, each with the line on which it starts."""
    lines = islice(io.StringIO(text), skipped, None)
    # Strictly, or one stray quote would swallow the rows after it.
    reader = csv.reader(
        (each.rstrip(" \n") + "\n" for each in lines),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    line = skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip(f"{SEPARATORS} \n\xa0"):
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise LineError(
            line,
            'a cell that starts with a quote must end with one. Write "a ""big"" dog" for quotes '
            f"inside it ({error}).",
        ) from error
