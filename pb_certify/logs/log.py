"""Reading a file of logged steps."""

import dataclasses
import hashlib
import itertools
import math
import re
import unicodedata
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pb_certify.commands.options import Options
from pb_certify.errors import flag, refuse, tell
from pb_certify.logs.features import FEATURE, FeatureReader
from pb_certify.tables.sheet import MISSING, Sheet, plain_name, read_number, split_line

Label = int | str  # a state or an action in a log
LARGEST = 1e100  # of a reward, a floor and a weight, so that their products stay finite
RANGES: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "step": (lambda x: (x >= 0) & (x < 2**31) & (x == x.round()), "a whole number that counts from 0 or 1"),
    "reward": (lambda x: abs(x) <= LARGEST, f"within ±{LARGEST:g}"),
    "behavior_prob": (lambda x: (x > 0) & (x <= 1), "a probability above 0 and at most 1"),
    "target_prob": (lambda x: (x >= 0) & (x <= 1), "a probability from 0 to 1"),
}
OTHER_CURES = {
    "behavior_prob": " If it was not recorded, --estimate-behavior gives an estimate.",
    "target_prob": " Or give a saved --policy.",
}


@dataclasses.dataclass
class Log:
    """Logged steps, episode after episode. States, actions and categories are places in `labels`.

    Episodes are in the order of their ids, so nothing in here depends on the order of the file's rows.
    """

    columns: dict[str, np.ndarray]  # each (steps,)
    lengths: np.ndarray  # (episodes,)
    labels: dict[str, list[Label]]  # the sorted states and actions
    warnings: list[str] = dataclasses.field(default_factory=list)

    @property
    def starts(self) -> np.ndarray:
        return self.lengths.cumsum() - self.lengths

    @property
    def features(self) -> list[str]:
        """The keys of the features' columns, in the order that they were named."""
        return [name for name in self.columns if name.startswith(FEATURE)]

    @property
    def one_step(self) -> bool:
        return bool(self.lengths.max() == 1)

    def so_far(self, values: np.ndarray) -> np.ndarray:
        """For each step, the sum of a value over its episode up to and with that step."""
        sums = values.cumsum()
        return sums - (sums - values)[self.starts].repeat(self.lengths)

    def to_come(self) -> np.ndarray:
        """For each step, the sum of its reward and the episode's later ones."""
        reward = self.columns["reward"]
        return reward if self.one_step else self.total(reward).repeat(self.lengths) - self.so_far(reward) + reward

    def following(self, values: np.ndarray) -> np.ndarray:
        """For each step, the next step's value, or 0 at the episode's end."""
        return np.where(np.roll(self.columns["step"], -1) > 0, np.roll(values, -1), 0)

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each episode's sum of a value of its steps."""
        return np.add.reduceat(values, self.starts)

    def subset(self, chosen: np.ndarray) -> "Log":
        """The episodes with these numbers, in that order."""
        lengths, starts = self.lengths[chosen], self.starts[chosen]
        rows = np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)
        return Log({name: values[rows] for name, values in self.columns.items()}, lengths, self.labels)

    def keys(self, names: Sequence[str] = ("state", "action", "reward", "behavior_prob", "target_prob")) -> np.ndarray:
        """A hash of each episode's content, which gives episodes an order whatever their names and rows."""
        mixed = self.columns["step"].astype(np.uint64)
        for name in (name for name in names if name in self.columns):
            for term in np.asarray(self.columns[name], float).view(np.uint64), 1:
                mixed += term
                mixed *= 0x9E3779B97F4A7C15
                mixed ^= mixed >> 32
        return self.total(mixed)

    def contents(self) -> np.ndarray:
        """Like `keys`, but an episode has the same hash in another log, where its labels have other places."""
        names = ["step", "state", "action", "reward", *self.features]
        columns = {name: self.columns[name] for name in names if name in self.columns}
        for name in columns.keys() & self.labels.keys():
            hashes = np.array([zlib.crc32(str(label).encode()) for label in self.labels[name]], np.uint32)
            columns[name] = hashes[columns[name]]
        return Log(columns, self.lengths, {}).keys(list(columns))

    def fingerprint(self) -> str:
        return hashlib.sha256(np.sort(self.keys(["state", "action", "reward"])).tobytes()).hexdigest()

    def frequencies(self) -> np.ndarray:
        """For each step, the share of the visits to its state that took its action."""
        state = self.columns["state"].astype(np.int64)
        pairs = state * len(self.labels["action"]) + self.columns["action"]
        _, pair, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        return counts[pair] / np.bincount(state)[state]

    def behavior(self) -> np.ndarray:
        """The logged probabilities. Rounded ones count as the most that they can have been, which lowers bounds."""
        logged = self.columns["behavior_prob"]
        return logged + self.columns["rounding"] if "rounding" in self.columns else logged

    def weights(self, target: np.ndarray) -> np.ndarray:
        """How much likelier each episode is with the action probabilities `target`. The cap only lowers bounds."""
        with np.errstate(divide="ignore"):
            logarithms = self.total(np.log(target) - np.log(self.behavior()))
        return np.exp(np.minimum(logarithms, math.log(LARGEST)))


