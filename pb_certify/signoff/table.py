"""episodes.csv, a row an episode."""

import csv
from typing import TextIO

from pb_certify.signoff.measures import Outcome
from pb_certify.signoff.plan import Measure, Plan


def as_cell(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name


def column_names(plan: Plan) -> dict[Measure, str]:
    """A measure goes by its key, unless the plan reads that key in several ways."""
    keys = [measure.of for measure in plan.measures]
    return {
        each: each.of if keys.count(each.of) == 1 or not each.over else f"{each.over} {each.of}"
        for each in plan.measures
    }


class EpisodeTable:
    def __init__(self, plan: Plan, file: TextIO) -> None:
        compared = [(need.baseline, need.measure) for need in plan.requirements if need.baseline]
        self.writer, self.compared = csv.writer(file), list(dict.fromkeys(compared))
        own, columns = ["condition", "episode", "seed", "length"], column_names(plan)
        names = [f"info {name}" if name in own else name for name in columns.values()]
        names += [f"{columns[measure]} of {baseline}" for baseline, measure in self.compared]
        self.writer.writerow([*own, *map(as_cell, names)])

    def add(self, condition: str, number: int, played: dict[str | None, Outcome]) -> None:
        own = played[None]
        others = [played[name].totals[measure] if name in played else None for name, measure in self.compared]
        self.writer.writerow([as_cell(condition), number, own.seed, own.length, *own.totals.values(), *others])
