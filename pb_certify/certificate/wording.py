"""A certificate's keys, and its sentences for a person."""

import datetime
import decimal
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pb_certify.bounds import (
    below_floor,
    clopper_pearson,
    episodes_for_tail,
    episodes_to_pass,
    fault_in,
    mean_and_std,
    quantile_bound,
    scaled_mean_bound,
)
from pb_certify.certificate.claim import FLOOR_FLAGS, WORST_FLAG, Claim
from pb_certify.errors import tell
from pb_certify.files import FORMAT, package_versions
from pb_certify.gaffke import gaffke_bound
from pb_certify.tails import tail_mean_bound

Certificate = dict[str, Any]


def round_down(value: float, digits: int = 5) -> str:
    rounded = decimal.Context(digits, decimal.ROUND_FLOOR).create_decimal(repr(float(value) + 0.0)).normalize()
    return f"{rounded:,f}" if abs(rounded.adjusted()) < 12 else f"{rounded:e}"


def round_up(value: float, digits: int = 5) -> str:
    negated = round_down(-value, digits)
    return negated[1:] if negated[0] == "-" else "-" * (negated != "0") + negated


def confidence(delta: float) -> str:
    digits = min(15, 3 - math.floor(math.log10(delta)))
    return round_down(float(100 - 100 * decimal.Decimal(repr(delta))), digits) + "%"


BY_DEFINITION = "which must come from the reward's definition"
FLOOR_SOURCES = {
    "declared": "as you declared",
    "environment": "as the environment's tables show",
}


def blank_certificate(args: Claim, subject: str, floor: float | None, **facts: Any) -> Certificate:
    """A certificate with every key, and no result yet."""
    floor_source = None if floor is None else "declared"
    if args.clip_below is not None:
        floor, floor_source = float(args.clip_below), "clipped"
    return dict(
        format=FORMAT, script="certify", subject=subject, source=None, env_id=None, env_kwargs=None, policy_sha256=None,
        episodes=0, pilot_episodes=0, horizon=args.horizon, gamma=1.0, delta=args.delta, seed=args.seed, method=None,
        mean_return=None, lower_bound=None, floor=floor, floor_source=floor_source,
        clip_below=args.clip_below, below_clip=None, source_sha256=None,
        quantile={"level": args.quantile or 0.05, "lower_bound": None},
        cvar={"level": args.cvar or 0.1, "lower_bound": None},
        threshold=args.threshold, verdict=None, withheld=None, statement="", assumptions=[], notes=[], warnings=[],
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), versions=dict(package_versions()),
    ) | facts  # fmt: skip


def warn(certificate: Certificate, text: str) -> None:
    """Print a warning, and keep it in the certificate. What could make a PASS false is a `Doubt`, and never this."""
    if text not in certificate["warnings"]:
        tell(f"warning: {text}" + "." * (text[-1] not in ".?"))
        certificate["warnings"].append(text)


def sign_of(certificate: Certificate) -> int:
    return -1 if certificate.get("better") == "lower" else 1


def at_least(certificate: Certificate, bound: float) -> str:
    """A lower bound in words. Where lower is better it is one on negated outcomes, so it becomes an upper bound."""
    return f"at least {round_down(bound)}" if sign_of(certificate) > 0 else f"at most {round_up(-bound)}"


def in_own_units(certificate: Certificate) -> Certificate:
    """The last step where lower is better: undo the negation, so that no key holds a number of the wrong sign."""
    if sign_of(certificate) < 0:
        for part in certificate, certificate["quantile"], certificate["cvar"]:
            part.update(upper_bound=part["lower_bound"] and -part["lower_bound"], lower_bound=None)
        certificate.update(return_max=certificate["floor"] and -certificate["floor"], floor=None, floor_source=None)
        for key in {"mean_return", "logged_mean_return"} & certificate.keys():
            certificate[key] = certificate[key] and -certificate[key]
    return certificate


def floor_fault(certificate: Certificate, returns: np.ndarray) -> str | None:
    floor = certificate["floor"]
    if sign_of(certificate) < 0 and floor is not None and below_floor(returns, floor):
        return f"an episode had {-returns.min():.8g}, above --return-max {0 - floor:.8g}, {BY_DEFINITION}"
    return fault_in(returns, floor)


