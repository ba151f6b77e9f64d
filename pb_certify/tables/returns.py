"""A certificate from a file of returns."""

import itertools
import math
import re
from collections import defaultdict

import numpy as np

from pb_certify.bounds import episodes_for_tail, exponent_of
from pb_certify.certificate.signs import REPEATS, drift, is_sorted, repeats_beyond_chance
from pb_certify.certificate.wording import Certificate, add_bounds, blank_certificate, conclude, warn
from pb_certify.commands.options import FLOOR_FLAGS, Args, declared_floor, require_floor, require_tail_episodes
from pb_certify.errors import refuse, tell
from pb_certify.files import file_sha256
from pb_certify.tables.sheet import MISSING, ONE_COLUMN, Sheet, is_number, plain_name, split_line

RETURN_NAME = re.compile(r"return|reward|^score$|^value$|^r$")
SUMMARY_ROW = re.compile(r"\W*((grand |sub)?totals?|sum|mean|average|avg|median|std|min|max)\W*", re.IGNORECASE)
NO_RETURN = re.compile(rf"{MISSING.pattern}|none|nil|missing|undefined|error|crashed|failed|timeout", re.IGNORECASE)
ONE_EPISODE = "Remove it: each row must be one episode."
IF_EMPTY = (
    "If the row is an episode, put its return in. If it only holds other metrics, as in a W&B export, give "
    "--skip-empty."
)
IF_STEPS = "If rows are steps, add up each episode's rewards, or use `certify.py logs`."


def find_returns_header(sheet: Sheet, column: str | None) -> None:
    """Find the separator and the header, below any titles and comments. One number a line needs neither."""
    if sheet.named_columns:
        return
    lines = {
        number: line
        for number, line in sheet.head.items()
        if not re.match(r'"?(#(?![,;\t])|sep=)', line) or MISSING.fullmatch(line.strip())
    }
    splits = {mark: {number: split_line(line, mark) for number, line in lines.items()} for mark in "\t;|," + ONE_COLUMN}
    marks = "\t" if sheet.kind else splits
    common = [mark for mark in marks if 2 * sum(mark in line for line in lines.values()) > len(lines)]
    separator = (common or [ONE_COLUMN])[0]
    rows = splits[separator]

    def has_value(row: list[str]) -> bool:
        return any(is_number(cell) for cell in row) or (len(row) == 1 and bool(re.match(r"\W*\d", row[0])))

    def is_wanted(name: str) -> bool:
        return plain_name(name) == plain_name(column) if column else bool(RETURN_NAME.search(plain_name(name)))

    first = next((number for number, row in rows.items() if has_value(row)), None)
    if first is None:
        refuse(f"{sheet.path} has no rows of numbers: it needs one return a line, or a column of them.")
    above = [number for number in rows if number < first and not NO_RETURN.fullmatch("".join(rows[number]))]
    if separator == "," and not any(len(rows[number]) > 1 for number in above):
        values = [line for number, line in lines.items() if number >= first]
        if 2 * sum(map(is_number, values)) > len(values) and any(re.search(r",\d", line) for line in values):
            if not (sheet.decimal or any(is_wanted(lines[number]) for number in above)):
                cure = "Add a header, or give the decimal mark: --decimal , or --decimal ."
                sheet.fail(first, None, f"{lines[first]!r} may be one number or two. {cure}")
            separator, rows = ONE_COLUMN, splits[ONE_COLUMN]
    headers = [number for number in above if len(rows[number]) >= min(len(rows[first]), 2)]
    if named := [number for number in headers if any(map(is_wanted, rows[number]))]:
        sheet.set_header(named[-1], separator, rows[named[-1]])
    elif headers:  # the top of the last block of text, so that a damaged first value is not taken for the header
        line = max(number for number in headers if number - 1 not in headers)
        sheet.set_header(line, separator, rows[line])
    elif len(rows[first]) == 1:
        sheet.set_header(min(rows) - 1, separator, [""])
    elif rows[first] == ["", "0"]:  # a pandas Series with its index
        sheet.set_header(first, separator, ["", "value"])
    else:
        sheet.fail(first, None, f"there are {len(rows[first])} columns and no header. Name them in a line above.")


