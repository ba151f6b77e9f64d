"""A sign-off for its readers: report.html for a reviewer, and a few lines for the terminal."""

import functools
import json
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from pb_certify.certificate.pages import COLOURS, inline_image, new_figure, render_page
from pb_certify.certificate.wording import confidence
from pb_certify.signoff.checks import Check, shown_value
from pb_certify.signoff.plan import Requirement

MOST_DOTS = 2_000
THRESHOLD_LINE: Any = dict(color=COLOURS["ink"], linestyle="--", linewidth=1.2)
Results = list[dict[str, Any]]


def label_rows(axes: Axes, results: Results, label: str) -> None:
    names = [result["condition"] for result in results]
    axes.set_yticks(range(len(names)), [name if len(name) <= 18 else name[:17] + "…" for name in names])
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=textwrap.fill(textwrap.shorten(label, 100), 50))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def bound_figure(need: Requirement, results: Results) -> str:
    """For each condition, the average seen and the bound that decided it, beside the threshold."""
    with new_figure(height=1.3 + 0.35 * len(results)) as figure:
        axes = figure.subplots()
        line = axes.axvline(need.threshold, label=f"required: {need.target}", **THRESHOLD_LINE)
        for row, result in enumerate(results):
            if result["bound"] is not None:
                bound = result["bound"] if result["opposite_bound"] is None else result["opposite_bound"]
                colour = COLOURS[result["verdict"]]
                axes.plot([result["estimate"], bound], [row, row], "-o", color=colour, markevery=[0])
                axes.plot(bound, row, "|", color=colour, markersize=14, markeredgewidth=2.5)
        seen = Line2D([], [], marker="o", linestyle="", color="grey", label="seen")
        proved = Line2D([], [], marker="|", linestyle="", color="grey", markersize=10, markeredgewidth=2, label="bound")
        figure.legend(handles=[seen, proved, line], loc="outside upper center", ncols=3, columnspacing=0.8)
        label_rows(axes, results, need.quantity.removeprefix("the "))
        if need.kind == "rate":
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        return inline_image(figure)


def episode_figure(need: Requirement, checks: list[Check], results: Results) -> str:
    """A dot for each episode. Of very many, evenly spaced ranks are drawn, which keeps both extremes."""
    with new_figure(height=1.3 + 0.35 * len(checks)) as figure:
        axes, jitter = figure.subplots(), np.random.default_rng(0)
        for row, check in enumerate(checks):
            values = np.sort(check.raw)
            values = values[np.linspace(0, len(values) - 1, min(len(values), MOST_DOTS)).round().astype(int)]
            heights = row + jitter.uniform(-0.28, 0.28, len(values))
            axes.scatter(values, heights, s=10, color=COLOURS["data"], alpha=0.5, linewidths=0, rasterized=True)
        if need.kind == "rate":
            axes.axvline(need.event[1], label="counted if {} {:.12g}".format(*need.event), **THRESHOLD_LINE)
        else:
            axes.axvline(need.threshold, label=f"required on average: {need.target}", **THRESHOLD_LINE)
        figure.legend(loc="outside upper center")
        label_rows(axes, results, f"{need.each} in an episode")
        return inline_image(figure)


def with_cells(check: Check, result: dict[str, Any]) -> dict[str, Any]:
    """A check's result, with its numbers as a table shows them."""
    need, failed = check.need, result["opposite_bound"] is not None
    sign, bound = (-need.sign, result["opposite_bound"]) if failed else (need.sign, result["bound"])
    side = "at least" if sign > 0 else "at most"
    return result | dict(
        required=need.target,
        clip_note=check.clip_note(),
        seen="none" if result["estimate"] is None else shown_value(need, result["estimate"]),
        shown="nothing" if bound is None else f"{side} {shown_value(need, bound, sign)}",
    )


def signoff_page(record: dict[str, Any], checks: list[Check]) -> bytes:
    rows = [with_cells(check, result) for check, result in zip(checks, record["checks"], strict=True)]
    sections = []
    for number, need in enumerate(dict.fromkeys(check.need for check in checks), 1):
        own = [i for i, check in enumerate(checks) if check.need == need]
        results = [rows[i] for i in own]
        for result in results:
            result["number"] = number
        figures = bound_figure(need, results), episode_figure(need, [checks[i] for i in own], results)
        sections.append(dict(need=need, results=results, figures=figures))
    as_text = functools.partial(json.dumps, ensure_ascii=False)
    sure = confidence(record["delta"])
    return render_page("signoff.html", record=record, rows=rows, sections=sections, sure=sure, as_text=as_text)


def condition_line(name: str, facts: dict[str, Any]) -> str:
    line = f"Condition {name}: {facts['env_id']}, up to {facts['horizon']:,} steps"
    for label, values in ("with", facts["env_kwargs"]), ("from the policy's training:", facts["from_training"]):
        line += f"; {label} {json.dumps(values, ensure_ascii=False)}" if values else ""
    return f"{line}."


def signoff_lines(record: dict[str, Any]) -> str:
    lines = [condition_line(name, facts) for name, facts in record["conditions"].items()]
    lines += [
        f"{check['verdict']:<9}  {check['name']} ({check['condition']}), episodes: {check['episodes']:,}"
        + ("\n" if check["estimate"] is None else f", seen: {check['estimate']:,.5g}\n")
        + f"{'':<11}{check['statement']}"
        for check in record["checks"]
    ]
    lines += [f"This also assumes that {doubt}." for doubt in record["assumptions"]]
    return "\n".join([*lines, f"{record['verdict']}: {record['statement']}"])
