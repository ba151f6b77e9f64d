"""A certificate's keys, and its sentences for a person."""

import datetime
import decimal
import math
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
from pb_certify.commands.options import FLOOR_FLAGS, Options
from pb_certify.errors import tell
from pb_certify.files import FORMAT, package_versions
from pb_certify.gaffke import gaffke_bound
from pb_certify.tails import tail_mean_bound

Certificate = dict[str, Any]


def round_down(value: float, digits: int = 5) -> str:
    rounded = decimal.Context(digits, decimal.ROUND_FLOOR).create_decimal(repr(float(value) + 0.0)).normalize()
    return f"{rounded:,f}" if abs(rounded.adjusted()) < 12 else f"{rounded:e}"


def confidence(delta: float) -> str:
    digits = min(15, 3 - math.floor(math.log10(delta)))
    return round_down(float(100 - 100 * decimal.Decimal(repr(delta))), digits) + "%"


FLOOR_SOURCES = {
    "declared": "as you declared",
    "environment": "as the environment's tables show",
    "observed": "a guess from the lowest reward seen so far, which nothing guarantees",
}


def blank_certificate(args: Options, subject: str, floor: float | None, **facts: Any) -> Certificate:
    """A certificate with every key, and no result yet."""
    floor_source = None if floor is None else "declared"
    if args.clip_below is not None:
        floor, floor_source = float(args.clip_below), "clipped"
    certificate = dict(
        format=FORMAT, script="certify", subject=subject, source=None, env_id=None, env_kwargs=None, policy_sha256=None,
        episodes=0, pilot_episodes=0, horizon=args.horizon, gamma=1.0, delta=args.delta, seed=args.seed, method=None,
        mean_return=None, lower_bound=None, floor=floor, floor_source=floor_source,
        clip_below=args.clip_below, below_clip=None, source_sha256=None,
        quantile={"level": args.quantile or 0.05, "lower_bound": None},
        cvar={"level": args.cvar or 0.1, "lower_bound": None},
        threshold=args.threshold, verdict=None, withheld=None, statement="", assumptions=[], notes=[], warnings=[],
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"), versions=dict(package_versions()),
    ) | facts  # fmt: skip
    if args.delta >= 0.5:
        meant = f"for {100 * args.delta:.10g}% confidence, give --delta {1 - args.delta:.10g}"
        warn(certificate, f"--delta {args.delta} is the chance that a statement is wrong; {meant}")
    return certificate


def warn(certificate: Certificate, text: str) -> None:
    """Print a warning, and keep it in the certificate for a reader who never sees the terminal."""
    if text not in certificate["warnings"]:
        tell(f"warning: {text}" + "." * (text[-1] not in ".?"))
        certificate["warnings"].append(text)


def clipping(certificate: Certificate) -> str:
    """Words to put after an average, if it is one of clipped returns."""
    clip = certificate.get("clip_below")
    return "" if clip is None else f", clipped as max(return, {clip:.12g}),"


def clip_returns(certificate: Certificate, returns: np.ndarray) -> np.ndarray:
    """The returns whose mean the certificate is about."""
    clip = certificate.get("clip_below")
    return returns if clip is None else np.where(np.isfinite(returns), np.maximum(returns, clip), returns)


def doubts_about_floor(args: Options, lowest_reward: float) -> list[str]:
    if args.reward_min is not None and below_floor(np.array(lowest_reward), min(args.reward_min, 0)):
        return [f"this floor holds although a step paid {lowest_reward:.5g}, below --reward-min"]
    return []


def conclude(certificate: Certificate, about: str) -> None:
    """Put the bound on the mean into one sentence, and give the verdict."""
    bound, floor, threshold = certificate["lower_bound"], certificate["floor"], certificate["threshold"]
    claim, assumptions = f"the average return of {about}{clipping(certificate)}", certificate["assumptions"]
    if floor is not None and certificate["floor_source"] != "clipped":
        source = FLOOR_SOURCES[certificate["floor_source"]]
        assumptions.insert(0, f"no episode can return less than {round_down(floor)} ({source})")
    assumed = " and that ".join(assumptions)
    if certificate["withheld"]:
        certificate["statement"] = f"No bound on {claim} is given: {certificate['withheld']}."
        certificate["lower_bound"] = bound = None
    elif bound is None:
        cure = f"{FLOOR_FLAGS}; any other statement assumes that {assumed}"
        certificate["statement"] = f"No bound on {claim} is possible without a floor: {cure}."
    else:
        sure = f"With {confidence(certificate['delta'])} confidence"
        sentence = f"{sure}, {claim} is at least {round_down(bound)}"
        if assumed:
            sentence += f", assuming that {assumed}"
        if below := certificate.get("below_clip"):
            share = round_down(-100 * below["upper_bound"], 3).removeprefix("-")  # an upper bound rounds up
            sentence += f"; separately, at most {share}% of episodes return less than {floor:.12g}"
        certificate["statement"] = sentence + "."
    if threshold is not None:
        certificate["verdict"] = "PASS" if bound is not None and bound >= threshold else "NOT SHOWN"


