"""A tolerant CSV reader: any common delimiter, any letter case, empty rows, and a title above the header."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from streamgenre.errors import DataError

MAX_TABLE_BYTES = 1 << 30
MAX_HEADER_LINE_NUMBER = 30


class MissingHeaderError(DataError):
    """No line of a table names all the required columns."""


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise DataError(f"{path}: exceeds the limit of {MAX_TABLE_BYTES >> 30} GiB for a table")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path}: not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')") from None


def normalize_column_name(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().strip('"').lower())


@dataclass(frozen=True)
class CsvRow:
    """One line of a table, by column name."""

    location: str
    """The file and line, for messages."""
    cells: dict[str, str]
    extra_cells: list[str]
    """Cells past the last named column."""

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def parse_seconds(self, column: str) -> float | None:
        """Parse `column` as seconds, from `90`, `90.5`, `90,5`, `1:30` or `0:01:30`. An empty cell gives None."""
        if not (text := self[column].replace("\xa0", " ")):
            return None
        if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
            raise DataError(
                f"{self.location}: {column} {text!r} could be thousands or a decimal; write it without a comma"
            )
        if not re.fullmatch(r"(\d{1,4}:){0,2}(\d{1,9}([.,]\d*)?|[.,]\d+)", text := text.removesuffix("s").strip()):
            raise DataError(f"{self.location}: {column} {self[column]!r} is not a time such as 90.5 or 1:30")
        return sum(float(part) * 60.0**power for power, part in enumerate(reversed(text.replace(",", ".").split(":"))))


def read_csv_rows(
    path: Path,
    required_columns: Sequence[str],
    aliases: Mapping[str, str] | None = None,
    allow_extra_cells: bool = False,
) -> Iterator[CsvRow]:
    """Yield the rows below the first line that has all of `required_columns`. `aliases` renames columns."""
    text = read_text(path)
    aliases = aliases or {}
    try:
        for delimiter in "\t,;|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for cells in islice(reader, MAX_HEADER_LINE_NUMBER):
                header = [normalize_column_name(cell) for cell in cells]
                names = [name if aliases.get(name) in header else aliases.get(name, name) for name in header]
                if set(required_columns) <= set(names):
                    break
            else:
                continue
            if duplicate_columns := [name for name in required_columns if names.count(name) > 1]:
                raise DataError(f"{path}: two columns match {duplicate_columns[0]!r}; rename or remove one")
            for cells in reader:
                values = [cell.strip() for cell in cells]
                location = f"{path}, line {reader.line_num}"
                extra_cells = list(filter(None, values[len(names) :]))
                if extra_cells and not allow_extra_cells:
                    raise DataError(
                        f"{location}: more cells than the header has; quote a cell that contains {delimiter!r}"
                    )
                if any("\n" in cell and cell.count(delimiter) >= len(names) - 1 for cell in cells):
                    raise DataError(f"{location}: an unclosed quote on an earlier line extends to this line")
                if any(values) and [normalize_column_name(value) for value in values] != header:
                    yield CsvRow(location, dict(zip(names, values, strict=False)), extra_cells)
            return
    except csv.Error as error:
        raise DataError(f"{path}: cannot parse the table ({error}); check for an unclosed quote") from None
    raise MissingHeaderError(f"{path}: no header row with the columns {' and '.join(required_columns)}")
