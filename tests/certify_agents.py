"""Policies as users write them, and environments that only the tests of certify.py need."""

import os
import random

import gymnasium as gym
import numpy as np
import torch
import toy_envs
from gymnasium.spaces import Box, Dict, Discrete, Tuple


def right(obs, info):
    """Earns 1 at every step of Pick."""
    print("users' code prints")
    return np.array(obs + 7)


def dice(obs, info):
    return [random.random(), 10 * np.random.rand() + torch.rand(1).item()]


own_generator = random.Random(0)


def remembers(obs, info):
    return [own_generator.random(), 0]


def raises(obs, info):
    return info["no such key"]


def raises_rarely(obs, info):
    return [1 // (obs[0] < 0.795).item(), 0]


def outside(obs, info):
    return [2, 0]


def fraction(obs, info):
    return 5.5


def with_state(obs, info):
    return obs + 7, None


class Nested(toy_envs.Reach):
    """Reach, with the goal inside a Dict whose keys are not sorted."""

    def __init__(self):
        super().__init__()
        self.observation_space = Dict([("z", Tuple([Discrete(3, start=1), Box(-1, 1)])), ("a", self.observation_space)])

    def observe(self):
        goal, info = super().observe()
        return {"z": (int(self.np_random.integers(1, 4)), np.float32([goal[0] / 2])), "a": goal}, info


class Paying(toy_envs.Reach):
    """Records its seeds, and pays what it is told to."""

    seeds = []

    def __init__(self, reward="1"):
        super().__init__(end_chance=0)
        self.reward = reward

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        return super().reset(seed=seed)

    def pay(self, action):
        return float(self.reward)


for name, env in {"Nested": Nested, "Paying": Paying}.items():
    gym.register(f"{name}-v0", env, max_episode_steps=5, disable_env_checker=True)


gym.register(
    "Drawn-v0",
    lambda: gym.wrappers.TransformReward(toy_envs.Reach(), lambda reward: reward + os.getpid()),
    max_episode_steps=5,
)
