"""Ordinary mistakes in a log that would make a certificate false, as far as the log itself can show them."""

import hashlib
import math
from typing import Any

import numpy as np
import scipy.special

from pb_certify.certificate.signs import REPEATS, centred_ranks, repeats_beyond_chance
from pb_certify.errors import refuse
from pb_certify.logs.features import FEATURE
from pb_certify.logs.gaps import gaps_in_words
from pb_certify.logs.log import Log

MOST_PAIRS = 10_000_000  # of a state and an action
EXACT = 1e-6  # probabilities that agree this well count as equal
BETS = 0.5 ** np.arange(1, 13)
SURPRISE = 1e6  # a check that withholds a certificate errs in one log in so many


def fixed_table(state: np.ndarray, action: np.ndarray, values: np.ndarray) -> np.ndarray | None:
    """(states, actions): the one value that each pair has, and 0 for a pair never seen. None if a pair has several."""
    shape = int(state.max()) + 1, int(action.max()) + 1
    if math.prod(shape) > MOST_PAIRS:
        return None
    table = np.zeros(shape)
    table[state, action] = values
    return table if np.allclose(table[state, action], values, rtol=EXACT, atol=0) else None


def half_units(values: np.ndarray) -> np.ndarray:
    """How far rounding can have moved each probability, by the decimals or the significant digits that all show."""
    distinct, place = np.unique(values, return_inverse=True)
    slack, first_digit = np.zeros(len(distinct)), np.floor(np.log10(np.where(distinct > 0, distinct, 1e-9))) + 1
    for scale in 1.0, 10**first_digit:
        for unit in (scale * 10.0**-digits for digits in range(1, 6)):
            if np.allclose(distinct / unit, (distinct / unit).round(), rtol=2e-7, atol=0):
                slack = np.maximum(slack, unit / 2)
                break
    return np.where(distinct < 1, slack, 0)[place]


def rounded_sum(log: Log, name: str, slack: np.ndarray) -> float | None:
    """A state's total probability, if totals miss 1 as by rounding, and no unseen action explains it."""
    action = log.columns["action"]
    state = log.columns.get("state", np.zeros_like(action))
    table, slacks = fixed_table(state, action, log.columns[name]), fixed_table(state, action, slack)
    if table is None or slacks is None:
        return None
    sums, visits = table.sum(1), np.bincount(state)
    off = (abs(sums - 1) > EXACT) & (abs(sums - 1) < slacks.sum(1) - 1e-12)
    unexplained = off & ((sums > 1) | (np.minimum(sums, 1) ** visits < 0.01 / len(sums)))
    if unexplained.any() or visits[off].sum() > len(state) / 2:
        return float(sums[np.argmax(off * visits)])
    return None


def allow_for_rounding(log: Log) -> None:
    """Where the probabilities were visibly rounded, move each to the end of its range that lowers every bound."""
    for name in (name for name in ("behavior_prob", "target_prob") if name in log.columns):
        values, slack = log.columns[name], half_units(log.columns[name])
        if not slack.any():
            continue
        if "action" in log.columns and (total := rounded_sum(log, name, slack)) is not None:
            if name == "behavior_prob":
                log.columns["rounding"] = slack
            else:
                log.columns[name] = np.maximum(values - slack, 0)
            log.warnings.append(
                f"{name} is rounded: a state's probabilities sum to {total:.6g}. The bounds allow for that, and are "
                "lower for it; save the probabilities with all their digits"
            )
        elif name == "behavior_prob" and len(np.unique(values)) > 20 and (slack > 0.05 * values).any():
            log.warnings.append(f"{name} has few digits; if it was rounded, the bounds may be too high")


def overused_action(log: Log) -> str | None:
    """If the logged probabilities are true, 1(action = a) / probability averages at most 1 for every action a."""
    if "action" not in log.columns or not (action := log.columns["action"]).any():
        return None
    counts, odds = np.bincount(action), 1 / np.maximum(log.behavior(), 1e-100) - 1
    wealth = [np.bincount(action, np.log1p(bet * odds)) + (len(action) - counts) * math.log1p(-bet) for bet in BETS]
    if np.max(wealth) <= math.log(SURPRISE * np.size(wealth)):
        return None
    worst = int(np.max(wealth, 0).argmax())
    which = f"the action {log.labels['action'][worst]!r}" if "action" in log.labels else "one action"
    times = (odds + 1)[action == worst].sum() / len(action)
    return f"{which} was taken {times:.3g} times as often as its probability says"


