"""The settings of the commands, and their checks."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tyro

from pb_certify.bounds import episodes_for_tail
from pb_certify.errors import flag, refuse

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
    clip_below: float | None = None
    """bound the mean of max(return, this value), which needs no floor"""
    quantile: float | None = None
    """bound the return that all but this share of episodes reach; 0.05 if left out"""
    cvar: float | None = None
    """bound the mean return of this worst share of episodes; if left out, 0.1, and none for logs"""
    seed: int | None = None
    """seed of a policy's episodes (1 if left out), or of the split of a log (1, or a fresh one if it is sorted)"""
    json: bool = False
    """print only the certificate, as JSON"""
    out: str | None = None
    """save the certificate in this file"""
    horizon: int | None = None
    """files: the most steps that an episode can have"""
    decimal: Literal[".", ","] | None = None
    """files: the decimal mark, where the numbers do not show it"""
    encoding: str | None = None
    """files: the encoding of text that is neither UTF-8 nor marked as UTF-16, such as cp1252"""
    sheet: str | None = None
    """files: the sheet to read, of a workbook that has several"""
    return_max: float | None = None
    """logs: the highest return that an episode can have; asks whether the policy beats the logging policy"""
    estimate_behavior: bool = False
    """logs: estimate the logging policy from the log, in place of behavior_prob; gives an ESTIMATE and no verdict"""
    estimated_probs: bool = False
    """logs: behavior_prob holds your own estimates, and not recorded probabilities; gives an ESTIMATE and no verdict"""
    features: tuple[str, ...] = ()
    """logs: columns of numbers or categories, known before the action, that take the place of the state"""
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

    @property
    def estimating(self) -> bool:
        """Whether the logging policy's probabilities are estimates, which allow no certificate."""
        return self.estimate_behavior or self.estimated_probs


@dataclasses.dataclass
class Args(Options):
    """Certify a lower bound on a policy's return.

    Exit code 0: done or PASS; 1: the environment failed; 2: bad input; 3: NOT SHOWN.

    Two more commands have their own --help: `signoff PLAN` checks a list of requirements under several conditions,
    and `export RUN_DIR` writes a policy as ONNX.
    """

    subject: tyro.conf.Positional[Literal["policy", "returns", "logs"]]
    """play new episodes with a policy, read a file of returns, or read a file of logged steps"""
    source: tyro.conf.Positional[str]
    """policy: a run folder, a .pt or .onnx file, or module:function; otherwise the file"""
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
    _: dataclasses.KW_ONLY
    assume_independent: bool = False
    """policy: give a bound although one seed gave two episodes; the statement says so"""
    one_scenario: bool = False
    """policy: give a verdict although all episodes are the same; the statement says so"""
    allow_forbidden_actions: bool = False
    """policy: give a bound although the policy played actions that the mask forbids; the statement says so"""
    assume_floor: bool = False
    """policy: keep the floor although training, under other conditions, went below it; the statement says so"""
    onnx_actions: Literal["env", "unit"] | None = None
    """policy: whether another library's ONNX graph gives the environment's actions, or ones from -1 to 1"""
    onnx_keys: tuple[str, ...] = ()
    """policy: the order in which another library's ONNX graph takes the parts of a Dict observation"""
    skip_empty: bool = False
    """returns: skip rows with no return, where those are not episodes, as in an export of several metrics"""
    report: str | None = None
    """logs: write the result, its assumptions and the overlap to this HTML file"""


# The subjects that a setting is for, unless it is for all three.
SETTINGS_FOR = {
    "policy": "env_id env_kwargs max_episode_steps episodes workers assume_independent one_scenario "
    "allow_forbidden_actions assume_floor onnx_actions onnx_keys",
    "returns": "column skip_empty",
    "returns or logs": "horizon decimal encoding sheet",
    "logs": "return_max estimate_behavior policy episode_column step_column state_column action_column reward_column "
    "behavior_prob_column target_prob_column estimated_probs features report",
}


def check_options(args: Options) -> None:
    rules: list[tuple[str, Callable[[float], bool], str]] = [
        ("delta", lambda x: 1e-300 < x < 1, "between 0 and 1 (0.05 gives 95% confidence)"),
        ("quantile", lambda x: 1e-12 < x < 1, "between 0 and 1 (0.05 is the worst 5% of episodes)"),
        ("cvar", lambda x: 1e-12 < x <= 1, "between 0 and 1 (0.1 is the worst 10% of episodes)"),
        ("threshold reward_min return_min return_max clip_below", math.isfinite, "a finite number"),
        ("horizon max_episode_steps episodes", lambda x: 1 <= x <= 10**12, "from 1 to 10^12"),
        ("seed workers", lambda x: x >= 0, "0 or more"),
    ]
    for names, holds, wanted in rules:
        for name in names.split():
            if (value := getattr(args, name, None)) is not None and not holds(value):
                refuse(f"{flag(name)} must be {wanted}, not {value}.")
    if args.clip_below is not None and (args.reward_min, args.return_min) != (None, None):
        refuse("--clip-below takes the place of a floor: give it, or --return-min and --reward-min, and not both.")
    if args.clip_below is not None and args.threshold is not None and args.threshold <= args.clip_below:
        refuse(f"--threshold must be above --clip-below, which any policy reaches, not {args.threshold}.")


def declared_floor(args: Options, horizon: int | None) -> float | None:
    """The higher of the floors that --return-min and --reward-min give; or --clip-below, which makes one."""
    if args.clip_below is not None:
        return float(args.clip_below)
    floors = [] if args.return_min is None else [args.return_min]
    if args.reward_min is not None:
        if args.reward_min < 0 and horizon is None:
            refuse("--reward-min below 0 needs --horizon, the most steps that an episode can have.")
        floors.append(min(0.0, args.reward_min) * (horizon or 1))  # an episode may end early, so gains add nothing
    if floors and not math.isfinite(max(floors)):
        refuse("--reward-min times the horizon is too large a number: rescale the rewards.")
    return float(max(floors)) if floors else None


FLOOR_FLAGS = (
    "give --return-min (the least an episode can return), --reward-min (the least a step can pay) or --clip-below"
)


def require_floor(args: Options, names: str) -> None:
    """There is no floor that can be trusted, so refuse those of the named settings that were given."""
    for name in names.split():
        if getattr(args, name) is not None:
            refuse(f"{flag(name)} needs a floor: {FLOOR_FLAGS}.")


def require_tail_episodes(args: Options, count: int) -> None:
    """A tail statement that was asked for by name must be possible."""
    for name in "quantile", "cvar":
        if (level := getattr(args, name)) and count < (needed := episodes_for_tail(name, level, args.delta)):
            refuse(f"{flag(name)} {level} needs at least {needed:,} episodes at this --delta, and there are {count:,}.")
