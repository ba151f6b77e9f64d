"""pb_certify:Plan-v0, a plan as an environment to train on: its conditions mixed, and its rates as a cost."""

import contextlib
import functools
import math
import multiprocessing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gymnasium as gym

from pb_certify.certificate.doubts import Doubt, as_plan_line
from pb_certify.errors import RunError, refuse, tell
from pb_certify.signoff.conditions import MOST_TRIALS
from pb_certify.signoff.measures import doubts_about, is_unclear, missing_cure, total_of
from pb_certify.signoff.plan import PLAN_KEYS, Plan, Requirement, read_plan
from pb_certify.sim.environments import doubts_about_wrappers
from pb_certify.sim.playing import Episode, one_number, with_final_info
from pb_certify.sim.seeds import episode_seed
from pb_certify.sim.simulator import choose_simulator

tell_once = functools.cache(tell)


def breaks_now(need: Requirement, values: list[float], total: float) -> bool:
    """Whether the newest value breaks a limit on the highest, the lowest or a growing sum."""
    if need.measure.is_built_in:
        return False
    if need.over == ("max" if math.isfinite(need.above) else "min"):
        return bool(need.counts(values[-1]))
    summed = need.over == "sum" or (need.over is None and need.of == "cost")
    return summed and values[-1] > 0 and total > need.above


class PlanEnv(gym.Env):
    """Each episode draws a condition. info["cost"] counts the `at_most` rates that a step breaks. One that only a
    whole episode can break, as on a mean or the return, counts at the last step."""

    def __init__(self, plan: Plan) -> None:
        if not plan.env_id:
            plan.reject("env_id", 'name the environment to train in, as env_id = "module:Name-v0".')
        self.needs = [need for need in plan.requirements if need.kind == "rate" and need.at_most is not None]
        self.plan, self.envs, self.horizons = plan, dict[str, gym.Env](), []
        self.unseen = dict.fromkeys(self.needs, 0.0)  # the episodes so far, while none has given its key
        with contextlib.chdir(plan.path.parent):
            for name, kwargs in plan.conditions.items():
                own = plan.env_kwargs | kwargs
                simulator = choose_simulator(
                    {}, plan.env_id, own, own.get("max_episode_steps") or plan.max_episode_steps
                )
                self.envs[name] = env = simulator.factory(masks=True)()
                self.horizons.append(simulator.horizon(env))
                self.heed(doubts_about_wrappers(env) + simulator.doubts_about_arguments(env, misplaced=PLAN_KEYS))
                for question in self.horizons[-1].questions():
                    plan.reject(f"condition {name!r}", question.text(as_plan_line))
        first, *others = self.envs.values()
        self.observation_space, self.action_space = first.observation_space, first.action_space
        shapes = {gym.spaces.flatdim(env.observation_space) for env in self.envs.values()}
        if len(shapes) > 1 or any(env.action_space != self.action_space for env in others):
            plan.reject("[conditions]", "their spaces differ, so one policy can't be trained for all.")
        left = ", ".join(repr(need.name) for need in plan.requirements if need not in self.needs)
        costs = " or ".join(repr(need.name) for need in self.needs)
        scope = f"over a mixture of the conditions ({', '.join(self.envs)}), and for no single one"
        scope += f", where a cost is a breach of {costs}" if costs else ""
        scope += f", leaving {left} untested" if left else ""
        scope += f", by the plan whose SHA-256 begins {plan.sha256[:12]}"
        self.metadata = {"render_modes": [], "scope": scope}  # which PB-SAC's certificates repeat
        if left and not multiprocessing.parent_process():
            tell_once(f"note: only an at_most rate becomes a cost, so only the sign-off tests {left}.")

    def heed(self, doubts: Iterable[Doubt]) -> None:
        """What would void a sign-off of the plan ends training for it."""
        for doubt in (doubt for doubt in doubts if doubt.key not in self.plan.assumed):
            raise RunError(f"{self.plan.path.name}: {doubt.text(as_plan_line)}")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.condition = list(self.envs)[self.np_random.integers(len(self.envs))]
        env, self.rewards, self.broken = self.envs[self.condition], list[float](), set[Requirement]()
        self.readings = {need.of: list[float]() for need in self.needs}
        self.totals = dict.fromkeys(self.readings, 0.0)
        obs, info = env.reset(seed=episode_seed(env, int(self.np_random.integers(2**62)), "plan", 0), options=options)
        return obs, {**info, "condition": self.condition}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.envs[self.condition].step(action)
        info = with_final_info(info) if "final_info" in info else dict(info)
        info.pop("final_info", None)
        self.rewards.append(one_number(reward))
        given = [key for key in self.readings if info.get(key) is not None]
        for key in given:
            self.readings[key].append(one_number(info[key], key))
            self.totals[key] += self.readings[key][-1]
        broken = {x for x in self.needs if x.of in given and breaks_now(x, self.readings[x.of], self.totals[x.of])}
        if terminated or truncated:
            episode = Episode(self.rewards, self.readings, info, terminated, truncated, 0, False, ())
            broken |= {need for need in self.needs if self.ends_broken(need, episode)} - self.broken
        self.broken |= broken
        if self.needs:
            return obs, reward, terminated, truncated, info | {"cost": float(len(broken))}
        return obs, reward, terminated, truncated, {key: value for key, value in info.items() if key != "cost"}

    def ends_broken(self, need: Requirement, episode: Episode) -> bool:
        if is_unclear(need.measure, episode):
            raise RunError(f"{need.place} needs `over`, since several steps give {need.of!r}")
        total = total_of(need.measure, episode)
        if total is None and need.missing is None:
            raise RunError(f"an episode gave no {need.of!r} for {need.place}. {missing_cure(need)}")
        self.unseen[need] = self.unseen[need] + 1 if total is None else -math.inf
        if self.unseen[need] == MOST_TRIALS:
            raise RunError(f"in {MOST_TRIALS} episodes, no step had {need.of!r} in its info: give it always")
        if total == need.event[1] and need.event in (("above", 1), ("below", 0)) and not need.strict:
            cure = f"move {need.event[0]} so that it counts, or add strict = true to {need.place} if it should not"
            raise RunError(f"an episode has a {need.measure} of exactly {total:g}: {cure}")
        self.heed(doubts_about(need, episode, total))
        return bool(need.counts(need.missing if total is None else total))

    def close(self) -> None:
        for env in self.envs.values():
            env.close()


def make_plan_env(plan: str = "") -> gym.Env:
    if not plan:
        refuse("""name the plan, as --env-kwargs '{"plan": "plan.toml"}'.""")
    env = PlanEnv(read_plan(Path(plan)))
    if any(horizon.source == "default" for horizon in env.horizons):
        env.close()
        refuse(f"the environment of {plan} has no time limit: set max_episode_steps in the plan.")
    return gym.wrappers.TimeLimit(env, max(horizon.steps for horizon in env.horizons))
