"""The environments of `chains.py`: one task in several forms."""

import functools
import importlib
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np


def hanging(**options: Any) -> gym.Env:
    """The pendulum, with its reward reversed."""
    pendulum = gym.make("Pendulum-v1", **options).unwrapped
    return gym.wrappers.TransformReward(pendulum, lambda reward: -16.3 - float(reward))


def laden_cart(load: float) -> gym.Env:
    """MuJoCo's inverted pendulum, on a cart of `load` times its mass."""
    env: Any = gym.make("InvertedPendulum-v5").unwrapped
    env.model.body("cart").mass *= load
    return env


@functools.lru_cache(maxsize=1)
def tables_of(hospital: int) -> Any:
    """ICU-Sepsis, but in a random fifth of the states the admissible actions have each other's effects. The best
    policy is then another one, and as good."""
    package, rng = importlib.import_module("icu_sepsis"), np.random.default_rng(hospital)
    tables = importlib.import_module("icu_sepsis.utils.io").MDPParameters(Path(package.__path__[0], "envs", "assets"))
    for state, actions in enumerate(tables._admissible_actions):
        if rng.random() < 0.2:
            tables._tx_mat[state, actions] = tables._tx_mat[state, rng.permutation(actions)]
    return tables


def sepsis(hospital: int) -> gym.Env:
    return importlib.import_module("icu_sepsis").icu_sepsis_flat(params=tables_of(hospital))


gym.register("Hanging-v0", hanging, max_episode_steps=200)
gym.register("LadenCart-v0", f"{__name__}:laden_cart", max_episode_steps=200)
gym.register("Hospital-v0", f"{__name__}:sepsis", max_episode_steps=500)
