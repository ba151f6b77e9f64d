"""How a table's rows make episodes, and its episodes make what is independent. Returns and logs share this."""

import dataclasses
import re
import shlex
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from pb_certify.certificate.claim import Claim, declared_floor, floor_questions
from pb_certify.certificate.doubts import Doubt
from pb_certify.certificate.signs import is_running_total, outcome_in_every_row, repeats_beyond_chance
from pb_certify.tables import names
from pb_certify.tables.cells import ANSWERS, MISSING, Cells, as_names, as_numbers, number_in, plain_name
from pb_certify.tables.table import Layout, Table

GLANCE = 200_000  # rows that are kept of a column whose name says nothing
MOST_GLANCED = 200  # such columns
MIXER = 0x2545F4914F6CDD1D
FRACTION = re.compile(r"^[-+]?\d*[.,]\d*[1-9]", re.MULTILINE)
EMPTY = hash("")
FLAGS = names.DONE, names.TERMINAL, names.TIMEOUT, names.NOT_DONE, names.START
COPIES = Doubt("assume_independent", "episodes repeat more often than chance explains", "keep each once")


@dataclasses.dataclass
class Reading:
    """What was read, beside the numbers."""

    rows: int = 0
    column: str = ""  # of the outcome
    codes: dict[str, str] = dataclasses.field(default_factory=dict)  # what its words count as
    group_column: str | None = None
    assumptions: list[str] = dataclasses.field(default_factory=list)
    doubts: list[Doubt] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)  # of what can't make a PASS false

    def facts(self, episodes: int, groups: np.ndarray | None, claim: Claim) -> dict[str, Any]:
        """For a certificate, with the line that says back what was read."""
        count = None if groups is None else len(np.unique(groups))
        whose = f" of {count:,} values of {self.group_column!r}" if count else ""
        column = f"the column {self.column!r}" if self.column else "the file's one column"
        outcome, way = f"the sum of {column}" if self.rows > episodes else column, claim.better or "higher"
        outcome += f" ({', '.join(f'{word!r} as {value}' for word, value in self.codes.items())})" * bool(self.codes)
        read = (
            f"Read {self.rows:,} rows as {episodes:,} episodes{whose}; the outcome is {outcome}, and {way} is better."
        )
        named = self.column and (way == "lower" or not names.is_return(self.column))
        return dict(
            read=read, column=self.column or None, better=way, outcome=repr(self.column) if named else "return",
            group_column=self.group_column if count else None, independent_groups=count,
            outcome_values=self.codes or None,
        )  # fmt: skip


def ask_which_way(table: Table, column: int, claim: Claim) -> None:
    name = table.names[column]
    if claim.better is None and name and not names.is_return(name):
        table.questions.append(
            f"the name {name!r} does not say which way is good. Give --better higher or --better lower; with lower, "
            "--threshold is an upper limit and --return-max the worst outcome."
        )


def ask_about_codes(table: Table, column: int, outcomes: np.ndarray) -> None:
    name = table.names[column]
    if names.YES_OR_NO.fullmatch(plain_name(name)) and ((outcomes < 0) | (outcomes > 1)).any() and not table.codes:
        found = " ".join(f"{value:g}=…" for value in np.unique(outcomes[~np.isnan(outcomes)])[:5])
        table.questions.append(f"{name!r} is not coded 0 and 1. Say what each code counts as: --outcome-values {found}")


def with_missing(table: Table, column: int, outcomes: np.ndarray, claim: Claim, reading: Reading) -> np.ndarray:
    """Outcomes as the bounds take them: negated if lower is better, and with the floor for a missing one."""
    lost, floor = np.isnan(outcomes), declared_floor(claim, claim.horizon)
    reading.codes = table.codes
    ask_about_codes(table, column, outcomes)
    if lost.any():
        table.questions += floor_questions(claim, "count_missing_against") if floor is None else []
        reading.assumptions.append(f"the {lost.sum():,} missing outcomes may be any, so they count against each claim")
    return np.where(lost, floor or 0.0, claim.sign * outcomes) + 0.0


def first_repeat(keys: np.ndarray) -> tuple[int, int] | None:
    """The first row whose key an earlier row has, and that row. Empty cells are no keys."""
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    again = np.flatnonzero((firsts[places] != np.arange(len(keys))) & (keys != EMPTY))
    return (int(again[0]), int(firsts[places[again[0]]])) if len(again) else None


def numbered_by_appearance(keys: np.ndarray) -> np.ndarray:
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    return firsts.argsort().argsort()[places]


