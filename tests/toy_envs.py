"""Small environments for the tests. Ids such as toy_envs:Reach-v0 work in any process that can import this file."""

import hashlib
import operator
import os
import signal
import sys
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


def seed_for(*key):
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()) >> 1


TRIAL_SEEDS = {*range(3), 2**63 - 1, *(seed_for(1, "trial", i) for i in range(200))}  # at start-up, with --seed 1
TRAINING_SEEDS = {seed_for(seed, "train", i) for seed in (1, 3) for i in range(500)}


def in_worker():
    return any("loky" in word for word in sys.orig_argv)


class Reach(gym.Env):
    """The observation says where in a lopsided box to aim. Rewards lie in [0, 1]; a random action earns 0.6."""

    def __init__(self, end_chance=0.1):
        self.observation_space = Box(-1, 1, (2,), np.float64)
        self.action_space = Box(np.float32([0, -5]), np.float32([1, 20]))
        self.goal, self.end_chance = np.zeros(2), end_chance

    def observe(self):
        self.goal[:] = 1.6 * self.np_random.random() - 0.8, 1.6 * self.np_random.random() - 0.8  # one array, reused
        return self.goal, {}

    def pay(self, action):
        (x, y), (goal_x, goal_y) = action.tolist(), self.goal.tolist()
        assert action.dtype == np.float32 and 0 <= x <= 1 and -5 <= y <= 20, action
        return max(0.0, 1 - (abs(2 * x - 1 - goal_x) + abs(2 * (y + 5) / 25 - 1 - goal_y)) / 3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe()

    def step(self, action):
        reward = self.pay(action)
        obs, info = self.observe()
        return obs, reward, bool(self.np_random.random() < self.end_chance), False, info


class Pick(Reach):
    """Of the actions 5 to 8, the one that the state names pays 1. One other is masked, and taking it is an error."""

    def __init__(self, end_chance=0.1, table=True, mask="action_mask"):
        self.observation_space = Discrete(4, start=-2) if table else Box(0, 1, (2, 2), np.uint8)
        self.action_space = Discrete(4, start=5)
        self.end_chance, self.table, self.mask = end_chance, table, mask

    def observe(self):
        self.state = int(4 * self.np_random.random())
        self.masked = (self.state + 1 + int(3 * self.np_random.random())) % 4
        mask = np.int8([i != self.masked for i in range(4)])
        listed = [5 + i for i in range(4) if i != self.masked]
        obs = self.state - 2 if self.table else np.eye(4, dtype=np.uint8)[self.state].reshape(2, 2)
        return obs, {self.mask: mask if self.mask == "action_mask" else listed}

    def pay(self, action):
        assert operator.index(action) in range(5, 9) and action - 5 != self.masked, action
        return float(action - 5 == self.state)


class Constant(gym.Env):
    """Every step pays 1. The first observation is 0 and all later ones are 1."""

    def __init__(self, discrete=False, terminate=False):
        self.observation_space = Discrete(2) if discrete else Box(0, 1, (1,))
        self.action_space = Discrete(2) if discrete else Box(-1, 1, (1,))
        self.obs, self.terminate = (int if discrete else lambda x: np.float32([x])), terminate

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.obs(0), {}

    def step(self, action):
        return self.obs(1), 1.0, self.terminate, False, {}


class Corridor(gym.Env):
    """Pushing costs a little, and only the far end pays. Actions drawn anew at each step almost never get there."""

    observation_space, action_space = Box(-20, 20, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1, np.float32)
        return self.place, {}

    def step(self, action):
        self.place = self.place + action
        arrived = bool(self.place[0] > 13)
        return self.place, arrived - 0.001 * float(action[0]) ** 2, arrived, False, {}


class Tripwire(gym.Wrapper):
    """Sends its process a signal at a chosen step, or stalls in a worker. Set by variables, so the run's settings
    stay those of an undisturbed run. TRIP is "signal:step"; STALL names a file that a worker creates and waits on."""

    steps, made = 0, 0

    def __init__(self, env):
        super().__init__(env)
        self.trains = Tripwire.made == 0
        Tripwire.made += 1

    def step(self, action):
        if self.np_random_seed in TRIAL_SEEDS:
            return super().step(action)
        self.steps += self.np_random_seed in TRAINING_SEEDS
        if in_worker():
            if stall := os.environ.get("STALL"):
                open(stall, "a").close()
                time.sleep(600)
        elif self.trains and (trip := os.environ.get("TRIP")) and self.steps == int(trip.split(":")[1]):
            for name in trip.split(":")[0].split(","):
                os.kill(os.getpid(), getattr(signal, name))
                time.sleep(0.05)
        return super().step(action)


for name, env in {"Reach": Reach, "Pick": Pick, "Constant": Constant, "Corridor": Corridor}.items():
    gym.register(f"{name}-v0", env, max_episode_steps=20, disable_env_checker=True)
    gym.register(f"Tripped{name}-v0", lambda env=env: Tripwire(env()), max_episode_steps=20, disable_env_checker=True)
