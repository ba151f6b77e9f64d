"""Making the environment that a policy is tested in."""

import contextlib
import copy
import difflib
import functools
import importlib
import io
import json
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from pb_certify.commands.options import Args
from pb_certify.errors import refuse, tell
from pb_certify.policies import StochasticPolicy, build_space, describe_space, has_mask

EnvFn = Callable[..., gym.Env]


PLAIN_WRAPPERS = {"TimeLimit", "OrderEnforcing", "PassiveEnvChecker"}


def look_here_first() -> None:
    """Import the user's modules from the current folder, ahead of any others of the same name."""
    sys.path[:] = [os.getcwd(), *(path for path in sys.path if path != os.getcwd())]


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


def wrappers(env: gym.Env) -> list[gym.Wrapper]:
    return [env, *wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def wrapper_names(env: gym.Env) -> list[str]:
    return [type(layer).__name__ for layer in wrappers(env) if not isinstance(layer, MaskInInfo)]


def own_wrappers(names: list[str]) -> list[str]:
    """Without those of gym.make, which come and go with how the time limit is set."""
    return [name for name in names if name not in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")]


def time_limits(env: gym.Env) -> list[int]:
    return [layer._max_episode_steps for layer in wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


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
    check_seeding(env)
    masks &= isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    wanted = masks and env.has_wrapper_attr("action_masks") and not has_mask(env.observation_space)
    return MaskInInfo(env) if wanted else env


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
    saved_limit = None if saved.get("default_limit") else saved["max_episode_steps"]
    return env_id, saved["env_kwargs"] | kwargs, limit or saved_limit


def open_test_env(
    env_id: str, kwargs: dict[str, Any], limit: int | None, masks: bool = True
) -> tuple[gym.Env, EnvFn, int]:
    """The environment, a function that makes more of it, and its time limit. With `masks`, info gets action_masks()."""
    try:
        base = functools.partial(env_factory(env_id, kwargs), **({"max_episode_steps": limit} if limit else {}))
        env = adapted(base(), masks)
    except Exception as error:
        refuse(f"can't make {env_id}: {type(error).__name__}: {error}\nCheck --env-id and --env-kwargs.")
    if not time_limits(env):
        tell("note: the environment has no TimeLimit, so it gets 1,000 steps; --max-episode-steps sets another.")
    parent = os.getpid()

    def make_env() -> gym.Env:
        if os.getpid() != parent:  # a worker's output must not mix with the certificate
            sys.stdout = sys.stderr
        return adapted(base(), masks)

    return env, make_env, int(min(time_limits(env), default=1_000))


def layout_of(space: gym.Space) -> Any:
    """What a network needs of its observations. The bounds of a Box may change with the conditions."""
    if isinstance(space, gym.spaces.Tuple):
        return [layout_of(part) for part in space.spaces]
    if isinstance(space, gym.spaces.Dict):
        return [(key, layout_of(part)) for key, part in space.spaces.items()]
    return space.shape if isinstance(space, gym.spaces.Box) else describe_space(space)


def check_fit(policy: Any, saved: dict[str, Any], env: gym.Env, args: Args) -> list[str]:
    """Refuse an environment that the policy can't act in. Returns warnings about one that only differs."""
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
    trained, present = own_wrappers(saved["wrappers"]), own_wrappers(wrapper_names(env))
    if isinstance(policy, StochasticPolicy) or not (trained != present or saved["from_env_fn"]):
        return []
    if trained == present:
        return ["the policy's environment came from a function, and only its wrappers' names can be compared with this"]
    difference = f"the policy was trained with the wrappers {trained}, and this environment has {present}"
    if not args.env_id:
        refuse(f"{difference}: name the environment to certify it in with --env-id.")
    return [difference]
