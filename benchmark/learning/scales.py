"""Does each script learn the same whatever the units, and under a rare, large penalty?

    python benchmark/learning/scales.py
    python benchmark/learning/scales.py --scripts dqn_baseline --cases crash --seeds 1

The task is to slide to 0 within 20 steps. Each cell is the saved policy's mean return in 200 episodes, in the plain
task's units: the median and range of the seeds. The best is about -1.25, and standing still gives -10.
"""

import argparse
import contextlib
import importlib
import io
import statistics
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from pb_certify.sim.playing import play

SCRIPTS: dict[str, dict[str, Any]] = {
    "pb_sac_continuous": dict(total_timesteps=3_000, learning_starts=1_000, cert_episodes=1, pb_workers=0),
    "pb_sac_discrete": dict(total_timesteps=6_000, cert_episodes=1, pb_workers=0),
    "sac_baseline": dict(total_timesteps=3_000, learning_starts=1_000),
    "dqn_baseline": dict(total_timesteps=12_000),
    "ppo_baseline": dict(total_timesteps=30_000),
}
CASES: dict[str, dict[str, float]] = {
    "plain": {},
    "tiny_features": dict(unit=1e-9),
    "huge_features": dict(unit=1e9),
    "tiny_rewards": dict(pay=1e-6),
    "huge_rewards": dict(pay=1e6),
    "crash": dict(crash=10_000),
    "gamble": dict(crash=10_000, risk=0.01),
}


class Slider(gym.Env):
    """A step pays minus the distance to 0. With `crash`, going beyond 1.4 ends the episode with that penalty, and so
    does a step of over 0.6 of full speed with the chance `risk`. Half speed returns about -2.6."""

    def __init__(self, box: bool, unit: float = 1, pay: float = 1, crash: float = 0, risk: float = 0) -> None:
        self.observation_space = Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = Box(-1, 1, (1,)) if box else Discrete(5)
        self.box, self.unit, self.pay, self.crash, self.risk = box, unit, pay, crash, risk

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return np.array([self.x, 0.3]) * self.unit, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        speed = float(action[0]) if self.box else action / 2 - 1
        self.x = min(max(self.x + speed / 8, -2), 2)
        unlucky = abs(speed) > 0.6 and self.np_random.random() < self.risk
        crashed = bool(self.crash) and (abs(self.x) > 1.4 or unlucky)
        reward = -self.crash if crashed else -abs(self.x)
        return np.array([self.x, 0.3]) * self.unit, self.pay * reward, crashed, False, {}


def learned(script: str, case: str, seed: int, **settings: Any) -> float:
    module = importlib.import_module(script)

    def make_env() -> gym.Env:
        return gym.wrappers.TimeLimit(Slider(script in ("pb_sac_continuous", "sac_baseline"), **CASES[case]), 20)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        module.main(module.Args(seed=seed, run_dir=folder, threads=1, **SCRIPTS[script] | settings), make_env)
        policy, env = module.load_policy(folder), make_env()
    return statistics.fmean(sum(play(env, policy, seed, 20).rewards) for seed in range(200)) / CASES[case].get("pay", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=[*SCRIPTS])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--steps", type=int, help="of each run, instead of each script's own few thousand")
    args = parser.parse_args()
    length = {"total_timesteps": args.steps} if args.steps else {}
    print(f"| Script | {' | '.join(args.cases)} |\n" + "|---" * (1 + len(args.cases)) + "|")
    for script in args.scripts:
        rows = ([learned(script, case, seed, **length) for seed in args.seeds] for case in args.cases)
        cells = [f"{statistics.median(row):.2f} ({min(row):.2f} to {max(row):.2f})" for row in rows]
        print(f"| {script} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
