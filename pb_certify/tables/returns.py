"""Reading a file of returns: a row for each episode, or steps that add up to them."""

import dataclasses
import math
import re

import numpy as np

from pb_certify.bounds import exponent_of
from pb_certify.certificate.claim import Claim, declared_floor
from pb_certify.certificate.doubts import RULED_OUT, Doubt, reward_fault
from pb_certify.certificate.signs import comes_in_runs, drift, repeats_beyond_chance, was_sorted
from pb_certify.errors import refuse
from pb_certify.tables import names
from pb_certify.tables.cells import ANSWERS, MISSING, Cells, as_names, is_number, only_texts, plain_name
from pb_certify.tables.episodes import (
    COPIES,
    EMPTY,
    MIXER,
    Margin,
    Reading,
    ask_which_way,
    doubts_about_rewards,
    first_repeat,
    group_means,
    with_missing,
)
from pb_certify.tables.table import ONE_COLUMN, Layout, Table, split_line

RETURN_NAME = re.compile(r"return|reward|^score$|^value$|^r$|^results$")
SUMMARY_ROW = re.compile(r"\W*((grand |sub)?totals?|sum|mean|average|avg|median|std|min|max)\W*", re.IGNORECASE)
NO_RETURN = re.compile(rf"{MISSING.pattern}|none|nil|missing|undefined|error|crashed|failed|timeout", re.IGNORECASE)
ONE_EPISODE = "Remove it: each row must be one episode."
IF_EMPTY = "If the row only holds other metrics, as in a W&B export, give --skip-empty."
IF_STEPS = "If rows are steps, --rows steps adds them up, and `certify.py logs` judges another policy by them."


@dataclasses.dataclass
class Returns:
    values: np.ndarray  # each episode's, in the file's order; negated if lower is better
    groups: np.ndarray | None
    reading: Reading


def find_returns_header(table: Table, column: str | None) -> None:
    """Find the separator and the header, below any titles and comments. One number a line needs neither."""
    if table.named_columns:
        return
    lines = {
        number: line
        for number, line in table.head.items()
        if not re.match(r'"?(#(?![,;\t])|sep=)', line) or MISSING.fullmatch(line.strip())
    }
    splits = {
        mark: {number: split_line(line, mark) for number, line in lines.items()}
        for mark in table.separators + ONE_COLUMN
    }
    common = [
        mark for mark in table.separators if 2 * sum(mark in line.strip() for line in lines.values()) > len(lines)
    ]
    separator = (common or [ONE_COLUMN])[0]
    rows = splits[separator]

    def has_answer(row: list[str]) -> bool:
        """Y and N may be columns' names too."""
        return any(cell.casefold() in ANSWERS for cell in row) and row is not rows[min(rows)]

    def has_value(row: list[str]) -> bool:
        return any(map(is_number, row)) or has_answer(row) or (len(row) == 1 and bool(re.match(r"\W*\d", row[0])))

    def is_wanted(name: str) -> bool:
        return plain_name(name) == plain_name(column) if column else bool(RETURN_NAME.search(plain_name(name)))

    first = next((number for number, row in rows.items() if has_value(row)), None)
    if first is None:
        refuse(f"{table.path} has no rows of numbers: it needs one return a line, or a column of them.")
    above = [number for number in rows if number < first and not NO_RETURN.fullmatch("".join(rows[number]))]
    if separator == "," and not any(len(rows[number]) > 1 for number in above):
        values = [line for number, line in lines.items() if number >= first]
        if 2 * sum(map(is_number, values)) > len(values) and any(re.search(r",\d", line) for line in values):
            if not (table.decimal or any(is_wanted(lines[number]) for number in above)):
                cure = "Add a header, or give the decimal mark: --decimal , or --decimal ."
                table.fail(first, None, f"{lines[first]!r} may be one number or two. {cure}")
            separator, rows = ONE_COLUMN, splits[ONE_COLUMN]
    headers = [number for number in above if len(rows[number]) >= min(len(rows[first]), 2)]
    if named := [number for number in headers if any(map(is_wanted, rows[number]))]:
        table.set_header(named[-1], separator, rows[named[-1]])
    elif headers:  # the top of the last block of text, so that a damaged first value is not taken for the header
        line = max(number for number in headers if number - 1 not in headers)
        table.set_header(line, separator, rows[line])
    elif len(rows[first]) == 1:  # NumPy writes a header as a comment
        table.set_header(min(rows) - 1, separator, [table.head.get(min(rows) - 1, "").strip('"# ')])
    elif rows[first] == ["", "0"]:  # a pandas Series with its index
        table.set_header(first, separator, ["", ""])
    else:
        table.fail(first, None, f"there are {len(rows[first])} columns and no header. Name them in a line above.")


