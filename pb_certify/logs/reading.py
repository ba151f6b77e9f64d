"""Reading a file of logged steps."""

import dataclasses
import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pb_certify.certificate.claim import floor_questions
from pb_certify.errors import flag, refuse
from pb_certify.logs.features import FeatureReader
from pb_certify.logs.log import LARGEST, Log
from pb_certify.logs.probabilities import repeats_its_action, shares_actions
from pb_certify.logs.settings import LogSettings
from pb_certify.policies import Label
from pb_certify.tables import names
from pb_certify.tables.cells import MISSING, as_names, plain_name, read_number, spelled
from pb_certify.tables.episodes import Margin, Reading, ask_which_way, doubts_about_rewards
from pb_certify.tables.formats import open_table
from pb_certify.tables.table import Table, split_line

Columns = dict[str, np.ndarray]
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
MOST_GLANCED = 200  # columns with no role that are searched for a hidden id


def find_log_header(table: Table, wanted_names: list[str]) -> None:
    """The header is the line, under the separator, that has the most of the wanted names."""
    if table.named_columns:
        return
    wanted, marks = set(map(plain_name, wanted_names)), ",;\t| " if len(table.separators) > 1 else table.separators
    lines = [(number, line) for number, line in table.head.items() if not line.startswith(("# ", "sep="))][:50]
    choices = [(number, mark, split_line(line, mark)) for number, line in lines for mark in marks]
    if not choices:
        refuse(f"{table.path} has only comments: it needs a header and a row for each step.")
    table.set_header(*max(choices, key=lambda choice: (len(wanted & set(map(plain_name, choice[2]))), -choice[0])))
    if len(table.names) == 1:  # no name matched, so list the columns under the likeliest separator
        table.set_header(*max(choices[:4], key=lambda choice: len(choice[2])))


def find_log_columns(
    table: Table, settings: LogSettings, wanted: dict[str, str], needed: Sequence[str]
) -> dict[str, int]:
    """The place of each role's column. One that is not `needed` may be absent, unless a flag names it."""
    find_log_header(table, [*wanted.values(), *settings.features])
    present = set(map(plain_name, table.names))
    wanted = {
        role: role + "s" if name == role and {role, role + "s"} & present == {role + "s"} and role != "step" else name
        for role, name in wanted.items()
    }
    wanted = {
        role: name for role, name in wanted.items() if role in needed or name != role or plain_name(name) in present
    }
    if absent := [role for role, name in wanted.items() if plain_name(name) not in present]:
        cures = " ".join(f"Name it with {flag(role)}-column.{OTHER_CURES.get(role, '')}" for role in absent[:1])
        more = "".join(
            f" Nor is there {wanted[role]!r}: {flag(role)}-column.{OTHER_CURES.get(role, '')}" for role in absent[1:]
        )
        table.find_column(wanted[absent[0]], cures + more)
    places = {role: table.find_column(name, f"Name it with {flag(role)}-column.") for role, name in wanted.items()}
    for one, other in itertools.combinations(places, 2):
        if places[one] == places[other] and {one, other} != {"behavior_prob", "target_prob"}:
            table.fail(table.header_line or 1, places[one], f"it can't be both the {one} and the {other}.")
    return places


def likely_ids(table: Table, settings: LogSettings, places: dict[str, int]) -> int | None:
    """With no column `episode`, the one other that could name the episodes."""
    ids = [i for i in table.columns_like(names.ID) if i not in places.values()]
    others = [i for i in ids if plain_name(table.names[i]) != plain_name(settings.group_column or "")] or ids
    if len(others) > 1:
        table.find_column("episode", "Name it with --episode-column, and whose episode it is with --group-column.")
    return others[0] if others else None


