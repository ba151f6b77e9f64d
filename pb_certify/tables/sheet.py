"""Tables as people save them."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import math
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from tqdm import tqdm

from pb_certify.errors import refuse
from pb_certify.tables.typed import binary_kind, numpy_as_text, parquet_as_text, workbook_as_text

MOST_LINES, MOST_BYTES = 30_000_000, 4_000_000_000
ONE_COLUMN = "\x1f"  # a separator that no file has
PUT_IT_IN = "Put the value in; leaving episodes out would bias the bound."
TRUTHS = {"true": 1.0, "false": 0.0}
NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{group}'’\xa0\u202f]\d{{3}})+|\d+|(?=.\d))([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}
# Plain names of a column that says whose episode a row is.
ID_NAME = re.compile(
    r"(episode|ep|trajectory|traj|rollout|patient|subject|participant|person|stay|icustay)(id|no|nr|num|number|index|idx)?"
    r"|id"
)
MISSING = re.compile(r"|[-–?.]|[+-]?(nan|inf|infinity)|n/?a|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)


def read_number(cell: str, mark: str) -> float:
    """A cell's value if `mark` is the decimal mark, or NaN."""
    text = cell.strip().replace("\u2212", "-")
    if not NUMBER[mark].fullmatch(text):
        return math.nan
    return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(mark, "."))


def is_number(cell: str) -> bool:
    return cell.strip().casefold() in TRUTHS or any(not math.isnan(read_number(cell, mark)) for mark in ".,")


