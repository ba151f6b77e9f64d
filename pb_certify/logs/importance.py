"""A certificate from logged episodes, by importance sampling."""

import math
import re
from typing import Any

import numpy as np

from pb_certify.bounds import below_floor, fault_in, mean_and_std
from pb_certify.certificate.wording import (
    Certificate,
    advice,
    blank_certificate,
    clip_returns,
    conclude,
    confidence,
    doubts_about_floor,
    round_down,
    warn,
)
from pb_certify.commands.options import Options, declared_floor, require_floor
from pb_certify.errors import flag, refuse
from pb_certify.gaffke import gaffke_bound
from pb_certify.logs.control import Control
from pb_certify.logs.estimate import Scores, conclude_estimate
from pb_certify.logs.features import FEATURE
from pb_certify.logs.log import LARGEST, Log
from pb_certify.logs.mistakes import BETS, SURPRISE, overused_action
from pb_certify.tails import weighted_cvar_bound, weighted_quantile_bound

WRONG_PROBABILITIES = "is each the probability of the logged action, and not rounded?"
WEIGHT_EDGES = (0, 1e-12, 0.5, 0.8, 1.25, 2, 5, 20, math.inf)  # of the overlap's histogram


def log_floor(args: Options) -> float | None:
    """The declared floor, once the settings are known to make sense for logs."""
    floor = declared_floor(args, args.horizon)
    if args.estimate_behavior and args.estimated_probs:
        refuse("--estimate-behavior estimates the probabilities, and --estimated-probs reads yours: give one.")
    for name in ("threshold", "clip_below", "quantile", "cvar") if args.estimating else ():
        if getattr(args, name) is not None:
            refuse(f"estimated probabilities give an estimate of the mean and no verdict: leave out {flag(name)}.")
    if len(set(args.features)) < len(args.features):
        refuse("--features names a column twice.")
    if floor is None:
        require_floor(args, "threshold cvar return_max")
    elif args.return_max is not None and args.return_max <= floor:
        refuse(f"--return-max must be above the floor of {floor:g}, not {args.return_max:g}.")
    if max(abs(floor or 0), abs(args.return_max or 0)) > LARGEST:
        refuse(f"the floor and --return-max must be within ±{LARGEST:g}: rescale the rewards.")
    return floor


def effective_size(weights: np.ndarray) -> float:
    """How many episodes of the policy itself the weighted ones are worth."""
    scaled = weights / weights.max() if weights.any() else weights
    return float(scaled.sum() ** 2 / max(np.square(scaled).sum(), 1))


def weights_too_large(weights: np.ndarray) -> bool:
    """True probabilities give weights that average 1 at most. Bets on more than that err once in a million files."""
    wealth = [np.log1p(bet * (weights - 1)).sum() for bet in BETS]
    return bool(max(wealth) > math.log(SURPRISE * len(wealth)))


def gain_terms(
    weights: np.ndarray, gains: np.ndarray, span: float, control: Control | None
) -> tuple[np.ndarray, float]:
    """Values whose mean is at most the gain over the logging policy, and their floor."""
    terms = (weights - 1) * np.minimum(gains, span)
    return (terms - control.terms, -span - control.room) if control else (terms, -span)


def ceiling_fault(certificate: Certificate) -> str | None:
    highest, ceiling = certificate["highest_return"], certificate["return_max"]
    if ceiling is not None and below_floor(np.array(-highest), -ceiling):
        fault = f"an episode returned {highest:.8g}, above --return-max {ceiling:.8g}"
        return f"{fault}, which must come from the reward's definition"
    return None


def improvement(
    weights: np.ndarray, gains: np.ndarray, span: float, certificate: Certificate, control: Control | None = None
) -> dict[str, Any]:
    """Bound the policy's mean return less the logging policy's. Returns count from the floor, and reach `span`."""
    bound, (terms, floor) = None, gain_terms(weights, gains, span, control)
    clipped = "" if certificate.get("clip_below") is None else " clipped"
    claim = f"the policy's average{clipped} return less the logging policy's"
    if certificate["withheld"]:
        statement = f"Nor is a bound given on {claim}."
    elif fault := ceiling_fault(certificate):
        statement = f"No bound on {claim} is given: {fault}."
    else:
        bound = gaffke_bound(terms, floor, certificate["delta"])
        statement = (
            f"Separately, with {confidence(certificate['delta'])} confidence, {claim} is at least {round_down(bound)}, "
            f"assuming too that no episode can return more than {certificate['return_max']:g}"
            f"{f' and that {control.assumption}' if control else ''}."
        )
    verdict = "PASS" if bound is not None and bound > 0 else "NOT SHOWN"
    return {"lower_bound": bound, "estimate": float(terms.mean()), "verdict": verdict, "statement": statement}


