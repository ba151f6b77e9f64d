"""A sign-off for its readers: report.html for a reviewer, and a few lines for the terminal."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from pb_certify.certificate.pages import render_page, scale_for
from pb_certify.certificate.wording import confidence, round_down
from pb_certify.signoff.checks import Check, mean_of, shown_value, told_apart
from pb_certify.signoff.plan import Measure, Requirement

MOST_DOTS = 3_000  # of one kind in a plot; beyond that, those that would cover each other are drawn once


def limit_of(need: Requirement) -> float:
    """What a single episode is held against."""
    return need.event[1] if need.kind == "rate" else need.threshold


def dots_of(check: Check) -> dict[str, Any]:
    """Paths in a box of 1,000 by 100, with a dot for each episode, and the height of the limit."""
    values, against = np.append(check.raw, limit_of(check.need)) / 2, check.against()
    heights = 88 - 76 * (values - values.min()) / np.ptp(values) if np.ptp(values) else np.full(len(values), 50)
    places, paths = np.linspace(10, 990, len(against)) + 1j * heights[:-1], {}
    for name, dots in ("against", places[against]), ("others", places[~against]):
        dots = dots if len(dots) <= MOST_DOTS else 4 * np.unique((dots / 4).round())
        paths[name] = "".join(f"M{dot.real:.4g} {dot.imag:.0f}h.01" for dot in dots)
    return paths | dict(limit=f"{heights[-1]:.0f}")


def seen_in_full(check: Check) -> str:
    """Episodes that were played for other checks, after this one was decided, may hold failures too."""
    need, counted, played = check.need, len(check.values), len(check.raw)

    def among(count: int) -> str:
        if need.kind != "rate":
            return f"an average of {shown_value(need, mean_of(values[:count]))} in {count:,} episodes"
        events = int(need.counts(np.array(check.raw[:count])).sum())
        return f"{events:,} of {count:,} episodes ({shown_value(need, events / count)})"

    values = check.values if counted else check.raw
    if not counted or counted == played:
        return among(played) if played else "no episode"
    if check.lines is not None:
        return f"{shown_value(need, mean_of(values))}, as the average of {counted:,} groups of {played:,} episodes"
    decided, values = among(counted), check.raw
    return f"{decided} when it was decided, and {among(played)} in the end{', unclipped' * need.clip}"


def margin_of(need: Requirement, result: dict[str, Any]) -> str:
    """From the bound that decided it to the threshold, in words."""
    scale, unit = (100, " percentage points") if need.kind == "rate" else (1, "")
    if result["opposite_bound"] is not None:
        return f"missed by {round_down(scale * abs(result['opposite_bound'] - need.threshold), 2)}{unit} or more"
    if result["verdict"] == "PASS":
        return f"{round_down(scale * result['margin'], 2)}{unit} to spare"
    return "" if result["margin"] is None else f"{round_down(scale * result['margin'], 2).lstrip('-')}{unit} short"


def with_cells(check: Check, result: dict[str, Any]) -> dict[str, Any]:
    """A check's result, with its numbers as the page shows them."""
    need, failed, worst_one = check.need, result["opposite_bound"] is not None, ""
    sign, end = (-need.sign, result["opposite_bound"]) if failed else (need.sign, result["bound"])
    for worst in result["worst"][:1]:
        which = f"number {worst['episode']}" if check.lines is None else f"in line {worst['episode']}"
        worst_one = (
            f"The worst episode, {which}, had a {need.each} of {told_apart(worst['value'], [limit_of(need)], 5)}."
        )
    seen = "nothing" if result["estimate"] is None else shown_value(need, result["estimate"])
    return result | dict(
        seen=f"{result['events_seen']:,} of {result['episodes_seen']:,}" if need.kind == "rate" else seen,
        shown=end is not None and f"{'at least' if sign > 0 else 'at most'} {shown_value(need, end, sign)}",
        seen_in_full=seen_in_full(check), spare=margin_of(need, result), clip_note=check.clip_note(), end=end,
        dots=dots_of(check), worst_one=worst_one,
    )  # fmt: skip


def taken_on_trust(need: Requirement) -> Iterator[str]:
    """What the plan's author declared for this requirement."""
    if need.clip:
        yield f"A {need.measure} {need.limits} counts as that limit: how far beyond it an episode goes is not judged."
    elif need.limits:
        yield f"No episode can have a {need.measure} {need.limits}. The plan says so, and no test can prove it."
    if need.missing is not None:
        yield f"An episode with no {need.of} counts as {need.missing:.12g}."
    if need.strict:
        yield f"A {need.measure} of exactly {need.event[1]:.12g} does not count as {need.event[0]} it."
    if need.measure == Measure("is_success"):
        yield "Success (is_success) is what an episode's last step reports: 1 for yes, and 0 for no."


def signoff_page(record: dict[str, Any], checks: list[Check]) -> bytes:
    sections, needs = [], list(dict.fromkeys(check.need for check in checks))
    for number, need in enumerate(needs, 1):
        rows = [with_cells(*pair) for pair in zip(checks, record["checks"], strict=True) if pair[0].need == need]
        x = scale_for([need.threshold, *(row[key] for row in rows if row["shown"] for key in ("estimate", "end"))])
        episodes = [episode for row in rows for episode in row["worst"]]
        worst: dict[str, Any] = min(episodes, key=lambda episode: need.merit * episode["value"], default={})
        sections.append(dict(number=number, need=need, rows=rows, x=x, command=worst.get("command")))
    return render_page(
        "signoff.html", record=record, sections=sections, sure=confidence(record["delta"]),
        trusted=list(dict.fromkeys(text for need in needs for text in taken_on_trust(need))),
        voids=list(dict.fromkeys(check.void for check in checks if check.void)),
        as_text=functools.partial(json.dumps, ensure_ascii=False),
    )  # fmt: skip


def condition_line(name: str, facts: dict[str, Any]) -> str:
    line = f"Condition {name}: {facts['env_id']}, up to {facts['horizon']:,} steps"
    for label, values in ("with", facts["env_kwargs"]), ("from the policy's training:", facts["from_training"]):
        line += f"; {label} {json.dumps(values, ensure_ascii=False)}" if values else ""
    return f"{line}."


def signoff_lines(record: dict[str, Any], checks: list[Check]) -> str:
    described = (condition_line(name, facts) for name, facts in record["conditions"].items())
    lines = [record["read"]] if record["episodes_file"] else list(described)
    for check, result in zip(checks, record["checks"], strict=True):
        lines.append(f"{check.verdict:<9}  {check.need.name} ({check.condition}), seen: {seen_in_full(check)}")
        lines.append(f"{'':<11}{result['statement']}")
    if record["tries"] > 1:
        lines.append(f"This is one of {record['tries']} tries, and each has its own chance of a wrong PASS.")
    lines += [f"This also assumes that {doubt}." for doubt in record["assumptions"]]
    return "\n".join([*lines, f"{record['verdict']}: {record['statement']}"])