def plain_name(name: str) -> str:
    """A column's name without its letter case, spacing and spelling."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()).replace("behaviour", "behavior")


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line, up to the last that is not empty."""
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class Sheet:
    """A table in a file. Its reader looks at `head` and calls `set_header`, unless the format has `named_columns`;
    then `chunks` gives the cells.

    It streams through the csv module, which keeps memory low and knows the line that each row came from.
    """

    def __init__(self, path: str, decimal: str | None, encoding: str | None = None, sheet: str | None = None) -> None:
        self.path, self.text_path, self.decimal, self.encoding = path, path, decimal, encoding
        self.separator, self.header_line, self.names = ONE_COLUMN, 0, [""]
        self.warnings: list[str] = []
        if not os.path.isfile(path):
            refuse(f"{path} is not a file: name a CSV, TSV, text, Excel, Parquet or NumPy file.")
        try:
            self.kind = binary_kind(path)
            self.named_columns = self.kind in ("Parquet", "NumPy")
            if self.kind:
                self.write_as_text(sheet)
            self.size, self.encoding = self.measure()
            with self.open() as file:
                start = file.read(1_000_000)
        except Exception as error:  # each library has errors of its own
            if re.search("pickle|Python objects", str(error)):
                refuse(f"{path} holds pickled objects, which are never loaded: save plain arrays of numbers.")
            refuse(f"can't read {path}: {str(error).rstrip('.')}. If it is not cut off, save it as CSV.")
        if start[:1_000].count("\0") > 3:
            refuse(f"{path} is an archive or another binary file: save it as CSV in UTF-8.")
        lines = enumerate(start.split("\n")[:300], 1)
        self.head = {number: line[:100_000] for number, line in lines if line.strip(' \t,;|"')}
        if not self.head and not (self.named_columns and start):
            refuse(f"{path} is empty.")

    def write_as_text(self, sheet: str | None) -> None:
        self.folder = tempfile.TemporaryDirectory()  # removed with this object
        self.text_path, self.encoding = os.path.join(self.folder.name, "table"), "utf-8"
        with open(self.text_path, "wb") as text:
            if self.named_columns:
                convert = parquet_as_text if self.kind == "Parquet" else numpy_as_text
                self.set_header(0, "\t", convert(self.path, text, self.check_size))
                self.decimal = "."
            else:
                workbook_as_text(self.path, text, self.check_size, sheet, self.decimal or ".")

    def open_bytes(self) -> Any:
        with open(self.text_path, "rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        return gzip.open(self.text_path) if packed else open(self.text_path, "rb")

    def open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open_bytes(), self.encoding, errors="backslashreplace")

    def check_size(self, lines: int, size: int) -> None:
        if lines > MOST_LINES or max(size, os.path.getsize(self.path)) > MOST_BYTES:
            limit = f"{MOST_LINES:,} lines or {MOST_BYTES / 1e9:g} GB"
            refuse(f"{self.path} is beyond the limit of {limit}: keep a random sample of whole episodes.")

    def measure(self) -> tuple[int, str]:
        """The number of lines, in one quick pass that refuses what is too large, and the encoding."""
        lines, size = 0, 0
        with self.open_bytes() as file:
            start = file.read(4)
            for block in itertools.chain([start], iter(lambda: file.read(2**22), b"")):
                lines, size = lines + (block.count(b"\n") or block.count(b"\r")), size + len(block)
                self.check_size(lines, size)
        return lines, self.encoding or json.detect_encoding(start)  # UTF-8, unless a byte-order mark says otherwise

    def place(self, line: int) -> str:
        return f"row {line}" if self.kind else f"line {line}"

    def set_header(self, line: int, separator: str, names: list[str]) -> None:
        self.header_line, self.separator, self.names = line, separator, names

    def listing(self) -> str:
        return ", ".join(repr(name) for name in self.names[:30] if name)

    def find_column(self, name: str, cure: str) -> int:
        found = [i for i, own in enumerate(self.names) if own == name]
        found = found or [i for i, own in enumerate(self.names) if own and plain_name(own) == plain_name(name)]
        if len(found) != 1:
            fault = f"{len(found)} columns are called {name!r}" if found else f"there is no column {name!r}"
            self.fail(self.header_line or 1, None, f"{fault} (there are {self.listing() or 'no names'}). {cure}")
        return found[0]

    def id_columns(self) -> list[int]:
        return [i for i, name in enumerate(self.names) if ID_NAME.fullmatch(plain_name(name))]

    def fail(self, line: int, column: int | None, fault: str) -> NoReturn:
        where = f", column {self.names[column]!r}" if column is not None and self.names[column] else ""
        if re.search(r"\\x[89a-f]", fault):
            fault += " The file is not in UTF-8: give its --encoding, such as cp1252."
        refuse(f"{self.path}, {self.place(line)}{where}: {fault}")

    def chunks(self) -> Iterator[tuple[np.ndarray, list[str]]]:
        """Some thousand rows at a time: their line numbers, and their cells end to end. Empty rows are left out."""
        width, line, empty = len(self.names), self.header_line, True
        lines: list[int] = []
        cells: list[str] = []
        with self.open() as file, tqdm(total=self.size, desc="reading", delay=2, leave=False, disable=None) as bar:
            texts = (text.rstrip(" \n") for text in itertools.islice(file, self.header_line, None))
            reader = csv.reader(texts, delimiter=self.separator, skipinitialspace=True, strict=True)
            try:
                for row in reader:
                    line = self.header_line + reader.line_num
                    if (len(row) == width and row[0].strip()) or self.trim(row, line):
                        if len(cells) > 100_000:
                            yield np.array(lines, np.int32), cells
                            bar.update(len(lines))
                            lines, cells = [], []
                        lines.append(line)
                        cells += row
                        empty = False
            except csv.Error as error:
                self.fail(line + 1, None, f"can't be split into cells ({error}). Is a quotation mark missing?")
        if empty:
            refuse(f"{self.path} has a header and no rows.")
        yield np.array(lines, np.int32), cells

    def trim(self, row: list[str], line: int) -> bool:
        """Fit a row to the header; False if it is empty. A lone "" is an empty cell, and not an empty row."""
        width = len(self.names)
        if not "".join(row).strip() and (row, width) != ([""], 1):
            row[:] = [""] * width
            return self.named_columns  # such a format has no empty lines, only missing values
        if len(row) < width:
            self.fail(line, len(row), f"the row ends after {len(row)} of {width} cells. Complete it or remove it.")
        if "".join(row[width:]).strip():
            cure = f"Put quotation marks round a cell with {self.separator!r} in it."
            self.fail(line, None, f"the row has {len(row)} cells, and the header {width}. {cure}")
        del row[width:]
        return True

    def settle_decimal(self, lines: np.ndarray, columns: dict[int, list[str]]) -> None:
        """Learn the decimal mark from the first number that only one mark explains."""
        doubts = []
        for column, cells in columns.items() if self.decimal is None else ():
            for row, cell in enumerate(cells):
                if "." in cell or "," in cell:
                    marks = [mark for mark in ".," if not math.isnan(read_number(cell, mark))]
                    if len(marks) == 1:
                        self.decimal = marks[0]
                        return
                    doubts += [(lines[row], column, cell)] if marks else []
        for line, column, cell in doubts:
            if "," in cell or self.separator == ";":
                fault = f"{cell!r} may have decimals or thousands. Give the decimal mark: --decimal . or --decimal ,"
                self.fail(line, column, fault)
            self.decimal = "."

    def parse(self, cells: list[str]) -> np.ndarray:
        """Each cell's value, or NaN."""
        mark, text = self.decimal or ".", "\n".join(cells)
        if "_" not in text and (mark == "." or "." not in text):
            with contextlib.suppress(ValueError):  # most files are plain, and this is ten times as fast
                plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
                return np.array([cell or "nan" for cell in plain] if "" in plain else plain, dtype=float) + 0.0
        known = {cell: TRUTHS.get(cell.strip().casefold(), read_number(cell, mark)) for cell in set(cells)}
        return np.array([known[cell] for cell in cells]) + 0.0  # no -0.0

    def numbers(self, lines: np.ndarray, column: int, cells: list[str], cure: str = PUT_IT_IN) -> np.ndarray:
        values, mark = self.parse(cells), self.decimal or "."
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            cell = cells[row].strip()
            fault = f"{cell!r:.60} is not a finite number" if cell else "the cell is empty"
            if cell and math.isnan(values[row]) and is_number(cell):
                fault = f"{cell!r} does not have the decimal mark {mark!r} of the other numbers"
            self.fail(lines[row], column, f"{fault}. {PUT_IT_IN if cell else cure}")
        return values