def read_labels(table: Table, column: int, cells: list[str], lines: np.ndarray, known: Any) -> list[Label]:
    """What the distinct cells of a column of states or actions stand for. `lines` has the first line of each."""
    labels: list[Label] = []
    spellings: dict[str, str] = {}
    for cell, line in zip(cells, lines, strict=True):
        text = unicodedata.normalize("NFC", cell)
        value = read_number(text, table.decimal or ".")
        if MISSING.fullmatch(text):
            table.fail(line, column, f"the cell is {repr(text) if text else 'empty'}. Put the value in.")
        if re.search(r"\\x[89a-f]", text):
            table.fail(line, column, f"{text} can't be read.")
        if not math.isnan(value) and not (value.is_integer() and abs(value) < 2**53):
            table.fail(line, column, f"{text} is not a whole number of at most 15 digits. Number or name the groups.")
        gist = re.sub(r"[\s\0]|[.,;]$", "", unicodedata.normalize("NFKC", text).casefold())
        if math.isnan(value) and spellings.setdefault(gist, text) != text:
            table.fail(line, column, f"{text!r} is {spellings[gist]!r} elsewhere. Spell it one way.")
        labels.append(text if math.isnan(value) else int(value))
        if known is not None and labels[-1] not in known:
            own = f"{known[0]} to {known[-1]}" if isinstance(known, range) else f"{len(known)}, such as {min(known)!r}"
            table.fail(line, column, f"the policy does not know {labels[-1]!r} (it has {own}). Is it for this log?")
    named = [i for i, label in enumerate(labels) if isinstance(label, str)]
    if 0 < len(named) < len(labels):
        odd = named[0] if 2 * len(named) <= len(labels) else min(set(range(len(labels))) - set(named))
        table.fail(lines[odd], column, f"with {cells[odd]!r}, the column mixes names and numbers. Use one kind.")
    return labels


def read_log_columns(
    table: Table, places: dict[str, int], features: Sequence[FeatureReader], margin: Margin
) -> tuple[Columns, dict[str, list[str]]]:
    """Each role's column. A column of names holds places in its list of distinct cells."""
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    codes: dict[str, dict[str, int]] = {
        role: defaultdict(itertools.count().__next__) for role in places.keys() - RANGES
    }
    for lines, cells in table.chunks({*places.values(), *(feature.column for feature in features), *margin.wanted}):
        table.settle_decimal(lines, {place: cells[place] for role, place in places.items() if role in RANGES})
        margin.add(lines, cells)
        for feature in features:
            parts[feature.key].append(feature.read(lines, cells[feature.column]))
        for role, place in places.items():
            if role in codes:
                parts[role].append(np.fromiter(map(codes[role].__getitem__, as_names(cells[place])), np.int32))
                continue
            values, (holds, wanted) = table.numbers(lines, place, cells[place]), RANGES[role]
            for row in np.flatnonzero(~holds(values))[:1]:
                table.fail(lines[row], place, f"{spelled(cells[place][row])} must be {wanted}.")
            parts[role].append(values.astype(np.int32) if role == "step" else values)
    margin.finish()
    joined = {role: np.concatenate(parts.pop(role)) for role in list(parts)}
    return joined, {role: list(distinct) for role, distinct in codes.items()}