def choose_column(table: Table, column: str | None) -> int:
    cure = "Name the returns with --column."
    if table.names[:5] == ["condition", "episode", "seed", "length", "return"]:
        refuse(f"{table.path} is a sign-off's, whose outcomes chose when to stop: use `certify.py policy` instead.")
    if column:
        return table.find_column(column, cure)
    if table.names in (table.names[:1], ["", ""]):
        return len(table.names) - 1
    extremes = [name.upper().endswith(("__MIN", "__MAX")) for name in table.names]  # W&B adds these to each metric
    found = [i for i, name in enumerate(table.names) if RETURN_NAME.search(plain_name(name)) and not extremes[i]]
    if len(found) != 1:
        table.fail(
            table.header_line or 1, None, f"it is not clear which of {table.listing()} holds the returns. {cure}"
        )
    return found[0]


def refuse_summaries(table: Table, lines: np.ndarray, columns: dict[int, Cells]) -> None:
    for cells in columns.values():
        for cell in filter(SUMMARY_ROW.fullmatch, set(only_texts(cells))):
            if cell != cells[0]:
                fault = f"{cell!r} seems to mark a summary of other rows"
                table.fail(lines[list(cells).index(cell)], None, f"{fault}. {ONE_EPISODE}")


def read_rows(
    table: Table, index: int, margin: Margin, skip_empty: bool, may_be_missing: bool
) -> tuple[np.ndarray, int]:
    """The column's values, and how many rows had none."""
    parts, skipped = [], 0
    for lines, columns in table.chunks({index, *margin.wanted, *(set(range(len(table.names))) - table.wide)}):
        refuse_summaries(table, lines, {i: columns[i] for i in columns.keys() - {index}})
        cells, kept = columns[index], np.ones(len(lines), bool)
        if skip_empty:
            kept = np.array([bool(name) for name in as_names(cells)])
            cells = np.array(cells, object)[kept]
        parts.append(table.outcomes(lines[kept], index, cells, may_be_missing, IF_EMPTY))
        margin.add(lines, columns, kept)
        skipped += len(kept) - len(cells)
    margin.finish()
    if not margin.count:
        refuse(f"{table.path} has no value in the column {table.names[index]!r}.")
    return np.concatenate(parts), skipped


def restarting_steps(table: Table, margin: Margin) -> int | None:
    """A column that counts steps, and begins again."""
    counting = [[hash(str(first + i)) for i in range(3)] for first in (0, 1)]
    steps = (i for i in table.columns_like(names.STEP) if i in margin.keys)
    return next((i for i in steps if margin.keys[i][:3].tolist() in counting and first_repeat(margin.keys[i])), None)


def sign_of_steps(table: Table, index: int, margin: Margin) -> str | None:
    """In a file with no ids or flags of episodes, a column that behaves like their id or their clock."""
    for i in (i for i in table.columns_like(names.TRIP) if i in margin.keys):
        if first_repeat(margin.keys[i]) and np.ptp(margin.keys[i]):
            return f"rows share values of {table.names[i]!r}"
    has_lengths = any((each % 1 == 0).all() for each in margin.numbers_like(names.LENGTH).values())
    if has_lengths or re.search("return|episod", plain_name(table.names[index])):
        return None
    for i in margin.clocks:
        moves = np.diff(margin.numbers[i])
        rises, falls = np.count_nonzero(moves > 0), np.count_nonzero(moves < 0)
        if min(rises, falls) > 1 and abs(rises - falls) > 3 * math.sqrt(len(moves)):  # 5 standard deviations
            return f"{table.names[i]!r} runs on and begins again"
        tick = abs(np.median(moves)) if len(moves) > 30 and i in table.columns_like(names.TIME) else 0
        if 0 < tick <= 1 and np.isclose(abs(moves), tick, rtol=0.01).mean() > 0.9:
            return f"{table.names[i]!r} moves by {tick:.3g} from row to row"
    others = {margin.group, *margin.people, *margin.clocks, *table.columns_like(names.DATE)}
    for i in sorted(margin.keys.keys() - others):
        keys = margin.keys[i]
        if 10 <= (runs := np.count_nonzero(np.diff(keys)) + 1) <= len(keys) / 2 and runs == len(np.unique(keys)):
            return f"each value of {table.names[i]!r} has one run of rows"
    return None


