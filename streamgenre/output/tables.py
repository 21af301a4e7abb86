"""Writes tables as aligned text or as CSV."""

import csv
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from tempfile import SpooledTemporaryFile
from typing import TextIO

import click
import msgspec

from streamgenre.text import escape_spreadsheet_cell, to_printable

ROWS_PER_BATCH = 1000
MAX_MEMORY_BYTES = 4 << 20
"""The size above which `print_spooled_table` moves its rows from memory to disk."""
_Columns = list[list[str]]

_escape_cell_cached = lru_cache(1 << 12)(escape_spreadsheet_cell)


@dataclass(frozen=True)
class TextTable:
    """A titled table, for a terminal or an HTML report."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def format_cells(self) -> list[list[str]]:
        return [[cell if isinstance(cell, str) else _format_number(cell) for cell in row] for row in self.rows]

    def find_numeric_columns(self) -> list[bool]:
        """Return, for each column, whether all its cells are numeric."""
        return [_is_numeric(column[1:]) for column in zip(self.header, *self.format_cells(), strict=True)]


def write_csv(rows: Iterable[Sequence[object]], file: TextIO) -> None:
    """Write `rows` as CSV, escaping text that a spreadsheet would evaluate as a formula."""
    escaped_rows = ([_escape_cell_cached(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(file, lineterminator="\n").writerows(escaped_rows)


def format_table(table: TextTable) -> str:
    """Return the header, a rule and the rows, with numeric columns right-aligned. Rich takes 1 ms per row."""
    padded_columns = []
    for column in zip(table.header, *table.format_cells(), strict=True):
        cells = _sanitize_cells(column)
        column_width = max(_measure_cells(cells))
        cells.insert(1, "-" * column_width)
        padded_columns.append(_pad_cells(cells, column_width, _is_numeric(column[1:])))
    return _join_columns(padded_columns)


def print_table(table: TextTable) -> None:
    click.secho(to_printable(table.title), bold=True)
    print(format_table(table), end="\n\n")


def print_spooled_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[str]
) -> None:
    """Print in the layout of `print_table`, with bounded memory. `right_aligned` holds names from `header`.

    The rows are buffered in a temporary file until the column widths are known.
    """
    widths = _measure_cells(list(header))

    def print_columns(columns: _Columns) -> None:
        print(_join_columns(map(_pad_cells, columns, widths, [name in right_aligned for name in header])))

    row_iterator = iter(rows)
    with SpooledTemporaryFile(MAX_MEMORY_BYTES) as spool:
        while batch := list(islice(row_iterator, ROWS_PER_BATCH)):
            columns = list(map(_sanitize_cells, zip(*batch, strict=True)))
            widths = [max(width, *_measure_cells(cells)) for width, cells in zip(widths, columns, strict=True)]
            spool.write(msgspec.json.encode(columns) + b"\n")
        spool.seek(0)
        click.secho(to_printable(title), bold=True)
        print_columns([[name, "-" * width] for name, width in zip(header, widths, strict=True)])
        for line in spool:
            print_columns(msgspec.json.decode(line, type=_Columns))
    print()


def _format_number(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _is_numeric(cells: Iterable[str]) -> bool:
    return not "".join(cells).strip("0123456789.:%<-")


def _sanitize_cells(cells: Sequence[str]) -> list[str]:
    return list(cells if "".join(cells).isprintable() else map(to_printable, cells))


def _measure_cells(cells: list[str]) -> list[int]:
    """Return each cell's width in terminal columns, of which a wide character takes two."""
    if "".join(cells).isascii():
        return list(map(len, cells))
    from rich.cells import cell_len

    return list(map(cell_len, cells))


def _pad_cells(cells: list[str], column_width: int, is_right_aligned: bool) -> list[str]:
    pad = str.rjust if is_right_aligned else str.ljust
    widths = _measure_cells(cells)
    return [pad(cell, column_width + len(cell) - width) for cell, width in zip(cells, widths, strict=True)]


def _join_columns(padded_columns: Iterable[Sequence[str]]) -> str:
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded_columns, strict=True))
