"""How near the tabular defaults come to the exact optimum, on a chain and on small random MDPs.

python benchmark/learning/small_mdps.py
"""

import contextlib
import dataclasses
import functools
import importlib
import io
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

import certify


@dataclasses.dataclass
class Args:
    """Train each script with its defaults, and value its saved policy exactly."""

    scripts: tuple[str, ...] = ("sac_baseline", "dqn_baseline")
    """PB-SAC learns as the SAC baseline does"""
    seeds: tuple[int, ...] = tuple(range(1, 11))
    """each gives a run on the chain, and a random MDP with a run on it"""
    total_timesteps: int = 30_000
    """of each run"""


class Mdp(gym.Env):
    """Episodes start in state 0, and end in the last state or after `horizon` steps."""

    def __init__(self, moves: np.ndarray, rewards: np.ndarray, horizon: int) -> None:
        self.moves, self.rewards, self.horizon = moves, rewards, horizon  # (S, A, S), (S, A, S)
        self.observation_space, self.action_space = (gym.spaces.Discrete(size) for size in moves.shape[:2])
        self.edges, self.state = moves.cumsum(2)[..., :-1], 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        state, self.state = self.state, int(self.edges[self.state, action].searchsorted(self.np_random.random()))
        return self.state, self.rewards[state, action, self.state], self.state == len(self.moves) - 1, False, {}

    def value(self, choose: Any) -> float:
        """The exact mean return, where `choose` turns the Q-values (S, A) of a step into the states' values."""
        values = np.zeros(len(self.moves))
        for _ in range(self.horizon):
            values = np.append(choose((self.moves * (self.rewards + values)).sum(2))[:-1], 0)
        return float(values[0])

    def score(self, actions: list[int]) -> float:
        """0 for random play, and 1 for the optimum, which may also watch the clock."""
        random, best = self.value(lambda q: q.mean(1)), self.value(lambda q: q.max(1))
        return (self.value(lambda q: q[np.arange(len(q)), actions]) - random) / (best - random)


def chain(states: int = 6) -> Mdp:
    """Left or right. Only the far end pays, and the time limit allows one step to spare."""
    moves, place = np.zeros((states, 2, states)), np.arange(states)
    moves[place, 0, np.maximum(place - 1, 0)] = moves[place, 1, np.minimum(place + 1, states - 1)] = 1
    return Mdp(moves, moves * (place == states - 1), states)


def random_mdp(seed: int) -> Mdp:
    """Each action leads to one of two states. Odd seeds pay only at the end; even seeds pay a little everywhere."""
    rng = np.random.default_rng(seed)
    states, actions = int(rng.integers(6, 16)), int(rng.integers(2, 5))
    moves = np.zeros((states, actions, states))
    for state, action in np.ndindex(states, actions):
        onward = min(state + 1, states - 1) if action == state % actions else rng.integers(state + 1)
        np.add.at(moves[state, action], np.array([onward, rng.integers(min(state + 3, states))]), [0.8, 0.2])
    rewards = np.zeros_like(moves) + (np.arange(states) == states - 1)
    return Mdp(moves, rewards if seed % 2 else rewards + rng.uniform(-0.2, 0.05, (states, actions, 1)), 2 * states)


def trained_score(script: str, mdp: Mdp, **settings: Any) -> float:
    module = importlib.import_module(script)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args = module.Args(run_dir=folder, max_episode_steps=mdp.horizon, threads=1, **settings)
        module.main(args, lambda: Mdp(mdp.moves, mdp.rewards, mdp.horizon))
        policy = certify.load_policy(folder)
    return mdp.score([policy(state, {}) for state in range(len(mdp.moves))])


def main(args: Args) -> None:
    print("| Script | Chain: runs that are optimal | Random MDPs: median score | Lowest |\n|---|---|---|---|")
    for script in args.scripts:
        score = functools.partial(trained_score, script, total_timesteps=args.total_timesteps)
        chains = np.array([score(chain(), seed=seed) for seed in args.seeds])
        others = np.array([score(random_mdp(seed), seed=seed) for seed in args.seeds])
        print(f"| {script} | {sum(chains > 0.999)} of {len(chains)} | {np.median(others):.3f} | {others.min():.3f} |")


if __name__ == "__main__":
    main(tyro.cli(Args))