def rows_are_steps(table: Table, index: int, margin: Margin) -> bool:
    """What the user said, or what the columns leave no doubt about. Anything between is asked."""
    if margin.layout.rows:
        return margin.layout.rows == "steps"
    of_a_step = bool(names.STEP_REWARD.fullmatch(plain_name(table.names[index])))
    with_actions = of_a_step and bool(table.columns_like(names.OF_A_STEP))
    own_ids = any(not first_repeat(margin.keys[i]) for i in table.columns_like(names.EPISODE) if i in margin.keys)
    seen = None
    if margin.ends is not None and not margin.ends.all():
        both_flags = {names.TERMINAL, names.TIMEOUT} <= set(margin.flag_kinds.values())
        if (
            of_a_step
            and margin.ends.any()
            and not own_ids
            and (both_flags or (with_actions and margin.flags_every_end))
        ):
            return True
        if margin.flags_every_end or (of_a_step and not own_ids):
            seen = f"{margin.flag_names} marks no end in {np.count_nonzero(~margin.ends):,} rows"
    if (steps := restarting_steps(table, margin)) is not None:
        seen = f"{table.names[steps]!r} counts up and begins again"
    if seen is None and with_actions and margin.ends is None and (not own_ids or table.columns_like(names.STEP)):
        seen = "each row has an action or a state"
    if seen is None and not own_ids and not margin.flags_every_end:
        seen = sign_of_steps(table, index, margin)
    if seen:
        cure = f"{IF_STEPS} If each is one whole episode, give --rows episodes."
        table.questions.append(f"in {table.path}, {seen}, as it would be in steps. {cure}")
    return False


def lengths_of_episodes(table: Table, margin: Margin, reading: Reading) -> np.ndarray:
    """Of steps that lie end to end: by their ids, their flags or their numbers."""
    ids = [i for i in table.columns_like(names.EPISODE) or table.columns_like(names.ID) if i in margin.keys]
    if not ids and margin.ends is None and restarting_steps(table, margin) is None:
        ids = [i for i in table.columns_like(names.TRIP) if i in margin.keys]
    if len(ids) == 1:
        episode = margin.keys[ids[0]]
        for row in np.flatnonzero(episode == EMPTY)[:1]:
            table.fail(margin.lines[row], ids[0], "the cell is empty. Name the episode in every row.")
    elif (steps := restarting_steps(table, margin)) is not None:
        episode = np.cumsum(margin.keys[steps] == margin.keys[steps][0])
    elif margin.ends is not None:
        episode = margin.episodes_by_flags(reading).astype(np.int64) + 1
    else:
        refuse(f"nothing in {table.path} says where an episode ends: add a column `episode`, or give --end-column.")
    starts = np.flatnonzero(np.append(True, episode[1:] != episode[:-1]))
    if again := first_repeat(episode[starts]):
        fault = f"its episode began in {table.place(margin.lines[starts[again[1]]])}, and others came between"
        table.fail(margin.lines[starts[again[0]]], ids[0], f"{fault}. Sort the rows by episode, and keep each once.")
    for i in (i for i in table.columns_like(names.STEP) if i in margin.keys):
        if again := first_repeat(margin.keys[i] ^ (episode * MIXER)):
            table.fail(margin.lines[again[0]], i, "the episode has this step twice. Keep each row once.")
    return np.diff(starts, append=len(episode))


