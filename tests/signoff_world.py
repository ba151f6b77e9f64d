"""A plant whose truth is known, controllers for it, and a way to write plans, for the tests of sign-off."""

import csv
import json
import os
import random
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
from helpers import read_json

from pb_certify import signoff
from pb_certify.sim.seeds import seed_for


class Plant(gym.Env):
    """Three steps, each paying the action times a uniform draw. With the chance `risk`, the second step costs 1.
    `fault` names something that goes wrong: in every episode, or only in the counted one with the number `at`."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(0, 1, (1,))
    resets = 0

    def __init__(self, risk=0.0, fault="", at=None, key="cost"):
        if not 0 <= risk <= 1:
            raise ValueError("risk is a chance")
        self.risk, self.fault, self.at, self.key, self.worn = risk, fault, at, key, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self.t, self.risky = 0, self.np_random.random() < self.risk
        self.now = self.fault if self.at is None or seed == seed_for(1, "certify", "signoff", self.at) else ""
        return np.float32([0]), {}

    def step(self, action):
        self.t, self.worn = self.t + 1, self.worn + 1
        reward = float(action[0]) * self.np_random.random()
        info = {self.key: float(self.risky and self.t == 2), "is_success": self.t < 3 or not self.risky}
        if self.now == "raises":
            raise OSError("the pump is gone")
        if self.now.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.now))
        reward += {"plunges": -5, "drifts": self.resets > 150}.get(self.now, 0)
        info[self.key] = {"nan": np.nan, "text": "1", "wears": self.worn}.get(self.now, info[self.key])
        if self.now == "sparse" and not info[self.key]:
            del info[self.key]
        return np.float32([self.t / 3]), reward, self.t == 3 and self.now != "endless", False, info


gym.register("Plant-v0", Plant, max_episode_steps=5, disable_env_checker=True)
gym.register("Unlimited-v0", Plant)


def full(obs, info):
    print("users' code prints")
    return np.float32([1])


def half(obs, info):
    return [0.5]


def dice(obs, info):
    return [random.random()]


def too_much(obs, info):
    return np.float32([1.01])


class Tiring:
    """Carries its state from one episode into the next."""

    calls = 0

    def __call__(self, obs, info):
        self.calls += 1
        return [0.5 + 0.5 / self.calls]


class Rested(Tiring):
    def reset(self):
        self.calls = 0


SAFE = dict(name="safe", kind="rate", of="cost", above=0, at_most=0.1)
EARNS = dict(name="earns", kind="mean", at_least=1, min=0, max=3)
BEATS = dict(name="beats", kind="beats", baseline="signoff_world:half", min=0, max=3)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items() if item is not None) + "}"
    return json.dumps(value, ensure_ascii=False)


def write_plan(*requirements, path="plan.toml", **settings):
    """A key whose value is None is left out."""

    def lines(table):
        return "".join(f"{key} = {toml(value)}\n" for key, value in table.items() if value is not None)

    top = dict(policy="signoff_world:full", env_id="signoff_world:Plant-v0", max_episodes=400, seed=1) | settings
    Path(path).write_text(lines(top) + "".join(f"[[require]]\n{lines(each)}" for each in requirements), "utf-8")
    return path


def exit_code(command, *words):
    try:
        return command.cli(list(map(str, words)))
    except SystemExit as error:
        return error.code


def sign(*requirements, code=0, out="out", flags=("--workers", 0), **settings):
    """A sign-off in this process that must end with `code`; returns its signoff.json."""
    assert exit_code(signoff, write_plan(*requirements, **settings), "--out-dir", out, *flags) == code
    return read_json(Path(out, "signoff.json"))


def episodes(out="out"):
    with open(Path(out, "episodes.csv"), encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
