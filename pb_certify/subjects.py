"""What a plan names, found and tried before any episode counts: its policies, and its environment in each condition."""

import contextlib
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym

from pb_certify.checks import Check
from pb_certify.commands.options import Args
from pb_certify.environments import (
    EnvFn,
    adapted,
    check_fit,
    choose_env,
    env_factory,
    time_limits,
    wrapper_names,
    wrappers,
)
from pb_certify.episodes import actor_for, find_policy, origin_of, trained_alike
from pb_certify.errors import Exit, refuse, tell
from pb_certify.files import file_sha256
from pb_certify.independence import ONE_SCENARIO, check_independence
from pb_certify.plan import Plan, as_json, did_you_mean
from pb_certify.stand import Course, Outcome, fault_text, here
from pb_certify.workers import Workers

DEFAULT_STEPS, FEWEST_TRIALS, MOST_TRIALS = 1_000, 3, 20
CUT_SHORT = "the environment has no time limit, and an episode went past 1,000 steps: set max_episode_steps in the plan"


@contextlib.contextmanager
def blaming(plan: Plan, place: str) -> Iterator[None]:
    """Whatever goes wrong inside is bad input, at that place in the plan."""
    try:
        yield
    except Exit:
        tell(f"  at: {plan.path.name}, {place}")
        raise
    except (Exception, SystemExit) as error:
        plan.reject(place, f"{fault_text(error).rstrip('.')}.")


@dataclasses.dataclass
class Contestant:
    """The policy under test, or a baseline."""

    name: str
    place: str
    policy: Any
    saved: dict[str, Any]
    origin: dict[str, Any]


def find_players(plan: Plan) -> dict[str | None, Contestant]:
    places: dict[str | None, str] = {None: "policy"}
    for need in plan.requirements:
        if need.baseline:
            places.setdefault(need.baseline, f"baseline of {need.place}")
    players: dict[str | None, Contestant] = {}
    for baseline, place in places.items():
        name = baseline or plan.policy or plan.reject(place, 'name the one to test, as policy = "runs/mine".')
        with blaming(plan, place):
            policy, saved = find_policy(Args("policy", name, env_id=plan.env_id or "the policy's"))
        if baseline is None and not (plan.env_id or "env_id" in saved):
            plan.reject("env_id", f'name the environment to run {name} in, as env_id = "module:Name-v0".')
        players[baseline] = Contestant(name, place, policy, saved, dict(policy=name) | origin_of(name, saved))
    return players


def build_env(make: EnvFn, limit: int | None) -> gym.Env:
    with contextlib.redirect_stdout(sys.stderr):
        return adapted(make(**({"max_episode_steps": limit} if limit else {})), masks=True)


def source_files(env_id: str, env: gym.Env) -> dict[str, str]:
    """Hashes by path: the environment's class first, then the module that registers it, and wrappers of the user's."""
    own = [
        type(layer) for layer in wrappers(env) if not type(layer).__module__.startswith(("gymnasium.", "pb_certify."))
    ]
    modules = [inspect.getmodule(type(env.unwrapped)), sys.modules.get(env_id.rpartition(":")[0])]
    paths = [getattr(module, "__file__", None) for module in [*modules, *map(inspect.getmodule, own)]]
    return {os.path.abspath(path): file_sha256(path) for path in paths if path and Path(path).is_file()}


@dataclasses.dataclass
class Condition:
    name: str
    make_env: EnvFn
    course: Course
    facts: dict[str, Any]  # for signoff.json
    limited: bool  # whether the time limit is somebody's choice, and not our default
    warnings: list[str]
    doubts: list[str] = dataclasses.field(default_factory=list)
    references: dict[str | None, bytes] = dataclasses.field(default_factory=dict)  # each player's first trial
    trials: list[Outcome] = dataclasses.field(default_factory=list)

    @property
    def place(self) -> str:
        return f"condition {self.name!r}"