def find_log_header(sheet: Sheet, names: list[str]) -> None:
    """The header is the line, under the separator, that has the most of the wanted names."""
    if sheet.named_columns:
        return
    wanted, marks = set(map(plain_name, names)), "\t" if sheet.kind else ",;\t| "
    lines = [(number, line) for number, line in sheet.head.items() if not line.startswith(("# ", "sep="))][:50]
    choices = [(number, mark, split_line(line, mark)) for number, line in lines for mark in marks]
    if not choices:
        refuse(f"{sheet.path} has only comments: it needs a header and a row for each step.")
    sheet.set_header(*max(choices, key=lambda choice: (len(wanted & set(map(plain_name, choice[2]))), -choice[0])))
    if len(sheet.names) == 1:  # no name matched, so list the columns under the likeliest separator
        sheet.set_header(*max(choices[:4], key=lambda choice: len(choice[2])))


def find_log_columns(sheet: Sheet, args: Options, roles: list[str], optional: Sequence[str] = ()) -> dict[str, int]:
    """The place of each role's column. An optional one may be absent, unless a flag names it."""
    names = {role: getattr(args, f"{role}_column") for role in [*roles, *optional]}
    find_log_header(sheet, [*names.values(), *args.features])
    present = set(map(plain_name, sheet.names))
    places = {
        role: sheet.find_column(name, f"Name it with {flag(role)}-column.{OTHER_CURES.get(role, '')}")
        for role, name in names.items()
        if role in roles or name != role or plain_name(name) in present
    }
    for one, other in itertools.combinations(places, 2):
        if places[one] == places[other] and {one, other} != {"behavior_prob", "target_prob"}:
            sheet.fail(sheet.header_line or 1, places[one], f"it can't be both the {one} and the {other}.")
    if "episode" not in places and (ids := [i for i in sheet.id_columns() if i not in places.values()]):
        if len(ids) > 1:
            sheet.find_column("episode", "Name it with --episode-column.")
        tell(f"note: the episodes' ids are the column {sheet.names[ids[0]]!r}.")
        places["episode"] = ids[0]
    if "episode" not in places and ("step" in places or present & {"timestep", "t", "done", "terminated"}):
        sheet.find_column("episode", "Name it with --episode-column.")
    return places


