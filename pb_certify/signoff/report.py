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
from pb_certify.signoff.tries import in_words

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


def seen_in(check: Check) -> tuple[float | None, str]:
    """The average of all episodes that were played, even after the check was decided, and what was seen in words.
    There is no average if it can't be held against the threshold."""
    need, raw = check.need, np.array(check.raw)
    if not len(raw):
        return None, "no episode"
    whole = check.lines is not None or len(check.values) == len(raw)
    later = need.counts(raw) if need.kind == "rate" else raw.clip(*need.span) if need.clip else raw
    if need.clip and need.baseline and not whole:  # only the unclipped differences are kept
        return None, f"an unclipped average of {shown_value(need, mean_of(check.raw))} in {len(raw):,} episodes"
    mean = mean_of(check.values) if whole else float(np.sort(later).mean())
    if whole and len(check.values) < len(raw):
        groups = f"{len(check.values):,} groups of {len(raw):,} episodes"
        return mean, f"{shown_value(need, mean)}, as the average of {groups}"
    if need.kind == "rate":
        return mean, f"{later.sum():,} of {len(raw):,} episodes ({shown_value(need, mean)})"
    return mean, f"an average of {shown_value(need, mean)} in {len(raw):,} episodes"


def margin_of(need: Requirement, gap: float) -> str:
    scale = 100 if need.kind == "rate" else 1
    size = round_down(float(f"{scale * gap:.12g}"), 3).lstrip("-")
    unit = f" percentage point{'s' * (size != '1')}" * (scale > 1)
    return f"{size}{unit} {'better' if gap > 0 else 'worse'} than required" if gap else "just what is required"


def with_cells(check: Check, result: dict[str, Any]) -> dict[str, Any]:
    """A check's result, with its numbers as the page shows them. A check that stopped as soon as it was decided has
    its bound next to the threshold, however far the truth is, so that bound is left to its statement."""
    need, failed, worst_one = check.need, result["opposite_bound"] is not None, ""
    sign, end = (-need.sign, result["opposite_bound"]) if failed else (need.sign, result["bound"])
    for worst in result["worst"][:1] if len(np.unique(check.raw)) > 1 else ():
        which = f"number {worst['episode']}" if check.lines is None else f"in line {worst['episode']}"
        worst_one = (
            f"The worst episode, {which}, had a {need.each} of {told_apart(worst['value'], [limit_of(need)], 5)}."
        )
    stopped = check.lines is None and check.verdict != "NOT SHOWN" and not len(check.values) == check.least > 1
    mean, seen = seen_in(check)
    mean, end = None if check.void else mean, None if stopped else end
    gap = None if mean is None else need.sign * (mean - need.threshold)
    return result | dict(
        seen=seen, mean=mean, gap=gap, spare=gap is not None and margin_of(need, gap), stopped=stopped, end=end,
        shown=end is not None and f"{'at least' if sign > 0 else 'at most'} {shown_value(need, end, sign)}",
        clip_note=check.clip_note(), dots=dots_of(check), worst_one=worst_one,
    )  # fmt: skip


def since_changed(record: dict[str, Any], needs: list[Requirement]) -> Iterator[dict[str, Any]]:
    """Each requirement that failed in another try, with its conditions that are gone and what is now in its place."""
    failed = dict.fromkeys(pair for other in record["earlier"] for pair in other["failed"])
    for text in dict(failed.keys()):
        gone = [condition for own, condition in failed if own == text and condition not in record["conditions"]]
        if gone or text not in map(in_words, needs):
            yield dict(text=text, gone=gone, now=[need for need in needs if text.startswith(f"{need.quantity} is at ")])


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
    sections, parts, needs = [], [], list(dict.fromkeys(check.need for check in checks))
    for number, need in enumerate(needs, 1):
        rows = [with_cells(*pair) for pair in zip(checks, record["checks"], strict=True) if pair[0].need == need]
        x = scale_for([need.threshold, *(row[key] for row in rows for key in ("mean", "end"))])
        sections.append(dict(number=number, need=need, rows=rows))
        for place, verdict in enumerate(sorted({row["verdict"] for row in rows})):  # FAIL, NOT SHOWN, PASS
            own = sorted((row for row in rows if row["verdict"] == verdict), key=lambda row: row["gap"] or 0)
            episodes = [episode for row in own for episode in row["worst"]]
            worst: dict[str, Any] = min(episodes, key=lambda episode: need.merit * episode["value"], default={})
            parts.append(sections[-1] | dict(rows=own, verdict=verdict, first=not place, x=x, worst=worst))
    return render_page(
        "signoff.html", record=record, sections=sections, parts=parts, sure=confidence(record["delta"]),
        changed=list(since_changed(record, needs)), confidence=confidence,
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
        lines.append(f"{check.verdict:<9}  {check.need.name} ({check.condition}), seen: {seen_in(check)[1]}")
        lines.append(f"{'':<11}{result['statement']}")
    if record["verdict"] == "PASS" and record["min_episodes"] == 1 and not record["episodes_file"]:
        lines.append(
            "A check stops once it is clear, with its bound near the threshold: for margins, set min_episodes."
        )
    if record["tries"] > 1:
        lines.append(f"This is one of {record['tries']} tries, and each has its own chance of a wrong PASS.")
    lines += [f"This also assumes that {doubt}." for doubt in record["assumptions"]]
    return "\n".join([*lines, f"{record['verdict']}: {record['statement']}"])
