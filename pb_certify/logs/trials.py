"""A randomised trial: its probabilities are known by design, and its arms can be compared with no learning."""

import math
from typing import Any

import numpy as np
import scipy.special

from pb_certify.certificate.doubts import RULED_OUT, Doubt
from pb_certify.certificate.record import Certificate
from pb_certify.certificate.signs import log_choices
from pb_certify.certificate.wording import clipping, confidence, round_down, round_up
from pb_certify.errors import refuse
from pb_certify.gaffke import gaffke_bound
from pb_certify.logs.log import Log
from pb_certify.logs.probabilities import fixed_table, in_bands
from pb_certify.logs.settings import LogSettings
from pb_certify.policies import Label
from pb_certify.tables import names
from pb_certify.tables.cells import category_of, read_number
from pb_certify.tables.episodes import Margin, group_means

MOST_ARMS = 10  # that are compared
LARGEST_ARM = 5_000  # for Buehler's bound, which takes three seconds there


def place_of(word: str, arms: list[Label], flag: str) -> int:
    known = [category_of(arm) or str(arm) for arm in arms]
    if (category_of(word) or word) not in known:
        refuse(f"{flag} names {word!r}, and the file's actions are {', '.join(map(repr, arms[:20]))}.")
    return known.index(category_of(word) or word)


def control_arm(arms: list[Label], chosen: str | None) -> int:
    """By the names alone, and never by the outcomes."""
    if chosen is not None:
        return place_of(chosen, arms, "--compare-with")
    return next((i for i, arm in enumerate(arms) if names.CONTROL.fullmatch(category_of(arm))), 0)


def allocation(pairs: tuple[str, ...], arms: list[Label]) -> np.ndarray:
    """Each arm's chance."""
    weights = np.full(len(arms), math.nan if pairs else 1.0)
    for arm, _, weight in (pair.rpartition("=") for pair in pairs):
        weights[place_of(arm, arms, "--randomized") if arm else 0] = read_number(weight, ".") if arm else math.nan
    if len(pairs) not in (0, len(arms)) or not ((weights > 0) & np.isfinite(weights)).all():
        refuse(
            f"--randomized takes nothing, or a weight above 0 for each arm: {' '.join(f'{arm}=1' for arm in arms[:20])}"
        )
    return weights / weights.sum()


