"""A randomised trial: its probabilities are known by design, and its arms can be compared with no learning."""

import math
from typing import Any

import numpy as np
import scipy.special

from pb_certify.certificate.doubts import RULED_OUT, Doubt
from pb_certify.certificate.record import Certificate
from pb_certify.certificate.wording import confidence, round_down, round_up
from pb_certify.errors import refuse
from pb_certify.gaffke import gaffke_bound
from pb_certify.logs.log import Log
from pb_certify.logs.probabilities import fixed_table
from pb_certify.logs.settings import LogSettings
from pb_certify.policies import Label
from pb_certify.tables import names
from pb_certify.tables.cells import category_of, read_number
from pb_certify.tables.episodes import group_means

MOST_ARMS = 10  # that are compared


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


def check_allocation(log: Log, chances: np.ndarray) -> None:
    """State the design, and test the arms' counts against it. Blocks only bring them closer."""
    arms, action = log.labels["action"], log.columns["action"]
    drawn = action if log.groups is None else action[log.starts][np.unique(log.groups, return_index=True)[1]]
    counts, ratio = np.bincount(drawn, minlength=len(arms)), ":".join(f"{x:.3g}" for x in chances / chances.min())
    log.reading.assumptions.append(
        f"the arms {', '.join(map(repr, arms))} were allocated at random in the ratio {ratio}, by chance alone or in "
        "blocks or strata that all have that ratio, and each row has the arm that was allocated"
    )
    tails = np.minimum(
        scipy.special.bdtr(counts, len(drawn), chances), scipy.special.bdtrc(counts - 1, len(drawn), chances)
    )
    if tails.min() < 5e-4 / len(arms):
        seen = f"the arms have {':'.join(map(str, counts))} patients, which the ratio {ratio} does not explain"
        log.reading.doubts.append(Doubt(RULED_OUT, seen, "give the trial's own, as in --randomized drug=2 placebo=1"))


def arms_are_comparable(log: Log) -> bool:
    """One decision, with chances that are the same for everyone, and no group in two arms."""
    if not (log.one_step and 1 < len(log.labels.get("action", ())) <= MOST_ARMS):
        return False
    action = log.columns["action"]
    if log.groups is not None and fixed_table(log.groups, 0 * action, action + 1.0) is None:
        return False
    return fixed_table(0 * action, action, log.columns["behavior_prob"]) is not None


def compare_arms(certificate: Certificate, log: Log, settings: LogSettings) -> list[dict[str, Any]]:
    """Each arm against the control, from all patients: a lower bound on its mean less an upper one on the control's.

    Given who got which arm, each arm is a sample of its own, so this needs no probabilities. The arms share delta.
    """
    arms, action, reward = log.labels["action"], log.columns["action"], log.columns["reward"]
    control, floor, ceiling = control_arm(arms, settings.compare_with), settings.floor, settings.ceiling
    lost, share, found = log.lost, settings.delta / len(arms), []
    if lost is not None and ceiling is None:
        return []
    reward = np.maximum(reward, -math.inf if floor is None else floor)
    reward = reward if lost is None else np.where(lost & (action == control), ceiling or 0, reward)
    outcomes = [
        group_means(reward[action == a], None if log.groups is None else log.groups[action == a])
        for a in range(len(arms))
    ]
    most = None
    if floor is not None and ceiling is not None and reward.max() <= ceiling:
        most = -gaffke_bound(-outcomes[control], -ceiling, share)
    for a in (a for a in range(len(arms)) if a != control):
        estimate = float(outcomes[a].mean() - outcomes[control].mean())
        bound = None if most is None else gaffke_bound(outcomes[a], floor or 0.0, share) - most
        way = "higher" if settings.sign * estimate > 0 else "lower"
        text = f"Arm {arms[a]!r} against {arms[control]!r}, from all of their patients: "
        text += f"the average {certificate.outcome} is {abs(estimate):,.4g} {way}"
        sure = f"with {confidence(settings.delta)} confidence{' for all arms together' * (len(arms) > 2)}"
        if bound is None:
            text += "; a bound on that needs --return-min and --return-max."
        elif bound > 0:
            text += f"; separately, {sure}, it is better by at least {round_down(bound)}."
        else:
            text += f"; it is not shown to be better, and {sure} it is worse by at most {round_up(-bound)}."
        verdict = None if bound is None else "PASS" if bound > 0 else "NOT SHOWN"
        found.append(
            dict(
                action=arms[a],
                against=arms[control],
                estimate=estimate,
                lower_bound=bound,
                verdict=verdict,
                statement=text,
            )
        )
    return found
