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
from pb_certify.logs.columns import CONTINUOUS, find_log_columns, likely_ids
from pb_certify.logs.features import FeatureReader, single_columns
from pb_certify.logs.log import LARGEST, Log
from pb_certify.logs.probabilities import doubts_from_margin, repeats_its_action, shares_actions
from pb_certify.logs.settings import LogSettings
from pb_certify.logs.trials import allocation, check_allocation, control_arm
from pb_certify.policies import Label
from pb_certify.tables import names
from pb_certify.tables.cells import MISSING, Cells, as_names, plain_name, read_number, spelled
from pb_certify.tables.episodes import COPIES, Margin, Reading, ask_which_way, doubts_about_rewards, with_missing
from pb_certify.tables.formats import open_table
from pb_certify.tables.table import Table

Columns = dict[str, np.ndarray]
RANGES: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "step": (lambda x: (x >= 0) & (x < 2**31) & (x == x.round()), "a whole number that counts from 0 or 1"),
    "reward": (lambda x: ~(abs(x) > LARGEST), f"within ±{LARGEST:g}"),
    "behavior_prob": (lambda x: (x > 0) & (x <= 1), "a probability above 0 and at most 1"),
    "target_prob": (lambda x: (x >= 0) & (x <= 1), "a probability from 0 to 1"),
}


def read_labels(table: Table, column: int, cells: list[str], lines: np.ndarray, known: Any, role: str) -> list[Label]:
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
        if role == "action" and not math.isnan(value) and not value.is_integer():
            table.fail(line, column, f"{text} is not a whole number: {CONTINUOUS}")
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


def closing_rows(table: Table, places: dict[str, int], cells: dict[int, Cells], settings: LogSettings) -> np.ndarray:
    """Which rows have no action and no probability, as one that holds only where an episode ended."""
    closing = np.zeros(len(cells[places["reward"]]), bool)
    has_steps = "step" in places or names.STEP_REWARD.fullmatch(plain_name(table.names[places["reward"]]))
    if "action" in places and has_steps and settings.randomized is None:
        closing[:] = True
        for place in (places[role] for role in ("action", "behavior_prob") if role in places):
            texts = as_names(cells[place])
            gaps = {text for text in set(texts) if MISSING.fullmatch(text) and text != "-"}
            closing &= np.array([text in gaps for text in texts]) if gaps else False
            if not closing.any():
                break
    return closing


def read_log_columns(
    table: Table, places: dict[str, int], features: Sequence[FeatureReader], margin: Margin, settings: LogSettings
) -> tuple[Columns, dict[str, list[str]]]:
    """Each role's column. A column of names holds places in its list of distinct cells. A closing row's reward goes
    to the row above, whose episode it ends."""
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    codes: dict[str, dict[str, int]] = {
        role: defaultdict(itertools.count().__next__) for role in places.keys() - RANGES
    }
    closings: list[tuple[int, int, float, str]] = []  # each one's line, the row above, its reward and its episode
    for lines, cells in table.chunks({*places.values(), *(feature.column for feature in features), *margin.wanted}):
        if (closing := closing_rows(table, places, cells, settings)).any():
            last = {i: np.array(column, object)[closing] for i, column in cells.items()}
            paid = np.nan_to_num(table.outcomes(lines[closing], places["reward"], last[places["reward"]], True))
            whose = as_names(last[places["episode"]]) if "episode" in places else [""] * len(paid)
            closings += zip(lines[closing], margin.count - 1 + np.cumsum(~closing)[closing], paid, whose, strict=True)
            lines, cells = lines[~closing], {i: np.array(column, object)[~closing] for i, column in cells.items()}
        table.settle_decimal(lines, {place: cells[place] for role, place in places.items() if role in RANGES})
        margin.add(lines, cells)
        for feature in features:
            parts[feature.key].append(feature.read(lines, cells[feature.column]))
        for role, place in places.items():
            if role in codes:
                parts[role].append(np.fromiter(map(codes[role].__getitem__, as_names(cells[place])), np.int32))
                continue
            if role == "reward":
                values = table.outcomes(lines, place, cells[place], settings.count_missing_against)
            else:
                values = table.numbers(lines, place, cells[place])
            holds, wanted = RANGES[role]
            for row in np.flatnonzero(~holds(values))[:1]:
                table.fail(lines[row], place, f"{spelled(cells[place][row])} must be {wanted}.")
            parts[role].append(values.astype(np.int32) if role == "step" else values)
    margin.finish()
    columns, closed = {role: np.concatenate(parts.pop(role)) for role in list(parts)}, np.zeros(margin.count, bool)
    for line, row, reward, episode in closings:
        if row < 0 or closed[row] or ("episode" in codes and codes["episode"].get(episode) != columns["episode"][row]):
            table.fail(line, places["action"], "the cell is empty, and the row closes no episode. Put the value in.")
        columns["reward"][row], closed[row] = columns["reward"][row] + reward, True
    if closings:
        if "episode" not in places and margin.ends is None and not closed[-1] and not settings.rows:
            table.ask(closings[0][0], places["action"], "the cell is empty. If it ends an episode, give --rows steps.")
        margin.close(closed, places["action"])
    return columns, {role: list(distinct) for role, distinct in codes.items()}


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
        for line in margin.lines[log.columns["row"][~allowed & ((values != 1) | (name == "action"))][:1]]:
            margin.table.fail(line, None, f"the {name} changes within an episode: leave out --one-decision.")
    columns = {name: values[log.starts] for name, values in log.columns.items()}
    columns["reward"] = log.total(log.columns["reward"])
    log.reading.assumptions.append("each episode's action was chosen once")
    return dataclasses.replace(log, columns=columns, lengths=np.ones_like(log.lengths))


