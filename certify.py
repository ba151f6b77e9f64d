# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "cloudpickle>=3.0", "gymnasium>=1.2,<2", "icu-sepsis>=2.0.1,<3", "imageio>=2.34", "mujoco>=3.2", "numpy>=2.0",
#   "scipy>=1.13", "torch>=2.7", "tqdm>=4.66", "tyro>=1.0,<2",
# ]
# ///
"""Lower bounds on the return of any policy, which hold with probability 1 - delta, and a verdict against a threshold.

    python certify.py policy RUN_DIR --reward-min 0 --threshold 450     # a saved policy, on new episodes
    python certify.py policy my_agent:act --env-id CartPole-v1          # any function(obs, info) -> action
    python certify.py returns evaluation.csv --return-min 0             # returns measured elsewhere
    python certify.py logs steps.csv --policy RUN_DIR --return-min 0    # steps that another policy took

From Python, `load_policy(path)` gives a saved policy, and `lower_bound(returns, floor)` bounds the mean of an array.
"""

import codecs
import contextlib
import copy
import csv
import dataclasses
import decimal
import difflib
import functools
import gzip
import hashlib
import importlib
import io
import itertools
import json
import math
import multiprocessing
import operator
import os
import queue
import random
import re
import subprocess
import sys
import threading
import traceback
import unicodedata
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import cloudpickle
import gymnasium as gym
import numpy as np
import scipy.special
import scipy.stats
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

FORMAT = 1

if TYPE_CHECKING:
    Json = Any  # text or a dict
else:
    Json = Annotated[str, tyro.conf.arg(metavar="JSON")]


@dataclasses.dataclass(kw_only=True)
class Options:
    """The settings that improve_offline.py has too."""

    delta: float = 0.05
    """the chance that a statement is wrong"""
    threshold: float | None = None
    """the mean return that the certificate must show; exit code 3 if it does not"""
    reward_min: float | None = None
    """the lowest reward that a step can give, by the reward's definition"""
    return_min: float | None = None
    """the lowest return that a whole episode can have, by the reward's definition"""
    quantile: float | None = None
    """bound the return that all but this share of episodes reach; 0.05 if left out"""
    cvar: float | None = None
    """bound the mean return of this worst share of episodes; if left out, 0.1, and none for logs"""
    seed: int | None = None
    """seed of a policy's episodes (1 if left out), or of a file's shuffle (from its values if left out)"""
    json: bool = False
    """print only the certificate, as JSON"""
    out: str | None = None
    """save the certificate in this file"""
    horizon: int | None = None
    """files: the most steps that an episode can have"""
    decimal: Literal[".", ","] | None = None
    """files: the decimal mark, where the numbers do not show it"""
    return_max: float | None = None
    """logs: the highest return that an episode can have; asks whether the policy beats the logging policy"""
    estimate_behavior: bool = False
    """logs: count how often each action was taken in place of behavior_prob; gives an estimate and no verdict"""
    episode_column: str = "episode"
    """logs: the column that names the episode"""
    step_column: str = "step"
    """logs: the column that numbers an episode's steps, from 0 or from 1"""
    state_column: str = "state"
    """logs: the column of states"""
    action_column: str = "action"
    """logs: the column of actions"""
    reward_column: str = "reward"
    """logs: the column of rewards"""
    behavior_prob_column: str = "behavior_prob"
    """logs: the column with the logging policy's probability of the logged action"""


@dataclasses.dataclass
class Args(Options):
    """Certify a lower bound on a policy's return. Exit code 0: done or PASS; 2: bad input; 3: NOT SHOWN."""

    subject: tyro.conf.Positional[Literal["policy", "returns", "logs"]]
    """play new episodes with a policy, read a file of returns, or read a file of logged steps"""
    source: tyro.conf.Positional[str]
    """policy: a run folder, a policy.pt or module:function; otherwise the file"""
    env_id: str | None = None
    """policy: a Gymnasium id, instead of the saved one; module:Name-v0 imports your module first"""
    env_kwargs: Json = "{}"
    """policy: arguments for gym.make, on top of the saved ones"""
    max_episode_steps: int | None = None
    """policy: time limit of an episode, instead of the saved one or the environment's own"""
    episodes: int | None = None
    """policy: counted episodes; if left out, 20,000 for Discrete observations and 1,000 for others"""
    workers: int | None = None
    """policy: processes that play them; if left out, one for each core allowed, at most 8; 0 for this process"""
    column: str | None = None
    """returns: the column to read"""
    policy: str | None = None
    """logs: the run folder or policy.pt to certify; if left out, the target_prob column describes the policy"""
    target_prob_column: str = "target_prob"
    """logs: the column with the certified policy's probability of the logged action"""


# The subjects that a setting is for, unless it is for all three.
SETTINGS_FOR = {
    "policy": "env_id env_kwargs max_episode_steps episodes workers",
    "returns": "column",
    "returns or logs": "horizon decimal",
    "logs": "return_max estimate_behavior policy episode_column step_column state_column action_column reward_column "
    "behavior_prob_column target_prob_column",
}


class RunError(Exception):
    """A failure whose message says it all: exit code 1, no traceback."""


def refuse(message: str) -> NoReturn:
    """Bad input: name the cause and the cure, and leave with exit code 2."""
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(2)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_memory(size: float, what: str, cure: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError):  # Slurm and containers set a lower limit on a control group
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        limits = [path.read_text() for part in [group, *group.parents] if (path := part / "memory.max").exists()]
        memory = min([memory, *(int(limit) for limit in limits if limit.strip().isdigit())])
    if size > memory:
        refuse(f"{what} needs {size / 1e9:,.1f} GB, and this process may have {memory / 1e9:,.1f} GB: {cure}.")


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def seed_for(*key: int | str) -> int:
    """A 63-bit seed from (run seed, purpose, cycle or attempt, episode), so that no two purposes share an episode."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()) >> 1


def tell(text: str) -> None:
    """Notes and warnings stay out of standard output, which --json keeps for the certificate."""
    print(text, file=sys.stderr)


def check_options(args: Options) -> None:
    rules: list[tuple[str, Callable[[float], bool], str]] = [
        ("delta", lambda x: 1e-300 < x < 1, "between 0 and 1 (0.05 gives 95% confidence)"),
        ("quantile", lambda x: 1e-12 < x < 1, "between 0 and 1 (0.05 is the worst 5% of episodes)"),
        ("cvar", lambda x: 1e-12 < x <= 1, "between 0 and 1 (0.1 is the worst 10% of episodes)"),
        ("threshold reward_min return_min return_max", math.isfinite, "a finite number"),
        ("horizon max_episode_steps episodes", lambda x: 1 <= x <= 10**12, "from 1 to 10^12"),
        ("seed workers", lambda x: x >= 0, "0 or more"),
    ]
    for names, holds, wanted in rules:
        for name in names.split():
            if (value := getattr(args, name, None)) is not None and not holds(value):
                refuse(f"{flag(name)} must be {wanted}, not {value}.")


def declared_floor(args: Options, horizon: int | None) -> float | None:
    """The higher of the floors that --return-min and --reward-min give."""
    floors = [] if args.return_min is None else [args.return_min]
    if args.reward_min is not None:
        if args.reward_min < 0 and horizon is None:
            refuse("--reward-min below 0 needs --horizon, the most steps that an episode can have.")
        floors.append(min(0.0, args.reward_min) * (horizon or 1))  # an episode may end early, so gains add nothing
    if floors and not math.isfinite(max(floors)):
        refuse("--reward-min times the horizon is too large a number: rescale the rewards.")
    return float(max(floors)) if floors else None


FLOOR_FLAGS = "give --return-min (the least an episode can return) or --reward-min (the least a step can pay)"


def require_floor(args: Options, names: str) -> None:
    """There is no floor that can be trusted, so refuse those of the named settings that were given."""
    for name in names.split():
        if getattr(args, name) is not None:
            refuse(f"{flag(name)} needs a floor: {FLOOR_FLAGS}.")


# ------------------------------------------------------------------------------------------------------------ bounds

Certificate = dict[str, Any]
FEWEST_EPISODES = 21  # a pilot, and one to count


def pilot_size(episodes: int) -> int:
    """Episodes that come first and are not counted. They may choose the method; the counted ones may not."""
    return max(20, episodes // 50)


def clopper_pearson(successes: int, trials: int, delta: float) -> float:
    return float(scipy.special.betaincinv(successes, trials - successes + 1, delta)) if successes else 0.0


def betting_bound(pilot: np.ndarray, returns: np.ndarray, floor: float, delta: float) -> float:
    """A lower bound on the mean, by betting against each candidate value m (Waudby-Smith and Ramdas).

    If the true mean is at most m, the wealth prod(1 + bet (G - m)) is a non-negative supermartingale, so it reaches
    1 / delta with probability at most delta (Ville). Each bet aims at what is still needed (Voracek and Orabona).
    """
    n, scale = len(returns), float(np.sum((pilot - floor) / len(pilot)))
    if scale <= 0:
        return floor
    with np.errstate(divide="ignore", over="ignore"):
        # From here on the floor is 0 and the pilot's mean is 1. The cap only lowers returns, and keeps squares finite.
        gains = np.minimum((np.concatenate([pilot, returns]) - floor) / scale, 1e100)
        counts = np.arange(1, len(gains) + 1)
        variances = np.maximum(np.square(gains - 1).cumsum() / counts - ((gains - 1).cumsum() / counts) ** 2, 1e-300)
        unit = max(math.sqrt(variances[len(pilot) - 1] / n), 1 / n)
        candidates = 1 + unit * np.sinh(np.linspace(-math.asinh(1 / unit), math.asinh(8 / unit), 1025))[1:]
        need, cap = np.full(len(candidates), math.log(1 / delta)), 0.99 / candidates
        for t, (gain, variance) in enumerate(zip(gains[len(pilot) :], variances[len(pilot) - 1 : -1], strict=True)):
            bet = np.minimum(np.sqrt(np.maximum(need, 0) * (2 / ((n - t) * variance))), cap)
            need -= np.log1p(bet * (gain - candidates))
    # Only the unbroken run of refuted candidates counts, which is why their number needs no correction.
    refuted = int(np.logical_and.accumulate(need <= 0).sum())
    return floor + scale * float(candidates[refuted - 1]) if refuted else floor


def below_floor(returns: np.ndarray, floor: float) -> bool:
    return bool(returns.min() < floor - 1e-6 * abs(floor))


def mean_bound(pilot: np.ndarray, returns: np.ndarray, floor: float, delta: float) -> tuple[str, float | None]:
    """The method, which the pilot alone chooses, and its bound: None if a return proves the floor false."""
    withheld = below_floor(pilot, floor) or below_floor(returns, floor)
    pilot, returns = np.maximum(pilot, floor), np.maximum(returns, floor)
    values = np.unique(pilot)
    if len(values) == 2 and values[0] == floor:
        share = clopper_pearson(int((returns >= values[1]).sum()), len(returns), delta)
        return "clopper-pearson", None if withheld else floor + float(values[1] - floor) * share
    return "betting", None if withheld else betting_bound(pilot, returns, floor, delta)


def quantile_bound(returns: np.ndarray, level: float, delta: float) -> float | None:
    """A return that all but `level` of episodes reach; None if there are too few episodes to tell."""
    rank = int((scipy.special.bdtr(np.arange(len(returns)), len(returns), level) <= delta).sum())
    return float(np.sort(returns)[rank - 1]) if rank else None


def cvar_bound(returns: np.ndarray, floor: float, level: float, delta: float) -> float:
    """A lower bound on the mean of the worst `level` of episodes.

    The true distribution function is nowhere more than `slack` above the sample's (Dvoretzky, Kiefer and Wolfowitz),
    so at worst that share of episodes sits on the floor.
    """
    n = len(returns)
    slack = math.sqrt(math.log(1 / min(delta, 0.5)) / (2 * n))  # the one-sided inequality needs delta <= 1/2
    shares = np.diff(np.minimum(np.arange(n + 1) / n + slack, level), prepend=0) / level
    values = np.sort(np.maximum(np.append(returns, floor), floor))
    return float(np.clip(shares @ values, floor, values[-1]))


def exponent_of(*values: Any) -> int:
    """Dividing by 2 to this power is exact, and brings values near 1, where their sums and squares can't overflow."""
    return math.frexp(max(np.abs(part).max() for part in values))[1]


