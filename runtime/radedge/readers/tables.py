"""CSV tables as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path, PureWindowsPath

from radedge.errors import UsageError

MAX_BYTES = 128 * 2**20  # About two million predictions.
HEADER_WITHIN = 20  # Rows.

_DELIMITERS = ",;\t"
# An empty cell, as R, spreadsheets, pandas and databases write it.
_MISSING = frozenset(["NA", "N/A", "#N/A", "<NA>", "NaN", "NULL", "\\N"])

# Apostrophes count as a lead-in, so that text which already looks escaped comes back unchanged.
# Some spreadsheets take the full-width signs for formulas too.
_FORMULA = re.compile(r"[\s']*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# What a spreadsheet or pandas would take for a number and give back otherwise: 007, 1.10, 1E5, or 16 digits.
_SPOILT = re.compile(r"'*(0\d+|\d{16,}|\d*\.\d*0|\d+(\.\d+)?[eE][+-]?\d+|\d{1,2}[-/]\d{1,2})\Z")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")


@dataclass(frozen=True, slots=True)
class _Layout:
    path: Path
    places: dict[str, int]
    doubtful_mark: str  # The mark that may group thousands in this table, if any.


@dataclass(slots=True)
class Row:
    """``row[column]`` is stripped text: empty for an empty cell, or an optional column that is absent."""

    line: int
    _cells: tuple[str, ...]
    _layout: _Layout

    def __getitem__(self, column: str) -> str:
        return self._cells[self._layout.places[column]]

    @property
    def table(self) -> Path:
        return self._layout.path

    @property
    def where(self) -> str:
        return f"{self.table}, line {self.line}"

    def number(self, column: str) -> float:
        """Always finite."""
        text, mark = self._cells[self._layout.places[column]], self._layout.doubtful_mark
        if mark and mark in text and _THOUSANDS.fullmatch(text):
            raise self.error(column, f"its {mark!r} may mark decimals or thousands. Write 1234 or 1.2340.")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value) or "_" in text:
            raise self.error(column, "it is not a finite number. Write one, such as 12 or 0.5.")
        return value

    def error(self, column: str, problem: str) -> UsageError:
        """An error to raise about a cell. ``problem`` gives the cause and the remedy."""
        return UsageError(f"{self.where}: {_title(column)} is {self[column][:60]!r}; {problem}")


def read_table(
    path: str | os.PathLike[str], columns: Sequence[str], optional: Sequence[str] = (), *, bare: str = ""
) -> list[Row]:
    """The rows below the header. Names match whatever their letter case, spaces, hyphens and underscores.

    A column may have several names, the preferred first: ``path|file``. A table whose first line
    matches the pattern ``bare`` has no header, and just ``columns``, in order.
    """
    path = Path(path)
    lines = _read_lines(path)
    first = next(filter(str.strip, lines), "")
    if bare and re.fullmatch(bare, first[:4096]):
        delimiter, header, start = max(_DELIMITERS, key=first.rfind), list(map(_title, columns)), 0
    else:
        delimiter, header, start = _find_header(path, lines, columns)
    wanted, names = [*columns, *optional], [_plain(cell) for cell in header]
    found = [_name_in(names, column) for column in wanted]
    if twice := [name for name in found if name and names.count(_plain(name)) > 1]:
        raise UsageError(f"{path}, line {start}: two columns are named {twice[0]}. Remove or rename one.")
    width = len(header)
    # An absent column reads from one empty cell past the end.
    sources = [names.index(_plain(name)) if name else width for name in found]
    least = max(sources[: len(columns)]) + 1
    titles = [[*header, ""][source].strip() for source in sources]

    records = []
    for line, cells in _records(path, lines, start, delimiter):
        if len(cells) < least or "".join(cells[width:]).strip():
            raise UsageError(
                f"{path}, line {line}: it has {len(cells)} cells and the header has {width}. "
                f"Give each column one cell, and put quotes around a cell that holds {delimiter!r}."
            )
        cells += [""] * (width + 1 - len(cells))
        picked = [cells[source].strip() for source in sources]
        if "'" in "".join(picked):
            picked = [_from_text(cell) for cell in picked]
        if picked != titles:  # Tables joined end to end repeat their header.
            records.append((line, tuple(picked)))  # Lists would keep the garbage collector busy.

    mark = ","
    if delimiter == ";":
        commas = any("," in cell and _DECIMAL_COMMA.fullmatch(cell) for _, cells in records for cell in cells)
        mark = "." if commas else ""
    layout = _Layout(path, {column: place for place, column in enumerate(wanted)}, mark)
    return [Row(line, cells, layout) for line, cells in records]


def has_columns(path: Path, columns: Sequence[str]) -> bool:
    """Whether ``read_table`` would find them all."""
    lines = _read_lines(path)
    try:
        _find_header(path, lines, columns)
    except UsageError:
        return False
    return True


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a cell as a formula. ``read_table`` undoes it."""
    is_escaped = cell.startswith("'") and _SPOILT.match(cell)
    return f"'{cell}" if is_escaped or _FORMULA.match(cell) else cell


