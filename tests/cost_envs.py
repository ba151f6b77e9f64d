"""Environments with a cost."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Throttle(gym.Env):
    """Five steps that pay the action, times `pay`. One above the observed limit costs `fine`."""

    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def __init__(self, pay=1.0, fine=1.0, six=False, top=0.5, **ignored):
        self.pay, self.fine, self.six, self.top = pay, fine, six, top

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.limit, self.steps = self.np_random.uniform(0, self.top), 0
        return np.float32([self.limit]), {}

    def step(self, action):
        over, self.steps = float(action[0]) - self.limit, self.steps + 1
        obs, reward, cost = np.float32([self.limit]), self.pay * (1 + float(action[0])), self.fine * (over > 0)
        if self.six:
            return obs, reward, cost, False, False, {}
        return obs, reward, False, False, {"cost": cost, "over": over, "flag": self.steps == 2}


class Coins(gym.Env):
    """One step that pays 1 with the chance `win`, and costs 1 with the chance `harm`, whatever is done."""

    observation_space = action_space = Discrete(2)

    def __init__(self, win=0.5, harm=0.0):
        self.win, self.harm = win, harm

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        won, harmed = self.np_random.random(2) < (self.win, self.harm)
        return 1, float(won), True, False, {"cost": float(harmed)}


class Ledge(gym.Env):
    """From the left of a grid of 3 by 5 to its right, where each step pays -1. The bottom row is the short way, and
    runs along a cliff: a step there slips with a chance of 0.1, which costs 1."""

    observation_space, action_space = Discrete(15), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.array([self.np_random.integers(2), 0])
        return int(self.place @ [5, 1]), {}

    def step(self, action):
        self.place = np.clip(self.place + [(1, 0), (-1, 0), (0, 1), (0, -1)][action], 0, (2, 4))
        slips = self.place[0] == 0 and 0 < self.place[1] < 4 and self.np_random.random() < 0.1
        return int(self.place @ [5, 1]), -1.0, self.place.tolist() == [0, 4], False, {"cost": float(slips)}


gym.register("Throttle-v0", Throttle, max_episode_steps=5)
gym.register("Draws-v0", Coins, max_episode_steps=1)
gym.register("Ledge-v0", Ledge, max_episode_steps=20)
