"""A table in a file of any format: its columns by name, its numbers, and how a fault in it is told."""

import abc
import csv
import dataclasses
import math
import os
import re
from collections.abc import Collection, Iterator
from typing import Literal, NoReturn

import numpy as np

from pb_certify.certificate.doubts import listed
from pb_certify.errors import refuse
from pb_certify.tables.cells import (
    ANSWERS,
    MISSING,
    Cells,
    are_texts,
    as_names,
    as_numbers,
    category_of,
    is_number,
    only_texts,
    plain_name,
    read_number,
    spelled,
)

MOST_LINES, MOST_BYTES = 30_000_000, 4_000_000_000
MOST_PARTS = 500
ONE_COLUMN = "\x1f"  # a separator that no file has
PUT_IT_IN = "Put the value in; leaving episodes out would bias the bound."
Chunk = tuple[np.ndarray, dict[int, Cells]]  # some thousand rows: their line numbers, and their cells by column


@dataclasses.dataclass(kw_only=True)
class Layout:
    """What a user can say about how a file is laid out."""

    decimal: Literal[".", ","] | None = None
    """files: the decimal mark, where the numbers do not show it"""
    encoding: str | None = None
    """files: the encoding of text that is neither UTF-8 nor marked as UTF-16, such as cp1252"""
    sheet: str | None = None
    """files: the sheet to read, of a workbook that has several"""
    outcome_values: tuple[str, ...] = ()
    """files: what the outcome's words or codes stand for, such as alive=1 dead=0 unknown=missing"""
    rows: Literal["episodes", "steps"] | None = None
    """files: whether each row is one whole episode or a step, where the columns leave that open"""
    end_column: str | None = None
    """files: the column that is true in an episode's last row, if its name is not a usual one; or none"""
    group_column: str | None = None
    """files: the column that says what is independent, such as a patient with all of their stays; or none"""


