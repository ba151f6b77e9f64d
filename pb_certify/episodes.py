"""A certificate from new episodes of a policy."""

import contextlib
import functools
import hashlib
import importlib
import inspect
import json
import operator
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from pb_certify.bounds import below_floor, fault_in, pilot_size
from pb_certify.certificate.wording import (
    Certificate,
    add_bounds,
    blank_certificate,
    conclude,
    doubts_about_floor,
    warn,
)
from pb_certify.commands.options import Args, declared_floor, require_floor, require_tail_episodes
from pb_certify.environments import (
    EnvFn,
    check_fit,
    choose_env,
    look_here_first,
    open_test_env,
    own_wrappers,
    published_reward_min,
    wrapper_names,
)
from pb_certify.errors import RunError, explained_failures, refuse, require_memory
from pb_certify.independence import check_independence, doubts_afterwards, fingerprint
from pb_certify.policies import Policy, read_policy
from pb_certify.workers import (
    Episodes,
    SeedsEverything,
    Workers,
    allowed_cores,
    episode_seed,
    play,
    seed_for,
    watching_for_hangs,
)


def import_function(name: str) -> Policy:
    module, _, function = name.partition(":")
    look_here_first()
    imported, local = importlib.import_module(module), Path(*module.split(".")).with_suffix(".py")
    if local.is_file() and not local.samefile(getattr(imported, "__file__", None) or "."):
        raise ImportError(f"another module called {module} is already in use, so rename {local}")
    return operator.attrgetter(function)(imported)


@functools.cache
def built(kind: type) -> Policy:
    """A policy that is a class is built once in each process."""
    return kind()


def as_action(given: Any, space: gym.Space) -> Any:
    """The value in the space's own type. One that has left a Box by no more than float32's rounding is put back."""
    if isinstance(space, gym.spaces.Discrete):
        return operator.index(given)
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
        action, ends = np.asarray(given, space.dtype), np.nan_to_num([space.low, space.high], posinf=0, neginf=0)
        inside = np.asarray(action.clip(space.low, space.high))
        close = action.shape == space.shape and (abs(action - inside) <= 1e-6 * abs(ends).max(0)).all()
        return inside if close else action
    return given


def plainly_inside(space: gym.Space) -> Callable[[Any], bool]:
    """A quick test that lets a well-formed action of a small Box through. `contains` costs a tenth of a MuJoCo step."""
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1 and space.shape[0] <= 100):
        return lambda action: False
    low, high, dtype, shape = space.low.tolist(), space.high.tolist(), space.dtype, space.shape

    def inside(action: Any) -> bool:
        if type(action) is not np.ndarray or action.dtype is not dtype or action.shape != shape:
            return False
        for i, value in enumerate(action.tolist()):  # noqa: SIM110 (a generator is slower)
            if not low[i] <= value <= high[i]:
                return False
        return True

    return inside


