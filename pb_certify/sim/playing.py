"""Playing one episode, and noting all that a verdict may rest on."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.certificate.doubts import Doubt
from pb_certify.errors import NoNumber, RunError, says_it_all
from pb_certify.policies import Policy
from pb_certify.sim.environments import is_plain_wrapper, layers_of, met_time_limit

PLAIN = frozenset([float, np.float64, np.float32, bool, np.bool_, np.int64])  # the usual types, which are read quickly
NAN_SEEN = Doubt(
    "allow_nan_observations",
    "an observation had NaN in it, as when a simulator diverges and no limit is seen to be broken",
    "End such an episode as a failure, with a finite observation",
)
OTHER_RETURN = Doubt(
    "allow_changed_rewards",
    "info['episode']['r'] was not the sum of the rewards",
    "Test without the wrapper that clips, scales or shapes them",
)


FORBIDDEN = Doubt(
    "allow_forbidden_actions", "the policy took an action that the mask forbids", "Make it keep to the mask"
)
Steps = list[tuple[Any, dict[str, Any]]]  # each with its reward, and the keys of its info that were asked for


@dataclasses.dataclass
class Episode:
    rewards: list[float]
    readings: dict[str, list[float]]  # for each key of info that was asked for, what the steps gave
    last_info: dict[str, Any]
    terminated: bool
    truncated: bool
    inner: list[Steps]  # of each layer that took more steps than the policy
    early: bool  # whether it was truncated, and by no TimeLimit
    doubts: tuple[Doubt, ...]


def one_number(value: Any, key: str | None = None) -> float:
    """A reward, or the value of a key of info. NaN compares as false with any limit, and NumPy turns a masked value
    into 0, so either would count as safe."""
    if type(value) in PLAIN and math.isfinite(value):
        return float(value)
    if type(value) is int and abs(value) < 1e300:
        return float(value)
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        number = value.item() if isinstance(value, np.ndarray | np.generic) else value
        if not (np.ma.is_masked(value) or isinstance(number, str | bytes)) and math.isfinite(number := float(number)):
            return number
    shown = "a masked value" if np.ma.is_masked(value) else " ".join(f"{value!r:.80}".split())
    what = f"a reward of {shown}" if key is None else f"{shown} for {key!r}"
    raise NoNumber(f"the environment gave {what}, where one finite number is needed")


def with_final_info(info: dict[str, Any]) -> dict[str, Any]:
    """An environment that resets itself in an episode's last step moves that step's info under `final_info`."""
    final = info["final_info"]
    if isinstance(final, np.ndarray | list | tuple) and len(final) == 1:  # a vector of one environment
        final = final[0]
    if not (final is None or isinstance(final, Mapping)):
        raise RunError(f"the environment gave {final!r:.80} for 'final_info', where the last step's info is needed")
    return {**info, **(final or {})}


def has_nan(obs: Any) -> bool:
    if isinstance(obs, np.ndarray):
        return obs.dtype.kind == "f" and bool(np.count_nonzero(np.isnan(obs)))
    if isinstance(obs, dict | tuple | list):
        return any(map(has_nan, obs.values() if isinstance(obs, dict) else obs))
    return isinstance(obs, float | np.floating) and math.isnan(obs)


def reports_another_return(info: dict[str, Any], rewards: list[float]) -> bool:
    """Gymnasium's RecordEpisodeStatistics and Stable-Baselines3's Monitor add up the rewards that they see."""
    try:
        reported = one_number((with_final_info(info) if "final_info" in info else info)["episode"]["r"])
    except (LookupError, TypeError, RunError):
        return False
    return abs(reported - sum(rewards)) > 1e-6 + 1e-3 * sum(map(abs, rewards))  # they round, or add in float32


class MaskReader:
    """Tells whether an action is forbidden, by a mask in any of the forms that the training scripts read."""

    def __init__(self, env: gym.Env) -> None:
        space: Any = env.action_space
        self.space = space
        self.sizes = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
        self.firsts = self.sizes.cumsum() - self.sizes - np.ravel(space.start)
        self.method = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        # ICU-Sepsis lists the actions that its data shows, and defines the others as the mean of those.
        sepsis = type(env.unwrapped).__module__ == "icu_sepsis.envs.sepsis"
        self.reads_lists = isinstance(space, gym.spaces.Discrete) and not sepsis

    def forbids(self, obs: Any, info: dict[str, Any], action: Any) -> bool:
        if self.reads_lists and "admissible_actions" in info and action not in info["admissible_actions"]:
            return True
        mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
        mask = self.method() if mask is None and self.method else mask
        if mask is None:
            return False
        flags = np.hstack(mask) if isinstance(mask, tuple | list) and mask else np.ravel(mask)
        if flags.size != self.sizes.sum():
            cure = f"give one for each of the {self.sizes.sum()} choices of {self.space}, or call it something else"
            raise RunError(f"the action mask has {flags.size} flags: {cure}")
        return not flags[self.firsts + np.ravel(action)].all()


class Tap:
    """Stands in for the `step` of an inner layer, since a wrapper that steps it several times may drop what it gave.
    A wrapper of ours in between would hide the layer's attributes from the user's."""

    def __init__(self, layer: gym.Env) -> None:
        self.step, self.steps, self.listening = layer.step, Steps(), False
        self.keys: Sequence[str] = ()
        vars(layer)["step"] = self

    def __call__(self, *action: Any, **options: Any) -> Any:
        values: Any = self.step(*action, **options)
        if self.listening and isinstance(values, tuple) and isinstance(values[-1], Mapping):
            info = {**values[-1], "cost": values[2]} if len(values) == 6 else values[-1]
            self.steps.append((values[1], {key: info[key] for key in self.keys if info.get(key) is not None}))
        return values


def taps_of(env: gym.Env) -> list[Tap]:
    """One on each of the user's layers but the outermost. What a wrapper of gym.make's or ours sees, the layer below
    it sees too. A plan's environment has its own."""
    known = vars(env.unwrapped)
    if "step_taps" not in known:
        layers = [] if "scope" in env.unwrapped.metadata else layers_of(env)
        inside = [layer for layer in layers if not is_plain_wrapper(layer)][1:]
        known["step_taps"] = [Tap(layer) for layer in inside]
    return known["step_taps"]