def scaled_mean_bound(pilot: np.ndarray, returns: np.ndarray, floor: float, delta: float) -> tuple[str, float | None]:
    """`mean_bound` for returns of any magnitude."""
    power = exponent_of(pilot, returns, floor)
    method, bound = mean_bound(np.ldexp(pilot, -power), np.ldexp(returns, -power), math.ldexp(floor, -power), delta)
    return method, None if bound is None else max(floor, math.ldexp(bound, power))


def mean_and_std(values: np.ndarray) -> tuple[float, float]:
    power = exponent_of(values)
    scaled = np.ldexp(values, -power)
    return math.ldexp(scaled.mean().clip(scaled.min(), scaled.max()), power), math.ldexp(scaled.std(), power)


def shuffle(keys: np.ndarray, seed: int | None) -> tuple[np.ndarray, int]:
    """A random order for a file's episodes, and its seed. Neither depends on the order in which they were written."""
    order = keys.argsort()
    if seed is None:
        seed = int.from_bytes(hashlib.sha256((keys[order] + 0).tobytes()).digest()[:4])  # -0.0 + 0 is 0.0
    return np.random.default_rng(seed).permutation(order), seed


def split_pilot(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pilot and the counted episodes among a file's shuffled ones."""
    size = pilot_size(len(values) * 50 // 51)
    return values[:size], values[size:]


def lower_bound(returns: Any, floor: float, delta: float = 0.05, seed: int | None = None) -> float:
    """A value that the mean return is at least, with probability 1 - delta.

    `returns` come from independent episodes of one frozen policy, in any order. `floor` is the least that an episode
    can return by the reward's definition, and never the lowest return seen.
    """
    values = np.asarray(returns, dtype=float)
    if values.ndim != 1 or len(values) < FEWEST_EPISODES:
        raise ValueError(f"a bound needs a flat list of {FEWEST_EPISODES} returns or more, not shape {values.shape}")
    if not (0 < delta < 1 and math.isfinite(floor)):
        raise ValueError(f"delta must be between 0 and 1 and the floor finite, not {delta} and {floor}")
    bound = None
    if np.isfinite(values).all():
        bound = scaled_mean_bound(*split_pilot(values[shuffle(values, seed)[0]]), float(floor), delta)[1]
    if bound is None:
        raise ValueError(fault_in(values, floor))
    return bound


def episodes_for_tail(name: str, level: float, delta: float) -> int:
    """The fewest episodes that give a quantile bound, or a CVaR bound above the floor."""
    if name == "quantile":
        return math.ceil(math.log(delta) / math.log1p(-level))
    return math.floor(math.log(1 / delta) / (2 * level**2)) + 1


def episodes_to_pass(values: np.ndarray, floor: float, target: float, delta: float) -> float:
    """Roughly how many episodes like these would show a mean above `target`, about four times in five."""
    mean, std = mean_and_std(values)
    margin, sigmas = mean - target, float(scipy.special.ndtri(0.8) - scipy.special.ndtri(delta))
    spread = min(sigmas * std / margin, 1e100) ** 2
    unseen = 1.2 * math.log(1 / delta) * (mean - floor) / margin  # to rule out a rare fall to the floor
    return float(f"{max(spread + unseen, 1.5 * len(values)):.2g}")


# -------------------------------------------------------------------------------------------------------- statements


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
    return dict(
        format=FORMAT, script="certify", subject=subject, source=None, env_id=None, env_kwargs=None, policy_sha256=None,
        episodes=0, pilot_episodes=0, horizon=args.horizon, gamma=1.0, delta=args.delta, seed=args.seed, method=None,
        mean_return=None, lower_bound=None, floor=floor, floor_source=None if floor is None else "declared",
        quantile={"level": args.quantile or 0.05, "lower_bound": None},
        cvar={"level": args.cvar or 0.1, "lower_bound": None},
        threshold=args.threshold, verdict=None, withheld=None, statement="", assumptions=[], notes=[],
    ) | facts  # fmt: skip


def fault_in(returns: np.ndarray, floor: float | None) -> str | None:
    """Why these returns allow no bound on the mean, if they do not."""
    if not np.isfinite(returns).all():
        return f"an episode returned {returns[~np.isfinite(returns)][0]}"
    if floor is not None and below_floor(returns, floor):
        cure = "a floor must come from the reward's definition, not from the returns seen"
        return f"an episode returned {returns.min():.8g}, below the floor of {floor:.8g}; {cure}"
    return None


def doubts_about_floor(args: Options, lowest_reward: float) -> list[str]:
    if args.reward_min is not None and below_floor(np.array(lowest_reward), min(args.reward_min, 0)):
        return [f"this floor holds although a step paid {lowest_reward:.5g}, below --reward-min"]
    return []


def require_tail_episodes(args: Options, count: int) -> None:
    """A tail statement that was asked for by name must be possible."""
    for name in "quantile", "cvar":
        if (level := getattr(args, name)) and count < (needed := episodes_for_tail(name, level, args.delta)):
            refuse(f"{flag(name)} {level} needs at least {needed:,} episodes at this --delta, and there are {count:,}.")


def conclude(certificate: Certificate, about: str) -> None:
    """Put the bound on the mean into one sentence, and give the verdict."""
    bound, floor, threshold = certificate["lower_bound"], certificate["floor"], certificate["threshold"]
    claim, assumptions = f"the average return of {about}", certificate["assumptions"]
    if floor is not None:
        source = FLOOR_SOURCES[certificate["floor_source"]]
        assumptions.insert(0, f"no episode can return less than {round_down(floor)} ({source})")
    assumed = " and that ".join(assumptions)
    if certificate["withheld"]:
        certificate["statement"] = f"No bound on {claim} is given: {certificate['withheld']}."
    elif bound is None:
        cure = f"{FLOOR_FLAGS}; any other statement assumes that {assumed}"
        certificate["statement"] = f"No bound on {claim} is possible without a floor: {cure}."
    else:
        sure = f"With {confidence(certificate['delta'])} confidence"
        certificate["statement"] = f"{sure}, {claim} is at least {round_down(bound)}, assuming that {assumed}."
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
    """Bound the mean from the pilot and the counted returns, and the lower tail from `sample`."""
    floor, delta, threshold = certificate["floor"], certificate["delta"], certificate["threshold"]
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
        certificate["notes"].append(f"A statement about the worst episodes needs at least {needed:,} of them.")
    if floor is None or certificate["withheld"]:
        return
    certificate["method"], certificate["lower_bound"] = scaled_mean_bound(pilot, counted, floor, delta)
    cvar["lower_bound"] = cvar_bound(sample, floor, cvar["level"], delta)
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
        lines.append(f"{separately} the worst {share} of episodes average {bound} or more.")
    if gain:
        lines.append(gain["statement"])
    lines += certificate["notes"]
    passed = certificate["verdict"] == "PASS"
    if certificate["threshold"] is not None:
        reach = "reaches" if passed else "does not reach"
        lines.append(f"{certificate['verdict']}: the certificate {reach} the threshold of {certificate['threshold']}.")
    elif certificate["verdict"]:
        shown = "is" if passed else "is not shown to be"
        lines.append(f"{certificate['verdict']}: the policy {shown} better than the logging policy.")
    return "\n".join(lines)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Replace a file whole or not at all, whether the process is killed or the disk fills up."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT} | content, indent=2, allow_nan=False).encode() + b"\n")


def check_out(args: Options) -> None:
    """--out may replace an earlier certificate of this script, and nothing else."""
    if args.out is None:
        return
    path = Path(args.out)
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        refuse(f"--out can't write in the folder {path.parent}: create it, or choose another.")
    if path.exists():
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if path.is_file() and path.stat().st_size < 1e6 and json.loads(path.read_bytes())["script"] == "certify":
                return
        refuse(f"--out would replace {path}, which is not a certificate from certify.py: choose another name.")


def deliver(certificate: Certificate, args: Options) -> int:
    """Print and save the certificate, and return the exit code that it earns."""
    print(json.dumps(certificate, indent=2, allow_nan=False) if args.json else summary(certificate), flush=True)
    if args.out:
        try:
            write_json(Path(args.out), certificate)
        except OSError as error:
            raise SystemExit(f"error: can't write {args.out}: {error.strerror}.") from None
    return 3 if certificate["verdict"] == "NOT SHOWN" or certificate["withheld"] else 0


# ---------------------------------------------------------------------------------------------------- saved policies

Policy = Callable[[Any, dict[str, Any]], Any]
Label = int | str  # a state or an action in a log


def describe_space(space: gym.Space) -> dict[str, Any]:
    """A space as plain data, for policy.pt."""
    if isinstance(space, gym.spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, gym.spaces.Box):
        return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    if isinstance(space, gym.spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(part) for part in space.spaces]}
    if isinstance(space, gym.spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe_space(part)] for key, part in space.spaces.items()]}
    refuse(f"the space {space} is not supported: wrap it to be a Box, a Discrete, or a Tuple or Dict of those.")


def flatten(space: gym.Space, obs: Any) -> np.ndarray:
    """A float32 copy of an observation: the environment may reuse its array."""
    features = np.array(obs if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs), np.float32)
    if not np.isfinite(features).all():
        raise RunError("the environment gave an observation that is NaN or infinite")
    return features.ravel()