def as_name(cell: str) -> str:
    """As ``as_text``, and keeps an ID such as 007 from becoming a number."""
    return f"'{cell}" if _SPOILT.match(cell) else as_text(cell)


def _from_text(cell: str) -> str:
    return (
        cell[1:].strip() if cell.startswith("'") and (_FORMULA.match(cell) or _SPOILT.match(cell)) else cell
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def _title(column: str) -> str:
    return column.partition("|")[0]


def _name_in(names: Collection[str], column: str) -> str | None:
    return next((name for name in column.split("|") if _plain(name) in names), None)


def _read_lines(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Give the path of a CSV file.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path}: a table may have at most {MAX_BYTES >> 20} MiB. Remove rows or columns.")
    try:
        return io.StringIO(data.decode("utf-8-sig"), newline="").readlines()
    except UnicodeDecodeError:
        raise UsageError(f'{path}: it is not UTF-8 text. Save it as "CSV UTF-8".') from None


def _find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[str, list[str], int]:
    """The delimiter, the header's cells, and the number of its last line."""
    titles, candidates = list(map(_title, columns)), []
    for delimiter in _DELIMITERS:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        with suppress(csv.Error):  # A wrong delimiter can make nonsense of the quotes.
            for cells in islice(reader, HEADER_WITHIN):
                names = {_plain(cell) for cell in cells}
                missing = [_title(column) for column in columns if not _name_in(names, column)]
                candidates.append((missing, delimiter, cells, reader.line_num))
    missing, delimiter, cells, line = min(
        candidates, key=lambda c: (len(c[0]), c[3], -len(c[2])), default=(titles, "", [], 0)
    )
    if missing:
        where = f"line {line} lacks" if len(missing) < len(columns) else "no row at its top has"
        raise UsageError(
            f"{path}: {where} {', '.join(missing)}. Give a CSV table whose header names {', '.join(titles)}."
        )
    return delimiter, cells, line


def _records(path: Path, lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number of its first line."""
    # Strict, because an open quote would otherwise swallow the rest of the table.
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            cells = ["" if cell.strip() in _MISSING else cell for cell in cells]
            if "".join(cells).strip():
                yield line, cells
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line}: it is not valid CSV ({error}). Check its quotes.") from None


def files_named(text: str, root: Path) -> list[Path]:
    """The file as it is spelt, or else all that differ from it only in letter case or in how accents join.

    A path from a drive or a share is taken from its folder that is named as ``root`` is.
    """
    # Path.is_file() raises on a name that is too long.
    if os.path.isfile(exact := root / text.replace("\\", "/")):  # noqa: PTH113
        return [exact]
    written = PureWindowsPath(text)
    parts = list(map(_folded, written.parts))
    if written.anchor:
        own = _folded(root.resolve().name)
        tails = [parts[place + 1 :] for place, part in enumerate(parts) if written.drive and part == own]
    else:
        tails = [parts]
    return [file for tail in tails for file in _walk(root, tail) if file.is_file()]


def _walk(root: Path, parts: list[str]) -> list[Path]:
    found = [root]
    for part in parts:
        found = [folder / name for folder in found for name in _names(folder).get(part, ())]
    return found


def _names(folder: Path) -> dict[str, list[str]]:
    try:
        return _listing(folder.absolute(), folder.stat().st_mtime_ns)
    except OSError:
        return {}


@lru_cache(64)  # Every row of a table asks again.
def _listing(folder: Path, changed: int) -> dict[str, list[str]]:
    names = defaultdict(list, {"..": [".."]})
    for path in sorted(folder.iterdir()):
        names[_folded(path.name)].append(path.name)
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
