"""The paper's claims, each judged by a fixed rule from the records of our runs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.stats

from benchmark.learning.sepsis_value import ENV_ID as SEPSIS
from benchmark.plotting.aggregate import markdown_row
from benchmark.plotting.records import Record

HUMANOID = "Humanoid-v5"
YES, NO, OPEN = "Supported", "Contradicted", "Can't tell"
MARGIN = 0.02  # a return is no worse than SAC's if it is within this share of it
Verdict = tuple[str, str]  # and its evidence


def cycles(runs: list[Record], name: str) -> list[np.ndarray]:
    return [run.series(f"pac_bayes/{name}")[1] for run in runs]


def informative_early(runs: list[Record]) -> Verdict:
    """In each run's first cycle, Eq. 9 is above half of the mean return."""
    bounds, means = cycles(runs, "paper_bound"), cycles(runs, "empirical_return")
    certificates = [run.series("certificate/lower_bound")[1] for run in runs]
    ends = [
        "{:.2f} to {:.2f}".format(*np.median([each[[0, -1]] for each in curves], axis=0))
        for curves in (bounds, means, certificates)
    ]
    holds = all(bound[0] > mean[0] / 2 for bound, mean in zip(bounds, means, strict=True))
    evidence = "From the first cycle to the last, Eq. 9 goes from {}, the mean from {}, and the certificate from {}"
    return YES if holds else NO, evidence.format(*ends)


def tighter_where_mixing_is_faster(runs: list[Record]) -> Verdict:
    tau, gap, width = (np.concatenate(cycles(runs, name)) for name in ("mixing_time", "uncertainty_term", "r_max"))
    rank = scipy.stats.spearmanr(tau, gap / width).statistic
    evidence = f"Over {len(tau)} cycles, the gap over R has a rank correlation of {rank:.2f} with the mixing time"
    return f"{YES}, by construction" if rank > 0.5 else OPEN, evidence


def never_trivial(runs: list[Record]) -> Verdict:
    bounds, means = (np.concatenate(cycles(runs, name)) for name in ("paper_bound", "empirical_return"))
    evidence = f"Over {len(bounds)} cycles, up to step {max(run.steps for run in runs):,}, Eq. 9 is at least"
    return YES if bounds.min() > 0 else NO, f"{evidence} {np.floor(100 * (bounds / means).min()):.0f}% of the mean"


def beats(ours: list[Record], sac: list[Record], by: float) -> Verdict:
    """Whether our return is above SAC's by that share of it, by Welch's 95% interval. Exact values where known."""
    a, b = ([run.true_value or run.recent_return for run in runs] for runs in (ours, sac))
    if min(len(a), len(b)) < 2:
        return OPEN, f"Too few seeds: {len(a)} of PB-SAC and {len(b)} of SAC"
    interval = scipy.stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    lead, low, high = np.array([np.mean(a) - np.mean(b), *interval]) / abs(np.mean(b))
    evidence = f"PB-SAC is {lead:+.1%} from SAC ({low:+.1%} to {high:+.1%}) after {ours[0].steps:,} steps"
    return YES if low > by else NO if high < by else OPEN, evidence


def explores(results: list[dict[str, Any]], variant: str) -> Verdict:
    """It solves more sparse tasks than SAC on the same seeds, by Fisher's one-sided test at 5%."""
    ours, sac = (
        {(run["task"], run["seed"]): run["solved"] for run in results if run["variant"] == name}
        for name in (variant, "sac")
    )
    shared = [key for key in ours if sac.get(key) is not None]
    a, b = (sum(solved[key] for key in shared) for solved in (ours, sac))
    p = scipy.stats.fisher_exact([[a, len(shared) - a], [b, len(shared) - b]], alternative="greater").pvalue
    return YES if p < 0.05 else OPEN, f"It solves {a} of {len(shared)} sparse runs, and SAC {b} (p = {p:.1g})"


def judged(presets: dict[str, list[Record]], exploration: list[dict[str, Any]]) -> Iterator[tuple[str, str, Verdict]]:
    """Each claim, for each preset that has finished runs to speak of it."""

    def on(env_id: str | None = None) -> Iterator[tuple[str, list[Record], list[Record]]]:
        for preset, records in presets.items():
            runs = [run for run in records if run.finished and env_id in (None, run.env_id)]
            if ours := [run for run in runs if run.exp_name in ("pb_sac", "paper")]:
                yield preset, ours, [run for run in runs if run.exp_name == "sac"]

    for preset, ours, _ in on(SEPSIS):
        yield "The bound is informative early on ICU-Sepsis", preset, informative_early(ours)
    for preset, ours, _ in on():
        yield "It is tighter where mixing is faster", preset, tighter_where_mixing_is_faster(ours)
    for preset, ours, _ in on(HUMANOID):
        yield "It is never trivial on Humanoid", preset, never_trivial(ours)
    for task, claim, by in (
        (SEPSIS, "The return is no worse than SAC's on ICU-Sepsis", -MARGIN),
        ("HalfCheetah-v5", "It is no worse on HalfCheetah", -MARGIN),
        ("Walker2d-v5", "It is no worse on Walker2d", -MARGIN),
        (HUMANOID, "It is better on Humanoid", 0),
    ):
        yield from ((claim, preset, beats(ours, sac, by)) for preset, ours, sac in on(task) if preset != "paper")
    yield "The posterior guides exploration, by injection", "small", explores(exploration, "injection")
    yield "It does so under --pb-explore, which is ours", "small", explores(exploration, "draws")


def table(presets: dict[str, list[Record]], exploration: list[dict[str, Any]]) -> str:
    lines, last = ["| Claim | Settings | Verdict | Evidence |", "|---" * 4 + "|"], ""
    for claim, preset, verdict in judged(presets, exploration):
        lines.append(markdown_row([claim * (claim != last), preset, *verdict]))
        last = claim
    return "\n".join(lines)
