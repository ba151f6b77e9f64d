"""Which of a table's columns has which role in a log."""

import itertools
from collections.abc import Collection

from pb_certify.errors import flag, refuse
from pb_certify.logs.settings import LogSettings
from pb_certify.tables import names
from pb_certify.tables.cells import plain_name
from pb_certify.tables.table import Table, split_line

OTHER_NAMES = {"state": "states observation observations obs", "action": "actions", "reward": "rewards"}
OTHER_CURES = {
    "state": " For measurements or vectors, give --features.",
    "behavior_prob": " For a trial, give --randomized. If the probabilities were not recorded, there can be no "
    "certificate, and --estimate-behavior gives an estimate.",
    "target_prob": " Or give a saved --policy.",
}
CONTINUOUS = (
    "the actions are vectors or fractions, and a policy is learned or looked up only over a few named or numbered "
    "ones. Group them, or bound the logging policy's own return with `certify.py returns`."
)


def find_log_header(table: Table, wanted_names: list[str]) -> None:
    """The header is the line, under the separator, that has the most of the wanted names."""
    if table.named_columns:
        return
    wanted, marks = set(map(plain_name, wanted_names)), table.separators
    lines = [(number, line) for number, line in table.head.items() if not line.startswith(("# ", "sep="))][:50]
    choices = [(number, mark, split_line(line, mark)) for number, line in lines for mark in marks]
    if not choices:
        refuse(f"{table.path} has only comments: it needs a header and a row for each step.")
    table.set_header(*max(choices, key=lambda choice: (len(wanted & set(map(plain_name, choice[2]))), -choice[0])))
    if len(table.names) == 1:  # no name matched, so list the columns under the likeliest separator
        table.set_header(*max(choices[:4], key=lambda choice: len(choice[2])))


def find_log_columns(
    table: Table, settings: LogSettings, wanted: dict[str, str], needed: Collection[str]
) -> dict[str, int]:
    """The place of each role's column. One that is not `needed` may be absent, unless a flag names it."""
    find_log_header(table, [*wanted.values(), *settings.features])
    present = set(map(plain_name, table.names))
    single = present - {plain_name(table.names[i]) for i in table.wide}
    places, absent = {}, []
    for role, name in wanted.items():
        if name == role and plain_name(name) not in present:
            name = next(
                (
                    other
                    for other in OTHER_NAMES.get(role, "").split()
                    if other in (single if role == "state" else present)
                ),
                name,
            )
        if plain_name(name) in present:
            places[role] = table.find_column(name, f"Name it with {flag(role)}-column.")
        elif role in needed or name != role:
            absent.append(f"there is no column {name!r}. Name it with {flag(role)}-column.{OTHER_CURES.get(role, '')}")
    if "action" in needed and places.get("action") in table.wide:
        table.questions.append(CONTINUOUS)
    if absent:
        table.questions += absent[:-1]
        table.fail(table.header_line or 1, None, f"{absent[-1]} The columns are {table.listing() or 'not named'}.")
    for one, other in itertools.combinations(places, 2):
        if places[one] == places[other] and {one, other} != {"behavior_prob", "target_prob"}:
            table.fail(table.header_line or 1, places[one], f"it can't be both the {one} and the {other}.")
    for name in [wanted.get("state", ""), *settings.features]:
        if names.NEXT_STATE.fullmatch(plain_name(name)):
            refuse(f"{name!r} comes after the action, and a policy can only use what is known before it.")
    if CONTINUOUS in table.questions:
        table.refuse_all()
    return {role: i for role, i in places.items() if role in [*needed, "episode"] or i not in table.wide}


def likely_ids(table: Table, settings: LogSettings, places: dict[str, int]) -> int | None:
    """With no column `episode`, the one other that could name the episodes."""
    ids = [i for i in table.columns_like(names.ID) if i not in places.values()]
    others = [i for i in ids if plain_name(table.names[i]) != plain_name(settings.group_column or "")] or ids
    if len(others) > 1:
        table.find_column("episode", "Name it with --episode-column, and whose episode it is with --group-column.")
    return others[0] if others else None