def doubts_about_log(log: Log) -> list[str]:
    doubts = [REPEATS] if repeats_beyond_chance(log.contents()) else []
    reward = log.columns["reward"]
    alike = np.array_equal(reward, reward[log.starts].repeat(log.lengths))
    if alike and np.ptp(reward[log.columns["step"] > 0] if not log.one_step else 0):
        doubts.append(
            "each episode has one reward in all its rows, and they are added up; if that is the episode's outcome, "
            "keep it in the last row and put 0 in the others"
        )
    actions = log.labels.get("action", ())
    if 0 < 30 * len(actions) < len(reward) and len(actions) <= 10:
        once = np.flatnonzero(np.bincount(log.columns["action"]) == 1)
        doubts += [f"the action {actions[a]!r} is in one row only; is it a slip for another?" for a in once]
    return doubts


def mirrors(values: np.ndarray, other: np.ndarray, ordered: bool) -> bool:
    """Whether a feature is another column in disguise: the same ranks, or the same groups."""
    given = np.isfinite(values)
    if min(given.sum(), (~given).sum()) >= 15 and mirrors(1 * given, other, ordered=False):  # say, a date of death
        return True
    values, other = values[given], other[given]
    if len(values) < 30 or not np.ptp(values) or not np.ptp(other):
        return False
    if ordered:
        return bool(abs(centred_ranks(values) @ centred_ranks(other)) > 0.999)
    by_group = np.zeros(values.max() + 1)
    by_group[values] = other
    return bool(np.array_equal(by_group[values], other) and len(values) > 10 * len(by_group))


def check_features(log: Log) -> None:
    """Refuse, by name, a feature that no policy could or should use."""
    rows = np.arange(0, len(log.columns["step"]), 1 + len(log.columns["step"]) // 50_000)
    returns = log.total(log.columns["reward"]).repeat(log.lengths)
    disguises = [("outcome", returns), ("outcome", log.columns["reward"]), ("action", log.columns["action"])]
    for key in log.features:
        values, categorical = log.columns[key], key in log.labels
        first = np.unique(values[log.starts])
        counts_up = not categorical and (first == first.round()).all() and np.median(np.diff(first, prepend=0)) == 1
        fault = None
        if np.isnan(values).all() or (categorical and not values.any()):
            fault = "is empty in every row"
        elif values.min() == values.max():
            fault = "is the same in every row"
        elif len(first) == len(log.lengths) > 30 and (categorical or counts_up):
            fault = "is different in every episode, like an id"
        else:
            found = (role for role, other in disguises if mirrors(values[rows], other[rows], not categorical))
            fault = next((f"is the {role} itself, under another name" for role in found), None)
        if fault:
            refuse(f"the feature {key.removeprefix(FEATURE)!r} {fault}: leave it out of --features.")


def check_and_mend(log: Log, estimated: bool) -> None:
    """All that is looked at before a log is used. Doubts go to `log.warnings`."""
    if log.features:
        check_features(log)
        log.warnings += gaps_in_words(log)
    log.warnings += doubts_about_log(log)
    if not estimated:
        allow_for_rounding(log)


def log_signature(log: Log) -> dict[str, Any]:
    """Up to 1,000 episodes that occur once in a log, and how often Good and Turing expect each in a new episode.
    Short episodes seldom occur once, so it also has a hash of them all, and the first and the last 200 in order."""
    in_order = log.contents().astype(np.int64)
    contents, counts = np.unique(log.contents(), return_counts=True)
    once = contents[counts == 1]
    rate = 2 * float(scipy.special.gammaincinv((counts == 2).sum() + 1, 0.9999)) / max(len(once), 1) / len(log.lengths)
    runs = [run.tolist() for run in (in_order[:200], in_order[-200:]) if np.count_nonzero(np.diff(run)) >= 30]
    return {"episodes": once[:1_000].astype(np.int64).tolist(), "rate": rate, "runs": runs, "all": hash_of(in_order)}


def hash_of(contents: np.ndarray) -> str:
    return hashlib.sha256(np.sort(contents).tobytes()).hexdigest()


def shares_episodes(log: Log, other: dict[str, Any]) -> bool:
    """Whether more of another log's `log_signature` turns up in this one than chance explains."""
    contents = log.contents().astype(np.int64)
    if other["all"] == hash_of(contents) or any(np.array(run).tobytes() in contents.tobytes() for run in other["runs"]):
        return True
    found = int(np.isin(other["episodes"], contents).sum())
    chance = -math.expm1(-other["rate"] * len(log.lengths))
    return bool(found and scipy.special.bdtrc(found - 1, len(other["episodes"]), chance) < 1 / SURPRISE)