def advice(values: np.ndarray, floor: float, target: float, delta: float, what: str, factor: float = 1) -> str:
    """What could turn NOT SHOWN into PASS. `factor` is the number of episodes to gather for each one in `values`."""
    mean, std = mean_and_std(values)
    if mean + 2 * std / math.sqrt(len(values)) <= target:
        return f"{what} itself is not above {target:g}, so more episodes are unlikely to help."
    if mean <= target:
        return f"{what} itself is not above {target:g}, though it is within sampling error of it."
    needed = float(f"{episodes_to_pass(values, floor, target, delta) * factor:.2g}")
    count = f"roughly {needed:,.0f}" if needed < 1e12 else "more than 10^12"
    return f"{what} is above {target:g}, and {count} new episodes might show it. Each try has its own chance to err."


def add_bounds(certificate: Certificate, pilot: np.ndarray, counted: np.ndarray, sample: np.ndarray) -> None:
    """Bound the mean from the pilot and the counted returns, and the lower tail from `sample`. With no pilot, as in a
    file, the bound is Gaffke's."""
    floor, delta, threshold = certificate["floor"], certificate["delta"], certificate["threshold"]
    pilot, counted = clip_returns(certificate, pilot), clip_returns(certificate, counted)
    everything = np.concatenate([pilot, counted])
    certificate.update(episodes=len(counted), pilot_episodes=len(pilot), withheld=fault_in(everything, floor))
    if not np.isfinite(everything).all():
        return
    certificate["mean_return"] = mean = mean_and_std(sample)[0]
    certificate["notes"].insert(0, f"The {len(sample):,} episodes returned {mean:,.5g} on average.")
    quantile, cvar = certificate["quantile"], certificate["cvar"]
    quantile["lower_bound"] = quantile_bound(sample, quantile["level"], delta)
    if quantile["lower_bound"] is None:
        needed = episodes_for_tail("quantile", quantile["level"], delta)
        certificate["notes"].append(
            f"A bound on the {100 * quantile['level']:g}% quantile needs at least {needed:,} episodes."
        )
    if floor is None or certificate["withheld"]:
        return
    if certificate.get("clip_below") is not None:
        below = int((sample < floor).sum())
        share = 1 - clopper_pearson(len(sample) - below, len(sample), delta)
        certificate["below_clip"] = {"episodes": below, "upper_bound": share}
        sample = clip_returns(certificate, sample)
    if len(pilot):
        certificate["method"], certificate["lower_bound"] = scaled_mean_bound(pilot, counted, floor, delta)
    else:
        certificate.update(method="gaffke", lower_bound=gaffke_bound(counted, floor, delta))
    cvar["lower_bound"] = tail_mean_bound(sample, floor, cvar["level"], delta)
    if threshold is not None and certificate["lower_bound"] < threshold:
        certificate["notes"].append(advice(sample, floor, threshold, delta, "The mean"))


def summary(certificate: Certificate) -> str:
    """The certificate as a few lines for a person."""
    lines, separately = [certificate["statement"]], f"Separately, with {confidence(certificate['delta'])} confidence,"
    quantile, cvar, gain = certificate["quantile"], certificate["cvar"], certificate.get("improvement")
    if quantile["lower_bound"] is not None:
        share, bound = confidence(quantile["level"]), round_down(quantile["lower_bound"])
        lines.append(f"{separately} at least {share} of episodes return {bound} or more.")
    if cvar["lower_bound"] is not None:
        share, bound = f"{100 * cvar['level']:g}%", round_down(cvar["lower_bound"])
        lines.append(f"{separately} the worst {share} of episodes{clipping(certificate)} average {bound} or more.")
    if gain:
        lines.append(gain["statement"])
    lines += certificate["notes"]
    for group in certificate.get("groups") or ():
        chances = [(action, p) for action, p in zip(certificate["actions"], group["policy"], strict=True) if p > 0]
        gets = ", ".join(f"{action!r}" + (f" ({p:.0%})" if p < 1 else "") for action, p in chances)
        lines.append(f"Policy: {gets} {'for' if group['who'] == 'everyone' else 'where'} {group['who']}.")
    passed = certificate["verdict"] == "PASS"
    if certificate["threshold"] is not None:
        reach = "reaches" if passed else "does not reach"
        what = f"the certificate{clipping(certificate)}"
        lines.append(f"{certificate['verdict']}: {what} {reach} the threshold of {certificate['threshold']}.")
    elif certificate["verdict"]:
        shown = "is" if passed else "is not shown to be"
        measure = " in clipped returns" if clipping(certificate) else ""
        lines.append(f"{certificate['verdict']}: the policy {shown} better than the logging policy{measure}.")
    return "\n".join(lines)
