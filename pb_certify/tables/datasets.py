"""Tables that need the `formats` extra: those of Stata, SPSS and SAS, and the HDF5 files of offline RL."""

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


class Joined:
    """One array of each episode, end to end. It is read when it is first sliced."""

    def __init__(self, episodes: list[Any], name: str, lengths: np.ndarray) -> None:
        self.episodes, self.name, self.lengths = episodes, name, lengths
        self.whole: np.ndarray | None = None
        self.shape = int(lengths.sum()), *episodes[0][name].shape[1:]
        self.size = int(np.prod(self.shape))

    def __getitem__(self, rows: Any) -> np.ndarray:
        if self.whole is None:  # observations have one row more, for where the episode ended
            pairs = zip(self.episodes, self.lengths, strict=True)
            self.whole = np.concatenate([own_array(episode, self.name)[:length] for episode, length in pairs])
        return self.whole[rows]


def own_array(group: Any, name: str) -> Any:
    """HDF5 can point to any other file, which is never followed."""
    is_own = type(group.get(name, getlink=True)).__name__ == "HardLink"
    array = group[name] if is_own else None
    if array is None or getattr(array, "external", None) or getattr(array, "is_virtual", False):
        refuse(f"{group.file.filename} has no data of its own under {name!r}: save the arrays themselves.")
    return array


class Hdf5Table(ArrayTable):
    """D4RL's arrays of steps, or Minari's group for each episode."""

    def load(self) -> dict[str, Any]:
        self.check_size(0, 0)
        file = extra("h5py", self.path).File(self.path, "r")
        numbers = sorted(int(name[8:]) for name in file if re.fullmatch(r"episode_\d+", name))
        if not numbers:
            found = {name: own_array(file, name) for name in file}
            return {name: array for name, array in found.items() if hasattr(array, "shape")}
        episodes = [own_array(file, f"episode_{number}") for number in numbers]
        lengths = np.array([len(own_array(episode, "rewards")) for episode in episodes])
        self.check_size(lengths.sum(), 0)
        kept = [name for name in episodes[0] if hasattr(own_array(episodes[0], name), "shape")]
        return {"episode": np.repeat(numbers, lengths)} | {name: Joined(episodes, name, lengths) for name in kept}