class Normalize(nn.Module):
    """Standardises by running statistics. They are buffers, so they are saved with the policy and stay fixed in use."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in dict(mean=torch.zeros(size), var=torch.ones(size), count=torch.tensor(0)).items():
            self.register_buffer(name, value)

    def update(self, x: Tensor) -> None:
        self.count += len(x)
        share, shift = len(x) / self.count, x.mean(0) - self.mean
        self.var += share * (x.var(0, correction=0) - self.var + (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) * (self.var + 1e-8).rsqrt()).clamp(-10, 10)


class Table(nn.Module):
    """One row of values for each state."""

    def __init__(self, env: gym.Env, value: float = 0.0) -> None:
        super().__init__()
        shape = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        cure = "give the observations as a Box of features"  # counting Adam's state, targets and checkpoints
        require_memory(128 * math.prod(shape), f"Learning a table of {shape[0]:,} by {shape[1]:,}", cure)
        self.weight = nn.Parameter(torch.full(shape, float(value)))

    def forward(self, states: Tensor) -> Tensor:
        return self.weight.index_select(0, states)


class ContinuousPolicy:
    """A network between the environment's observations and its Box of actions. In here, actions lie in [-1, 1]."""

    def __init__(self, net: nn.Module, observation_space: gym.Space, action_space: Any, scaling: str = "tanh") -> None:
        self.net, self.device = net, next(net.parameters()).device
        self.observation_space, self.action_space = observation_space, action_space
        self.low, self.high = action_space.low.ravel().astype(float), action_space.high.ravel().astype(float)
        self.scaling, self.action_mask = scaling, False
        self.mask = np.zeros(0, dtype=bool)  # a Box has no actions to mask

    def observe(self, obs: Any, info: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        return flatten(self.observation_space, obs), self.mask

    def outputs(self, features: np.ndarray) -> np.ndarray:
        return self.net(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        if math.isnan(action.sum()):
            raise RunError("the policy has diverged: its action is NaN")
        scaled = (self.low + (self.high - self.low) * (action + 1) / 2).clip(self.low, self.high)
        return scaled.astype(self.action_space.dtype).reshape(self.action_space.shape)

    def decide(self, features: np.ndarray, mask: np.ndarray) -> np.ndarray:
        mean = self.outputs(features)[: len(self.low)]
        return self.to_env(np.tanh(mean) if self.scaling == "tanh" else mean)

    def __call__(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        """The deterministic action: what is deployed and certified."""
        return self.decide(*self.observe(obs, info))


class DiscretePolicy:
    """A table or network that scores each action of a Discrete. In here, states and actions count from 0."""

    def __init__(self, net: Any, observation_space: Any, action_space: Any, action_mask: bool) -> None:
        self.net, self.device, self.tabular = net, next(net.parameters()).device, isinstance(net, Table)
        self.observation_space, self.action_space = observation_space, action_space
        self.size, self.start = int(action_space.n), int(action_space.start)
        self.scaling, self.action_mask = "argmax", action_mask
        self.masks: dict[tuple[int, ...] | None, np.ndarray] = {None: np.ones(self.size, dtype=bool)}
        if self.tabular:
            self.states = range(int(observation_space.start), int(observation_space.start + observation_space.n))

    def observe(self, obs: Any, info: dict[str, Any]) -> tuple[Any, np.ndarray]:
        mask = self.allowed(info if self.action_mask else {})
        if not self.tabular:
            return flatten(self.observation_space, obs), mask
        if not self.states.start <= obs < self.states.stop:
            raise RunError(f"the environment gave the observation {obs}, which is not in {self.observation_space}")
        return int(obs) - self.states.start, mask

    def allowed(self, info: dict[str, Any]) -> np.ndarray:
        if "admissible_actions" in info:
            key = tuple(info["admissible_actions"])
            if (known := self.masks.get(key)) is not None:
                return known
            mask = np.isin(np.arange(self.size) + self.start, key)
            if mask.sum() < len(set(key)) or np.array(key).dtype == bool:
                raise RunError(f'info["admissible_actions"] must list actions of {self.action_space}, not {key}')
            if mask.any() and len(self.masks) < 10_000:
                self.masks[key] = mask
        elif "action_mask" in info:
            mask = np.array(info["action_mask"], dtype=bool)
            if mask.shape != (self.size,):
                raise RunError(f'info["action_mask"] has shape {mask.shape}, and there are {self.size} actions')
        else:
            return self.masks[None]
        if not mask.any():
            raise RunError("the action mask allows nothing in a state that is not terminal")
        return mask

    def outputs(self, features: Any) -> np.ndarray:
        if self.tabular:
            return self.net.weight.data.numpy()[features]
        return self.net(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def best(self, scores: np.ndarray, mask: np.ndarray) -> Any:
        return np.where(mask, scores, -np.inf).argmax(-1)

    def to_env(self, action: Any) -> int:
        return int(action) + self.start

    def decide(self, features: Any, mask: np.ndarray) -> int:
        return self.to_env(self.best(self.outputs(features), mask))

    def __call__(self, obs: Any, info: dict[str, Any]) -> int:
        """The deterministic action: what is deployed and certified."""
        return self.decide(*self.observe(obs, info))


class StochasticPolicy:
    """What improve_offline.py saves: a row of action probabilities for each state, and a last row for any other."""

    def __init__(self, states: list[Label], actions: list[Label], probabilities: np.ndarray) -> None:
        self.rows = {state: row for row, state in enumerate(states)}
        self.states, self.actions, self.probabilities = states, actions, probabilities

    def chances(self, state: Any) -> np.ndarray:
        named = isinstance(self.states[0], str)
        if named and state not in self.rows:
            raise KeyError(f"the policy does not know the state {state!r}")
        return self.probabilities[self.rows.get(state if named else int(state), -1)]

    def __call__(self, obs: Any, info: dict[str, Any]) -> Label:
        """An action drawn with Python's `random`."""
        return random.choices(self.actions, self.chances(obs).tolist())[0]


def read_torch(path: Path) -> dict[str, Any]:
    if not path.is_file():
        refuse(f"{path} does not exist: name the folder of a run, with all of its files.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)  # never runs code from the file
        version = int(content["format"] if isinstance(content, dict) else "")
    except Exception:
        refuse(f"{path} is cut off, damaged or not written by these scripts: restore it from a copy.")
    if version > FORMAT:
        refuse(f"{path} has format {version}, and this script reads up to {FORMAT}: use a newer release.")
    return content


def build_space(description: dict[str, Any]) -> gym.Space:
    """The inverse of `describe_space`."""
    if description["type"] == "Discrete":
        return gym.spaces.Discrete(description["n"], start=description["start"])
    if description["type"] == "Box":
        low, high = (np.array(description[side], description["dtype"]) for side in ("low", "high"))
        return gym.spaces.Box(low, high, dtype=description["dtype"])
    if description["type"] == "Tuple":
        return gym.spaces.Tuple([build_space(part) for part in description["spaces"]])
    return gym.spaces.Dict([(key, build_space(part)) for key, part in description["spaces"]])


def build_deterministic(saved: dict[str, Any]) -> ContinuousPolicy | DiscretePolicy:
    spaces: gym.Env = gym.Env()
    spaces.observation_space = build_space(saved["observation_space"])
    spaces.action_space = build_space(saved["action_space"])
    weights = saved["weights"]
    builders: dict[str, Callable[[int], nn.Module]] = {
        "Linear": lambda i: nn.utils.skip_init(nn.Linear, *reversed(weights[f"{i}.weight"].shape)),
        "Normalize": lambda i: Normalize(len(weights[f"{i}.mean"])),
        "ReLU": lambda i: nn.ReLU(),
        "Tanh": lambda i: nn.Tanh(),
        "Table": lambda i: Table(spaces),
    }
    if unknown := set(saved["layers"]) - set(builders):
        raise ValueError(f"it has layers that this script does not build: {', '.join(sorted(unknown))}")
    layers = [builders[name](i) for i, name in enumerate(saved["layers"])]
    net = layers[0] if saved["layers"] == ["Table"] else nn.Sequential(*layers)
    net.requires_grad_(False).load_state_dict(weights)
    if isinstance(spaces.action_space, gym.spaces.Discrete):
        return DiscretePolicy(net, spaces.observation_space, spaces.action_space, saved["action_mask"])
    return ContinuousPolicy(net, spaces.observation_space, spaces.action_space, saved["scaling"])


def build_policy(saved: dict[str, Any]) -> Any:
    """The policy that a policy.pt describes, if it answers the saved observations as the original did."""
    probes, policy = saved["probes"], None
    if saved["kind"] == "stochastic":
        table = saved["weights"]["probabilities"].numpy()
        sound = table.shape == (len(saved["states"]) + 1, len(saved["actions"])) and (table >= 0).all()
        if not (sound and np.allclose(table.sum(1), 1, rtol=0, atol=1e-9)):
            raise ValueError("its rows are not probabilities")
        policy = StochasticPolicy(saved["states"], saved["actions"], table)
        answers = {"outputs": [policy.chances(obs) for obs in probes["observations"]]}
    else:
        network = build_deterministic(saved)
        observations = network.observation_space.from_jsonable(probes["observations"])
        answers = {
            "outputs": [network.outputs(network.observe(obs, {})[0]) for obs in observations],
            "actions": [np.asarray(network(obs, {})) for obs in observations],
        }
    for name, ours in answers.items():
        if not np.allclose(ours, probes[name], rtol=1e-4, atol=1e-4 * np.abs(probes[name]).max()):  # CPUs round apart
            raise ValueError(f"its {name} differ from those saved with it")
    return policy or network


def read_policy(source: str | Path) -> tuple[Any, dict[str, Any]]:
    """The policy in a run folder or a policy.pt, and the file's content with its `sha256`."""
    path = Path(source) / "policy.pt" if Path(source).is_dir() else Path(source)
    saved = read_torch(path)
    facts = {"weights", "probes", "env_id", "env_kwargs", "max_episode_steps", "wrappers", "from_env_fn"}
    if saved.get("kind") not in ("deterministic", "stochastic") or not facts <= saved.keys():
        refuse(f"{path} holds no policy: name a run's folder or its policy.pt.")
    try:
        policy = build_policy(saved)
    except Exception as error:
        refuse(
            f"{path} can't be rebuilt: {type(error).__name__}: {' '.join(str(error).split())[:300]}.\n"
            "If the file was changed, restore it. If the network was edited, load it in a function of your own, and "
            "certify that: certify.py policy module:function --env-id ID."
        )
    return policy, saved | {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def load_policy(path: str | Path) -> Policy:
    """`policy(obs, info) -> action` from a run folder or a policy.pt. It runs no code from the file."""
    return read_policy(path)[0]


# ------------------------------------------------------------------------------------------ a policy on new episodes

EnvFn = Callable[..., gym.Env]
Episodes = tuple[np.ndarray, np.ndarray]  # each episode's return, and its lowest reward
PLAIN_WRAPPERS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}


def registered(name: str) -> dict[str, Any]:
    """The registry's entries for an id, with or without its version, in a form that another process can use."""
    specs: dict[str, Any] = {
        key: copy.copy(spec) for key, spec in gym.registry.items() if name in (key, key.rpartition("-v")[0])
    }
    for spec in specs.values():
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            spec.entry_point = gym.envs.registration.load_env_creator(spec.entry_point)
    return specs


def env_factory(env_id: str, env_kwargs: dict[str, Any]) -> EnvFn:
    """A function that makes the environment in any process, even if only this one has it registered."""
    module, _, name = env_id.rpartition(":")
    if module and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # console commands do not look there

    def import_modules() -> None:
        if name.startswith("Sepsis/"):
            with contextlib.redirect_stderr(io.StringIO()):  # it imports the old Gym, which prints a notice
                importlib.import_module("icu_sepsis")
            warnings.filterwarnings("ignore", ".*The infos returned by")  # it reuses its lists, and we copy them
        if module:
            importlib.import_module(module)

    import_modules()
    specs = registered(name)
    if not specs:
        known = {key.lower(): key for key in sorted([*gym.registry, "Sepsis/ICU-Sepsis-v2"])}
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {known[nearest[0]]}?" if nearest else "Name your own as module:Name-v0."
        refuse(f"there is no environment {name!r}. {hint}")

    def make_env(**overrides: Any) -> gym.Env:
        import_modules()
        gym.registry.update(specs)
        return gym.make(name, **env_kwargs | overrides)

    return make_env


def wrappers(env: gym.Env) -> list[gym.Wrapper]:
    return [env, *wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def is_plain_sepsis(env: gym.Env) -> bool:
    """Whether this is ICU-Sepsis as its package builds it, so that its published rewards are the ones paid."""
    layers = {type(layer).__module__ + "." + type(layer).__name__ for layer in [*wrappers(env), env.unwrapped]}
    harmless = {f"gymnasium.wrappers.common.{name}" for name in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")}
    return layers - harmless == {
        "icu_sepsis.wrappers.two_d_actions.FlattenActionWrapper",
        "icu_sepsis.envs.sepsis.ICUSepsisEnv",
    }


def published_reward_min(env: Any) -> float | None:
    return float(env.unwrapped.dynamics["r_mat"].min()) if is_plain_sepsis(env) else None


def finite_reward(reward: Any) -> float:
    value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    if not math.isfinite(value):
        raise RunError(f"the environment gave a reward of {value}")
    return value


def play(env: gym.Env, policy: Callable[[Any, dict[str, Any]], Any], seed: int, horizon: int) -> list[float]:
    """The rewards of one episode."""
    rewards: list[float] = []
    obs, info = env.reset(seed=seed)
    try:
        while len(rewards) < horizon:
            obs, reward, terminated, truncated, info = env.step(policy(obs, info))
            rewards.append(finite_reward(reward))
            if terminated or truncated:
                break
    except RunError as error:
        raise RunError(f"{error} (step {len(rewards) + 1} of the test episode with seed {seed})") from None
    return rewards


def fingerprint(env: gym.Env, numbers: range, policy: Any, seed: int, horizon: int) -> bytes:
    """A hash of one episode's observations and rewards, as a job for `Workers`."""
    digest = hashlib.sha256()

    def watched(obs: Any, info: dict[str, Any]) -> Any:
        digest.update(flatten(env.observation_space, obs).tobytes())
        return policy(obs, info)

    digest.update(np.array(play(env, watched, seed, horizon)).tobytes())
    return digest.digest()


def check_independence(workers: "Workers", trial: Callable[[gym.Env, range], bytes], *others: gym.Env) -> list[str]:
    """Play one seed twice, then in every copy of the environment. Returns what the certificate has to assume."""
    first, second = (workers.here(trial, workers.env) for _ in range(2))
    if first != second:
        print("warning: one seed gave two episodes. Does a wrapper or the policy carry state?", file=sys.stderr)
        return ["episodes are independent (although one seed gave two different episodes)"]
    cure = "Draw all that is random in reset, from self.np_random"
    if any(workers.here(trial, env) != first for env in others):
        refuse(f"two copies of the environment gave different episodes for one seed. {cure}.")
    if any(workers.ask(cloudpickle.dumps(trial), range(0)) != first for _ in workers.processes):
        cure += "; pass settings as arguments, not in globals; or use 0 workers"
        refuse(f"a worker's environment is not the same as this one. {cure}.")
    return []


def serve(pipe: Connection, make_env: EnvFn) -> None:
    """A worker's life: run each job on its own environment, and answer with (error, result)."""

    def end_with_parent() -> None:
        os.read(0, 1)  # returns when the parent's end closes, even after kill -9
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.nice(10)  # training comes first, but a busy machine must not starve the workers
    torch.set_num_threads(1)
    with make_env() as env:
        while True:
            job, numbers = pipe.recv()
            try:
                pipe.send((None, cloudpickle.loads(job)(env, numbers)))
            except Exception as error:
                pipe.send((str(error) if isinstance(error, RunError) else traceback.format_exc(), None))


class Workers:
    """Processes that play numbered episodes. With none, `env` plays them in this process.

    They are plain subprocesses because multiprocessing would import the caller's program again in each of them.
    """

    BOOT = """if True:
        import os, signal, sys
        from multiprocessing.connection import Connection
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)
        pipe = Connection(int(sys.argv[1]))
        try:
            sys.path[:] = pipe.recv()
            serve, make_env = pipe.recv()
            serve(pipe, make_env)
        except (EOFError, ConnectionError):
            pass
        except BaseException as error:
            pipe.send((repr(error), None))
        os._exit(1)
    """

    def __init__(self, count: int, make_env: EnvFn, env: gym.Env) -> None:
        self.env, self.threads = env, futures.ThreadPoolExecutor(max(count, 1))
        self.processes: list[subprocess.Popen] = []
        self.idle: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self.tasks: list[Any] = []
        try:
            for _ in range(count):
                ours, theirs = multiprocessing.Pipe()
                command = [sys.executable, "-P", "-c", self.BOOT, str(theirs.fileno())]
                one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                with theirs:
                    process = subprocess.Popen(
                        command, stdin=subprocess.PIPE, pass_fds=[theirs.fileno()], env=one_thread
                    )
                self.processes.append(process)
                ours.send(sys.path)
                ours.send_bytes(cloudpickle.dumps((serve, make_env)))
                self.idle.put(ours)
            for _ in range(count):  # each is tried now, and not hours into the run
                self.ask(cloudpickle.dumps(lambda env, numbers: None), range(0))
        except BaseException:
            self.close()
            raise

    def ask(self, job: bytes, numbers: range) -> Any:
        pipe = self.idle.get()
        try:
            with contextlib.suppress(ConnectionError):  # a worker that has ended may have said why
                pipe.send((job, numbers))
            while not pipe.poll(0.2):  # a process that the environment forked could keep a dead worker's end open
                if any(process.poll() is not None for process in self.processes) and not pipe.poll():
                    raise EOFError
            error, result = pipe.recv()
        except (EOFError, OSError):
            error = "a rollout worker died (out of memory, or a crash in the environment?)"
        finally:
            self.idle.put(pipe)
        if error:
            raise RunError(error)
        return result

    def here(self, job: Callable[[gym.Env, range], Any], env: gym.Env, numbers: range = range(0)) -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker, for the same rounding
        try:
            return job(env, numbers)
        finally:
            torch.set_num_threads(threads)

    def start(self, job: Callable[[gym.Env, range], Episodes], episodes: int, chunks: int = 100) -> None:
        size = math.ceil(episodes / chunks)
        spans = [range(episodes)[first : first + size] for first in range(0, episodes, size)]
        if self.processes:
            pickled = cloudpickle.dumps(job)
            self.tasks = [self.threads.submit(self.ask, pickled, span) for span in spans]
        else:
            self.tasks = [functools.partial(self.here, job, self.env, span) for span in spans]

    def busy(self) -> bool:
        if any(process.poll() is not None for process in self.processes):
            raise RunError("a rollout worker died (out of memory, or a crash in the environment?)")
        return bool(self.processes) and not all(task.done() for task in reversed(self.tasks))

    def gather(self, cancelled: Callable[[], Any] = bool, label: str | None = None) -> Episodes | None:
        """Wait for the episodes, in the order of their numbers and not as they finish. None if cancelled."""
        parts = []
        for task in tqdm(self.tasks, label, leave=False, disable=None if label else True, unit="chunk"):
            while self.processes and not cancelled() and not futures.wait([task], timeout=0.1).done:
                pass
            if cancelled():
                return None
            parts.append(task.result() if self.processes else task())
        self.tasks = []
        rewards, lengths = zip(*parts, strict=True)
        return np.concatenate(rewards), np.concatenate(lengths)

    def close(self) -> None:
        while not self.tasks and not self.idle.empty():
            self.idle.get().close()  # an idle worker then closes its environment
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0 if self.tasks else 2)
            process.kill()
            process.communicate()
        self.threads.shutdown(cancel_futures=True)
        self.env.close()


class SeedsEverything(gym.Wrapper):
    """Seeds the global generators at each reset. A policy that draws from them then plays episode i alike in any
    worker, and two workers never draw the same numbers."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        random.seed(seed_for(str(seed), "random"))
        np.random.seed(divmod(seed_for(str(seed), "numpy"), 2**32))
        torch.default_generator.manual_seed(seed_for(str(seed), "torch"))
        return super().reset(seed=seed, options=options)


def import_function(name: str) -> Policy:
    module, _, function = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # console commands do not look there
    return operator.attrgetter(function)(importlib.import_module(module))


def checked(name: str, space: gym.Space) -> Policy:
    """The user's function, with its faults told apart from the environment's: their messages start "the policy"."""
    function = import_function(name)

    def act(obs: Any, info: dict[str, Any]) -> Any:
        try:
            given = action = function(obs, info)
        except (Exception, SystemExit) as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            where = f"in line {place.lineno} of {Path(place.filename).name}"
            where = "when called" if place.filename == __file__ else where
            raise RunError(f"the policy {name}(obs, info) raised {type(error).__name__} {where}: {error}") from None
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if isinstance(space, gym.spaces.Discrete):
                action = operator.index(action)
            elif isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
                action = np.asarray(action, space.dtype)
            if space.contains(action):
                return action
        hint = "; return the action alone" if isinstance(given, tuple) else ""
        raise RunError(f"the policy {name} returned {given!r:.200}, which is not an action of {space}{hint}")

    return act


def play_trial(env: gym.Env, numbers: range, policy: Policy | str, seed: int, horizon: int) -> bytes:
    with contextlib.redirect_stdout(sys.stderr):
        act = checked(policy, env.action_space) if isinstance(policy, str) else policy
        return fingerprint(SeedsEverything(env), numbers, act, seed_for(seed, "certify", "trial"), horizon)


def play_returns(env: gym.Env, numbers: range, policy: Policy | str, seed: int, horizon: int) -> Episodes:
    """Episode i depends on (seed, i) alone, and is none that a training script plays."""
    with contextlib.redirect_stdout(sys.stderr):
        act = checked(policy, env.action_space) if isinstance(policy, str) else policy
        played = (play(SeedsEverything(env), act, seed_for(seed, "certify", i), horizon) for i in numbers)
        returns, lowest = np.array([(sum(rewards), min(rewards)) for rewards in played]).T
    return returns, lowest


def find_policy(args: Args) -> tuple[Any, dict[str, Any]]:
    """A saved policy and its file's content, or the name of a function that can be imported and {}."""
    name = args.source
    if os.path.exists(name) or ":" not in name:
        return read_policy(name)
    if not re.fullmatch(r"[\w.]+:[\w.]+", name) or ".py:" in name:
        refuse(f"{name} is neither a file nor module:function. For act() in ./my_agent.py, write my_agent:act.")
    if not args.env_id:
        refuse(f"a function needs --env-id, the environment to run {name} in.")
    try:
        function = import_function(name)
    except (Exception, SystemExit) as error:
        refuse(f"can't import {name} from this folder: {type(error).__name__}: {error}")
    if not callable(function):
        refuse(f"{name} is a {type(function).__name__}: name a function(obs, info) that returns an action.")
    return name, {}


def choose_env(args: Args, saved: dict[str, Any]) -> tuple[str, dict[str, Any], int | None]:
    """The environment's id, arguments and time limit: the user's, and otherwise the saved ones."""
    try:
        kwargs = {**json.loads(args.env_kwargs if isinstance(args.env_kwargs, str) else json.dumps(args.env_kwargs))}
        json.dumps(kwargs, allow_nan=False)
    except (TypeError, ValueError):
        refuse(f"""--env-kwargs must be a JSON object such as '{{"g": 9.8}}', not {args.env_kwargs}.""")
    trained_on = str(saved.get("env_id") or "")
    if not args.env_id:
        if not trained_on:
            refuse("this policy was learned from logs: name the environment to run it in with --env-id.")
        if saved["from_env_fn"]:
            refuse("this policy's environment came from a function: register that, and give --env-id module:Name-v0.")
        if ":" in trained_on:
            refuse(f"this policy's environment, {trained_on!r}, imports a module: to allow that, give it as --env-id.")
    env_id, limit = args.env_id or trained_on, args.max_episode_steps or kwargs.get("max_episode_steps")
    if env_id.rpartition(":")[2] != trained_on.rpartition(":")[2]:
        return env_id, kwargs, limit
    return env_id, saved["env_kwargs"] | kwargs, limit or saved["max_episode_steps"]


def open_test_env(env_id: str, kwargs: dict[str, Any], limit: int | None) -> tuple[gym.Env, EnvFn, int]:
    """The environment, a function that makes more of it, and its time limit."""
    try:
        base = functools.partial(env_factory(env_id, kwargs), **({"max_episode_steps": limit} if limit else {}))
        env = base()
    except Exception as error:
        refuse(f"can't make {env_id}: {type(error).__name__}: {error}\nCheck --env-id and --env-kwargs.")
    limits = [layer._max_episode_steps for layer in wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    if not limits:
        tell("note: the environment has no time limit, so it gets 1,000 steps; --max-episode-steps sets another.")

    def make_env() -> gym.Env:
        sys.stdout = sys.stderr  # only workers call this
        return base()

    return env, make_env, int(min(limits, default=1_000))


def layout_of(space: gym.Space) -> Any:
    """What a network needs of its observations. The bounds of a Box may change with the conditions."""
    if isinstance(space, gym.spaces.Tuple):
        return [layout_of(part) for part in space.spaces]
    if isinstance(space, gym.spaces.Dict):
        return [(key, layout_of(part)) for key, part in space.spaces.items()]
    return space.shape if isinstance(space, gym.spaces.Box) else describe_space(space)


def check_fit(policy: Any, saved: dict[str, Any], env: gym.Env, args: Args) -> None:
    for side in "observation", "action":
        space, description = getattr(env, f"{side}_space"), saved[f"{side}_space"]
        if description is None:
            refuse(f"this policy's {side}s are names, and an environment's are numbers: wrap it in a module:function.")
        own = build_space(description)
        if isinstance(own, gym.spaces.Discrete) and isinstance(policy, StochasticPolicy):  # a log may show only some
            fits = isinstance(space, gym.spaces.Discrete) and own.start in space and own.start + own.n - 1 in space
        else:
            fits = layout_of(own) == layout_of(space) if side == "observation" else describe_space(space) == description
        if not fits:
            refuse(f"the policy's {side}s are {own}, and the environment's {space}: check --env-id and --env-kwargs.")
    if isinstance(policy, StochasticPolicy):
        return
    trained = [name for name in saved["wrappers"] if name not in PLAIN_WRAPPERS]
    present = [name for layer in wrappers(env) if (name := type(layer).__name__) not in PLAIN_WRAPPERS]
    if trained != present:
        difference = f"the policy was trained with the wrappers {trained}, and this environment has {present}"
        if not args.env_id:
            refuse(f"{difference}: name the environment to certify it in with --env-id.")
        tell(f"warning: {difference}.")


def gather_episodes(args: Args, policy: Any, env: gym.Env, make_env: EnvFn, facts: Certificate) -> Episodes:
    """Play the pilot and the counted episodes, after a trial that shows faults early."""
    seed, horizon = facts["seed"], facts["horizon"]
    cores = allowed_cores()
    count = args.workers if args.workers is not None else min(cores, 8) if cores > 1 else 0
    try:
        workers = Workers(count, make_env, env)
    except Exception as error:
        refuse(f"the workers could not start ({error}). --workers 0 runs without them.")
    with contextlib.closing(workers):
        trial = functools.partial(play_trial, policy=policy, seed=seed, horizon=horizon)
        facts["assumptions"] += check_independence(workers, trial)
        job = functools.partial(play_returns, policy=policy, seed=seed, horizon=horizon)
        workers.start(job, facts["pilot_episodes"] + facts["episodes"])
        episodes = workers.gather(label="testing")
    assert episodes is not None  # nothing cancels it
    return episodes


def certify_policy(args: Args) -> Certificate:
    policy, saved = find_policy(args)
    env_id, kwargs, limit = choose_env(args, saved)
    env, make_env, horizon = open_test_env(env_id, kwargs, limit)
    if saved:
        check_fit(policy, saved, env, args)
    count = args.episodes or (20_000 if isinstance(env.observation_space, gym.spaces.Discrete) else 1_000)
    require_memory(128 * count, "The certificate", "lower --episodes")
    require_tail_episodes(args, count)
    certificate = blank_certificate(
        args, "policy", declared_floor(args, horizon), source=args.source, env_id=env_id, env_kwargs=kwargs,
        policy_sha256=saved.get("sha256"), episodes=count, pilot_episodes=pilot_size(count), horizon=horizon,
        seed=1 if args.seed is None else args.seed,
    )  # fmt: skip
    if certificate["floor"] is None and (published := published_reward_min(env)) is not None:
        certificate.update(floor=min(0.0, published) * horizon, floor_source="environment")
    if certificate["floor"] is None:
        require_floor(args, "threshold")

    try:
        returns, lowest = gather_episodes(args, policy, env, make_env, certificate)
    except RunError as error:
        if str(error).startswith("the policy"):
            refuse(f"{error}.")
        raise SystemExit(f"error: no certificate, because an episode failed: {error}") from None
    except Exception:  # the environment's own fault, which its traceback helps to find
        raise SystemExit(f"error: no certificate, because an episode failed: {traceback.format_exc()}") from None
    if certificate["floor"] is None:
        certificate.update(floor=min(0.0, float(lowest[:-count].min())) * horizon, floor_source="observed")
    certificate["assumptions"] += doubts_about_floor(args, lowest.min())
    add_bounds(certificate, returns[:-count], returns[-count:], returns[-count:])
    conditions = f" with {json.dumps(kwargs)}" if kwargs else ""
    conclude(certificate, f"this policy on {env_id}{conditions} (up to {horizon:,} steps, undiscounted)")
    return certificate


# ------------------------------------------------------------------------------------------- files as people save them

MOST_LINES, MOST_BYTES = 30_000_000, 4_000_000_000
ONE_COLUMN = "\x1f"  # a separator that no file has
NUMBER = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}([{group}'’\xa0\u202f]\d{{3}})+|\d+|(?=.\d))([{mark}]\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}
MISSING = re.compile(r"|[-–?.]|[+-]?(nan|inf|infinity)|n/?a|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)


def read_number(cell: str, mark: str) -> float:
    """A cell's value if `mark` is the decimal mark, or NaN."""
    text = cell.strip().replace("\u2212", "-")
    if not NUMBER[mark].fullmatch(text):
        return math.nan
    return float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(mark, "."))


def is_number(cell: str) -> bool:
    return any(not math.isnan(read_number(cell, mark)) for mark in ".,")


def plain_name(name: str) -> str:
    """A column's name without its letter case, spacing and spelling."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold()).replace("behaviour", "behavior")


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line, up to the last that is not empty."""
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


class Sheet:
    """A table in a text file. Its reader looks at `head` and calls `set_header`; then `chunks` gives the cells.

    It streams through the csv module, which keeps memory low and knows the line that each row came from.
    """

    def __init__(self, path: str, decimal: str | None) -> None:
        self.path, self.decimal = path, decimal
        self.separator, self.header_line, self.names = ONE_COLUMN, 0, [""]
        if not os.path.isfile(path):
            refuse(f"{path} is not a file: name a CSV, TSV or text file.")
        try:
            self.size, self.encoding = self.measure()
        except (OSError, EOFError, zlib.error) as error:
            refuse(f"can't read {path}: {error}. Is it cut off or damaged?")
        with self.open() as file:
            lines = enumerate(file.read(1_000_000).split("\n")[:300], 1)
            self.head = {number: line[:100_000] for number, line in lines if line.strip(' \t,;|"')}
        if not self.head:
            refuse(f"{path} is empty.")

    def open_bytes(self) -> Any:
        with open(self.path, "rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        return gzip.open(self.path) if packed else open(self.path, "rb")

    def open(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.open_bytes(), self.encoding, errors="backslashreplace")

    def measure(self) -> tuple[int, str]:
        """The number of lines and the encoding, in one quick pass that refuses what is too large or is not text."""
        lines, size, encoding = 0, 0, "utf-8-sig"
        decoder = codecs.getincrementaldecoder("utf-8")()
        with self.open_bytes() as file:
            start = file.read(1_000)
            for block in itertools.chain([start], iter(lambda: file.read(2**22), b"")):
                lines, size = lines + (block.count(b"\n") or block.count(b"\r")), size + len(block)
                if lines > MOST_LINES or max(size, os.path.getsize(self.path)) > MOST_BYTES:
                    limit = f"{MOST_LINES:,} lines or {MOST_BYTES / 1e9:g} GB"
                    refuse(f"{self.path} is beyond the limit of {limit}: keep a random sample of whole episodes.")
                try:
                    decoder.decode(block)
                except UnicodeDecodeError:
                    encoding = "cp1252"  # what Excel writes on Windows
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return lines, "utf-32" if start.startswith(codecs.BOM_UTF32_LE) else "utf-16"
        if start.startswith((b"PK\x03\x04", b"\x93NUMPY", b"PAR1")) or start.count(0) > 3:
            refuse(f"{self.path} is a workbook, an archive or another binary file: save it as CSV in UTF-8.")
        return lines, "utf-8-sig" if start.startswith(codecs.BOM_UTF8) else encoding

    def set_header(self, line: int, separator: str, names: list[str]) -> None:
        self.header_line, self.separator, self.names = line, separator, names

    def listing(self) -> str:
        return ", ".join(repr(name) for name in self.names[:30] if name)

    def find_column(self, name: str, cure: str) -> int:
        found = [i for i, own in enumerate(self.names) if own == name]
        found = found or [i for i, own in enumerate(self.names) if own and plain_name(own) == plain_name(name)]
        if len(found) != 1:
            fault = f"{len(found)} columns are called {name!r}" if found else f"there is no column {name!r}"
            self.fail(self.header_line or 1, None, f"{fault} (there are {self.listing() or 'no names'}). {cure}")
        return found[0]

    def fail(self, line: int, column: int | None, fault: str) -> NoReturn:
        where = f", column {self.names[column]!r}" if column is not None and self.names[column] else ""
        refuse(f"{self.path}, line {line}{where}: {fault}")

    def chunks(self) -> Iterator[tuple[np.ndarray, list[str]]]:
        """Some thousand rows at a time: their line numbers, and their cells end to end. Empty rows are left out."""
        width, line, empty = len(self.names), self.header_line, True
        lines: list[int] = []
        cells: list[str] = []
        with self.open() as file, tqdm(total=self.size, desc="reading", delay=2, leave=False, disable=None) as bar:
            texts = (text.rstrip(" \n") for text in itertools.islice(file, self.header_line, None))
            reader = csv.reader(texts, delimiter=self.separator, skipinitialspace=True, strict=True)
            try:
                for row in reader:
                    line = self.header_line + reader.line_num
                    if (len(row) == width and row[0].strip()) or self.trim(row, line):
                        if len(cells) > 100_000:
                            yield np.array(lines, np.int32), cells
                            bar.update(len(lines))
                            lines, cells = [], []
                        lines.append(line)
                        cells += row
                        empty = False
            except csv.Error as error:
                self.fail(line + 1, None, f"can't be split into cells ({error}). Is a quotation mark missing?")
        if empty:
            refuse(f"{self.path} has a header and no rows.")
        yield np.array(lines, np.int32), cells

    def trim(self, row: list[str], line: int) -> bool:
        """Fit a row to the header; False if it is empty. A lone "" is an empty cell, and not an empty row."""
        width = len(self.names)
        if not "".join(row).strip() and (row, width) != ([""], 1):
            return False
        if len(row) < width:
            self.fail(line, len(row), f"the row ends after {len(row)} of {width} cells. Complete it or remove it.")
        if "".join(row[width:]).strip():
            cure = f"Put quotation marks round a cell with {self.separator!r} in it."
            self.fail(line, None, f"the row has {len(row)} cells, and the header {width}. {cure}")
        del row[width:]
        return True

    def settle_decimal(self, lines: np.ndarray, columns: dict[int, list[str]]) -> None:
        """Learn the decimal mark from the first number that only one mark explains."""
        doubts = []
        for column, cells in columns.items() if self.decimal is None else ():
            for row, cell in enumerate(cells):
                if "." in cell or "," in cell:
                    marks = [mark for mark in ".," if not math.isnan(read_number(cell, mark))]
                    if len(marks) == 1:
                        self.decimal = marks[0]
                        return
                    doubts += [(lines[row], column, cell)] if marks else []
        for line, column, cell in doubts:
            if "," in cell or self.separator == ";":
                fault = f"{cell!r} may have decimals or thousands. Give the decimal mark: --decimal . or --decimal ,"
                self.fail(line, column, fault)
            self.decimal = "."

    def numbers(self, lines: np.ndarray, column: int, cells: list[str]) -> np.ndarray:
        mark, text = self.decimal or ".", "\n".join(cells)
        values = None
        if "_" not in text and (mark == "." or "." not in text):
            with contextlib.suppress(ValueError):  # most files are plain, and this is ten times as fast
                values = np.array(cells if mark == "." else [cell.replace(",", ".") for cell in cells], dtype=float)
        if values is None:
            values = np.array([read_number(cell, mark) for cell in cells])
        for row in np.flatnonzero(~np.isfinite(values))[:1]:
            cell = cells[row].strip()
            fault = f"{cell!r:.60} is not a finite number" if cell else "the cell is empty"
            if cell and math.isnan(values[row]) and is_number(cell):
                fault = f"{cell!r} does not have the decimal mark {mark!r} of the other numbers"
            self.fail(lines[row], column, f"{fault}. Put the value in; leaving episodes out would bias the bound.")
        return values + 0.0  # no -0.0


# ------------------------------------------------------------------------------------------------- a file of returns

RETURN_NAME = re.compile(r"return|reward|^score$|^value$|^r$")
SUMMARY_ROW = re.compile(r"\W*((grand |sub)?totals?|sum|mean|average|avg|median|std|min|max)\W*", re.IGNORECASE)


def find_returns_header(sheet: Sheet, column: str | None) -> None:
    """Find the separator and the header, below any titles and comments. One number a line needs neither."""
    lines = {
        number: line
        for number, line in sheet.head.items()
        if not re.match(r'"?(#(?![,;\t])|sep=)', line) or MISSING.fullmatch(line.strip())
    }
    splits = {mark: {number: split_line(line, mark) for number, line in lines.items()} for mark in "\t;|," + ONE_COLUMN}
    common = [mark for mark in splits if 2 * sum(mark in line for line in lines.values()) > len(lines)]
    separator = (common or [ONE_COLUMN])[0]
    rows = splits[separator]

    def has_value(row: list[str]) -> bool:
        return any(is_number(cell) for cell in row) or (len(row) == 1 and bool(re.match(r"\W*\d", row[0])))

    def is_wanted(name: str) -> bool:
        return plain_name(name) == plain_name(column) if column else bool(RETURN_NAME.search(plain_name(name)))

    first = next((number for number, row in rows.items() if has_value(row)), None)
    if first is None:
        refuse(f"{sheet.path} has no rows of numbers: it needs one return a line, or a column of them.")
    above = [number for number in rows if number < first and not MISSING.fullmatch("".join(rows[number]))]
    if separator == "," and not any(len(rows[number]) > 1 for number in above):
        values = [line for number, line in lines.items() if number >= first]
        if 2 * sum(map(is_number, values)) > len(values) and any(re.search(r",\d", line) for line in values):
            if not (sheet.decimal or any(is_wanted(lines[number]) for number in above)):
                cure = "Add a header, or give the decimal mark: --decimal , or --decimal ."
                sheet.fail(first, None, f"{lines[first]!r} may be one number or two. {cure}")
            separator, rows = ONE_COLUMN, splits[ONE_COLUMN]
    headers = [number for number in above if len(rows[number]) >= min(len(rows[first]), 2)]
    if named := [number for number in headers if any(map(is_wanted, rows[number]))]:
        sheet.set_header(named[-1], separator, rows[named[-1]])
    elif headers:  # the top of the last block of text, so that a damaged first value is not taken for the header
        line = max(number for number in headers if number - 1 not in headers)
        sheet.set_header(line, separator, rows[line])
    elif len(rows[first]) == 1:
        sheet.set_header(min(rows) - 1, separator, [""])
    else:
        sheet.fail(first, None, f"there are {len(rows[first])} columns and no header. Name them in a line above.")


def choose_column(sheet: Sheet, column: str | None) -> int:
    cure = "Name the returns with --column."
    if column:
        return sheet.find_column(column, cure)
    names = [plain_name(name) for name in sheet.names]
    if {"episode", "step", "action", "reward"} <= set(names):
        refuse(f"{sheet.path} seems to have a row for each step: use `certify.py logs`. If not, give --column.")
    extremes = [name.upper().endswith(("__MIN", "__MAX")) for name in sheet.names]  # W&B adds these to each metric
    found = [i for i, name in enumerate(names) if len(names) == 1 or (RETURN_NAME.search(name) and not extremes[i])]
    if len(found) != 1:
        sheet.fail(sheet.header_line, None, f"it is not clear which of {sheet.listing()} holds the returns. {cure}")
    return found[0]


def read_returns(path: str, column: str | None = None, decimal: str | None = None) -> tuple[np.ndarray, str]:
    """The returns in a file, in its order, and the name of their column."""
    sheet = Sheet(path, decimal)
    find_returns_header(sheet, column)
    index, width, parts = choose_column(sheet, column), len(sheet.names), []
    cure = "Remove it: each row must be one episode."
    for lines, cells in sheet.chunks():
        for place, cell in enumerate(cells):
            if SUMMARY_ROW.fullmatch(cell) and cell != cells[place % width]:
                sheet.fail(lines[place // width], None, f"{cell!r} seems to mark a summary of other rows. {cure}")
        sheet.settle_decimal(lines, {index: cells[index::width]})
        parts.append(sheet.numbers(lines, index, cells[index::width]))
        for gap in lines[:-1][np.diff(lines) > 1][:1] if width == 1 else ():
            tell(f"warning: line {gap + 1} is empty, and was skipped. If it stands for an episode, put its return in.")
    returns = np.concatenate(parts)
    *others, last = np.ldexp(returns, -exponent_of(returns)).tolist()
    if np.count_nonzero(others) > 10 and abs(last) > 5 * max(map(abs, others)) and math.isclose(last, sum(others)):
        sheet.fail(lines[-1], index, f"the last value is the sum of the others. {cure}")
    return returns, sheet.names[index]


def doubts_about_returns(returns: np.ndarray, column: str) -> list[str]:
    """Signs that these are not single episodes of one frozen policy."""
    doubts = []
    if re.search(r"mean|avg|average|smooth", column, re.IGNORECASE):
        doubts.append(f"the column {column!r} seems to hold averages, and the statements are about single episodes")
    if returns.min() < returns.max():
        trend = scipy.stats.spearmanr(np.arange(len(returns)), returns)
        if (returns[1:] >= returns[:-1]).all() or (returns[1:] <= returns[:-1]).all():
            doubts.append("the returns are sorted, which does no harm, or else they drift as they do in training")
        elif trend.pvalue < 0.001:
            way = "up" if trend.statistic > 0 else "down"
            doubts.append(
                f"the returns drift {way} through the file, as in training; if the policy changed, no bound holds"
            )
    return doubts


def certify_returns(args: Args) -> Certificate:
    floor = declared_floor(args, args.horizon)
    if floor is None:
        require_floor(args, "threshold cvar")
    returns, column = read_returns(args.source, args.column, args.decimal)
    needed = FEWEST_EPISODES if floor is not None else episodes_for_tail("quantile", args.quantile or 0.05, args.delta)
    if len(returns) < needed:
        other = f" With a floor, {FEWEST_EPISODES} bound the mean: {FLOOR_FLAGS}." if floor is None else ""
        refuse(f"{args.source} has {len(returns):,} returns, and at least {needed:,} are needed.{other}")
    require_tail_episodes(args, len(returns))
    if column:
        tell(f"note: the returns are the column {column!r}.")
    doubts = doubts_about_returns(returns, column)
    for doubt in doubts:
        tell(f"warning: {doubt}.")
    order, seed = shuffle(returns, args.seed)
    certificate = blank_certificate(
        args, "returns", floor, source=args.source, column=column or None, seed=seed, gamma=None, warnings=doubts,
        assumptions=["the returns are from independent episodes of one frozen policy, with none left out"],
    )  # fmt: skip
    pilot, counted = split_pilot(returns[order]) if floor is not None else (returns[:0], returns)
    add_bounds(certificate, pilot, counted, returns[order])  # the tail's bounds choose nothing, so they need no pilot
    length = f"up to {args.horizon:,} steps, " if args.horizon else "length and "
    conclude(certificate, f"the policy behind this file ({length}discount as recorded)")
    return certificate


# ---------------------------------------------------------------------------------------------------- a file of logs

LARGEST = 1e100  # of a reward, a floor and a weight, so that their products stay finite
RANGES: dict[str, tuple[Callable[[np.ndarray], np.ndarray], str]] = {
    "step": (lambda x: (x >= 0) & (x < 2**31) & (x == x.round()), "a whole number that counts from 0 or 1"),
    "reward": (lambda x: abs(x) <= LARGEST, f"within ±{LARGEST:g}"),
    "behavior_prob": (lambda x: (x > 0) & (x <= 1), "a probability above 0 and at most 1"),
    "target_prob": (lambda x: (x >= 0) & (x <= 1), "a probability from 0 to 1"),
}
OTHER_CURES = {
    "behavior_prob": " If it was not recorded, --estimate-behavior gives an estimate.",
    "target_prob": " Or give a saved --policy.",
}


@dataclasses.dataclass
class Log:
    """Logged steps, episode after episode. States and actions are places in `labels`."""

    columns: dict[str, np.ndarray]  # each (steps,)
    lengths: np.ndarray  # (episodes,)
    labels: dict[str, list[Label]]  # the sorted states and actions

    def total(self, values: np.ndarray) -> np.ndarray:
        """Each episode's sum of a value of its steps."""
        return np.add.reduceat(values, self.lengths.cumsum() - self.lengths)

    def subset(self, chosen: np.ndarray) -> "Log":
        """The episodes with these numbers, in that order."""
        lengths, starts = self.lengths[chosen], (self.lengths.cumsum() - self.lengths)[chosen]
        rows = np.arange(lengths.sum()) + (starts - (lengths.cumsum() - lengths)).repeat(lengths)
        return Log({name: values[rows] for name, values in self.columns.items()}, lengths, self.labels)

    def keys(self, names: Sequence[str] = ("state", "action", "reward", "behavior_prob", "target_prob")) -> np.ndarray:
        """A hash of each episode's content, which gives episodes an order whatever their names and rows."""
        mixed = self.columns["step"].astype(np.uint64)
        for name in (name for name in names if name in self.columns):
            for term in np.asarray(self.columns[name], float).view(np.uint64), 1:
                mixed += term
                mixed *= 0x9E3779B97F4A7C15
                mixed ^= mixed >> 32
        return self.total(mixed)

    def fingerprint(self) -> str:
        return hashlib.sha256(np.sort(self.keys(["state", "action", "reward"])).tobytes()).hexdigest()

    def frequencies(self) -> np.ndarray:
        """For each step, the share of the visits to its state that took its action."""
        state = self.columns["state"].astype(np.int64)
        pairs = state * len(self.labels["action"]) + self.columns["action"]
        _, pair, counts = np.unique(pairs, return_inverse=True, return_counts=True)
        return counts[pair] / np.bincount(state)[state]

    def weights(self, target: np.ndarray) -> np.ndarray:
        """How much likelier each episode is with the action probabilities `target`. The cap only lowers bounds."""
        with np.errstate(divide="ignore"):
            logarithms = self.total(np.log(target) - np.log(self.columns["behavior_prob"]))
        return np.exp(np.minimum(logarithms, math.log(LARGEST)))


def find_log_columns(sheet: Sheet, args: Options, roles: list[str]) -> dict[str, int]:
    """The header is the line, under the separator, that has the most of the wanted names."""
    names = {role: getattr(args, f"{role}_column") for role in roles}
    wanted = set(map(plain_name, names.values()))
    lines = [(number, line) for number, line in sheet.head.items() if not line.startswith(("# ", "sep="))][:50]
    choices = [(number, mark, split_line(line, mark)) for number, line in lines for mark in ",;\t| "]
    if not choices:
        refuse(f"{sheet.path} has only comments: it needs a header and a row for each step.")
    sheet.set_header(*max(choices, key=lambda choice: (len(wanted & set(map(plain_name, choice[2]))), -choice[0])))
    if len(sheet.names) == 1:  # no name matched, so list the columns under the likeliest separator
        sheet.set_header(*max(choices[:4], key=lambda choice: len(choice[2])))
    return {
        role: sheet.find_column(name, f"Name it with {flag(role)}-column.{OTHER_CURES.get(role, '')}")
        for role, name in names.items()
    }


def read_labels(sheet: Sheet, column: int, cells: list[str], lines: np.ndarray, known: Any) -> list[Label]:
    """What the distinct cells of a column of states or actions stand for. `lines` has the first line of each."""
    labels: list[Label] = []
    spellings: dict[str, str] = {}
    for cell, line in zip(cells, lines, strict=True):
        text = unicodedata.normalize("NFC", cell)
        value = read_number(text, sheet.decimal or ".")
        if MISSING.fullmatch(text):
            sheet.fail(line, column, f"the cell is {repr(text) if text else 'empty'}. Put the value in.")
        if not math.isnan(value) and not (value.is_integer() and abs(value) < 2**53):
            sheet.fail(line, column, f"{text} is not a whole number of at most 15 digits. Number or name the groups.")
        gist = re.sub(r"[\s\0]|[.,;]$", "", unicodedata.normalize("NFKC", text).casefold())
        if math.isnan(value) and spellings.setdefault(gist, text) != text:
            sheet.fail(line, column, f"{text!r} is {spellings[gist]!r} elsewhere. Spell it one way.")
        labels.append(text if math.isnan(value) else int(value))
        if known is not None and labels[-1] not in known:
            own = f"{known[0]} to {known[-1]}" if isinstance(known, range) else f"{len(known)}, such as {min(known)!r}"
            sheet.fail(line, column, f"the policy does not know {labels[-1]!r} (it has {own}). Is it for this log?")
    named = [i for i, label in enumerate(labels) if isinstance(label, str)]
    if 0 < len(named) < len(labels):
        odd = named[0] if 2 * len(named) <= len(labels) else min(set(range(len(labels))) - set(named))
        sheet.fail(lines[odd], column, f"with {cells[odd]!r}, the column mixes names and numbers. Use one kind.")
    return labels


def read_log_columns(sheet: Sheet, places: dict[str, int]) -> tuple[dict[str, np.ndarray], dict[str, list[str]]]:
    """Each role's column, and "line". A column of text holds places in its list of distinct cells."""
    parts: dict[str, list[np.ndarray]] = defaultdict(list)
    codes: dict[str, dict[str, int]] = {
        role: defaultdict(itertools.count().__next__) for role in places.keys() - RANGES
    }
    for lines, cells in sheet.chunks():
        columns = {role: cells[place :: len(sheet.names)] for role, place in places.items()}
        sheet.settle_decimal(lines, {places[role]: column for role, column in columns.items() if role in RANGES})
        parts["line"].append(lines)
        for role, column in columns.items():
            if role in codes:
                parts[role].append(np.fromiter(map(codes[role].__getitem__, map(str.strip, column)), np.int32))
                continue
            values, (holds, wanted) = sheet.numbers(lines, places[role], column), RANGES[role]
            for row in np.flatnonzero(~holds(values))[:1]:
                sheet.fail(lines[row], places[role], f"{column[row].strip()} must be {wanted}.")
            parts[role].append(values.astype(np.int32) if role == "step" else values)
    joined = {role: np.concatenate(parts.pop(role)) for role in list(parts)}
    return joined, {role: list(distinct) for role, distinct in codes.items()}


def check_steps(sheet: Sheet, column: int, columns: dict[str, np.ndarray], ids: list[str], first: int) -> None:
    """Sorted rows must number each episode's steps from `first`, with none missing or repeated."""
    episode, step, line = columns["episode"], columns["step"], columns["line"]
    expected = np.where(np.diff(episode, prepend=-1) == 0, np.roll(step, 1) + 1, first)
    for row in np.flatnonzero(step != expected)[:1]:
        name = f"episode {ids[episode[row]]!r}"
        if step[row] < expected[row]:
            fault = f"{name} has step {step[row]} in line {line[row - 1]} too. Remove one, or rename an episode."
        else:
            fault = f"{name} has step {step[row]} and no step {expected[row]}. Put the missing row in."
        sheet.fail(line[row], column, fault)


def read_log(path: str, args: Options, roles: list[str], known: dict[str, Any] | None = None) -> Log:
    """Read the episodes, steps, rewards and other `roles`. `known` has the states and actions that may appear."""
    sheet = Sheet(path, args.decimal)
    roles = ["episode", "step", *roles, "reward", *([] if args.estimate_behavior else ["behavior_prob"])]
    places = find_log_columns(sheet, args, roles)
    columns, distinct = read_log_columns(sheet, places)
    labels = {}
    for role, cells in distinct.items():
        # Cells are numbered as they first appear, so each new one raises the running maximum.
        lines = columns["line"][
            np.maximum.accumulate(columns[role]).searchsorted(np.arange(len(cells), dtype=np.int32))
        ]
        if role != "episode":
            meanings = read_labels(sheet, places[role], cells, lines, known and known[role])
            labels[role] = sorted(set(meanings))
            place = {label: i for i, label in enumerate(labels[role])}
            columns[role] = np.array([place[label] for label in meanings], np.int32)[columns[role]]
        elif "" in cells:
            sheet.fail(lines[cells.index("")], places[role], "the cell is empty. Name the episode in every row.")
    order = np.lexsort((columns["step"], columns["episode"]))
    for role in columns:
        columns[role] = columns[role][order]
    first = min(int(columns["step"].min()), 1)
    check_steps(sheet, places["step"], columns, distinct["episode"], first)
    columns["step"] -= first
    for row in np.flatnonzero(columns["step"] >= (args.horizon or math.inf))[:1]:
        sheet.fail(columns["line"][row], places["step"], f"the episode is longer than --horizon {args.horizon}.")
    del columns["line"]
    lengths = np.bincount(columns.pop("episode"))
    return Log(columns, lengths, labels)


def log_floor(args: Options) -> float | None:
    """The declared floor, once the settings are known to make sense for logs."""
    floor = declared_floor(args, args.horizon)
    if args.estimate_behavior and args.threshold is not None:
        refuse("--estimate-behavior gives an estimate and no verdict: leave out --threshold.")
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
    wealth = [np.log1p(bet * (weights - 1)).sum() for bet in 0.5 ** np.arange(1, 13)]
    return bool(max(wealth) > math.log(1e6 * len(wealth)))


def weighted_quantile_bound(weights: np.ndarray, returns: np.ndarray, level: float, delta: float) -> float | None:
    """The highest x for which a bet shows that E[w 1(G >= x)] is above 1 - level.

    One bet, sized by the pilot, serves every x. The wealth then falls as x rises, so only the x just above the true
    quantile can err, and the number of x needs no correction.
    """
    (pilot, weights), (_, returns), share = split_pilot(weights), split_pilot(returns), 1 - level
    variance = mean_and_std(pilot)[1] ** 2 + level * share
    bet = min(math.sqrt(2 * math.log(1 / delta) / (len(weights) * variance)), 0.9 / share)
    order, loss = np.argsort(-returns), math.log1p(-bet * share)
    wealth = len(weights) * loss + (np.log1p(bet * (weights[order] - share)) - loss).cumsum()
    shown = returns[order][wealth >= math.log(1 / delta)]
    return float(shown[0]) if len(shown) else None


def weighted_cvar_bound(weights: np.ndarray, gains: np.ndarray, level: float, delta: float) -> float:
    """For returns counted from the floor. Any c gives CVaR >= c - E[c - min(G, c)] / level; the pilot picks c."""
    pilot_weights, pilot_gains = split_pilot(weights)[0], split_pilot(gains)[0]
    if not pilot_weights.any():
        return 0.0
    cut = float(np.quantile(pilot_gains, level, weights=pilot_weights, method="inverted_cdf"))
    capped_mean = betting_bound(*split_pilot(weights * np.minimum(gains, cut)), 0.0, delta)
    return max(0.0, cut - max(0.0, cut - capped_mean) / level)


def improvement(weights: np.ndarray, gains: np.ndarray, span: float, certificate: Certificate) -> dict[str, Any]:
    """Bound the policy's mean return less the logging policy's. Returns count from the floor, and reach `span`."""
    bound, ceiling = None, certificate["return_max"]
    claim = "the policy's average return less the logging policy's"
    if certificate["withheld"]:
        statement = f"Nor is a bound given on {claim}."
    elif below_floor(np.array(-certificate["highest_return"]), -ceiling):
        fault = f"an episode returned {certificate['highest_return']:.8g}, above --return-max {ceiling:.8g}"
        statement = f"No bound on {claim} is given: {fault}, which must come from the reward's definition."
    else:
        bound = betting_bound(*split_pilot((weights - 1) * np.minimum(gains, span)), -span, certificate["delta"])
        statement = (
            f"Separately, with {confidence(certificate['delta'])} confidence, {claim} is at least {round_down(bound)}, "
            f"assuming too that no episode can return more than {ceiling:g}."
        )
    verdict = "PASS" if bound is not None and bound > 0 else "NOT SHOWN"
    return {"lower_bound": bound, "verdict": verdict, "statement": statement}


def describe_overlap(weights: np.ndarray, certificate: Certificate) -> None:
    size, largest, mean = effective_size(weights), float(weights.max()), float(weights.mean())
    poor = size < min(100, len(weights) / 2) or mean < 0.5
    certificate["overlap"] = dict(effective_sample_size=size, largest_weight=largest, mean_weight=mean, too_poor=poor)
    certificate["notes"].append(
        f"Overlap: the {len(weights):,} episodes have an effective sample size of {size:,.0f}; "
        f"the largest weight is {largest:,.4g}, and the mean weight {mean:.3g} (near 1 if the logs cover the policy)."
    )
    if poor:
        certificate["notes"].append(
            "The overlap is too poor to show anything: the logs seldom do what this policy does. A low bound here does "
            "not mean a bad policy. Try one that is closer to the logging policy."
        )


def add_weighted_bounds(certificate: Certificate, weights: np.ndarray, returns: np.ndarray, args: Options) -> None:
    """Importance sampling: w (G - floor) is never negative, and averages at most the policy's value less the floor."""
    floor, delta, estimated = certificate["floor"], args.delta, args.estimate_behavior
    origin = float(returns.min()) if floor is None else floor
    gains, quantile = np.maximum(returns - origin, 0), certificate["quantile"]
    certificate["mean_return"] = origin + float((weights * gains).mean())
    if not estimated and weights_too_large(weights):
        fault = f"the weights average {weights.mean():.4g}, and true probabilities give 1 at most"
        certificate["withheld"] = f"{fault}; is each the probability of the logged action, and not rounded?"
    elif not estimated:
        quantile["lower_bound"] = weighted_quantile_bound(weights, returns, quantile["level"], delta)
    if floor is not None and not certificate["withheld"]:
        bound = floor + betting_bound(*split_pilot(weights * gains), 0.0, delta)
        certificate.update(method="betting", lower_bound=bound)
        if args.cvar and not estimated:
            certificate["cvar"]["lower_bound"] = floor + weighted_cvar_bound(weights, gains, args.cvar, delta)
    if floor is not None and args.return_max is not None and not estimated:
        certificate["improvement"] = improvement(weights, gains, args.return_max - floor, certificate)
        certificate["verdict"] = certificate["improvement"]["verdict"]  # unless there is a threshold


def advise_on_logs(certificate: Certificate, weights: np.ndarray, returns: np.ndarray, logged: int) -> None:
    floor, delta, gain = certificate["floor"], certificate["delta"], certificate["improvement"]
    if certificate["verdict"] != "NOT SHOWN" or certificate["withheld"] or certificate["overlap"]["too_poor"]:
        return
    if certificate["threshold"] is not None:
        question = floor + weights * (returns - floor), floor, certificate["threshold"], delta, "The estimate"
    elif gain["lower_bound"] is not None:
        question = (weights - 1) * (returns - floor), floor - certificate["return_max"], 0, delta, "The estimated gain"
    else:
        return
    certificate["notes"].append(advice(*question, factor=logged / len(returns)))


def log_certificate(log: Log, weights: np.ndarray, tested: np.ndarray, args: Options, **facts: Any) -> Certificate:
    """The certificate from the episodes numbered in `tested`, which are shuffled and taught the policy nothing.
    The other episodes can only disprove the floor or the ceiling."""
    floor, every_return = log_floor(args), log.total(log.columns["reward"])
    weights, returns, (pilot, counted) = weights[tested], every_return[tested], split_pilot(tested)
    certificate = blank_certificate(
        args, "logs", floor, episodes=len(counted), pilot_episodes=len(pilot), withheld=fault_in(every_return, floor),
        return_max=args.return_max, highest_return=float(every_return.max()), logged_mean_return=float(returns.mean()),
        improvement=None, estimate=None, **facts,
    )  # fmt: skip
    certificate["assumptions"][:0] = [
        *doubts_about_floor(args, log.columns["reward"].min()),
        "the episodes are independent and complete",
        "the logging policy depends on the state alone"
        if args.estimate_behavior
        else "the logged probabilities are true",
        "nothing outside the log drove both action and outcome",
    ]
    add_weighted_bounds(certificate, weights, returns, args)
    means = f"{certificate['mean_return']:,.5g}; the logged episodes returned {returns.mean():,.5g}"
    certificate["notes"].append(f"The policy's estimated return is {means} on average.")
    describe_overlap(weights, certificate)
    length = f"up to {args.horizon:,} steps" if args.horizon else "whole episodes"
    about = f"this policy where the logs were made ({length}, undiscounted)"
    conclude(certificate, about)
    advise_on_logs(certificate, weights, returns, len(every_return))
    if args.estimate_behavior:
        certificate["estimate"] = {name: certificate[name] for name in ("mean_return", "lower_bound")}
        low, certificate["lower_bound"] = certificate["lower_bound"], None
        if not certificate["withheld"]:
            cautious = "" if low is None else f", and cautiously {round_down(low)}"
            certificate["statement"] = (
                f"ESTIMATE, not a certificate, because the logging policy's probabilities were estimated: the average "
                f"return of {about} is about {certificate['mean_return']:,.5g}{cautious}, assuming that "
                f"{' and that '.join(certificate['assumptions'])}."
            )
    return certificate


def known_labels(policy: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """The states and the actions that a saved policy has."""
    known: dict[str, Any] = {}
    for role, space in ("state", saved["observation_space"]), ("action", saved["action_space"]):
        if space and space["type"] != "Discrete":
            refuse(f"--policy needs Discrete states and actions, not a {space['type']}: use a target_prob column.")
        known[role] = range(space["start"], space["start"] + space["n"]) if space else set(getattr(policy, f"{role}s"))
    return known


def target_probabilities(policy: Any, saved: dict[str, Any], log: Log, assumptions: list[str]) -> np.ndarray:
    """For each step, the saved policy's probability of the logged action."""
    states, actions = log.labels["state"], log.labels["action"]
    state, action = log.columns["state"], log.columns["action"]
    if isinstance(policy, StochasticPolicy):
        place = {label: i for i, label in enumerate(policy.actions)}
        table = np.array([np.append(policy.chances(label), 0) for label in states])  # 0 for an action it never saw
        return table[state, np.array([place.get(label, -1) for label in actions])[action]]
    infos: dict[Label, dict[str, Any]] = {}
    if policy.action_mask and re.fullmatch(r"Sepsis/ICU-Sepsis-v\d", str(saved["env_id"])) and not saved["from_env_fn"]:
        allowed = env_factory(saved["env_id"], {})().unwrapped.dynamics["admissible_actions"]  # type: ignore[attr-defined]
        infos = {label: {"admissible_actions": listed} for label, listed in enumerate(allowed)}
    elif policy.action_mask:  # where its first choice was logged, and so allowed, a mask changes nothing
        assumptions.append("no logged action is one that a mask would forbid")
    chosen = np.array([policy(label, infos.get(label, {})) for label in states])
    return (chosen[state] == np.array(actions)[action]).astype(float)


def certify_logs(args: Args) -> Certificate:
    log_floor(args)
    assumptions = ["the policy was chosen without these episodes"]
    saved: dict[str, Any] = {}
    if args.policy:
        policy, saved = read_policy(args.policy)
        log = read_log(args.source, args, ["state", "action"], known_labels(policy, saved))
        if "log_fingerprint" in saved and saved["log_fingerprint"] == log.fingerprint():
            refuse(f"the policy was learned from {args.source}, so a bound from it would be too high. Use new logs.")
        target = target_probabilities(policy, saved, log, assumptions)
    else:
        log = read_log(args.source, args, [*(["state", "action"] if args.estimate_behavior else []), "target_prob"])
        target = log.columns["target_prob"]
    if len(log.lengths) < FEWEST_EPISODES:
        refuse(f"{args.source} has {len(log.lengths)} episodes, and at least {FEWEST_EPISODES} are needed.")
    require_tail_episodes(args, len(log.lengths))
    order, seed = shuffle(log.keys(), args.seed)
    if args.estimate_behavior:
        log.columns["behavior_prob"] = log.frequencies()
    facts = dict(source=args.source, policy_sha256=saved.get("sha256"), seed=seed, assumptions=assumptions)
    return log_certificate(log, log.weights(target), order, args, **facts)


# -------------------------------------------------------------------------------------------------------------- main


def main(args: Args) -> int:
    """Print the certificate. Returns 0, or 3 if it is withheld or the verdict is NOT SHOWN."""
    args = dataclasses.replace(args, source=str(args.source))
    check_options(args)
    for subjects, names in SETTINGS_FOR.items():
        for name in names.split():
            if args.subject not in subjects and getattr(args, name) != getattr(Args, name):
                refuse(f"{flag(name)} is for {subjects}, and not for {args.subject}: leave it out.")
    check_out(args)
    with contextlib.redirect_stdout(sys.stderr):  # the user's code may print
        certificate = {"policy": certify_policy, "returns": certify_returns, "logs": certify_logs}[args.subject](args)
    return deliver(certificate, args)


def run_command(command: Callable[[Any], int], settings: type) -> NoReturn:
    """Read the command line, and leave with the command's exit code."""
    try:
        sys.exit(command(tyro.cli(settings)))
    except KeyboardInterrupt:
        tell("\nInterrupted; no certificate was made.")
        sys.exit(130)


def certify_cli() -> NoReturn:
    run_command(main, Args)


if __name__ == "__main__":
    certify_cli()