def choose_column(sheet: Sheet, column: str | None) -> int:
    cure = "Name the returns with --column."
    if sheet.names[:5] == ["condition", "episode", "seed", "length", "return"]:
        refuse(f"{sheet.path} is a sign-off's, whose outcomes chose when to stop: use `certify.py policy` instead.")
    if column:
        return sheet.find_column(column, cure)
    names = [plain_name(name) for name in sheet.names]
    if {"episode", "step", "action", "reward"} <= set(names):
        refuse(f"{sheet.path} seems to have a row for each step: use `certify.py logs`. If not, give --column.")
    extremes = [name.upper().endswith(("__MIN", "__MAX")) for name in sheet.names]  # W&B adds these to each metric
    found = [i for i, name in enumerate(names) if len(names) == 1 or (RETURN_NAME.search(name) and not extremes[i])]
    if len(found) != 1:
        sheet.fail(sheet.header_line, None, f"it is not clear which of {sheet.listing()} holds the returns. {cure}")
    return found[0]


def check_rows_are_episodes(sheet: Sheet, lines: np.ndarray, others: dict[int, np.ndarray]) -> None:
    """`others` has a hash of each cell in the columns that could show steps, or episodes that were pasted twice."""
    for column, cells in others.items():
        name = plain_name(sheet.names[column])
        _, firsts, places = np.unique(cells, return_index=True, return_inverse=True)
        again = np.flatnonzero((firsts[places] != np.arange(len(cells))) & (cells != hash("")))
        if not len(again) or (len(firsts) == 1 and name in ("id", "done", "step", "timestep", "t")):
            continue
        same = f"the value is in {sheet.place(lines[firsts[places[again[0]]]])} too"
        if name == "seed":
            sheet.warnings.append(f"the column {sheet.names[column]!r} repeats: episodes with one seed count as one")
        elif column in sheet.id_columns():
            cure = "If rows were pasted twice, keep each once. If they are separate episodes, give each its own id."
            sheet.fail(lines[again[0]], column, f"{same}, so episode ids repeat. {IF_STEPS} {cure}")
        elif name == "done" or [*cells[:3]] in ([hash(str(k + i)) for i in range(3)] for k in (0, 1)):
            sheet.fail(lines[again[0]], column, f"{same}, as it would be in steps. {IF_STEPS} If not, rename it.")