def read_labels(sheet: Sheet, column: int, cells: list[str], lines: np.ndarray, known: Any) -> list[Label]:
    """What the distinct cells of a column of states or actions stand for. `lines` has the first line of each."""
    labels: list[Label] = []
    spellings: dict[str, str] = {}
    for cell, line in zip(cells, lines, strict=True):
        text = unicodedata.normalize("NFC", cell)
        value = read_number(text, sheet.decimal or ".")
        if MISSING.fullmatch(text):
            sheet.fail(line, column, f"the cell is {repr(text) if text else 'empty'}. Put the value in.")
        if re.search(r"\\x[89a-f]", text):
            sheet.fail(line, column, f"{text} can't be read.")
        if not math.isnan(value) and not (value.is_integer() and abs(value) < 2**53):
            sheet.fail(line, column, f"{text} is not a whole number of at most 15 digits. Number or name the groups.")
        gist = re.sub(r"[\s\0]|[.,;]$", "", unicodedata.normalize("NFKC", text).casefold())
        if math.isnan(value) and spellings.setdefault(gist, text) != text:
            sheet.fail(line, column, f"{text!r} is {spellings[gist]!r} elsewhere. Spell it one way.")
        labels.append(text if math.isnan(value) else int(value))
        if known is not None and labels[-1] not in known:
            own = f"{known[0]} to {known[-1]}" if isinstance(known, range) else f"{len(known)}, such as {min(known)!r}"
            sheet.fail(line, column, f"the policy does not know {labels[-1]!r} (it has {own}). Is it for this log?")
    named = [i for i, label in enumerate(labels) if isinstance(label, str)]
    if 0 < len(named) < len(labels):
        odd = named[0] if 2 * len(named) <= len(labels) else min(set(range(len(labels))) - set(named))
        sheet.fail(lines[odd], column, f"with {cells[odd]!r}, the column mixes names and numbers. Use one kind.")
    return labels


def read_log_columns(
    sheet: Sheet, places: dict[str, int], features: Sequence[FeatureReader] = ()
) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """Each role's column, and "line". A column of text holds places in its list of distinct cells."""
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    codes: dict[str, dict[str, int]] = {
        role: defaultdict(itertools.count().__next__) for role in places.keys() - RANGES
    }
    for lines, cells in sheet.chunks():
        columns = {role: cells[place :: len(sheet.names)] for role, place in places.items()}
        sheet.settle_decimal(lines, {places[role]: column for role, column in columns.items() if role in RANGES})
        parts["line"].append(lines)
        for feature in features:
            parts[feature.key].append(feature.read(lines, cells[feature.column :: len(sheet.names)]))
        for role, column in columns.items():
            if role in codes:
                parts[role].append(np.fromiter(map(codes[role].__getitem__, map(str.strip, column)), np.int32))
                continue
            values, (holds, wanted) = sheet.numbers(lines, places[role], column), RANGES[role]
            for row in np.flatnonzero(~holds(values))[:1]:
                sheet.fail(lines[row], places[role], f"{column[row].strip()} must be {wanted}.")
            parts[role].append(values.astype(np.int32) if role == "step" else values)
    joined = {role: np.concatenate(parts.pop(role)) for role in list(parts)}
    return joined, {role: list(distinct) for role, distinct in codes.items()}


def check_steps(sheet: Sheet, column: int, columns: dict[str, np.ndarray], ids: list[str], first: int) -> None:
    """Sorted rows must number each episode's steps from `first`, with none missing or repeated."""
    episode, step, line = columns["episode"], columns["step"], columns["line"]
    expected = np.where(np.diff(episode, prepend=-1) == 0, np.roll(step, 1) + 1, first)
    for row in np.flatnonzero(step != expected)[:1]:
        name = f"episode {ids[episode[row]]!r}"
        if step[row] < expected[row]:
            fault = (
                f"{name} has step {step[row]} in {sheet.place(line[row - 1])} too. Remove one, or rename an episode."
            )
        else:
            fault = f"{name} has step {step[row]} and no step {expected[row]}. Put the missing row in."
        sheet.fail(line[row], column, fault)