def ceiling_fault(claim: Claim, best: float) -> str | None:
    if claim.ceiling is None or not below_floor(np.array(-best), -claim.ceiling):
        return None
    beyond = "above --return-max" if claim.sign > 0 else "below --return-min"
    return (
        f"an episode returned {claim.sign * best:.8g}, {beyond} {claim.sign * claim.ceiling + 0:.8g}, {BY_DEFINITION}"
    )


def clipping(certificate: Certificate) -> str:
    """Words to put after an average, if it is one of clipped returns."""
    clip = certificate.get("clip_below")
    return "" if clip is None else f", clipped as max(return, {clip:.12g}),"


def clip_returns(certificate: Certificate, returns: np.ndarray) -> np.ndarray:
    """The returns whose mean the certificate is about."""
    clip = certificate.get("clip_below")
    return returns if clip is None else np.where(np.isfinite(returns), np.maximum(returns, clip), returns)


def doubts_about_floor(args: Claim, lowest_reward: float) -> list[str]:
    if args.reward_min is not None and below_floor(np.array(lowest_reward), min(args.reward_min, 0)):
        return [f"this floor holds although a step paid {lowest_reward:.5g}, below --reward-min"]
    return []


def conclude(certificate: Certificate, about: str) -> None:
    """Put the bound on the mean into one sentence, and give the verdict."""
    bound, floor, threshold = certificate["lower_bound"], certificate["floor"], certificate["threshold"]
    sign, assumptions = sign_of(certificate), certificate["assumptions"]
    claim = f"the average {certificate.get('outcome', 'return')} of {about}{clipping(certificate)}"
    if column := certificate.get("group_column"):
        claim += f", where each value of {column!r} weighs the same,"
    if floor is not None and certificate["floor_source"] != "clipped":
        source = FLOOR_SOURCES[certificate["floor_source"]]
        worst = f"return less than {round_down(floor)}" if sign > 0 else f"have more than {round_up(-floor)}"
        assumptions.insert(0, f"no episode can {worst} ({source})")
    assumed = " and that ".join(assumptions)
    if certificate["withheld"]:
        certificate["statement"] = f"No bound on {claim} is given: {certificate['withheld']}."
        certificate["lower_bound"] = certificate["cvar"]["lower_bound"] = bound = None
    elif bound is None:
        need = f"a floor: {FLOOR_FLAGS}" if sign > 0 else f"a limit: {WORST_FLAG}"
        cure = f"{need}; any other statement assumes that {assumed}"
        certificate["statement"] = f"No bound on {claim} is possible without {cure}."
    else:
        sure = f"With {confidence(certificate['delta'])} confidence"
        sentence = f"{sure}, {claim} is {at_least(certificate, bound)}"
        if assumed:
            sentence += f", assuming that {assumed}"
        if below := certificate.get("below_clip"):
            share = round_up(100 * below["upper_bound"], 3)
            sentence += f"; separately, at most {share}% of episodes return less than {floor:.12g}"
        certificate["statement"] = sentence + "."
    if threshold is not None:
        certificate["verdict"] = "PASS" if bound is not None and bound >= sign * threshold else "NOT SHOWN"


def advice(
    values: np.ndarray, floor: float, target: float, delta: float, what: str, factor: float = 1, sign: int = 1
) -> str:
    """What could turn NOT SHOWN into PASS. `factor` is the number of episodes to gather for each one in `values`."""
    (mean, std), beyond = mean_and_std(values), f"{'above' if sign > 0 else 'below'} {sign * target + 0:g}"
    if mean + 2 * std / math.sqrt(len(values)) <= target:
        return f"{what} itself is not {beyond}, so more episodes are unlikely to help."
    if mean <= target:
        return f"{what} itself is not {beyond}, though it is within sampling error of it."
    needed = float(f"{episodes_to_pass(values, floor, target, delta) * factor:.2g}")
    count = f"roughly {needed:,.0f}" if needed < 1e12 else "more than 10^12"
    return f"{what} is {beyond}, and {count} new episodes might show it. Each try has its own chance to err."