class Scorecard:
    """Notes an episode step by step, from just after its `reset`."""

    def __init__(self, env: gym.Env, obs: Any, keys: Sequence[str]) -> None:
        self.env, self.diverged, self.taps = env, has_nan(obs), taps_of(env)
        self.rewards: list[float] = []
        self.readings: dict[str, list[float]] = {key: [] for key in keys}
        for tap in self.taps:
            tap.listening, tap.keys, tap.steps = True, keys, []

    def note(self, obs: Any, reward: Any, info: dict[str, Any]) -> dict[str, Any]:
        """Returns the step's own info."""
        self.diverged = self.diverged or has_nan(obs)
        if self.readings and "final_info" in info:
            info = with_final_info(info)
        for key, values in self.readings.items():
            if key in info and (info[key] is not None or key != "is_success"):
                values.append(one_number(info[key], key))
        self.rewards.append(one_number(reward))
        return info

    def close(self, info: dict[str, Any], terminated: bool, truncated: bool, horizon: int, forbidden: bool) -> Episode:
        rewards = self.rewards
        for tap in self.taps:
            tap.listening = False
        inner = {len(tap.steps): tap.steps for tap in self.taps[::-1] if len(tap.steps) > len(rewards)}  # the outermost
        early = not terminated and len(rewards) < horizon and not met_time_limit(self.env)
        signs = {NAN_SEEN: self.diverged, OTHER_RETURN: reports_another_return(info, rewards), FORBIDDEN: forbidden}
        doubts = tuple(doubt for doubt, seen in signs.items() if seen)
        return Episode(
            rewards, self.readings, info, bool(terminated), bool(truncated), [*inner.values()], early, doubts
        )


def play(env: gym.Env, policy: Policy, seed: int, horizon: int, keys: Sequence[str] = ()) -> Episode:
    masks_fit = isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    masks = MaskReader(env) if masks_fit else None
    terminated, truncated, forbidden = False, False, False
    obs, info = env.reset(seed=seed)
    card = Scorecard(env, obs, keys)
    if hasattr(policy, "reset"):
        policy.reset()
    try:
        while len(card.rewards) < horizon and not (terminated or truncated):
            action = policy(obs, info)
            if masks and masks.forbids(obs, info, action):
                forbidden = True
            obs, reward, terminated, truncated, info = env.step(action)
            info = card.note(obs, reward, info)
    except Exception as error:
        if not says_it_all(error):
            raise
        kind = type(error) if isinstance(error, RunError) else RunError
        raise kind(f"{error} (step {len(card.rewards) + 1} of the test episode with seed {seed})") from None
    return card.close(info, terminated, truncated, horizon, forbidden)