def first_lines(codes: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Cells are numbered as they first appear, so each new one raises the running maximum."""
    return lines[np.maximum.accumulate(codes).searchsorted(np.arange(codes.max() + 1, dtype=np.int32))]


def order_episodes(sheet: Sheet, places: dict[str, int], columns: dict[str, np.ndarray], ids: list[str]) -> None:
    """Sort the rows by their episodes' ids and their steps, and number both from 0."""
    if "" in ids:
        line = first_lines(columns["episode"], columns["line"])[ids.index("")]
        sheet.fail(line, places["episode"], "the cell is empty. Name the episode in every row.")
    if "step" not in places:
        for row in np.flatnonzero(columns["episode"] != np.arange(len(columns["line"])))[:1]:
            fault = f"{ids[columns['episode'][row]]!r} has several rows, and there is no column 'step' to order them"
            sheet.fail(columns["line"][row], places["episode"], f"{fault}. Name it with --step-column.")
        columns["step"] = np.zeros_like(columns["episode"])
    by_id = sorted(range(len(ids)), key=ids.__getitem__)
    by_id.sort(key=lambda i: len(ids[i]))  # so that 10 comes after 9
    columns["episode"] = np.argsort(by_id).astype(np.int32)[columns["episode"]]
    order = np.lexsort((columns["step"], columns["episode"]))
    for role in columns:
        columns[role] = columns[role][order]
    first = min(int(columns["step"].min()), 1)
    check_steps(sheet, places.get("step", 0), columns, [ids[i] for i in by_id], first)
    columns["step"] -= first


def rows_as_episodes(columns: dict[str, np.ndarray], labels: dict[str, list[Label]]) -> Log:
    """A log with no ids. Features that tell its rows apart serve as ids; failing that, the rows' numbers do."""
    tell("note: no column names the episodes, so each row is one. If rows are steps, give --episode-column.")
    columns["step"] = np.zeros(len(columns["reward"]), np.int32)
    log = Log(columns, np.ones(len(columns["step"]), int), labels)
    distinct, ranks = np.unique(log.keys(log.features), return_inverse=True)
    return log.subset(ranks.argsort(stable=True)) if len(distinct) > 0.99 * len(ranks) else log


def read_log(path: str, args: Options, roles: list[str], known: dict[str, Any] | None = None) -> Log:
    """Read the episodes, steps, rewards, features and other `roles`. `known` has the labels that may appear.

    States and actions that are not asked for are still read if they are there, since they can expose wrong
    probabilities. They are then only told apart, and get no labels.
    """
    sheet = Sheet(path, args.decimal, args.encoding, args.sheet)
    wanted = [*roles, "reward", *([] if args.estimate_behavior else ["behavior_prob"])]
    optional = [
        role for role in ("episode", "step", "action", *([] if args.features else ["state"])) if role not in roles
    ]
    places = find_log_columns(sheet, args, wanted, optional)
    features = [FeatureReader(sheet, name, places, known) for name in args.features]
    columns, distinct = read_log_columns(sheet, places, features)
    labels = {}
    for role in (role for role in roles if role in distinct):
        lines = first_lines(columns[role], columns["line"])
        meanings = read_labels(sheet, places[role], distinct[role], lines, known and known[role])
        labels[role] = sorted(set(meanings))
        place = {label: i for i, label in enumerate(labels[role])}
        columns[role] = np.array([place[label] for label in meanings], np.int32)[columns[role]]
    for role in distinct.keys() - {"episode", *roles}:
        columns[role] = np.unique(np.array(distinct[role], object), return_inverse=True)[1][columns[role]]
    for feature in (feature for feature in features if feature.categorical):
        labels[feature.key], columns[feature.key] = feature.sort_categories(columns[feature.key])
    if "episode" not in places:
        del columns["line"]
        return rows_as_episodes(columns, labels)
    order_episodes(sheet, places, columns, distinct["episode"])
    for row in np.flatnonzero(columns["step"] >= (args.horizon or math.inf))[:1]:
        sheet.fail(columns["line"][row], places["step"], f"the episode is longer than --horizon {args.horizon}.")
    del columns["line"]
    lengths = np.bincount(columns.pop("episode"))
    return Log(columns, lengths, labels)