def checked(name: str, space: gym.Space, function: Any = None) -> Policy:
    """The user's function, object or class, with its faults told apart from the environment's: their messages start
    "the policy". Its `reset`, if it has one, is passed on."""

    def fault(call: str, error: BaseException) -> RunError:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = (
            "when called" if place.filename == __file__ else f"in line {place.lineno} of {Path(place.filename).name}"
        )
        return RunError(f"the policy {name}{call} raised {type(error).__name__} {where}: {error}")

    def guarded(call: str, function: Callable, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (Exception, SystemExit) as error:
            raise fault(call, error) from None

    def act(obs: Any, info: dict[str, Any]) -> Any:
        try:
            given = function(obs, info)
        except (Exception, SystemExit) as error:
            raise (error if isinstance(error, RunError) else fault("(obs, info)", error)) from None
        if inside(given):
            return given
        with contextlib.suppress(TypeError, ValueError, OverflowError, RuntimeError):
            if space.contains(action := as_action(given, space)):
                return action
        hint = "; return the action alone" if isinstance(given, tuple) else ""
        raise RunError(f"the policy {name} returned {given!r:.200}, which is not an action of {space}{hint}")

    function, inside = function or import_function(name), plainly_inside(space)
    if inspect.isclass(function):
        function = guarded("()", built, function)
    if callable(reset := getattr(getattr(function, "__self__", function), "reset", None)):  # of a method, its object's
        vars(act)["reset"] = functools.partial(guarded, ".reset()", reset)
    return act


def actor_for(policy: Any, env: gym.Env) -> Policy:
    """What `find_policy` found, ready to act in this environment."""
    if hasattr(policy, "acting_in"):  # an .onnx file
        return checked(policy.name, env.action_space, policy.acting_in(env))
    return checked(policy, env.action_space) if isinstance(policy, str) else policy


def play_trial(env: gym.Env, numbers: range, policy: Policy | str, seed: int, horizon: int) -> bytes:
    with contextlib.redirect_stdout(sys.stderr):
        act = actor_for(policy, env)
        return fingerprint(env, numbers, act, seed_for(seed, "certify"), horizon)


class Referee(gym.Wrapper):
    """Notes whether the episode is over, and how many of its actions a mask forbade."""

    def look(self, obs: Any, info: dict[str, Any]) -> None:
        self.mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.over, self.forbidden, result = False, 0, super().reset(seed=seed, options=options)
        self.look(*result)
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        space = self.action_space
        if self.mask is not None and isinstance(space, gym.spaces.Discrete) and np.shape(self.mask) == (space.n,):
            self.forbidden += not self.mask[action - space.start]
        obs, reward, terminated, truncated, info = super().step(action)
        self.over = bool(terminated or truncated)
        self.look(obs, info)
        return obs, reward, terminated, truncated, info


def play_outcomes(
    env: gym.Env, numbers: range, policy: Policy | str, seed: int, horizon: int
) -> tuple[np.ndarray, ...]:
    """Each episode's return, its lowest reward, whether `horizon` cut it short, and its forbidden actions.
    Episode i depends on (seed, i) alone, and is none that a training script plays."""
    with contextlib.redirect_stdout(sys.stderr):
        act = actor_for(policy, env)
        referee = Referee(SeedsEverything(env))
        played = (play(referee, act, episode_seed(env, seed, "certify", i), horizon) for i in numbers)
        return tuple(np.array([(sum(each), min(each), not referee.over, referee.forbidden) for each in played]).T)


def play_returns(env: gym.Env, numbers: range, policy: Policy | str, seed: int, horizon: int) -> Episodes:
    returns, lowest, *_ = play_outcomes(env, numbers, policy, seed, horizon)
    return returns, lowest


def find_policy(args: Args) -> tuple[Any, dict[str, Any]]:
    """A saved policy and what its file says of it, or the name of a function that can be imported and {}."""
    name = args.source
    if name.lower().endswith(".onnx") and (os.path.isfile(name) or ":" not in name):
        from pb_certify.onnx_policy import read_onnx  # only these files wait for onnxruntime

        policy, saved = read_onnx(Path(name))
        if not (args.env_id or "env_id" in saved):
            refuse(f"{name} does not name its environment: give --env-id.")
        return policy, saved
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


def origin_of(name: str, saved: dict[str, Any]) -> dict[str, Any]:
    """The keys that say which policy a certificate is about. For the user's code, that is its module's file."""
    if saved:
        path = Path(name, "policy.pt") if os.path.isdir(name) else Path(name)
    else:
        path = Path(getattr(sys.modules[name.partition(":")[0]], "__file__", None) or "")
    if not path.is_file():  # a module that the calling program made
        return dict(policy_path=None, from_env_fn=False, global_step=None)
    sha = saved.get("sha256") or hashlib.sha256(path.read_bytes()).hexdigest()
    trained = dict(from_env_fn=saved.get("from_env_fn", False), global_step=saved.get("global_step"))
    others: dict[str, Any] = {key: saved[key] for key in ("weights_sha256", "exported_from") if key in saved}
    return dict(policy_path=str(path.resolve()), policy_sha256=sha, **trained, **others)


def start_workers(wanted: int | None, make_env: EnvFn, env: gym.Env) -> Workers:
    cores = allowed_cores()
    try:
        return Workers(wanted if wanted is not None else min(cores, 8) if cores > 1 else 0, make_env, env)
    except Exception as error:
        refuse(f"the workers could not start ({error}). --workers 0 runs without them.")


def gather_episodes(args: Args, policy: Any, env: gym.Env, make_env: EnvFn, facts: Certificate) -> Episodes:
    """Play the pilot and the counted episodes, between trials that show faults. What they show goes into `facts`."""
    seed, horizon = facts["seed"], facts["horizon"]
    workers = start_workers(args.workers, make_env, env)
    with contextlib.closing(workers), watching_for_hangs():
        trial = functools.partial(play_trial, policy=policy, seed=seed, horizon=horizon)
        doubts = check_independence(workers, trial)
        job = functools.partial(play_outcomes, policy=policy, seed=seed, horizon=horizon)
        workers.start(job, facts["pilot_episodes"] + facts["episodes"])
        returns, lowest, cut, forbidden = workers.gather(label="testing") or ()  # nothing cancels it
        for doubt in doubts_afterwards(workers, trial, doubts, returns):
            facts["assumptions"].append(doubt)
            warn(facts, f"the certificate has to assume that {doubt}")
    if forbidden.any():
        warn(facts, f"the policy took an action that the mask forbids in {np.count_nonzero(forbidden):,} episodes")
    if cut.any():
        fault = f"the default limit of {horizon:,} steps cut {int(cut.sum()):,} episodes short; set --max-episode-steps"
        warn(facts, fault)
        facts["withheld"] = fault if args.threshold is not None else None
    return returns, lowest


def trained_alike(saved: dict[str, Any], tested: dict[str, Any]) -> bool:
    """Whether a training episode could just as well have happened in the environment that is tested."""
    then, now = (
        (facts["env_id"].rpartition(":")[2], facts["env_kwargs"], own_wrappers(facts["wrappers"]))
        for facts in (saved, tested)
    )
    return then == now and tested["horizon"] >= saved["max_episode_steps"]


def broken_floor(args: Args, certificate: Certificate, saved: dict[str, Any], lowest_reward: float) -> str | None:
    """What disproves a declared floor, other than the returns of these episodes."""
    floor, trained = certificate["floor"], saved.get("lowest_return")
    if certificate["floor_source"] != "declared":
        return None
    if doubts_about_floor(args, lowest_reward):
        fault = f"a step paid {lowest_reward:.8g}, below --reward-min"
        if floor != args.return_min:
            return f"{fault}; a floor must come from the reward's definition"
        warn(certificate, fault)
    if trained is not None and below_floor(np.array(trained), floor):
        if trained_alike(saved, certificate):
            return f"in training, {fault_in(np.array([trained]), floor)}"
        warn(certificate, f"in training, under other conditions, an episode returned {trained:.8g}, below this floor")
    return None


@explained_failures()
def certify_policy(args: Args) -> Certificate:
    policy, saved = find_policy(args)
    env_id, kwargs, limit = choose_env(args, saved)
    env, make_env, horizon = open_test_env(
        env_id, kwargs, limit, masks=not saved or saved.get("mask_source") == "method"
    )
    differences = check_fit(policy, saved, env, args) if "action_space" in saved else []
    count = args.episodes or (20_000 if isinstance(env.observation_space, gym.spaces.Discrete) else 1_000)
    require_memory(128 * count, "The certificate", "lower --episodes")
    require_tail_episodes(args, count)
    certificate = blank_certificate(
        args, "policy", declared_floor(args, horizon), source=args.source, env_id=env_id, env_kwargs=kwargs,
        episodes=count, pilot_episodes=pilot_size(count), horizon=horizon, seed=1 if args.seed is None else args.seed,
        wrappers=wrapper_names(env), **origin_of(args.source, saved),
    )  # fmt: skip
    for difference in differences:
        warn(certificate, difference)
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
    fault = certificate["withheld"] or broken_floor(args, certificate, saved, lowest.min())
    add_bounds(certificate, returns[:-count], returns[-count:], returns[-count:])
    if fault and not certificate["withheld"]:
        certificate.update(withheld=fault, lower_bound=None, method=None, notes=certificate["notes"][:1])
        certificate["cvar"]["lower_bound"] = None
    conditions = f" with {json.dumps(kwargs)}" if kwargs else ""
    conclude(certificate, f"this policy on {env_id}{conditions} (up to {horizon:,} steps, undiscounted)")
    return certificate