def read_log(
    path: str, settings: LogSettings, roles: list[str], known: dict[str, Any] | None = None, target_column: str = ""
) -> Log:
    """Read the episodes, steps, rewards, features and other `roles`. `known` has the labels that may appear.

    States and actions that are not asked for are still read if they are there, since they can expose wrong
    probabilities. They are then only told apart, and get no labels. A trial needs no states.
    """
    table, trial = open_table(path, settings), settings.randomized is not None
    if settings.floor is None:
        table.questions += floor_questions(settings, f"threshold cvar return_{'max' if settings.sign > 0 else 'min'}")
    roles = [*dict.fromkeys([*roles, *["action"] * (trial or settings.compare_with is not None)])]
    recorded = [] if settings.estimate_behavior else ["behavior_prob"]
    optional = ["episode", "step", "action", *([] if settings.features else ["state"])]
    wanted = {role: getattr(settings, f"{role}_column") for role in [*roles, "reward", *recorded, *optional]}
    wanted |= {"target_prob": target_column} if target_column else {}
    needed = {*roles, "reward", *recorded, "target_prob"} - ({"behavior_prob", "state"} if trial else set())
    places = find_log_columns(table, settings, wanted, needed)
    ask_which_way(table, places["reward"], settings)
    taken, guess = set(places.values()), None if "episode" in places else likely_ids(table, settings, places)
    places |= {} if guess is None else {"episode": guess}
    features = [FeatureReader(table, name, places, known) for name in single_columns(table, settings.features)]
    margin = Margin(table, settings, taken | {feature.column for feature in features})
    columns, distinct = read_log_columns(table, places, features, margin, settings)

    labels: dict[str, list[Label]] = {}
    for role in (role for role in roles if role in distinct):
        lines = first_lines(columns[role], margin.lines)
        meanings = read_labels(table, places[role], distinct[role], lines, known and known[role], role)
        labels[role] = sorted(set(meanings))
        place = {label: i for i, label in enumerate(labels[role])}
        columns[role] = np.array([place[label] for label in meanings], np.int32)[columns[role]]
    for role in distinct.keys() - {"episode", *roles}:
        columns[role] = np.unique(np.array(distinct[role], object), return_inverse=True)[1][columns[role]]
    for feature in (feature for feature in features if feature.categorical):
        labels[feature.key], columns[feature.key] = feature.sort_categories(columns[feature.key])
    if "state" in roles and "state" not in columns:
        labels["state"], columns["state"] = [0], np.zeros(margin.count, np.int32)
    if settings.compare_with is not None:
        control_arm(labels["action"], settings.compare_with)
    if settings.randomized is not None:
        chances = allocation(settings.randomized, labels["action"])[columns["action"]]
        for line in margin.lines[abs(columns.get("behavior_prob", chances) - chances) > 0.01][:1]:
            table.fail(line, places["behavior_prob"], "it is not the chance that --randomized gives: leave one out.")
        columns["behavior_prob"] = chances
    reading, lost = Reading(margin.count, table.names[places["reward"]]), np.isnan(columns["reward"])
    reading.doubts += margin.doubts_about_outcomes(columns["reward"], settings, trial)
    columns["reward"] = with_missing(table, places["reward"], columns["reward"], settings, reading)
    columns |= {"row": np.arange(margin.count, dtype=np.int32)} | ({"lost": lost} if lost.any() else {})

    lengths = episodes_of(margin, places, columns, distinct.get("episode"), guess is not None, reading)
    log = Log(columns, np.ones(margin.count, int) if lengths is None else lengths, labels, reading=reading)
    log = in_order_of_features(log) if lengths is None else log
    for row in log.columns["row"][log.columns["step"] >= (settings.horizon or math.inf)][:1]:
        table.fail(margin.lines[row], places.get("step"), f"the episode is longer than --horizon {settings.horizon}.")
    for line in margin.lines[lost][:1] if not log.one_step else ():
        table.fail(
            line, places["reward"], "it is missing, which --count-missing-against allows only with one row an episode."
        )
    if not (settings.rows == "episodes" and log.one_step):
        reading.doubts += margin.doubts_about_ends(log.columns["row"], log.lengths, settings.horizon)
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
    witnesses = {*margin.glanced, *margin.counters} - {*alike}
    if settings.randomized is not None:  # the user vouches for the draw, but may have named the treatment received
        check_allocation(log, allocation(settings.randomized, log.labels["action"]), margin, witnesses)
        witnesses &= {*table.columns_like(names.ASSIGNED)}
    log.reading.doubts += doubts_from_margin(log, margin, sorted(witnesses)) if recorded else []
    if log.groups is None and margin.glanced and margin.has_copies(log.contents(), log.columns["row"][log.starts]):
        log.reading.doubts.append(COPIES)
    del log.columns["row"]
    return log