def describe_overlap(weights: np.ndarray, certificate: Certificate) -> None:
    size, largest, mean = effective_size(weights), float(weights.max()), float(weights.mean())
    poor = size < min(100, len(weights) / 4) or mean < 0.5
    certificate["overlap"] = dict(effective_sample_size=size, largest_weight=largest, mean_weight=mean, too_poor=poor)
    certificate["weight_counts"] = np.histogram(weights, WEIGHT_EDGES)[0].tolist()
    certificate["notes"].append(
        f"Overlap: the {len(weights):,} episodes have an effective sample size of {size:,.0f}; "
        f"the largest weight is {largest:,.4g}, and the mean weight {mean:.3g} (near 1 if the logs cover the policy)."
    )
    if poor and certificate["verdict"] != "PASS":
        certificate["notes"].append(
            "The overlap is too poor to show anything: the logs seldom do what this policy does. A low bound here does "
            "not mean a bad policy. Try one that is closer to the logging policy."
        )


def weighted_mean_bound(certificate: Certificate, weights: np.ndarray, gains: np.ndarray) -> None:
    """w (G - floor) is never negative, and averages at most the policy's value less the floor."""
    floor, ceiling = certificate["floor"], certificate["return_max"]
    bound = floor + gaffke_bound(weights * gains, 0.0, certificate["delta"])
    if ceiling is not None and bound > ceiling and not ceiling_fault(certificate):
        certificate["withheld"] = f"it would be {bound:.5g}, above --return-max {ceiling:g}; {WRONG_PROBABILITIES}"
        return
    if bound > (highest := floor + float(gains.max())):
        warn(certificate, f"the weights put the mean above every logged return; {WRONG_PROBABILITIES}")
    certificate.update(method="gaffke", lower_bound=min(bound, highest))


def add_weighted_bounds(
    certificate: Certificate, weights: np.ndarray, returns: np.ndarray, args: Options, control: Control | None = None
) -> None:
    """Every bound that importance sampling gives."""
    floor, delta, quantile = certificate["floor"], args.delta, certificate["quantile"]
    origin = float(returns.min()) if floor is None else floor
    gains = np.maximum(returns - origin, 0)
    certificate["mean_return"] = origin + float((weights * (returns - origin)).mean())
    if args.estimating:
        return
    if weights_too_large(weights):
        fault = f"the weights average {weights.mean():.4g}, and true probabilities give 1 at most"
        certificate["withheld"] = f"{fault}; {WRONG_PROBABILITIES}"
    if floor is not None and not certificate["withheld"]:
        weighted_mean_bound(certificate, weights, gains)
    if WRONG_PROBABILITIES not in (certificate["withheld"] or ""):
        quantile["lower_bound"] = weighted_quantile_bound(weights, returns, quantile["level"], delta)
    if args.cvar and not certificate["withheld"]:
        certificate["cvar"]["lower_bound"] = floor + weighted_cvar_bound(weights, gains, args.cvar, delta)
    if args.clip_below is not None and not certificate["withheld"]:
        share = max(0.0, 1 - gaffke_bound(weights * (returns >= floor), 0.0, delta))
        certificate["below_clip"] = {"episodes": int((returns < floor).sum()), "upper_bound": share}
    if floor is not None and args.return_max is not None:
        certificate["improvement"] = improvement(weights, gains, args.return_max - floor, certificate, control)
        certificate["verdict"] = certificate["improvement"]["verdict"]  # unless there is a threshold


