"""Two of Gymnasium's tasks with sparse rewards: benchmark.learning.sparse_tasks:SwingUp-v0 and LatePole-v0."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv, PendulumEnv


class SwingUp(PendulumEnv):
    """The pendulum starts hanging down, has half its torque, and pays 1 for each step within 18 degrees of the top."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed, options={"x_init": 0.1, "y_init": 0.1})
        self.state = self.state + np.array([np.pi, 0])
        return self._get_obs(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs = super().step(action / 2)[0]
        return obs, float(obs[0] > 0.95), False, False, {}


class LatePole(CartPoleEnv):
    """CartPole, whose pay begins once the pole has stood for 100 steps."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, _, terminated, truncated, info = super().step(action)
        self.steps += 1
        return obs, float(self.steps > 100), terminated, truncated, info


gym.register("SwingUp-v0", f"{__name__}:SwingUp", max_episode_steps=200)
gym.register("LatePole-v0", f"{__name__}:LatePole", max_episode_steps=200)