def read_returns_column(sheet: Sheet, column: str | None, skip_empty: bool) -> tuple[np.ndarray, str]:
    find_returns_header(sheet, column)
    index, width = choose_column(sheet, column), len(sheet.names)
    telling = [i for i, name in enumerate(sheet.names) if plain_name(name) in ("seed", "done", "step", "timestep", "t")]
    parts, numbers, hashes, skipped = [], [], defaultdict(list), 0
    for lines, cells in sheet.chunks():
        for place, cell in enumerate(cells if width > 1 else ()):
            if SUMMARY_ROW.fullmatch(cell) and cell != cells[place % width]:
                fault = f"{cell!r} seems to mark a summary of other rows"
                sheet.fail(lines[place // width], None, f"{fault}. {ONE_EPISODE}")
        kept = np.array([not skip_empty or bool(cell.strip()) for cell in cells[index::width]])
        values = list(itertools.compress(cells[index::width], kept))
        sheet.settle_decimal(lines[kept], {index: values})
        parts.append(sheet.numbers(lines[kept], index, values, IF_EMPTY))
        numbers.append(lines[kept])
        skipped += len(kept) - len(values)
        for other in {*sheet.id_columns(), *telling} - {index}:
            hashes[other].append(np.array([hash(cell.strip()) for cell in cells[other::width]])[kept])
    returns, lines = np.concatenate(parts), np.concatenate(numbers)
    if not len(returns):
        refuse(f"{sheet.path} has no value in the column {sheet.names[index]!r}.")
    check_rows_are_episodes(sheet, lines, {other: np.concatenate(found) for other, found in sorted(hashes.items())})
    check_edges(sheet, index, lines, returns)
    if skipped:
        sheet.warnings.append(f"{skipped:,} rows with no return were skipped; if any was an episode, no bound holds")
    elif width == 1 and len(gaps := lines[:-1][np.diff(lines) > 1]):
        cure = "if it stands for an episode, put its return in"
        sheet.warnings.append(f"{sheet.place(gaps[0] + 1)} is empty, and was skipped ({len(gaps):,} such gaps); {cure}")
    return returns, sheet.names[index]


def check_edges(sheet: Sheet, index: int, lines: np.ndarray, returns: np.ndarray) -> None:
    """The first value may be a header, and the last a total."""
    scaled = np.ldexp(returns, -exponent_of(returns))
    others, last = scaled[:-1], scaled[-1]
    if np.count_nonzero(others) > 10 and abs(last) > 5 * abs(others).max() and math.isclose(last, others.sum()):
        sheet.fail(lines[-1], index, f"the last value is the sum of the others. {ONE_EPISODE}")
    zeros = [line for line, text in sheet.head.items() if text.strip('" ') == "0"]
    if not sheet.named_columns and zeros[:1] == [1] and (len(zeros) == 1 or scaled.mean() < 0):
        sheet.warnings.append("the first line, 0, counts as an episode; if pandas wrote it as the header, remove it")


def read_returns(path: str, column: str | None = None, decimal: str | None = None) -> tuple[np.ndarray, str]:
    """The returns in a file, in its order, and the name of their column."""
    sheet = Sheet(path, decimal)
    found = read_returns_column(sheet, column, skip_empty=False)
    for warning in sheet.warnings:
        tell(f"warning: {warning}.")
    return found


def doubts_about_returns(returns: np.ndarray, column: str) -> list[str]:
    """Signs that these are not single episodes of one frozen policy."""
    doubts = []
    if re.search(r"mean|avg|average|smooth|best|max", column, re.IGNORECASE):
        kind = "the best of several" if re.search("best|max", column, re.IGNORECASE) else "averages"
        doubts.append(f"the column {column!r} seems to hold {kind}, and the statements are about single episodes")
    if is_sorted(returns):
        doubts.append("the returns are sorted, which does no harm, or else they drift as they do in training")
    elif abs(trend := drift(returns)) > 3.3:  # chance gives that once in 1,000 files
        way = "up" if trend > 0 else "down"
        doubts.append(
            f"the returns drift {way} through the file, as in training; if the policy changed, no bound holds"
        )
    if repeats_beyond_chance(returns):
        doubts.append(REPEATS)
    return doubts


def returns_certificate(returns: np.ndarray, args: Args) -> Certificate:
    certificate = blank_certificate(args, "returns", declared_floor(args, args.horizon), gamma=None)
    certificate["assumptions"].append(
        "the returns are from independent episodes of one frozen policy, with none left out"
    )
    returns = np.sort(returns)  # so that not even a sum's last digit depends on the order
    add_bounds(certificate, returns[:0], returns, returns)
    length = f"up to {args.horizon:,} steps, " if args.horizon else "length and "
    conclude(certificate, f"the policy behind this file ({length}discount as recorded)")
    return certificate


def certify_returns(args: Args) -> Certificate:
    floor = declared_floor(args, args.horizon)
    if floor is None:
        require_floor(args, "threshold cvar")
    sheet = Sheet(args.source, args.decimal, args.encoding, args.sheet)
    returns, column = read_returns_column(sheet, args.column, args.skip_empty)
    if floor is None and len(returns) < (needed := episodes_for_tail("quantile", args.quantile or 0.05, args.delta)):
        other = f"With a floor, any number bound the mean: {FLOOR_FLAGS}."
        refuse(f"{args.source} has {len(returns):,} returns, and at least {needed:,} are needed. {other}")
    require_tail_episodes(args, len(returns))
    if column:
        tell(f"note: the returns are the column {column!r}.")
    certificate = returns_certificate(returns, args)
    certificate.update(source=args.source, source_sha256=file_sha256(args.source), column=column or None)
    for doubt in sheet.warnings + doubts_about_returns(returns, column):
        warn(certificate, doubt)
    return certificate