def advise_on_logs(
    certificate: Certificate, weights: np.ndarray, returns: np.ndarray, logged: int, control: Control | None = None
) -> None:
    floor, delta, gain = certificate["floor"], certificate["delta"], certificate["improvement"]
    if certificate["verdict"] != "NOT SHOWN" or certificate["withheld"] or certificate["overlap"]["too_poor"]:
        return
    gains = np.maximum(returns - floor, 0)
    if certificate["threshold"] is not None:
        question = floor + weights * gains, floor, certificate["threshold"], delta, "The estimate"
    elif gain["lower_bound"] is not None:
        terms, lowest = gain_terms(weights, gains, certificate["return_max"] - floor, control)
        question = terms, lowest, 0, delta, "The estimated gain"
        margin = f"{gain['estimate'] - gain['lower_bound']:.2g}"
        certificate["notes"].append(f"{len(returns):,} counted episodes are too few to show a gain below {margin}.")
    else:
        return
    if logged > len(returns) and question[0].mean() <= question[2]:
        certificate["notes"].append(
            f"{question[4]} is not above {question[2]:g}; a larger log may teach a better policy."
        )
    else:
        certificate["notes"].append(advice(*question, factor=logged / len(returns)))


def log_assumptions(log: Log, args: Options) -> list[str]:
    if args.estimate_behavior:
        behavior = f"the logging policy depends on the {'features' if log.features else 'state'} alone"
    else:
        behavior = (
            "your estimates of the probabilities are good" if args.estimating else "the logged probabilities are true"
        )
    return [
        "each row is a whole, independent episode" if log.one_step else "the episodes are independent and complete",
        behavior,
        "nothing outside the log drove both action and outcome",
        *(["the features were known before each action"] if log.features else []),
    ]


def log_certificate(
    log: Log,
    weights: np.ndarray,
    tested: np.ndarray,
    args: Options,
    *,
    control: Control | None = None,
    scores: Scores | None = None,
    **facts: Any,
) -> Certificate:
    """The certificate from the episodes numbered in `tested`, which taught the policy nothing. The other episodes can
    only expose a mistake. With estimated probabilities it is an ESTIMATE, from `scores` or else from the weights."""
    floor, every_return = log_floor(args), log.total(log.columns["reward"])
    weights, returns = weights[tested], every_return[tested]
    certificate = blank_certificate(
        args, "logs", floor, episodes=len(tested), return_max=args.return_max, highest_return=float(every_return.max()),
        logged_mean_return=mean_and_std(returns)[0], improvement=None, estimate=None, unlisted_share=0.0,
        features=[key.removeprefix(FEATURE) for key in log.features],
    ) | facts  # fmt: skip
    certificate["assumptions"] = log_assumptions(log, args) + certificate["assumptions"]
    certificate["withheld"] = fault_in(clip_returns(certificate, every_return), floor)
    if doubts_about_floor(args, lowest := log.columns["reward"].min()):
        warn(certificate, paid := f"a step paid {lowest:.8g}, below --reward-min")
        if floor != args.return_min:  # the floor rests on it
            certificate["withheld"] = (
                certificate["withheld"] or f"{paid}; a floor must come from the reward's definition"
            )
    if args.threshold is not None:  # a return that the reward's definition rules out was not read as it was meant
        certificate["withheld"] = certificate["withheld"] or ceiling_fault(certificate)
    if not args.estimating and (fault := overused_action(log)):
        certificate["withheld"] = f"{fault}; {WRONG_PROBABILITIES}"
    if not args.estimating and re.search(r"estim|predict|fitted|_hat|score", args.behavior_prob_column, re.IGNORECASE):
        warn(
            certificate, f"if {args.behavior_prob_column!r} was fitted to data, no bound holds: give --estimated-probs"
        )
    for warning in log.warnings:
        warn(certificate, warning)
    add_weighted_bounds(certificate, weights, returns, args, control)
    length = f"up to {args.horizon:,} steps" if args.horizon else "whole episodes"
    about = f"this policy where the logs were made ({length}, undiscounted)"
    conclude(certificate, about)
    if args.estimating:
        plain = Scores(returns.mean() + weights * (returns - returns.mean()), returns)
        conclude_estimate(certificate, scores or plain, about)
    else:
        means = f"{certificate['mean_return']:,.5g}; the logged episodes returned {returns.mean():,.5g}"
        certificate["notes"].append(f"The policy's estimated return is {means} on average.")
    describe_overlap(weights, certificate)
    advise_on_logs(certificate, weights, returns, len(every_return), control)
    return certificate
