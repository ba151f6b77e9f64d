"""Tables in text, plain or gzipped. They stream through the csv module, which knows the line that a row came from."""

import csv
import gzip
import io
import itertools
import json
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from pb_certify.errors import refuse
from pb_certify.tables.table import Chunk, Layout, Table

LONGEST_LINE = 2**22  # bytes; a line of twice that is always noticed


class TextTable(Table):
    separators = "\t;|, "
    unit = "line"

    def __init__(self, path: str, layout: Layout) -> None:
        super().__init__(path, layout)
        self.size = self.count_lines()
        with self.open_bytes() as file:
            self.encoding = layout.encoding or json.detect_encoding(file.read(4))  # UTF-8, or a byte-order mark's
        with self.open() as file:
            start = file.read(1_000_000)
        if start[:1_000].count("\0") > 3:
            refuse(f"{path} is an archive or another binary file: save it as CSV in UTF-8.")
        lines = enumerate(start.split("\n")[:300], 1)
        self.head = {number: line[:100_000] for number, line in lines if line.strip(' \t,;|"')}

    def open_bytes(self) -> Any:
        with open(self.path, "rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        return gzip.open(self.path) if packed else open(self.path, "rb")

    def open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open_bytes(), self.encoding, errors="backslashreplace")

    def count_lines(self) -> int:
        """One quick pass, which refuses what is too large."""
        lines, size = 0, 0
        with self.open_bytes() as file:
            while block := file.read(LONGEST_LINE):
                ends = block.count(b"\n") or block.count(b"\r")
                if not ends and len(block) == LONGEST_LINE:
                    refuse(f"{self.path} has a line beyond the limit of 4 MB: it needs a line for each row.")
                lines, size = lines + ends, size + len(block)
                self.check_size(lines, size)
        return lines

    def chunks(self, wanted: Collection[int]) -> Iterator[Chunk]:
        width, line = len(self.names), self.header_line
        lines: list[int] = []
        cells: list[str] = []  # row after row
        with self.open() as file, tqdm(total=self.size, desc="reading", delay=2, leave=False, disable=None) as bar:
            texts = (text.rstrip(" \n") for text in itertools.islice(file, self.header_line, None))
            reader = csv.reader(texts, delimiter=self.separator, skipinitialspace=True, strict=True)
            try:
                for row in reader:
                    line = self.header_line + reader.line_num
                    if (len(row) == width and row[0].strip()) or self.trim(row, line):
                        if len(cells) > 100_000:
                            yield np.array(lines, np.int32), {i: cells[i::width] for i in wanted}
                            bar.update(len(lines))
                            lines, cells = [], []
                        lines.append(line)
                        cells += row
            except csv.Error as error:
                self.fail(line + 1, None, f"can't be split into cells ({error}). Is a quotation mark missing?")
        if not lines:
            refuse(f"{self.path} has a header and no rows.")
        yield np.array(lines, np.int32), {i: cells[i::width] for i in wanted}

    def trim(self, row: list[str], line: int) -> bool:
        """Fit a row to the header; False if it is empty. A lone "" is an empty cell, and not an empty row."""
        width = len(self.names)
        if not "".join(row).strip() and (row, width) != ([""], 1):
            return False
        if len(row) < width:
            self.fail(line, len(row), f"the row ends after {len(row)} of {width} cells. Complete it or remove it.")
        if "".join(row[width:]).strip():
            cure = f"Put quotation marks round a cell with {self.separator!r} in it."
            self.fail(line, None, f"the row has {len(row)} cells, and the header {width}. {cure}")
        del row[width:]
        return True