def group_means(values: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The independent values: each group's mean, or with no groups the episodes' own."""
    if groups is None:
        return values
    _, places, counts = np.unique(groups, return_inverse=True, return_counts=True)
    order = np.lexsort((values, places))  # so that not even a last digit depends on the rows' order
    means = np.bincount(places[order], (values / counts[places])[order])
    return means.clip(values.min(), values.max())


class Margin:
    """The columns beside those that the work is done on. They show where episodes end and whose they are.

    `keys` has a hash of each cell, which only tells cells apart, and `numbers` its value or NaN. All arrays are
    in the order of the file's rows.
    """

    def __init__(self, table: Table, layout: Layout, taken: Collection[int], glance: int = GLANCE) -> None:
        """`taken` columns have another meaning. Where a name says nothing, about `glance` first rows are kept."""
        self.table, self.layout, self.glance = table, layout, glance
        free = [i for i in range(len(table.names)) if i not in taken and i not in table.wide]
        self.flag_kinds = {i: kind for kind in FLAGS for i in table.columns_like(kind) if i in free}
        if layout.end_column is not None:
            named = layout.end_column != "none"
            cure = "Correct --end-column."
            self.flag_kinds = {table.find_column(layout.end_column, cure): names.DONE} if named else {}
        self.group = None
        if layout.group_column not in (None, "none"):
            self.group = table.find_column(str(layout.group_column), "Correct --group-column.")
        self.people = [i for i in table.columns_like(names.PERSON) if i in free]
        self.ids = [i for i in free if i in self.people or names.is_some_id(table.names[i])]
        self.counters = [i for i in table.columns_like(names.COUNTER) if i in free or table.names[i]]
        self.counters = [i for i in self.counters if i not in table.wide]
        kinds = names.LENGTH, names.FREQUENCY, names.LOST, names.COMPLETED, names.ATTEMPT
        self.counted = {
            *self.flag_kinds,
            *self.counters,
            *(i for kind in kinds for i in table.columns_like(kind) if i in free),
        }
        telling = (names.EPISODE, names.ID, names.TRIP, names.STEP, names.SEED, names.POLICY)
        self.whole = {*self.ids, *(i for kind in telling for i in table.columns_like(kind) if i in free)}
        self.whole |= set() if self.group is None else {self.group}
        self.glanced = {i for i in free if i < MOST_GLANCED} - {*table.columns_like(names.OF_A_STEP)}
        self.clocks = [i for i in table.columns_like(names.CLOCK) if i in self.glanced]
        self.ordered = {*self.counters, *self.clocks, *table.columns_like(names.DATE)}
        self.hashed = self.whole | self.glanced
        self.wanted = self.hashed | self.counted
        self.parts: dict[tuple[str, int], list[np.ndarray]] = defaultdict(list)
        self.count = 0

    def add(self, lines: np.ndarray, columns: dict[int, Cells], kept: np.ndarray | slice = slice(None)) -> None:
        self.parts["line", 0].append(lines[kept])
        if not self.count:  # a measurement is no id
            self.hashed -= {
                i for i in self.hashed - self.whole if FRACTION.search("\n".join(as_names(columns[i][:200])))
            }
        for i in self.hashed if self.count < self.glance else self.whole:
            cells = as_names(columns[i])
            known = {
                cell: EMPTY if MISSING.fullmatch(cell) else hash(cell.casefold().removesuffix(".0"))
                for cell in set(cells)
            }
            self.parts["key", i].append(np.fromiter(map(known.__getitem__, cells), np.int64, len(cells))[kept])
        for i in self.counted | self.glanced if self.count < self.glance else self.counted:
            values = as_numbers(columns[i], self.table.decimal or ".", ANSWERS | {"": 0.0, "t": 1.0, "f": 0.0})
            if i in self.ordered and np.isnan(values[:1]).any() and np.isfinite(number_in(str(columns[i][0]).strip())):
                values = np.array([*map(number_in, as_names(columns[i]))])
            self.parts["number", i].append(values[kept])
        self.count += len(lines[kept])

    def finish(self) -> None:
        joined = {key: np.concatenate(self.parts.pop(key)) for key in list(self.parts)}
        self.lines = joined["line", 0]
        self.keys = {i: values for (kind, i), values in sorted(joined.items()) if kind == "key"}
        self.numbers = {i: values for (kind, i), values in joined.items() if kind == "number"}
        self.ends: np.ndarray | None = None  # whether each row is its episode's last
        for i, kind in list(self.flag_kinds.items()):
            values = np.nan_to_num(self.numbers[i])
            if not np.isin(values, (0, 1)).all() or np.isnan(self.numbers[i]).all():  # say, a timeout in seconds
                if self.layout.end_column:
                    self.table.fail(self.table.header_line or 1, i, "it must hold only true and false, or 1 and 0.")
                del self.flag_kinds[i]
                continue
            ends = np.append(values[1:], 1) == 1 if kind is names.START else values == (kind is not names.NOT_DONE)
            self.ends = ends if self.ends is None else self.ends | ends

    def close(self, closed: np.ndarray, column: int) -> None:
        """Rows that a gap in this column, one row below, shows to be their episodes' last."""
        self.ends, self.flag_kinds[column] = closed if self.ends is None else self.ends | closed, names.DONE

    @property
    def flag_names(self) -> str:
        return " or ".join(repr(self.table.names[i]) for i in self.flag_kinds)

    @property
    def flags_every_end(self) -> bool:
        """Whether a row with no flag can't be an episode's last."""
        kinds = set(self.flag_kinds.values())
        return bool(kinds & {names.DONE, names.NOT_DONE, names.START}) or {names.TERMINAL, names.TIMEOUT} <= kinds

    def episodes_by_flags(self, reading: Reading) -> np.ndarray:
        """Each row's episode, where the steps lie end to end."""
        assert self.ends is not None
        reading.assumptions.append(f"the steps are in order, and each episode ends where {self.flag_names} says so")
        return (self.ends.cumsum() - self.ends).astype(np.int32)

    def doubts_about_ends(
        self, rows: np.ndarray, lengths: np.ndarray, horizon: int | None, setting: str = "--horizon"
    ) -> list[Doubt]:
        """`rows` are the file's, episode after episode. An episode that reached the horizon needs no flag."""
        if self.ends is None:
            return []
        ends, lasts = self.ends[rows], lengths.cumsum() - 1
        if names.START not in self.flag_kinds.values():
            for row in np.setdiff1d(np.flatnonzero(ends), lasts)[:1]:
                fault = f"{self.flag_names} ends an episode that has later rows. Remove those, or give them an id of"
                cure = "their own. If that column means something else, give --end-column none."
                self.table.ask(self.lines[rows[row]], None, f"{fault} {cure}")
        unfinished = ~ends[lasts] & (lengths != horizon)
        if not unfinished.any() or set(self.flag_kinds.values()) == {names.TIMEOUT}:
            return []
        first = self.table.place(self.lines[rows[lasts[unfinished]]].min())
        seen = (
            f"{unfinished.sum():,} of {len(lengths):,} episodes have no end in {self.flag_names} (the first: {first})"
        )
        return [Doubt("assume_complete", seen, f"complete them, or give {setting} if they reached a time limit")]

    def doubts_about_numbering(self) -> list[Doubt]:
        """Episodes that were counted off, with some of the numbers missing."""
        for i in self.counters:
            numbers = np.unique(self.numbers[i])
            if not (np.isfinite(numbers).all() and (numbers == numbers.round()).all()):
                continue
            steps, missing = np.diff(numbers), int(np.ptp(numbers)) + 1 - len(numbers)
            if 0 < missing <= 3 * len(numbers) and np.ptp(steps):
                first = numbers[:-1][steps > 1][0] + 1
                seen = f"{missing:,} numbers are missing from {self.table.names[i] or 'the index'!r}, first {first:.0f}"
                return [Doubt("assume_complete", seen, "put those episodes back")]
        return []

    def has_copies(self, contents: np.ndarray, rows: np.ndarray, fewest: int = 2) -> bool:
        """Whether episodes repeat, by their `contents` and one of their `rows` each, in the columns that have `fewest`
        values or more. Copies may have been numbered anew, so counters are left out."""
        contents, rows, told = contents[rows < self.glance].astype(np.int64), rows[rows < self.glance], False
        for i in self.glanced - {*self.counters}:
            values, places = np.unique(self.keys.get(i, self.numbers[i])[rows], return_inverse=True)
            if len(values) >= fewest:
                contents, told = contents * MIXER + places, True
        return told and repeats_beyond_chance(contents, 1e-5)

    def numbers_like(self, pattern: re.Pattern[str]) -> dict[int, np.ndarray]:
        return {i: self.numbers[i] for i in self.table.columns_like(pattern) if i in self.counted}

    def doubts_about_outcomes(self, outcomes: np.ndarray, claim: Claim, trial: bool = False) -> list[Doubt]:
        """Signs that the rows' outcomes, in the file's units, are not all the true ones of one episode each."""
        table, known, doubts = self.table, ~np.isnan(outcomes), []
        for i, counts in self.numbers_like(names.FREQUENCY).items():
            if (counts > 1).any() and not (np.diff(counts) > 0).all() and not self.layout.rows:
                cure = "Write a row for each episode, or give --rows if it means something else."
                table.questions.append(f"{table.names[i]!r} may count how many episodes a row stands for. {cure}")
        completed = self.numbers_like(names.COMPLETED) if trial else {}  # elsewhere, it says that a task was done
        for i, flags in (self.numbers_like(names.LOST) | completed).items():
            if count := np.count_nonzero((flags == (i not in completed)) & known):
                seen = f"{count:,} rows have an outcome and a {str(i not in completed).lower()} {table.names[i]!r}"
                doubts.append(Doubt("assume_complete", seen, "empty those outcomes and give --count-missing-against"))
        for i, attempts in self.numbers_like(names.ATTEMPT).items():
            if np.ptp(np.nan_to_num(attempts)) and not (np.diff(attempts) > 0).all():
                seen = f"{table.names[i]!r} suggests that some episodes were tried again"
                doubts.append(Doubt("assume_complete", seen, "keep only each first try"))
        *others, best = np.unique(claim.sign * outcomes[known])[-2:].tolist() or [0]
        is_code = re.fullmatch(r"9+|88+", f"{abs(best):.12g}") and others and best > 3 * abs(others[0])
        if is_code and (claim.ceiling is None or claim.ceiling < best) and not table.codes:
            code, limit = f"{claim.sign * best:.0f}", "--return-max" if claim.sign > 0 else "--return-min"
            cure = f"If it is, give --outcome-values={code}=missing. If it is real, give a {limit} that allows it."
            table.questions.append(f"the outcome {code} is far from all others, like a code for unknown. {cure}")
        return doubts + self.doubts_about_numbering()

    def groups(
        self, rows: np.ndarray, lengths: np.ndarray, reading: Reading, alike: Collection[int] = ()
    ) -> np.ndarray | None:
        """Each episode's group, numbered as they first appear. Asks, if a column suggests groups and none was named.
        In the `alike` columns, episodes that share a value share their action too."""
        table, firsts = self.table, rows[lengths.cumsum() - lengths]
        if self.group is not None:
            keys, reading.group_column = self.keys[self.group], table.names[self.group]
            for row in np.flatnonzero(keys == EMPTY)[:1]:
                table.fail(self.lines[row], self.group, "the cell is empty. Name the group in every row.")
            for row in rows[keys[rows] != keys[firsts].repeat(lengths)][:1]:
                table.fail(self.lines[row], self.group, "it changes within an episode, which must be in one group.")
            groups = numbered_by_appearance(keys[firsts])
            return groups if groups.max() + 1 < len(groups) else None
        shared = [i for i in self.ids if first_repeat(self.keys[i][firsts])]
        shared = [i for i in shared if i in self.people or np.ptp(self.keys[i]) != 0]
        for i in dict.fromkeys([*shared, *alike]):
            name, count = table.names[i], len(np.unique(self.keys[i]))
            seen = f"{len(firsts):,} episodes share {count:,} values of {name!r}"
            seen += ", and those with one value share their action" * (i in alike)
            if self.layout.group_column == "none":
                reading.assumptions.append(f"the episodes are independent, although {seen}")
            else:
                table.questions.append(
                    f"{seen}. If those of one value belong together, as one patient's stays or visits do, give "
                    f"--group-column {shlex.quote(name)}. If they are independent, give --group-column none."
                )
        return None


def doubts_about_rewards(rewards: np.ndarray, lengths: np.ndarray, name: str) -> list[Doubt]:
    """Rows are added up, which counts an episode's outcome or a running total many times."""
    cure = "keep the outcome in each episode's last row and put 0 in the others"
    if outcome_in_every_row(rewards, lengths):
        return [Doubt("assume_step_rewards", "each episode has one value in all its rows, which are added up", cure)]
    if is_running_total(rewards, lengths):
        return [Doubt("assume_step_rewards", "the rows, which are added up, move one way only, as a total does", cure)]
    is_total = any(word in plain_name(name) for word in ("return", "total", "cum", "running", "sofar"))
    if is_total and np.delete(rewards, lengths.cumsum() - 1).any():
        return [Doubt("assume_step_rewards", f"{name!r} is named like a total, and its rows are added up", cure)]
    return []
