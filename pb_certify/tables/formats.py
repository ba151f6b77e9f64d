"""Which reader a file needs. Its content says so, since names are often wrong."""

import os
import re
import zipfile

from pb_certify.errors import BadInput, refuse
from pb_certify.tables.datasets import STATISTICS, Hdf5Table, StatisticsTable
from pb_certify.tables.table import Layout, Table
from pb_certify.tables.text import TextTable
from pb_certify.tables.typed import ArrayTable, ParquetTable, Workbook

READERS: dict[bytes, type[Table]] = {
    b"PAR1": ParquetTable,
    b"\x93NUMPY": ArrayTable,
    b"\xd0\xcf\x11\xe0": Workbook,
    b"\x89HDF": Hdf5Table,
    **dict.fromkeys(STATISTICS, StatisticsTable),
}


def file_of(path: str) -> str:
    """The file itself, or the one that holds a Minari folder's episodes."""
    choices = path, os.path.join(path, "data", "main_data.hdf5"), os.path.join(path, "main_data.hdf5")
    if not any(map(os.path.isfile, choices)):
        refuse(f"{path} is neither a file nor the folder of a Minari dataset in the HDF5 format.")
    return next(filter(os.path.isfile, choices))


def reader_of(path: str) -> type[Table]:
    with open(path, "rb") as file:
        start = file.read(32)
    if start.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            return ArrayTable if all(name.endswith(".npy") for name in archive.namelist()) else Workbook
    return next((reader for magic, reader in READERS.items() if re.match(magic, start)), TextTable)


def open_table(path: str, layout: Layout) -> Table:
    path = file_of(path)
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