def chance_of(counts: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """For each row of the arms' counts, the smallest binomial tail."""
    sizes = counts.sum(-1, keepdims=True)
    tails = scipy.special.bdtr(counts, sizes, chances), scipy.special.bdtrc(counts - 1, sizes, chances)
    return np.minimum(*tails).min(-1)


def uneven_stratum(margin: Margin, columns: set[int], rows: np.ndarray, drawn: np.ndarray, chances: np.ndarray) -> str:
    """Where the arms have another ratio. Outcomes may depend on the arm, so only columns count whose names say that
    they came before it. Over all of them, chance finds one in under one trial in 10,000."""
    rows, drawn, strata = rows[rows < margin.glance], drawn[rows < margin.glance], []
    for i in sorted(columns & margin.glanced & {*margin.table.columns_like(names.BEFORE_THE_DRAW)}):
        kinds = [margin.keys[i][rows]] if i in margin.keys else []
        kinds += [in_bands(margin.numbers[i][rows])] if np.isfinite(margin.numbers[i][rows]).all() else []
        for kind in (np.unique(kind, return_inverse=True)[1] for kind in kinds):
            np.add.at(counts := np.zeros((kind.max() + 1, len(chances)), int), (kind, drawn), 1)
            strata.append((margin.table.names[i], counts))
    for name, counts in strata:
        if (tails := chance_of(counts, chances)).min() < 5e-5 / len(strata) / counts.size:
            return f"at some values of {name!r}, the arms have {':'.join(map(str, counts[tails.argmin()]))} patients"
    return ""


def check_allocation(log: Log, chances: np.ndarray, margin: Margin, columns: set[int]) -> None:
    """State the design, and test the arms' counts against it. Blocks only bring them closer."""
    draws = slice(None) if log.groups is None else log.starts[np.unique(log.groups, return_index=True)[1]]
    arms, drawn = log.labels["action"], log.columns["action"][draws]
    counts, ratio = np.bincount(drawn, minlength=len(arms)), ":".join(f"{x:.3g}" for x in chances / chances.min())
    log.reading.assumptions.append(
        f"the arms {', '.join(map(repr, arms))} were allocated at random in the ratio {ratio}, by chance alone or in "
        "blocks or strata that all have that ratio, and each row has the arm that was allocated"
    )
    if chance_of(counts, chances) < 5e-4 / len(arms):
        seen = f"the arms have {':'.join(map(str, counts))} patients, which the ratio {ratio} does not explain"
        log.reading.doubts.append(Doubt(RULED_OUT, seen, "give the trial's own, as in --randomized drug=2 placebo=1"))
    elif seen := uneven_stratum(margin, columns, log.columns["row"][draws], drawn, chances):
        cure = "give each patient's own chance in a column behavior_prob, in place of --randomized"
        log.reading.doubts.append(Doubt("assume_recorded_probs", f"{seen}, against the ratio {ratio}", cure))


def arms_are_comparable(log: Log) -> bool:
    """One decision, with chances that are the same for everyone, and no group in two arms."""
    if not (log.one_step and 1 < len(log.labels.get("action", ())) <= MOST_ARMS):
        return False
    action = log.columns["action"]
    if log.groups is not None and fixed_table(log.groups, 0 * action, action + 1.0) is None:
        return False
    return fixed_table(0 * action, action, log.columns["behavior_prob"]) is not None


def buehler_bound(x: int, n: int, y: int, m: int, delta: float, steps: int = 2_000) -> float:
    """A lower bound on p - q, from x of n at the rate p and y of m at the rate q.

    Results are ranked by an approximate bound that rises with x and falls with y. The exact one is the least p - q at
    which a result that ranks this high has a chance above delta. That chance rises with p and falls with q, so each
    cell of a grid of rates counts with its corner of most chance, and with its corner of least p - q.
    """
    rates = np.sin(np.linspace(0, np.pi / 2, steps + 1)) ** 2  # closer where the spread is small

    def margins(size: int) -> np.ndarray:
        """From each count's rate down to its Clopper-Pearson limit."""
        k = np.arange(1, size + 1)
        return np.append(0, k / size - scipy.special.betaincinv(k, size + 1 - k, delta))

    def chances(size: int) -> np.ndarray:
        k, p = np.arange(size + 1), rates.clip(1e-300, 1 - 1e-16)[:, None]
        return np.exp((log_choices(size, k) + k * np.log(p) + (size - k) * np.log1p(-p)).clip(-300))

    def ranks(other: int) -> np.ndarray:
        return np.arange(n + 1) / n - other / m - np.hypot(below, above[other])

    below, above = margins(n), margins(m)[::-1]
    own = ranks(y)[x] - 1e-12
    fewest = np.array([ranks(other).searchsorted(own) for other in range(m + 1)])  # the least x that ranks as high
    at_least = chances(n)[:, ::-1].cumsum(1)[:, n - fewest[fewest <= n]]
    likely = at_least @ chances(m)[:, fewest <= n].T > delta * (1 - 1e-9)  # (p, q)
    return float((np.append(0, rates)[likely.argmax(0)] - np.append(rates[1:], 1))[likely.any(0)].min())


def seen_in_arm(certificate: Certificate, cases: int, total: float, lost: int) -> str:
    if certificate.yes_or_no:
        seen = f"{total:,.0f} of {cases:,} ({total / max(cases, 1):.{max(1, len(str(cases)) - 2)}%})"
    else:
        seen = f"an average of {total / max(cases, 1):,.5g} in {cases:,}"
    return (seen if cases else "none") + f", and {lost:,} more with no outcome" * (lost > 0)


def compare_arms(certificate: Certificate, log: Log, settings: LogSettings) -> list[dict[str, Any]]:
    """Each arm against the control, from all patients. Beyond the reach of Buehler's bound, it is a lower bound on the
    arm's mean less an upper one on the control's.

    Given who got which arm, each arm is a sample of its own, so this needs no probabilities. The arms share delta.
    """
    arms, action, reward = log.labels["action"], log.columns["action"], log.columns["reward"]
    control, floor, ceiling = control_arm(arms, settings.compare_with), settings.floor, settings.ceiling
    lost, share, found = np.zeros(len(action), bool) if log.lost is None else log.lost, settings.delta / len(arms), []
    if lost.any() and ceiling is None:
        return []
    tallies = (np.bincount(action, each) for each in (~lost, settings.sign * reward * ~lost, lost))
    seen: list[Any] = [dict(cases=int(n), total=float(x), lost=int(k)) for n, x, k in zip(*tallies, strict=True)]
    reward = np.maximum(reward, -math.inf if floor is None else floor)
    reward = np.where(lost & (action == control), ceiling or 0, reward)
    outcomes = [
        group_means(reward[action == a], None if log.groups is None else log.groups[action == a])
        for a in range(len(arms))
    ]
    most, method = None, None
    if floor is not None and ceiling is not None and reward.max() <= ceiling:
        most = -gaffke_bound(-outcomes[control], -ceiling, share)
        binary = (
            certificate.yes_or_no and log.groups is None and {settings.sign * floor, settings.sign * ceiling} == {0, 1}
        )
        method = "buehler" if binary and max(map(len, outcomes)) <= LARGEST_ARM else "gaffke"
    for a in (a for a in range(len(arms)) if a != control):
        estimate = float(outcomes[a].mean() - outcomes[control].mean())
        bound = None if most is None else gaffke_bound(outcomes[a], floor or 0.0, share) - most
        sure = f"with {confidence(settings.delta)} confidence{' for all arms together' * (len(arms) > 2)}"
        if method == "buehler":
            (x, n), (y, m) = ((int((outcomes[i] == ceiling).sum()), len(outcomes[i])) for i in (a, control))
            bound = buehler_bound(x, n, y, m, settings.delta / (len(arms) - 1))
            sure += ", if the outcome is always 0 or 1,"
        verdict = None if bound is None else "PASS" if bound > 0 else "NOT SHOWN"
        way = "higher" if settings.sign * estimate > 0 else "lower"
        both = ", against ".join(seen_in_arm(certificate, **seen[i]) for i in (a, control))
        text = (
            f"Arm {arms[a]!r} is {'not ' * (verdict != 'PASS')}shown to be better than {arms[control]!r}, from all of "
            f"their patients: {both}. "
            f"{'With missing outcomes counted against it, its' if lost.any() else 'Its'} "
            f"average {certificate.outcome}{clipping(certificate)} is {abs(estimate):,.4g} {way}; "
        )
        if bound is None:
            text += "a bound on that needs --return-min and --return-max."
        else:
            size = f"better by at least {round_down(bound)}" if bound > 0 else f"worse by at most {round_up(-bound)}"
            text += f"{sure} it is {size}."
        about = dict(action=arms[a], against=arms[control], seen=seen[a], seen_against=seen[control], method=method)
        found.append(about | dict(estimate=estimate, lower_bound=bound, verdict=verdict, statement=text))
    return found