def open_condition(plan: Plan, name: str, players: dict[str | None, Contestant]) -> Condition:
    """Make the environment once, to see that it takes these arguments and that the policies fit it."""
    args = Args("policy", players[None].name, env_id=plan.env_id)
    with blaming(plan, "env_id"):
        env_id, kwargs, limit = choose_env(args, players[None].saved)
        try:
            env_factory(env_id, {})
        except Exception as error:
            refuse(f"can't import {env_id} from the plan's folder: {type(error).__name__}: {error}")
    own = plan.env_kwargs | plan.conditions[name]
    kwargs, limit = kwargs | own, own.get("max_episode_steps") or plan.max_episode_steps or limit
    make_env = functools.partial(build_env, env_factory(env_id, kwargs), limit)
    with blaming(plan, f"condition {name!r}"), contextlib.closing(make_env()) as env:
        horizon, warnings = int(min(time_limits(env), default=DEFAULT_STEPS)), []
        for player in (player for player in players.values() if "action_space" in player.saved):
            with blaming(plan, player.place):
                warnings += [f"{player.name}: {text}" for text in check_fit(player.policy, player.saved, env, args)]
        facts = dict(env_id=env_id, env_kwargs=as_json(kwargs), horizon=horizon, wrappers=wrapper_names(env))
        facts["sources"], limited = source_files(env_id, env), bool(time_limits(env))
    keys = list(dict.fromkeys(need.of for need in plan.requirements if need.of != "return"))
    return Condition(name, make_env, Course(name, plan.seed, horizon, keys), facts, limited, warnings)


def play_trials(
    plan: Plan, condition: Condition, player: Contestant, workers: Workers, wanted: set[str]
) -> list[Outcome]:
    """A few episodes that are not counted, and more while one of the `wanted` measures has not turned up."""
    course, trials, seen = condition.course, list[Outcome](), set[str]()

    def note_keys(obs: Any, info: dict[str, Any]) -> Any:
        seen.update(map(str, info))
        return act(obs, info)

    act = actor_for(player.policy, workers.env)
    if hasattr(act, "reset"):
        vars(note_keys)["reset"] = act.reset
    while len(trials) < FEWEST_TRIALS or (wanted and len(trials) < MOST_TRIALS):
        trials.append(here(workers, course.outcome, workers.env, note_keys, "pilot", len(trials)))
        wanted = wanted - trials[-1].totals.keys()
        if trials[-1].cut and not condition.limited:
            refuse(f"{CUT_SHORT}.")
    for need in (need for need in plan.requirements if need.of in wanted):
        step = "last step" if need.of == "is_success" else "step"
        problem = f"in {len(trials)} episodes, no {step} had {need.of!r} in its info. Give it always, as 0 if need be."
        plan.reject(need.place, f"{problem} {did_you_mean(need.of, sorted({'return', *seen} - {need.of}))}")
    return trials


def try_condition(
    plan: Plan, condition: Condition, players: dict[str | None, Contestant], workers: Workers, checks: list[Check]
) -> None:
    """Refuse what can't be signed off, and void the checks whose limits are already seen to be false."""
    for baseline, player in players.items():
        own = [check for check in checks if baseline in (None, check.need.baseline)]
        with blaming(plan, condition.place + (f", {player.place}" if baseline else "")):
            trials = play_trials(plan, condition, player, workers, set() if baseline else set(condition.course.keys))
            workers.reference = b""
            doubts = check_independence(workers, functools.partial(condition.course.trial, policy=player.policy))
            if (faults := set(doubts) - {ONE_SCENARIO}) and not plan.assume_independent:
                cure = "Mend that, or write assume_independent = true in the plan"
                refuse(f"a sign-off of {player.name} would have to assume that {faults.pop()}. {cure}.")
        condition.doubts += doubts
        condition.references[baseline] = workers.reference
        condition.trials = condition.trials or trials
        lowest = player.saved.get("lowest_return")
        for check in own:
            for trial in trials:
                check.inspect(trial.totals.get(check.need.of, 0.0), f"a trial episode of {player.name}")
            if lowest is not None and check.need.of == "return" and trained_alike(player.saved, condition.facts):
                check.inspect(lowest, f"a training episode of {player.name}")
