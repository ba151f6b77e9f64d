"""Which reader a file needs. Its content says so, since names are often wrong."""

import os
import re
import zipfile

from pb_certify.errors import BadInput, refuse
from pb_certify.tables.table import Layout, Table
from pb_certify.tables.text import TextTable
from pb_certify.tables.typed import ArrayTable, ParquetTable, Workbook

READERS: dict[bytes, type[Table]] = {b"PAR1": ParquetTable, b"\x93NUMPY": ArrayTable, b"\xd0\xcf\x11\xe0": Workbook}


def reader_of(path: str) -> type[Table]:
    with open(path, "rb") as file:
        start = file.read(32)
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            return ArrayTable if all(name.endswith(".npy") for name in archive.namelist()) else Workbook
    return next((reader for magic, reader in READERS.items() if start.startswith(magic)), TextTable)


def open_table(path: str, layout: Layout) -> Table:
    if not os.path.isfile(path):
        refuse(f"{path} is not a file: name a CSV, TSV, text, Excel, Parquet or NumPy file.")
    try:
        table = reader_of(path)(path, layout)
    except BadInput:
        raise
    except Exception as error:  # each library has errors of its own
        if re.search("pickle|Python objects", str(error)):
            refuse(f"{path} holds pickled objects, which are never loaded: save plain arrays of numbers.")
        refuse(f"can't read {path}: {str(error).rstrip('.')}. If it is not cut off, save it as CSV.")
    if not table.head and not table.named_columns:
        refuse(f"{path} is empty.")
    return table