def check_ids(table: Table, margin: Margin) -> None:
    """Each row is an episode, so no episode's id may come twice in one group."""
    for i in (i for i in table.columns_like(names.EPISODE) if i in margin.keys and i != margin.group):
        keys = margin.keys[i] if margin.group is None else margin.keys[i] + 3 * margin.keys[margin.group]
        if again := first_repeat(keys):
            fault = f"the value is in {table.place(margin.lines[again[1]])} too, so episode ids repeat."
            cure = "If rows were pasted twice, keep each once. If they are separate episodes, give each its own id."
            table.ask(margin.lines[again[0]], i, f"{fault} {IF_STEPS} {cure}")


def check_edges(table: Table, index: int, margin: Margin, values: np.ndarray, claim: Claim) -> None:
    """The last value may be a total, and the first a header."""
    scaled = np.ldexp(values, -exponent_of(values))
    others, last = scaled[:-1], scaled[-1]
    if (
        np.count_nonzero(others) > 10
        and abs(last) > 5 * abs(others).max()
        and math.isclose(last, others.sum(), rel_tol=1e-3)
    ):
        table.fail(margin.lines[-1], index, f"the last value is the sum of the others. {ONE_EPISODE}")
    zeros = [line for line, text in table.head.items() if text.strip('" ') == "0"]
    floor = declared_floor(claim, claim.horizon)
    harmless = floor is not None and floor >= 0  # one more return at the floor only lowers a bound
    flatters = len(zeros) == 1 or claim.sign * scaled.mean() < 0
    if zeros[:1] == [1] and flatters and not harmless and not margin.layout.rows:
        table.ask(1, None, "0 may be the header that pandas writes. Remove it, or give --rows episodes if it is one.")


def doubts_about_columns(table: Table, margin: Margin, firsts: np.ndarray, grouped: bool) -> list[Doubt]:
    doubts = []
    for i in (i for i in table.columns_like(names.SEED) if i in margin.keys and not grouped):
        if first_repeat(margin.keys[i][firsts]):
            seen = f"the column {table.names[i]!r} repeats"
            doubts.append(
                Doubt("assume_independent", seen, "name it as the --group-column if one seed gives one episode")
            )
    for i in (i for i in table.columns_like(names.POLICY) if i in margin.keys and i != margin.group):
        may_be_an_id = plain_name(table.names[i]).startswith(("run", "key", "tag"))
        if 1 < (count := len(np.unique(margin.keys[i][firsts]))) <= len(firsts) - may_be_an_id:
            seen = f"the column {table.names[i]!r} has {count:,} values"
            doubts.append(Doubt("assume_one_policy", seen, "keep the rows of one policy"))
    return doubts


def doubts_about_returns(values: np.ndarray, tests: int = 1) -> list[Doubt]:
    """Signs that these, in the file's order, are not independent episodes of one frozen policy. A file that is
    put to several such `tests` shares their level."""
    doubts, frozen = [], "play new episodes with a frozen policy"
    if not was_sorted(values):
        if way := drift(values, 1e-3 / tests):
            seen = f"the outcomes get {'better' if way > 0 else 'worse'} through the file, as in training"
            doubts.append(Doubt("assume_one_policy", seen, frozen))
        elif comes_in_runs(values, 5e-4 / tests):
            seen = "good outcomes come in runs, as in training, in a moving average or in one episode's steps"
            doubts.append(Doubt("assume_one_policy", seen, frozen))
    if len(values) > 1 and not np.ptp(values) and float(f"{values[0]:.4g}") != values[0] != round(values[0]):
        seen = f"every episode has the very same outcome, {abs(values[0]):.8g}"
        doubts.append(Doubt("one_scenario", seen, "give each episode its own seed"))
    if repeats_beyond_chance(values):
        doubts.append(COPIES)
    return doubts


def doubts_about_lengths(table: Table, margin: Margin, values: np.ndarray, horizon: int | None) -> list[Doubt]:
    """From a column with each episode's number of steps."""
    for i, lengths in margin.numbers_like(names.LENGTH).items():
        for row in np.flatnonzero(lengths > (horizon or math.inf))[:1]:
            table.ask(margin.lines[row], i, f"the episode is longer than --horizon {horizon}.")
        if np.isfinite(lengths).all() and not was_sorted(values) and drift(lengths, 1e-4) > 0:
            seen = f"by the column {table.names[i]!r}, episodes get longer through the file"
            seen += ", as when the first of many to end are kept"
            return [Doubt("assume_complete", seen, "keep a fixed number from each environment")]
    return []