def outcome_codes(pairs: Collection[str]) -> dict[str, str]:
    codes = {category_of(word): value for word, _, value in (pair.rpartition("=") for pair in pairs)}
    if "" in codes or len(codes) < len(pairs) or not all(is_number(x) or x == "missing" for x in codes.values()):
        refuse("--outcome-values takes each word once, with a number or missing, such as alive=1 dead=0 9=missing.")
    return codes


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line, up to the last that is not empty."""
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class Table(abc.ABC):
    """Unless the format has `named_columns`, a reader looks at `head` and calls `set_header`. Then `chunks` streams
    the cells. What the file leaves open gathers in `questions`, so that one refusal can list it all."""

    named_columns = False
    separators = "\t"  # that the lines of `head` may have
    unit = "row"

    def __init__(self, path: str, layout: Layout) -> None:
        self.path, self.decimal, self.codes = path, layout.decimal, outcome_codes(layout.outcome_values)
        self.separator, self.header_line, self.names = ONE_COLUMN, 0, [""]
        self.head: dict[int, str] = {}  # the first lines that are not empty
        self.wide: set[int] = set()  # columns whose cells are lists or vectors
        self.parts: dict[int, tuple[int, int]] = {}  # columns that `split` made: whose, and which of its values
        self.questions: list[str] = []

    @abc.abstractmethod
    def chunks(self, wanted: Collection[int]) -> Iterator[Chunk]:
        """The wanted columns. Empty lines of text and empty rows of a sheet are left out."""

    def split(self, column: int) -> list[str]:
        """Give each value in a `wide` column's cells a column of its own, and return their names."""
        size, name = self.size_of_cells(column), self.names[column]
        if not 0 < size <= MOST_PARTS:
            self.fail(1, column, f"its cells must be lists of numbers, all of one length and at most {MOST_PARTS}.")
        parts = [f"{name}[{k}]" for k in range(size)]
        if parts[0] not in self.names:
            self.parts |= {len(self.names) + k: (column, k) for k in range(size)}
            self.names = self.names + parts
        return parts

    def size_of_cells(self, column: int) -> int:
        return 0

    def check_size(self, lines: int, size: int) -> None:
        if lines > MOST_LINES or max(size, os.path.getsize(self.path)) > MOST_BYTES:
            limit = f"{MOST_LINES:,} lines or {MOST_BYTES / 1e9:g} GB"
            refuse(f"{self.path} is beyond the limit of {limit}: keep a random sample of whole episodes.")

    def place(self, line: int) -> str:
        return f"{self.unit} {line}"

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

    def columns_like(self, pattern: re.Pattern[str]) -> list[int]:
        return [i for i, name in enumerate(self.names) if pattern.fullmatch(plain_name(name))]

    def ask(self, line: int, column: int | None, fault: str) -> None:
        where = f", column {self.names[column]!r}" if column is not None and self.names[column] else ""
        if re.search(r"\\x[89a-f]", fault) and self.unit == "line":
            fault += " The file is not in UTF-8: give its --encoding, such as cp1252."
        self.questions.append(f"{self.path}, {self.place(line)}{where}: {fault}")

    def fail(self, line: int, column: int | None, fault: str) -> NoReturn:
        self.ask(line, column, fault)
        self.refuse_all()

    def refuse_all(self) -> NoReturn:
        refuse(listed(self.questions))

    def settle_decimal(self, lines: np.ndarray, columns: dict[int, Cells]) -> None:
        """Learn the decimal mark from the first number that only one mark explains."""
        doubts = []
        for column, cells in columns.items() if self.decimal is None else ():
            for line, cell in zip(lines[are_texts(cells)], only_texts(cells), strict=True):
                if "." in cell or "," in cell:
                    marks = [mark for mark in ".," if not math.isnan(read_number(cell, mark))]
                    if len(marks) == 1:
                        self.decimal = "." if marks == ["."] else ","
                        return
                    doubts += [(line, column, cell)] if marks else []
        for line, column, cell in doubts:
            if "," in cell or self.separator == ";":
                fault = f"{cell!r} may have decimals or thousands. Give the decimal mark: --decimal . or --decimal ,"
                self.fail(line, column, fault)
            self.decimal = "."

    def numbers(self, lines: np.ndarray, column: int, cells: Cells, cure: str = PUT_IT_IN) -> np.ndarray:
        """Every cell must be a finite number, or a yes or a no."""
        values = as_numbers(cells, mark := self.decimal or ".", ANSWERS)
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            cell = spelled(cells[row])
            fault = f"{cell!r:.60} is not a finite number" if cell else "the cell is empty"
            if cell and math.isnan(values[row]) and is_number(cell):
                fault = f"{cell!r} does not have the decimal mark {mark!r} of the other numbers"
            self.fail(lines[row], column, f"{fault}. {cure}")
        return values

    def outcomes(
        self, lines: np.ndarray, column: int, cells: Cells, may_be_missing: bool, cure: str = ""
    ) -> np.ndarray:
        """Numbers, by the user's codes if there are any. NaN is a missing one."""
        if self.codes:
            decoded = [self.codes.get(category_of(name), name) for name in as_names(cells)]
            cells = ["" if cell == "missing" else cell for cell in decoded]
        self.settle_decimal(lines, {column: cells})
        values = as_numbers(cells, self.decimal or ".", ANSWERS)
        for row in np.flatnonzero(~np.isfinite(values)):
            if math.isinf(values[row]) or not MISSING.fullmatch(spelled(cells[row])):
                words = "If it is a word for an outcome, give each one's value, as in --outcome-values alive=1 dead=0."
                self.numbers(lines[row : row + 1], column, cells[row : row + 1], words)
            elif not may_be_missing:
                lost = f"{PUT_IT_IN} If it was lost, --count-missing-against counts it against the claim. {cure}"
                self.numbers(lines[row : row + 1], column, cells[row : row + 1], lost.strip())
        return values
