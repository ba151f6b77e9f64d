"""What a cell means. A text file has only text; a typed file's numbers stay numbers."""

import contextlib
import datetime
import math
import re
import unicodedata
from typing import Any

import numpy as np

# Part of a column: texts, or an array of numbers, or an array of objects with both and "" for a gap.
Cells = list[str] | np.ndarray
TRUTHS = {"true": 1.0, "false": 0.0}
ANSWERS = TRUTHS | {"yes": 1.0, "no": 0.0, "y": 1.0, "n": 0.0}
NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{group}'’\xa0\u202f]\d{{3}})+|\d+|(?=.\d))([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}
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


def category_of(value: Any) -> str:
    """A category without its letter case and spacing; "" for a missing one."""
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split()).casefold()
    return "" if value is None or MISSING.fullmatch(text) else text


def spelled(value: str | float) -> str:
    if isinstance(value, str):
        return value.strip()
    return str(value).lower().removesuffix(".0")


def as_names(cells: Cells) -> list[str]:
    """For ids, states and categories, which are only told apart."""
    return [*map(str.strip, cells)] if isinstance(cells, list) else [*map(spelled, cells.tolist())]


def are_texts(cells: Cells) -> np.ndarray:
    if isinstance(cells, list) or cells.dtype != object:
        return np.full(len(cells), isinstance(cells, list))
    return np.array([isinstance(cell, str) for cell in cells], bool)


def only_texts(cells: Cells) -> list[str]:
    return cells if isinstance(cells, list) else cells[are_texts(cells)].tolist()


def number_in(cell: str) -> float:
    """The number of an id such as P0001, the seconds of a time in ISO 8601, or NaN."""
    if found := re.fullmatch(r"\D+(\d+)", cell):
        return float(found[1])
    try:
        time = datetime.datetime.fromisoformat(cell)
    except ValueError:
        return math.nan
    return time.replace(tzinfo=time.tzinfo or datetime.UTC).timestamp()


def as_numbers(cells: Cells, mark: str, words: dict[str, float] = TRUTHS) -> np.ndarray:
    """Each cell's value, or NaN; never -0.0."""
    if not isinstance(cells, list):
        texts = are_texts(cells)
        values = (np.where(texts, 0, cells) if texts.any() else cells).astype(float) + 0.0
        values[texts] = as_numbers(cells[texts].tolist(), mark, words)
        return values
    text = "\n".join(cells)
    if "_" not in text and (mark == "." or "." not in text):
        with contextlib.suppress(ValueError):  # most files are plain, and this is ten times as fast
            plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
            return np.array([cell or "nan" for cell in plain] if "" in plain else plain, dtype=float) + 0.0
    known = {cell: words.get(cell.strip().casefold(), read_number(cell, mark)) for cell in set(cells)}
    return np.array([known[cell] for cell in cells], float) + 0.0
