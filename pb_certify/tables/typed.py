"""Parquet, Excel and NumPy files, written out as text with tabs, so that one reader checks every table alike."""

import csv
import io
import re
import zipfile
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from pb_certify.errors import refuse, tell

if TYPE_CHECKING:
    import pyarrow

CheckSize = Callable[[int, int], None]  # refuses so many rows or bytes, if they are too many


def binary_kind(path: str) -> str | None:
    """By the file's content, since names are often wrong. None for anything that may be text."""
    with open(path, "rb") as file:
        start = file.read(8)
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            return "NumPy" if all(name.endswith(".npy") for name in archive.namelist()) else "workbook"
    kinds = {b"PAR1": "Parquet", b"\x93NUMPY": "NumPy", b"\xd0\xcf\x11\xe0": "workbook"}
    return next((kind for magic, kind in kinds.items() if start.startswith(magic)), None)


def unpacked_size(path: str) -> int:
    if not zipfile.is_zipfile(path):
        return 0
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def write_batch(batch: "pyarrow.RecordBatch", text: IO[bytes]) -> None:
    import pyarrow.csv

    for place, field in enumerate(batch.schema):
        if pyarrow.types.is_nested(field.type) or "binary" in str(field.type):  # a fault only if it is wanted
            batch = batch.set_column(place, field.name, pyarrow.repeat(f"a {field.type}", len(batch)))
    pyarrow.csv.write_csv(batch, text, pyarrow.csv.WriteOptions(include_header=False, delimiter="\t"))


def parquet_as_text(path: str, text: IO[bytes], check_size: CheckSize) -> list[str]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        check_size(file.metadata.num_rows, 0)
        names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
        for batch in file.iter_batches(columns=names):
            write_batch(batch, text)
            check_size(0, text.tell())
    return names


def numpy_columns(path: str) -> dict[str, np.ndarray]:
    """Each flat array, or field of a record array. Nothing is ever unpickled."""
    content = np.load(path, mmap_mode="r", allow_pickle=False)
    if isinstance(content, np.ndarray):
        arrays = {name: content[name] for name in content.dtype.names} if content.dtype.names else {"": content}
    elif {"results", "timesteps"} <= set(content):  # Stable-Baselines3: a row for each evaluation during training
        tell("note: of `results`, only the last evaluation is read; the others were of earlier policies.")
        arrays = {"results": content["results"][-1]}
    else:
        arrays = dict(content)
    flat = {name: array.ravel() for name, array in arrays.items() if array.ndim and array.size == max(array.shape)}
    if len({len(array) for array in flat.values()}) != 1:
        shapes = ", ".join(f"{name} {array.shape}".strip() for name, array in arrays.items())
        refuse(f"{path} holds arrays of shape {shapes}: save flat ones of one length, with a value for each row.")
    return flat


def numpy_as_text(path: str, text: IO[bytes], check_size: CheckSize) -> list[str]:
    import pyarrow

    check_size(0, unpacked_size(path))
    columns = numpy_columns(path)
    rows = len(next(iter(columns.values())))
    check_size(rows, 0)
    for first in range(0, rows, 65_536):
        parts = [array[first : first + 65_536] for array in columns.values()]
        native = [part.astype(str if part.dtype.kind == "S" else part.dtype.newbyteorder("=")) for part in parts]
        write_batch(pyarrow.record_batch(native, list(columns)), text)
    return list(columns)


def cell_text(cell: Any, decimal: str) -> str:
    """A number that a cell holds as such must not look as if it had a thousands separator."""
    if not isinstance(cell, float):
        return " ".join(str(cell).splitlines())
    return re.sub(r"^-?[1-9]\d{0,2}\.\d{3}$", r"\g<0>0", repr(cell).removesuffix(".0")).replace(".", decimal)


def has_table(sheet: Any) -> bool:
    """Whether several rows hold a number, which tells data from a page of notes."""
    rows = sheet.to_python(nrows=100)
    return sum(any(re.fullmatch(r"[-+\d.,e]+|True|False", str(cell)) for cell in row) for row in rows) > 2


def workbook_as_text(path: str, text: IO[bytes], check_size: CheckSize, sheet: str | None, decimal: str) -> None:
    """Every row, titles included, so that a line's number is its row's."""
    import python_calamine

    check_size(0, unpacked_size(path))
    with open(path, "rb") as file:
        book = python_calamine.CalamineWorkbook.from_filelike(file)
    sheets = {name: book.get_sheet_by_name(name) for name in book.sheet_names if sheet in (None, name)}
    filled = [found for found in sheets.values() if len(sheets) == 1 or has_table(found)]
    if len(filled) != 1:
        refuse(f"{path} has the sheets {', '.join(map(repr, book.sheet_names))}: choose one with --sheet.")
    if len(sheets) > 1:
        tell(f"note: the table is the sheet {filled[0].name!r}.")
    check_size(filled[0].total_height, 32 * filled[0].total_height * filled[0].total_width)
    writer = csv.writer(wrapper := io.TextIOWrapper(text, "utf-8", newline=""), delimiter="\t", lineterminator="\n")
    margin = (filled[0].start or (0, 0))[1]
    for row in filled[0].to_python(skip_empty_area=False):
        writer.writerow(cell_text(cell, decimal) for cell in row[margin:])
    wrapper.detach()