def add_bounds(
    certificate: Certificate,
    pilot: np.ndarray,
    counted: np.ndarray,
    sample: np.ndarray,
    independent: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> None:
    """Bound the mean from the pilot and the counted returns, and the lower tail from `sample`. With no pilot, as in a
    file, the bound is Gaffke's, on the values that `independent` makes of the episodes'. Groups have no tail bounds."""
    floor, delta, threshold = certificate["floor"], certificate["delta"], certificate["threshold"]
    sign, grouped = sign_of(certificate), bool(certificate.get("group_column"))
    pilot, counted = clip_returns(certificate, pilot), clip_returns(certificate, counted)
    everything = np.concatenate([pilot, counted])
    certificate.update(episodes=len(counted), pilot_episodes=len(pilot), withheld=floor_fault(certificate, everything))
    if not np.isfinite(everything).all():
        return
    certificate["mean_return"] = mean = mean_and_std(independent(sample))[0]
    had = "returned" if certificate.get("outcome", "return") == "return" else f"had a {certificate['outcome']} of"
    certificate["notes"].insert(0, f"The {len(sample):,} episodes {had} {sign * mean + 0:,.5g} on average.")
    quantile, cvar = certificate["quantile"], certificate["cvar"]
    if not grouped:
        quantile["lower_bound"] = quantile_bound(sample, quantile["level"], delta)
    if quantile["lower_bound"] is None and not grouped:
        needed = episodes_for_tail("quantile", quantile["level"], delta)
        certificate["notes"].append(
            f"A bound on the {100 * quantile['level']:g}% quantile needs at least {needed:,} episodes."
        )
    if floor is None or certificate["withheld"]:
        return
    if certificate.get("clip_below") is not None:
        below = int((sample < floor).sum())
        share = 1 - clopper_pearson(len(sample) - below, len(sample), delta)
        certificate["below_clip"] = None if grouped else {"episodes": below, "upper_bound": share}
        sample = clip_returns(certificate, sample)
    if len(pilot):
        certificate["method"], certificate["lower_bound"] = scaled_mean_bound(pilot, counted, floor, delta)
    else:
        certificate.update(method="gaffke", lower_bound=gaffke_bound(independent(counted), floor, delta))
    if not grouped:
        cvar["lower_bound"] = tail_mean_bound(sample, floor, cvar["level"], delta)
    if threshold is not None and certificate["lower_bound"] < sign * threshold:
        values = independent(sample)
        factor = len(sample) / len(values)
        certificate["notes"].append(advice(values, floor, sign * threshold, delta, "The mean", factor, sign))


def summary(certificate: Certificate) -> str:
    """The certificate as a few lines for a person."""
    lines, separately = [certificate["statement"]], f"Separately, with {confidence(certificate['delta'])} confidence,"
    quantile, cvar, gain = certificate["quantile"], certificate["cvar"], certificate.get("improvement")
    lower, outcome = sign_of(certificate) < 0, certificate.get("outcome", "return")
    key, rounded, side = ("upper_bound", round_up, "less") if lower else ("lower_bound", round_down, "more")
    if quantile[key] is not None:
        share, have = confidence(quantile["level"]), "return" if outcome == "return" else f"have a {outcome} of"
        lines.append(f"{separately} at least {share} of episodes {have} {rounded(quantile[key])} or {side}.")
    if cvar[key] is not None:
        share, bound = f"{100 * cvar['level']:g}%", rounded(cvar[key])
        lines.append(f"{separately} the worst {share} of episodes{clipping(certificate)} average {bound} or {side}.")
    if gain:
        lines.append(gain["statement"])
    lines += [certificate["read"]] if certificate.get("read") else []
    lines += certificate["notes"]
    for group in certificate.get("groups") or ():
        chances = [(action, p) for action, p in zip(certificate["actions"], group["policy"], strict=True) if p > 0]
        gets = ", ".join(f"{action!r}" + (f" ({p:.0%})" if p < 1 else "") for action, p in chances)
        lines.append(f"Policy: {gets} {'for' if group['who'] == 'everyone' else 'where'} {group['who']}.")
    passed = certificate["verdict"] == "PASS"
    measure = "" if outcome == "return" else f" in {outcome}, where {certificate['better']} is better"
    if certificate["threshold"] is not None:
        reach = ("is within" if passed else "is not within") if lower else "reaches" if passed else "does not reach"
        what, limit = f"the certificate{clipping(certificate)}", "limit" if lower else "threshold"
        lines.append(f"{certificate['verdict']}: {what} {reach} the {limit} of {certificate['threshold']}{measure}.")
    elif certificate["verdict"]:
        shown = "is" if passed else "is not shown to be"
        measure = " in clipped returns" if clipping(certificate) else measure
        lines.append(f"{certificate['verdict']}: the policy {shown} better than the logging policy{measure}.")
    return "\n".join(lines)
