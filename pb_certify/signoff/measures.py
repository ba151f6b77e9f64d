"""From the steps of an episode to one number for each of a plan's measures."""

import dataclasses
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from pb_certify.certificate.doubts import Doubt, Question
from pb_certify.signoff.plan import Measure, Requirement
from pb_certify.sim.playing import OTHER_RETURN, Episode, one_number

REDUCE: dict[str, Callable[[list[float]], float]] = {
    "sum": sum,
    "mean": statistics.fmean,
    "min": min,
    "max": max,
    "last": lambda values: values[-1],
}


@dataclasses.dataclass
class Outcome:
    seed: int
    length: int
    totals: dict[Measure, float | None]  # None where no step gave the key
    unclear: list[Measure]  # those that need `over`, and lack it
    cut: bool  # by a time limit that nobody chose
    forbidden: int  # actions that a mask did not allow
    early: bool  # whether the environment truncated it
    doubts: list[Doubt]

    @property
    def mark(self) -> int:
        """Equal for two episodes that came out alike."""
        return hash(repr((self.length, *self.totals.values())))


def total_of(measure: Measure, episode: Episode) -> float | None:
    if measure.is_built_in and measure.of != "return":
        return float(len(episode.rewards) if measure.of == "length" else episode.terminated)
    values = episode.rewards if measure.of == "return" else episode.readings[measure.of]
    if measure == Measure("is_success"):
        return None if episode.last_info.get("is_success") is None else values[-1]
    return one_number(REDUCE[measure.over or "sum"](values), measure.of) if values else None  # a sum may overflow


def is_unclear(measure: Measure, episode: Episode) -> bool:
    """Whether several steps gave a key whose name does not say how they add up. A flag that stays 0 until its last
    value is an event, which the sum, the highest and the last value all tell alike. A key of info that is
    called like one of our own measures leaves open which is meant."""
    if measure.over or measure.of in ("return", "cost", "is_success"):
        return False
    values = episode.readings[measure.of]
    if measure.is_built_in:
        return bool(values) and values[-1] != total_of(measure, episode)
    return len(values) > 1 and (any(values[:-1]) or values[-1] not in (0, 1))


def hides_event(need: Requirement, total: Any) -> Any:
    """Whether episodes with these totals would get off lightly, if a flag for something bad was raised in them."""
    is_bad = need.lower_is_better if need.baseline else need.merit < 0
    return (need.over in ("last", "mean", "min") and bool(is_bad)) & (total < 1) & ~need.counts_against(total)


def brief_event(need: Requirement) -> Doubt:
    fault = f'{need.of!r} is a flag that was raised in an episode, which over = "{need.over}" does not count in full'
    return Doubt("allow_brief_events", fault, 'Write over = "max" to count each such episode')


def doubts_about(need: Requirement, episode: Episode, total: float | None) -> Iterator[Doubt]:
    """Those that could flatter the episode for this requirement."""
    yield from (doubt for doubt in episode.doubts if doubt != OTHER_RETURN or need.of == "return")
    if need.measure.is_built_in or total is None or need.counts_against(total):
        return
    values = episode.readings[need.of]
    if need.of not in episode.last_info and 2 * len(values) >= len(episode.rewards):
        fault = f"most steps of an episode gave {need.of!r} and its last did not, as when a crash returns early"
        yield Doubt("allow_silent_last_step", fault, "Give it in every step")
    if 1 in values and set(values) <= {0, 1} and hides_event(need, total):
        yield brief_event(need)


def over_question(need: Requirement) -> Question:
    answers = dict(
        sum="their total", mean="their average", min="the lowest", max="the highest", last="the last one given"
    )
    if need.measure.is_built_in:
        problem = f"info has a {need.of!r} too, which is not the episode's. Rename that key, unless it is meant"
        return Question("over", problem, answers)
    return Question("over", f"several steps give {need.of!r}, and the requirement does not say which counts", answers)


def missing_cure(need: Requirement) -> str:
    """The value that this suggests counts against the requirement, so that pasting it can't give a false PASS."""
    ask = "Say in the requirement what such an episode counts as"
    if need.kind == "beats":
        return f"{ask}, for either policy: missing = and a number from min to max"
    if need.kind == "rate":
        side, limit = need.event
        beyond = max(1, abs(limit)) * (1 if side == "above" else -1)
        worst = limit + beyond if need.sign < 0 else limit
    else:
        worst = need.min if need.sign > 0 else need.max
    return f"{ask}: missing = {worst:.12g} counts it against the requirement"
