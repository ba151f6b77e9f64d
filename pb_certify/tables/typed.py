"""Tables whose cells have types: Parquet, NumPy and workbooks. Each library is imported when its format is met."""

import contextlib
import math
import re
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from pb_certify.errors import refuse, tell
from pb_certify.tables.cells import Cells, spelled
from pb_certify.tables.table import Chunk, Layout, Table

CHUNK = 65_536  # rows


def unpacked_size(path: str) -> int:
    if not zipfile.is_zipfile(path):
        return 0
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def text_of(value: Any) -> str:
    """Of what is no number: text, bytes, a date or a list. Values that differ get texts that differ."""
    if isinstance(value, bytes):
        return value.decode() if value.decode(errors="ignore").encode() == value else f"bytes {value.hex()}"
    return "" if value is None else str(value)


def has_hidden_rows(path: str) -> bool:
    """In any sheet of an .xlsx file. No fast reader tells."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        sheets = (archive.read(name) for name in archive.namelist() if re.fullmatch(r"xl/worksheets/\w+\.xml", name))
        return any(re.search(rb'<row [^>]*hidden="(1|true)"[^>]*><c ', sheet) for sheet in sheets)


class ParquetTable(Table):
    named_columns = True

    def __init__(self, path: str, layout: Layout) -> None:
        import pyarrow.parquet

        super().__init__(path, layout)
        with pyarrow.parquet.ParquetFile(path) as file:
            facts = file.metadata
            self.check_size(
                facts.num_rows, sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups))
            )
            fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
        if not facts.num_rows:
            refuse(f"{path} has a header and no rows.")
        self.names = [field.name for field in fields]
        self.wide = {i for i, field in enumerate(fields) if getattr(field.type, "storage_type", field.type).num_fields}

    def chunks(self, wanted: Collection[int]) -> Iterator[Chunk]:
        import pyarrow.parquet

        done = 0
        with pyarrow.parquet.ParquetFile(self.path) as file:
            for batch in file.iter_batches(
                CHUNK, columns=sorted({self.names[self.parts.get(i, (i,))[0]] for i in wanted})
            ):
                lines, done = np.arange(done, done + len(batch), dtype=np.int32) + 1, done + len(batch)
                yield lines, {i: self.cells_of(self.array_of(batch, i)) for i in wanted}

    def size_of_cells(self, column: int) -> int:
        import pyarrow.compute
        import pyarrow.parquet

        with contextlib.suppress(pyarrow.ArrowException):
            cells = pyarrow.parquet.read_table(self.path, columns=[self.names[column]])[0].combine_chunks()
            sizes = pyarrow.compute.list_value_length(getattr(cells, "storage", cells)).unique().to_pylist()
            return sizes[0] or 0 if len(sizes) == 1 else 0
        return 0

    def array_of(self, batch: Any, column: int) -> Any:
        import pyarrow.compute

        whole, place = self.parts.get(column, (column, None))
        array = batch.column(self.names[whole])
        return array if place is None else pyarrow.compute.list_element(getattr(array, "storage", array), place)

    @staticmethod
    def cells_of(array: Any) -> Cells:
        from pyarrow import types

        if types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if types.is_decimal(array.type):
            return np.array(["" if value is None else float(value) for value in array.to_pylist()], object)
        if types.is_temporal(array.type):  # Python has no nanoseconds
            array = array.cast("string")
        if not (types.is_integer(array.type) or types.is_floating(array.type) or types.is_boolean(array.type)):
            return [*map(text_of, array.to_pylist())]
        values = array.drop_null().to_numpy(zero_copy_only=False)
        if not array.null_count:
            return values
        cells = np.full(len(array), "", object)
        cells[array.is_valid().to_numpy(zero_copy_only=False)] = values
        return cells


class ArrayTable(Table):
    """Arrays with a row for each of their first indices. Here they are NumPy's, and nothing is unpickled."""

    named_columns = True

    def __init__(self, path: str, layout: Layout) -> None:
        super().__init__(path, layout)
        self.encoding = layout.encoding
        arrays = self.load()
        flat = {name: array for name, array in arrays.items() if array.shape and array.size == max(array.shape)}
        lengths = {array.size for array in flat.values()}
        if len(lengths) != 1 or lengths == {0}:
            shapes = ", ".join(f"{name} {array.shape}".strip() for name, array in arrays.items())
            refuse(f"{path} holds arrays of shape {shapes}: save flat ones of one length, with a value for each row.")
        self.size = lengths.pop()
        self.check_size(self.size, 0)
        arrays |= {name: array[...].ravel() for name, array in flat.items() if len(array.shape) > 1}
        columns = {name: array for name, array in arrays.items() if array.shape[:1] == (self.size,)}
        self.names, self.arrays = list(columns), list(columns.values())
        self.wide = {i for i, array in enumerate(self.arrays) if len(array.shape) > 1}

    def load(self) -> dict[str, Any]:
        """Anything with a `shape` and a `size` that can be sliced."""
        self.check_size(0, unpacked_size(self.path))
        content = np.load(self.path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            return {name: content[name] for name in content.dtype.names} if content.dtype.names else {"": content}
        if {"results", "timesteps"} <= set(content):  # Stable-Baselines3: a row for each evaluation during training
            tell("note: only the last evaluation is read; the others were of earlier policies.")
            return {name: content[name][-1] for name in content if content[name].ndim == 2}
        return dict(content)

    def size_of_cells(self, column: int) -> int:
        return math.prod(self.arrays[column].shape[1:])

    def chunks(self, wanted: Collection[int]) -> Iterator[Chunk]:
        sources = {i: self.parts.get(i, (i, None)) for i in wanted}
        self.check_size(0, sum(8 * self.arrays[i].size for i in {whole for whole, _ in sources.values()}))
        for first in range(0, self.size, CHUNK):
            lines = np.arange(first, min(first + CHUNK, self.size), dtype=np.int32) + 1
            read = {
                whole: self.arrays[whole][first : first + CHUNK] for whole in {whole for whole, _ in sources.values()}
            }
            yield (
                lines,
                {
                    i: self.cells_of(read[whole] if place is None else read[whole].reshape(len(lines), -1)[:, place])
                    for i, (whole, place) in sources.items()
                },
            )

    @staticmethod
    def cells_of(array: np.ndarray) -> Cells:
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return np.asarray(array)
        values = (array.astype(str) if array.dtype.kind in "mM" else array).tolist()
        return np.array([*map(Workbook.cell_of, values)], object)


class Workbook(Table):
    def __init__(self, path: str, layout: Layout) -> None:
        import python_calamine

        super().__init__(path, layout)
        self.check_size(0, unpacked_size(path))
        with open(path, "rb") as file:
            book = python_calamine.CalamineWorkbook.from_filelike(file)
        sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names if layout.sheet in (None, name)}
        filled = [found for found in sheets.values() if len(sheets) == 1 or self.has_table(found)]
        if len(filled) != 1:
            refuse(f"{path} has the sheets {', '.join(map(repr, book.sheet_names))}: choose one with --sheet.")
        sheet = filled[0]
        if len(sheets) > 1:
            tell(f"note: the table is the sheet {sheet.name!r}.")
        self.check_size(sheet.total_height, 32 * sheet.total_height * sheet.total_width)
        top, margin = sheet.start or (0, 0)
        self.rows = [row[margin:] for row in sheet.to_python(skip_empty_area=False)]
        if has_hidden_rows(path):
            self.questions.append(f"{path} has hidden or filtered rows. Show those that count, and delete the others.")
        if blank := {i for i, row in enumerate(self.rows) if i >= top and row.count("") == len(row)}:
            self.show_errors(sheet.name, blank, margin)
        lines = ("\t".join(" ".join(spelled(self.cell_of(cell)).split()) for cell in row) for row in self.rows[:300])
        self.head = {number: line for number, line in enumerate(lines, 1) if line.strip()}

    @staticmethod
    def has_table(sheet: Any) -> bool:
        """Whether several rows hold a number, which tells data from a page of notes."""
        rows = sheet.to_python(nrows=100)
        return sum(any(re.fullmatch(r"[-+\d.,e]+|True|False", str(cell)) for cell in row) for row in rows) > 2

    @staticmethod
    def cell_of(value: Any) -> str | float:
        return value if type(value) in (int, float) else text_of(value)

    def show_errors(self, name: str, blank: set[int], margin: int) -> None:
        """To calamine, a row of errors such as #N/A is an empty row, which would be skipped. The slower openpyxl
        tells them apart, in the files that it reads."""
        import openpyxl

        if not zipfile.is_zipfile(self.path) or "xl/workbook.xml" not in zipfile.ZipFile(self.path).namelist():
            self.fail(min(blank) + 1, None, "the row is empty, or holds errors such as #N/A. Save the file as .xlsx.")
        with open(self.path, "rb") as file:
            sheet = openpyxl.load_workbook(file, read_only=True, data_only=True)[name]
            width = len(self.rows[0])
            rows = sheet.iter_rows(1, max(blank) + 1, margin + 1, margin + width, values_only=True)
            for number, row in enumerate(rows):
                if number in blank:
                    self.rows[number] = [*map(text_of, row)]

    def chunks(self, wanted: Collection[int]) -> Iterator[Chunk]:
        numbered = enumerate(self.rows[self.header_line :], self.header_line + 1)
        rows = {line: row for line, row in numbered if any(not isinstance(cell, str) or cell.strip() for cell in row)}
        if not rows:
            refuse(f"{self.path} has a header and no rows.")
        for line, row in rows.items():
            if any(str(cell).strip() for cell in row[len(self.names) :]):
                self.fail(line, None, f"the row has a cell beyond the header's {len(self.names)}. Name its column.")
        columns: dict[int, Cells] = {
            i: np.array([self.cell_of(row[i]) for row in rows.values()], object) for i in wanted
        }
        yield np.array(list(rows), np.int32), columns
