"""Tables that need the `formats` extra: those of Stata, SPSS and SAS, and the HDF5 files of offline RL."""

import contextlib
import functools
import importlib
import re
from types import ModuleType
from typing import Any

import numpy as np

from pb_certify.errors import refuse
from pb_certify.tables.typed import ArrayTable

# How each format begins, and pyreadstat's function for it.
STATISTICS = {
    rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\x00": "read_dta",
    rb"\$FL[23]": "read_sav",
    rb"\x00{12}\xc2\xea\x81\x60": "read_sas7bdat",
    rb"HEADER RECORD\*{7}LIB": "read_xport",
}


def extra(package: str, path: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        refuse(f"reading {path} needs {package}: pip install {package}, or install this project with [formats].")


class StatisticsTable(ArrayTable):
    """A value that has a label is read as that label, so that the codes' order means nothing."""

    def load(self) -> dict[str, Any]:
        with open(self.path, "rb") as file:
            start = file.read(32)
        function = next(name for magic, name in STATISTICS.items() if re.match(magic, start))
        read = getattr(extra("pyreadstat", self.path), function)
        facts = read(self.path, metadataonly=True, output_format="dict")[1]
        self.check_size(facts.number_rows or 0, 32 * (facts.number_rows or 0) * facts.number_columns)
        columns, facts = read(self.path, output_format="dict", encoding=self.encoding, disable_datetime_conversion=True)
        labels = facts.variable_value_labels
        return {
            name: np.array([labels.get(name, {}).get(value, value) for value in np.asarray(values, object)], object)
            for name, values in columns.items()
        }


def own_array(file: Any, path: str) -> Any:
    """h5py's low-level handle, or None for a group. HDF5 can point to any other file, which is never followed.

    The usual interface takes twice as long, which tells in a dataset of many short episodes.
    """
    import h5py

    with contextlib.suppress(RuntimeError, KeyError):  # there is no such path
        if file.id.links.get_info(path.encode()).type == h5py.h5l.TYPE_HARD:
            if not isinstance(found := h5py.h5o.open(file.id, path.encode()), h5py.h5d.DatasetID):
                return None
            storage = found.get_create_plist()
            if not storage.get_external_count() and storage.get_layout() != h5py.h5d.VIRTUAL:
                return found
    refuse(f"{file.filename} has no data of its own under {path!r}: save the arrays themselves.")


class Joined:
    """One array of each episode, end to end. It is read when it is first sliced."""

    def __init__(self, file: Any, lengths: dict[str, int], name: str, first: Any) -> None:
        self.file, self.lengths, self.name, self.dtype = file, lengths, name, first.dtype
        self.shape = sum(lengths.values()), *first.shape[1:]
        self.size = int(np.prod(self.shape))

    @functools.cached_property
    def whole(self) -> np.ndarray:
        import h5py

        parts, kind = [], h5py.h5t.py_create(self.dtype)
        for episode, length in self.lengths.items():
            shape = getattr(array := own_array(self.file, f"{episode}/{self.name}"), "shape", None)
            if shape not in [(rows, *self.shape[1:]) for rows in (length, length + 1)]:  # an observation closes it
                refuse(f"in {self.file.filename}, {episode}/{self.name} does not have a row for each reward.")
            array.read(h5py.h5s.ALL, h5py.h5s.ALL, part := np.empty(shape, self.dtype), kind)
            parts.append(part[:length])
        return np.concatenate(parts)

    def __getitem__(self, rows: Any) -> np.ndarray:
        return self.whole[rows]


class Hdf5Table(ArrayTable):
    """D4RL's arrays of steps, or Minari's group for each episode."""

    def load(self) -> dict[str, Any]:
        self.check_size(0, 0)
        file = extra("h5py", self.path).File(self.path, "r")
        cache = file.id.get_mdc_config()
        cache.set_initial_size, cache.initial_size, cache.max_size = True, 2**22, 2**22  # it takes 20 times as much
        file.id.set_mdc_config(cache)
        is_array = {name: own_array(file, name) is not None for name in file}
        numbers = sorted(int(name[8:]) for name in is_array if re.fullmatch(r"episode_\d+", name))
        if not numbers:
            return {name: file[name] for name in is_array if is_array[name]}
        episodes = [f"episode_{number}" for number in numbers]
        lengths = {episode: own_array(file, f"{episode}/rewards").shape[0] for episode in episodes}
        self.check_size(sum(lengths.values()), 0)
        firsts = {name: own_array(file, f"{episodes[0]}/{name}") for name in file[episodes[0]]}
        joined = {name: Joined(file, lengths, name, first) for name, first in firsts.items() if first is not None}
        return {"episode": np.repeat(numbers, [*lengths.values()])} | joined
