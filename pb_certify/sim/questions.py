"""What a simulator leaves open or speaks against, and the one flag or key of a plan that settles each."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any

from pb_certify.errors import flag, refuse

# What a user takes on with each flag or key.
ASSUMPTIONS = {
    "assume_independent": "episodes are independent",
    "one_scenario": "no other scenario matters",
    "allow_forbidden_actions": "a forbidden action does what the simulator makes of it",
    "assume_floor": "the floor holds in these conditions",
    "allow_same_conditions": "the environment uses each condition's arguments",
}
Spelling = Callable[[str, Any], str]


def as_flag(key: str, value: Any) -> str:
    return flag(key) if value is True else f"{flag(key)} {value}"


def as_plan_line(key: str, value: Any) -> str:
    return f"{key} = {json.dumps(value)}"


@dataclasses.dataclass(frozen=True)
class Doubt:
    """Something that speaks against one of ASSUMPTIONS."""

    key: str
    fault: str
    cure: str

    @property
    def assumption(self) -> str:
        return f"{ASSUMPTIONS[self.key]} (although {self.fault})"

    def text(self, spell: Spelling) -> str:
        return f"{self.fault}. {self.cure}, or add {spell(self.key, True)} to assume that {ASSUMPTIONS[self.key]}"


@dataclasses.dataclass(frozen=True)
class Question:
    """Something whose meaning only the user knows. `answers` has each value of the key, and what it would mean."""

    key: str
    problem: str
    answers: dict[Any, str]

    def text(self, spell: Spelling) -> str:
        lines = [f"\n    {spell(self.key, value)}  # {meaning}" for value, meaning in self.answers.items()]
        return f"{self.problem}. Add one of these:{''.join(lines)}"


def assumptions_behind(doubts: Iterable[Doubt], assumed: Iterable[str]) -> list[str]:
    """A sentence for each assumption that the user took on, with what was seen against it."""
    against = {key: [doubt.assumption for doubt in doubts if doubt.key == key] for key in assumed}
    return [text for key, texts in against.items() for text in texts or [f"{ASSUMPTIONS[key]} (as you declared)"]]


def refuse_open(texts: Iterable[str]) -> None:
    """One refusal for all that is open, if anything is."""
    found = list(dict.fromkeys(texts))
    if len(found) > 1:
        refuse(f"{len(found)} things are open:" + "".join(f"\n- {text}" for text in found))
    if found:
        refuse(found[0])
