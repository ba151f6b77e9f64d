"""Reading a log's columns of features: numbers in any unit, or categories, with missing values."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from pb_certify.logs.log import FEATURE
from pb_certify.tables import names
from pb_certify.tables.cells import (
    MISSING,
    Cells,
    as_names,
    as_numbers,
    category_of,
    is_number,
    only_texts,
    plain_name,
    spelled,
)
from pb_certify.tables.table import Table

MOST_CATEGORIES = 200
ROLE_FAULTS = {
    "episode": "an id, which says nothing about a new episode",
    "reward": "the outcome itself",
    "action": "the action itself",
}


def single_columns(table: Table, features: Sequence[str]) -> list[str]:
    """The features' names, with each value of a vector on its own. `observations[2]` names just one."""
    vectors = {plain_name(table.names[i]): i for i in table.wide}
    found = []
    for name in features:
        whole = plain_name(re.sub(r"\[\d+]$", "", name))
        parts = table.split(vectors[whole]) if whole in vectors else []
        found += parts if plain_name(name) in vectors else [name]
    return found


class FeatureReader:
    """Reads one column, chunk by chunk. Most of its first values say whether it holds numbers or categories, unless
    a saved policy does: `known[key]` is then the categories, or None for numbers."""

    def __init__(self, table: Table, name: str, roles: dict[str, int], known: dict[str, Any] | None) -> None:
        self.table, self.key = table, FEATURE + name
        self.column = table.find_column(name, "Correct it in --features.")
        self.known = known[self.key] if known else None
        self.categorical = self.known is not None if known else None
        self.codes = {"": 0}  # the categories, as they first appear
        self.spellings = {0: ""}
        taken = [role for role, column in roles.items() if column == self.column and role != "step"]
        for role in taken or ["episode"] * (self.column in table.columns_like(names.ID)):
            fault = ROLE_FAULTS.get(role, f"the {role}, which depends on the action")
            table.fail(table.header_line or 1, self.column, f"it is {fault}. Leave it out of --features.")

    def read(self, lines: np.ndarray, cells: Cells) -> np.ndarray:
        """Numbers with NaN for a missing one, or codes with 0 or NaN."""
        if self.categorical is None:
            texts = only_texts(cells)
            given = [cell for cell in texts if not MISSING.fullmatch(cell.strip())]
            typed = len(cells) - len(texts)
            given = [cell for cell in given if category_of(cell) != "none"] or ([] if typed else given)
            if given or typed:
                self.categorical = 2 * (sum(map(is_number, given)) + typed) <= len(given) + typed
        if self.categorical:
            texts = as_names(cells)
            known = {cell: self.code(cell, lines, texts) for cell in dict.fromkeys(texts)}
            return np.array([known[cell] for cell in texts], np.int16)
        self.table.settle_decimal(lines, {self.column: cells})
        values = as_numbers(cells, self.table.decimal or ".")
        for row in np.flatnonzero(~np.isfinite(values)):
            if math.isinf(values[row]) or category_of(cells[row]) not in ("", "none"):
                cure = "Write a number, leave the cell empty, or name the categories in every row."
                fault = f"{spelled(cells[row])!r:.60} is not a finite number like the others in its column"
                self.table.fail(lines[row], self.column, f"{fault}. {cure}")
        return np.where(np.isnan(values), np.nan, values)  # one kind of NaN, for the episodes' hashes

    def code(self, cell: str, lines: np.ndarray, cells: list[str]) -> int:
        category, fault = category_of(cell), None
        if category not in self.codes:
            if re.search(r"\\x[89a-f]", cell):
                fault = f"{cell} can't be read."
            elif self.known is not None and category and category not in self.known:
                fault = f"the policy does not know {cell.strip()!r:.60}. Is it for this log?"
            elif len(self.codes) > MOST_CATEGORIES:
                fault = (
                    f"with {cell.strip()!r:.60} it has over {MOST_CATEGORIES} different texts, like an id, a date or "
                    "numbers with a unit. Write plain numbers, group them, or leave it out of --features."
                )
        if fault:
            self.table.fail(lines[cells.index(cell)], self.column, fault)
        code = self.codes.setdefault(category, len(self.codes))
        spelling = unicodedata.normalize("NFC", " ".join(cell.split()))
        self.spellings[code] = min(self.spellings.get(code, spelling), spelling)
        return code

    def sort_categories(self, codes: np.ndarray) -> tuple[list[Any], np.ndarray]:
        """The categories as they are spelled, with "" first, and each row's place among them."""
        order = [self.codes[category] for category in sorted(self.codes)]
        places = np.argsort(order).astype(np.int16)
        return [self.spellings[code] for code in order], places[np.nan_to_num(codes).astype(np.int16)]
