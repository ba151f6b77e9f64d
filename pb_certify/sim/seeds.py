"""Each episode's seed, and the global generators."""

import contextlib
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch


def seed_for(*key: int | str) -> int:
    """A 63-bit seed from (run seed, purpose, cycle or attempt, episode), so that no two purposes share an episode."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()) >> 1


def episode_seed(env: gym.Env, *key: Any) -> int:
    """`seed_for`, or 31 bits where the environment takes no more. Those are counted out, or some would coincide."""
    if "short_seeds" not in vars(env.unwrapped):
        return seed_for(*key)
    *series, number = key
    seed = (seed_for(*series) + (number if isinstance(number, int) else seed_for(number)) * 0x9E3779B1) % 2**29
    return {"cycle": 1, "final": 2, "certify": 3}.get(key[1], 0) << 29 | seed ^ seed >> 15


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Whatever happens inside takes nothing from the global generators."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def seed_global_generators(seed: int) -> None:
    """A policy or environment that draws from them then plays an episode alike in any worker, and two workers never
    draw the same numbers."""
    random.seed(seed_for(str(seed), "random"))
    np.random.seed(divmod(seed_for(str(seed), "numpy"), 2**32))
    torch.default_generator.manual_seed(seed_for(str(seed), "torch"))