def first_lines(codes: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """Cells are numbered as they first appear, so each new one raises the running maximum."""
    return lines[np.maximum.accumulate(codes).searchsorted(np.arange(codes.max() + 1, dtype=np.int32))]


def check_steps(margin: Margin, column: int, columns: Columns, ids: list[str], first: int) -> None:
    """Sorted rows must number each episode's steps from `first`, with none missing or repeated."""
    episode, step, table = columns["episode"], columns["step"], margin.table
    expected = np.where(np.diff(episode, prepend=-1) == 0, np.roll(step, 1) + 1, first)
    for row in np.flatnonzero(step != expected)[:1]:
        name, (before, line) = f"episode {ids[episode[row]]!r}", margin.lines[columns["row"][[row - 1, row]]]
        if step[row] < expected[row]:
            fault = f"{name} has step {step[row]} in {table.place(before)} too. Remove one, or rename an episode."
        else:
            fault = f"{name} has step {step[row]} and no step {expected[row]}. Put the missing row in."
        table.fail(line, column, fault)


def order_steps(margin: Margin, places: dict[str, int], columns: Columns, ids: list[str]) -> np.ndarray:
    """Sort the rows by their episodes' ids and their steps, and number the steps from 0. Returns the lengths."""
    by_id = sorted(range(len(ids)), key=ids.__getitem__)
    by_id.sort(key=lambda i: len(ids[i]))  # so that 10 comes after 9
    columns["episode"] = np.argsort(by_id).astype(np.int32)[columns["episode"]]
    order = np.lexsort((columns.get("step", columns["row"]), columns["episode"]))
    for role in columns:
        columns[role] = columns[role][order]
    lengths = np.bincount(columns["episode"])
    if "step" in places:
        check_steps(margin, places["step"], columns, [ids[i] for i in by_id], min(int(columns["step"].min()), 1))
    columns["step"] = (np.arange(len(order)) - (lengths.cumsum() - lengths).repeat(lengths)).astype(np.int32)
    del columns["episode"]
    return lengths


def ids_by_flags(margin: Margin, places: dict[str, int], reading: Reading) -> np.ndarray | None:
    """Each row's episode in a log that does not name them; None if each row is one."""
    table, rows = margin.table, margin.layout.rows
    if rows == "episodes":
        return None
    if margin.ends is not None and not margin.ends.all():
        of_a_step = names.STEP_REWARD.fullmatch(plain_name(table.names[places["reward"]]))
        if rows or margin.layout.end_column or (of_a_step and margin.ends.any()):
            return margin.episodes_by_flags(reading)
    telling = table.columns_like(names.STEP) + table.columns_like(names.NEXT_STATE) + [*margin.flag_kinds]
    if (rows or telling or "step" in places) and (margin.ends is None or not margin.ends.all()):
        seen = f", though {table.names[[*telling, places.get('step', 0)][0]]!r} suggests steps" * (not rows)
        table.questions.append(
            f"no column of {table.path} names the episodes{seen}. Name it with --episode-column, or the flag of an "
            "episode's end with --end-column. If each row is one whole episode, give --rows episodes."
        )
    return None


def episodes_of(
    margin: Margin, places: dict[str, int], columns: Columns, ids: list[str] | None, guessed: bool, reading: Reading
) -> np.ndarray | None:
    """Order the rows as episodes, and return their lengths; None if nothing names them, so that each row is one."""
    table, count = margin.table, len(columns["row"])
    if ids is not None and "" in ids:
        line = first_lines(columns["episode"], margin.lines)[ids.index("")]
        table.fail(line, places["episode"], "the cell is empty. Name the episode in every row.")
    in_order = margin.layout.rows == "steps" or (margin.ends is not None and not margin.ends.all())
    if ids is not None and len(ids) < count and "step" not in places and not in_order:
        if not guessed or names.EPISODE.fullmatch(plain_name(table.names[places["episode"]])):
            row = np.flatnonzero(columns["episode"] != np.arange(count))[0]
            fault = f"{ids[columns['episode'][row]]!r} has several rows, and there is no column 'step' to order them"
            cure = "Name it with --step-column, or give --rows steps if they are in order."
            table.fail(margin.lines[row], places["episode"], f"{fault}. {cure}")
        if margin.layout.group_column is None:
            table.questions.append(
                f"rows share values of {table.names[places['episode']]!r}. If they are the steps of one episode, name "
                "their order with --step-column. If each is an episode, say what is independent."
            )
        ids = None
    if ids is None:
        columns.pop("episode", None)
        if (episode := ids_by_flags(margin, places, reading)) is None:
            columns["step"] = np.zeros(count, np.int32)
            return None
        columns["episode"], ids = episode, [str(i) for i in range(episode[-1] + 1)]
    return order_steps(margin, places, columns, ids)


def in_order_of_features(log: Log) -> Log:
    """A log with no ids. Features that tell its rows apart serve as ids; failing that, the rows' numbers do."""
    distinct, ranks = np.unique(log.keys(log.features), return_inverse=True)
    return log.subset(ranks.argsort(stable=True)) if len(distinct) > 0.99 * len(ranks) else log


def as_one_decision(log: Log, margin: Margin) -> Log:
    """Each episode's first row, with the sum of its rewards."""
    for name in {"action", "behavior_prob", "target_prob"} & log.columns.keys():
        values = log.columns[name]
        allowed = values == values[log.starts].repeat(log.lengths)
        for row in log.columns["row"][~allowed & ((values != 1) | (name == "action"))][:1]:
            margin.table.fail(
                margin.lines[row], None, f"the {name} changes within an episode: leave out --one-decision."
            )
    columns = {name: values[log.starts] for name, values in log.columns.items()}
    columns["reward"] = log.total(log.columns["reward"])
    log.reading.assumptions.append("each episode's action was chosen once")
    return dataclasses.replace(log, columns=columns, lengths=np.ones_like(log.lengths))


def read_log(
    path: str, settings: LogSettings, roles: list[str], known: dict[str, Any] | None = None, target_column: str = ""
) -> Log:
    """Read the episodes, steps, rewards, features and other `roles`. `known` has the labels that may appear.

    States and actions that are not asked for are still read if they are there, since they can expose wrong
    probabilities. They are then only told apart, and get no labels.
    """
    table = open_table(path, settings)
    if settings.floor is None:
        table.questions += floor_questions(settings, f"threshold cvar return_{'max' if settings.sign > 0 else 'min'}")
    needed = [*roles, "reward", *([] if settings.estimate_behavior else ["behavior_prob"])]
    optional = ["episode", "step", "action", *([] if settings.features else ["state"])]
    wanted = {role: getattr(settings, f"{role}_column") for role in [*needed, *optional]}
    wanted |= {"target_prob": target_column} if target_column else {}
    places = find_log_columns(table, settings, wanted, [*needed, "target_prob"])
    places = {role: i for role, i in places.items() if role in [*needed, "episode"] or i not in table.wide}
    ask_which_way(table, places["reward"], settings)
    taken, guess = set(places.values()), None if "episode" in places else likely_ids(table, settings, places)
    places |= {} if guess is None else {"episode": guess}
    features = [FeatureReader(table, name, places, known) for name in settings.features]
    taken |= {feature.column for feature in features}
    margin = Margin(table, settings, taken, range(min(len(table.names), MOST_GLANCED)))
    columns, distinct = read_log_columns(table, places, features, margin)

    labels = {}
    for role in (role for role in roles if role in distinct):
        lines = first_lines(columns[role], margin.lines)
        meanings = read_labels(table, places[role], distinct[role], lines, known and known[role])
        labels[role] = sorted(set(meanings))
        place = {label: i for i, label in enumerate(labels[role])}
        columns[role] = np.array([place[label] for label in meanings], np.int32)[columns[role]]
    for role in distinct.keys() - {"episode", *roles}:
        columns[role] = np.unique(np.array(distinct[role], object), return_inverse=True)[1][columns[role]]
    for feature in (feature for feature in features if feature.categorical):
        labels[feature.key], columns[feature.key] = feature.sort_categories(columns[feature.key])
    columns["reward"], columns["row"] = settings.sign * columns["reward"] + 0.0, np.arange(margin.count, dtype=np.int32)

    reading = Reading(margin.count, table.names[places["reward"]])
    lengths = episodes_of(margin, places, columns, distinct.get("episode"), guess is not None, reading)
    log = Log(columns, np.ones(margin.count, int) if lengths is None else lengths, labels, reading=reading)
    log = in_order_of_features(log) if lengths is None else log
    for row in log.columns["row"][log.columns["step"] >= (settings.horizon or math.inf)][:1]:
        table.fail(margin.lines[row], places.get("step"), f"the episode is longer than --horizon {settings.horizon}.")
    if not (settings.rows == "episodes" and log.one_step):
        reading.doubts += margin.doubts_about_ends(log.columns["row"], log.lengths, settings.horizon)
    reading.doubts += margin.doubts_about_numbering()
    reading.doubts += doubts_about_rewards(log.columns["reward"], log.lengths, reading.column)
    return settled(log, margin, settings)


def settled(log: Log, margin: Margin, settings: LogSettings) -> Log:
    """The log with its decisions and its groups, or one refusal with all that is open."""
    table, recorded = margin.table, "action" in log.columns and not settings.estimating
    firsts = log.columns["row"][log.starts]
    alike = [i for i, keys in margin.keys.items() if recorded and shares_actions(log, keys, firsts)]
    log.groups = margin.groups(log.columns["row"], log.lengths, log.reading, alike)
    if settings.one_decision:
        log = as_one_decision(log, margin)
    elif recorded and repeats_its_action(log) and not np.diff(log.columns["action"])[log.columns["step"][1:] > 0].any():
        table.questions.append(
            "the action never changes within an episode, which these probabilities rule out. If it was chosen once "
            "and stands in the rows of later visits, give --one-decision, which counts it once and adds up the rewards."
        )
    if table.questions:
        table.refuse_all()
    del log.columns["row"]
    return log