def sums_of_steps(
    margin: Margin, values: np.ndarray, lengths: np.ndarray, claim: Claim, reading: Reading
) -> np.ndarray:
    """`values` are as the bounds take them."""
    lasts, floor = lengths.cumsum() - 1, declared_floor(claim, claim.horizon)
    if lengths.max() > (claim.horizon or math.inf):
        margin.table.ask(margin.lines[lasts[lengths.argmax()]], None, "the episode is longer than --horizon.")
    if claim.return_min is None and (fault := reward_fault(claim.reward_min, values.min())):
        reading.doubts.append(Doubt(RULED_OUT, fault, "correct it"))
    reading.doubts += doubts_about_rewards(values, lengths, reading.column)
    sums = np.add.reduceat(values, lasts + 1 - lengths)
    if floor is not None and margin.ends is not None and len(sums) > 1 and not claim.assume_complete:
        unfinished = ~margin.ends[lasts] & (lengths != claim.horizon)
        if unfinished[-1] and unfinished.sum() == 1:  # where the recording stopped
            sums[-1], margin.ends[-1] = floor, True
            reading.assumptions.append("the last episode, which has no end, may be any, so it counts as the worst")
    reading.doubts += margin.doubts_about_ends(np.arange(len(values)), lengths, claim.horizon)
    return sums


def read_returns(
    table: Table, layout: Layout, claim: Claim, column: str | None = None, skip_empty: bool = False
) -> Returns:
    """Refuses, with all of the table's questions, unless every one is settled."""
    find_returns_header(table, column)
    index = choose_column(table, column)
    ask_which_way(table, index, claim)
    margin = Margin(table, layout, {index}, glance=20_000)
    read, skipped = read_rows(table, index, margin, skip_empty, claim.count_missing_against)
    reading, lengths = Reading(len(read), table.names[index]), np.ones(len(read), np.int32)
    values = with_missing(table, index, read, claim, reading)

    jumps = np.diff(margin.lines)
    if len(table.names) == 1 and (jumps > 1).any() and (jumps != jumps[0]).any():  # and not just double spacing
        skipped += int((jumps - 1).sum())
        if not skip_empty:
            cure = "If it stands for an episode, put its return in, or NA. If not, give --skip-empty."
            table.ask(margin.lines[:-1][jumps > 1][0] + 1, None, f"it is empty. {cure}")
    if skipped:
        margin.counters = []  # whose gaps that explains
        reading.assumptions.append(f"none of the {skipped:,} rows that were skipped for having no return is an episode")
    reading.doubts += margin.doubts_about_outcomes(read, claim)
    if rows_are_steps(table, index, margin):
        for row in np.flatnonzero(np.isnan(read))[:1]:
            table.fail(margin.lines[row], index, "a step's reward can't be missing. Put the value in.")
        lengths = lengths_of_episodes(table, margin, reading)
        values = sums_of_steps(margin, values, lengths, claim, reading)
    else:
        check_ids(table, margin)
        check_edges(table, index, margin, claim.sign * values, claim)
        reading.doubts += doubts_about_lengths(table, margin, values, claim.horizon)
        if names.NOT_ONE_EPISODE.search(reading.column) and not layout.rows:
            table.questions.append(
                f"{reading.column!r} is named like an average or the best of several episodes, which no bound here is "
                "about. Give single episodes' returns, or --rows episodes if each row is one."
            )
    groups = margin.groups(np.arange(len(read), dtype=np.int32), lengths, reading)
    if table.questions:
        table.refuse_all()
    reading.doubts += doubts_about_columns(table, margin, lengths.cumsum() - lengths, groups is not None)
    reading.doubts += doubts_about_returns(group_means(values, groups))
    if groups is None and COPIES not in reading.doubts:
        reading.doubts += [COPIES] * margin.has_copies(values.view(np.int64), lengths.cumsum() - 1, fewest=8)
    return Returns(values, groups, reading)
