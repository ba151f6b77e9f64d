"""Making the environment that a policy is tested in."""

import contextlib
import copy
import difflib
import importlib
import io
import itertools
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.certificate.doubts import Doubt
from pb_certify.errors import RunError, refuse
from pb_certify.policies.spaces import has_mask
from pb_certify.policies.user_code import look_here_first

EnvFn = Callable[..., gym.Env]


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
    if module:
        look_here_first()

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
        if "mujoco" in sys.modules or any("envs.mujoco" in str(spec.entry_point) for spec in specs.values()):
            mujoco = importlib.import_module("mujoco")  # without a handler, it leaves a MUJOCO_LOG.TXT in this folder
            mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or warnings.warn)
        return gym.make(name, **env_kwargs | overrides)

    return make_env


class FiveValues(gym.Wrapper):
    """Where a step has a cost after its reward, as in Safety-Gymnasium, this moves it to info["cost"]."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        values: Any = self.env.step(action)
        if len(values) == 5:
            return values
        flags = [np.asarray(flag).dtype == bool for flag in values[3:-1]]
        if flags != [True, True] or not isinstance(values[-1], Mapping):
            given = ", ".join(type(value).__name__ for value in values)
            wanted = "(obs, reward, terminated, truncated, info), or those with a cost after the reward"
            raise RunError(f"the environment's step must return {wanted}, and not ({given})")
        obs, reward, cost, terminated, truncated, info = values
        if "cost" in info and not np.allclose(info["cost"], cost, rtol=1e-6, atol=0, equal_nan=True):
            raise RunError(f"a step gave a cost of {cost}, and {info['cost']} for info['cost']: rename the second")
        return obs, reward, terminated, truncated, {**info, "cost": cost}


def with_five_values(env: gym.Env) -> gym.Env:
    """The wrappers of gym.make that read a step need five values too. The user's own get what they got before."""
    for layer in wrappers(env):
        if type(layer) in (gym.wrappers.TimeLimit, gym.wrappers.PassiveEnvChecker):
            layer.env = FiveValues(layer.env)
    return env if type(env) is gym.wrappers.TimeLimit else FiveValues(env)


def wrappers(env: gym.Env) -> list[gym.Wrapper]:
    """From the outside in, without FiveValues."""
    return [env] * (type(env) is not FiveValues) + wrappers(env.env) if isinstance(env, gym.Wrapper) else []


def layers_of(env: gym.Env) -> list[gym.Env]:
    """It, and every environment inside it: under a wrapper, or in an attribute of a class that does a wrapper's job."""
    layers = [env]
    for layer in layers:
        for value in vars(layer).values():
            parts = itertools.islice(value.values(), 1_000) if type(value) is dict else [value]
            layers += [part for part in parts if isinstance(part, gym.Env) and all(part is not x for x in layers)]
    return layers


def wrapper_names(env: gym.Env) -> list[str]:
    return [type(layer).__name__ for layer in wrappers(env) if not isinstance(layer, MaskInInfo)]


def own_wrappers(names: list[str]) -> list[str]:
    """Without those of gym.make, which come and go with how the time limit is set."""
    return [name for name in names if name not in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")]


def is_plain_wrapper(layer: gym.Env) -> bool:
    """One of gym.make's or of ours, which passes each step on as it is."""
    ours = isinstance(layer, gym.Wrapper) and type(layer).__module__.startswith("pb_certify.")
    return ours or type(layer) in (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)


def time_limits(env: gym.Env) -> list[int]:
    return [layer._max_episode_steps for layer in wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def met_time_limit(env: gym.Env) -> bool:
    """A TimeLimit below a wrapper that repeats actions counts more steps than the policy takes."""
    limits = [layer for layer in wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return any((layer._elapsed_steps or 0) >= layer._max_episode_steps for layer in limits)


def doubts_about_wrappers(env: gym.Env) -> list[Doubt]:
    kinds = gym.RewardWrapper, gym.wrappers.NormalizeReward
    names = " and ".join(type(layer).__name__ for layer in wrappers(env) if isinstance(layer, kinds))
    fault = f"the rewards are changed by {names}"
    return [Doubt("allow_changed_rewards", fault, f"Test without {names}")] if names else []


class MaskInInfo(gym.Wrapper):
    """Puts what the environment's `action_masks()` says where a policy can see it."""

    def masked(self, info: dict[str, Any]) -> dict[str, Any]:
        return {"action_mask": self.env.get_wrapper_attr("action_masks")()} | info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return obs, self.masked(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, info if terminated else self.masked(info)


def check_seeding(env: gym.Env) -> None:
    """Find out whether the environment takes long seeds. One that hands them to np.random.seed or to C does not."""
    env.reset(seed=0)
    try:
        env.reset(seed=2**63 - 1)
    except Exception:
        vars(env.unwrapped)["short_seeds"] = True


def adapted(env: gym.Env, masks: bool) -> gym.Env:
    """A new environment, ready for our seeds and, with `masks`, for our way of reading them."""
    if hasattr(env, "num_envs") and not isinstance(env, gym.Env):
        refuse("this is a vector of environments: build a single one, with gym.make and not make_vec or make_vec_env.")
    if not isinstance(env, gym.Env):
        refuse(f"a {type(env).__name__} is no gymnasium.Env: return one. Shimmy converts those of the old Gym.")
    env = with_five_values(env)
    check_seeding(env)
    masks &= isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    wanted = masks and env.has_wrapper_attr("action_masks") and not has_mask(env.observation_space)
    return MaskInInfo(env) if wanted else env


def doubts_about_masks(env: gym.Env) -> list[Doubt]:
    """A key of info that looks as if it limits the actions, where none that we read does."""
    if not isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return []
    info = env.reset(seed=0)[1]
    unread = [key for key in info if re.search("(valid|legal|avail|allow).*(action|move)|action.*mask", str(key))]
    if not unread or info.keys() & {"action_mask", "admissible_actions"}:
        return []
    cure = 'Have a wrapper copy it to "admissible_actions" (a list) or "action_mask" (a flag for each action)'
    return [Doubt("allow_forbidden_actions", f"info[{unread[0]!r}] is not read as a mask", cure)]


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
