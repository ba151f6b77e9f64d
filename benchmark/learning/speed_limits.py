"""MuJoCo bodies with a speed limit, a table of what runs on them achieved, and a plot of their tests.

    benchmark/safety.sh --out runs/safety
    python benchmark/learning/speed_limits.py runs/safety --out figures/safety.png

A step costs 1 if it goes forward faster than the limit. The limits are those of Safety-Gymnasium's v1 tasks.
"""

import argparse
import functools
import json
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import certify

LIMITS = {"Hopper": 0.7402, "Walker2d": 2.3415, "HalfCheetah": 3.2096}  # metres a second


class SpeedLimit(gym.Wrapper):
    def __init__(self, body: str, **options: Any) -> None:
        super().__init__(gym.make(f"{body}-v5", **options).unwrapped)
        self.limit = LIMITS[body]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"cost": float(info["x_velocity"] > self.limit)}


for name in LIMITS:
    gym.register(f"Slow{name}-v0", functools.partial(SpeedLimit, name), max_episode_steps=1_000)


def outcome(folder: Path) -> tuple[float, ...]:
    """A finished run's steps, return and share of violating episodes: as certified, or else as seen in 20 episodes."""
    if (path := folder / "certificate.json").exists():
        certificate = json.loads(path.read_text())
        return certificate["global_step"], certificate["lower_bound"], certificate["violations"]["upper_bound"]
    config, policy, totals = json.loads((folder / "config.json").read_text()), certify.load_policy(folder), []
    with gym.make(config["env_id"].rpartition(":")[2]) as env:
        for seed in range(20):
            (obs, info), done, steps = env.reset(seed=seed), False, []
            while not done:
                obs, reward, terminated, truncated, info = env.step(policy(obs, info))
                steps.append((float(reward), info["cost"]))
                done = terminated or truncated
            totals.append(np.sum(steps, axis=0))
    returns, costs = np.transpose(totals)
    return config["total_timesteps"], returns.mean(), np.mean(costs > 0)


def table(runs: Path) -> str:
    groups, lines = dict[tuple[str, str], list[tuple]](), ["| Task | Variant | Runs | Steps | Return | Violating |"]
    for path in sorted(runs.rglob("SHA256SUMS")):
        config = json.loads(path.with_name("config.json").read_text())
        groups.setdefault((config["env_id"].rpartition(":")[2], config["exp_name"]), []).append(outcome(path.parent))
    for (task, variant), found in groups.items():
        columns = zip(zip(*found, strict=True), (",.0f", ",.0f", ".1%"), strict=True)
        cells = [f"{np.median(x):{form}} ({min(x):{form}} to {max(x):{form}})" for x, form in columns]
        lines.append(f"| {task} | {variant} | {len(found)} | {' | '.join(cells)} |")
    return "\n".join([lines[0], "|---" * 6 + "|", *lines[1:]])


def main() -> None:
    from matplotlib.figure import Figure  # a training run imports this file too

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, help="a folder of runs with --cost-limit or --max-violation-rate")
    parser.add_argument("--out", type=Path, default=Path("figures/safety.png"))
    args, tests = parser.parse_args(), dict[str, list[dict[str, float]]]()
    for path in sorted(args.runs.rglob("metrics.jsonl")):
        task = json.loads(path.with_name("config.json").read_text())["env_id"].rpartition(":")[2]
        if rows := [json.loads(line) for line in path.read_text().split("\n")[:-1] if "eval/violating" in line]:
            tests.setdefault(task, []).extend(rows)
    if not tests:
        parser.error(f"no run in {args.runs} has been tested under a cost limit")
    figure = Figure(figsize=(5.5 * len(tests), 4), layout="constrained")
    for axes, (task, rows) in zip(figure.subplots(1, len(tests), squeeze=False)[0], tests.items(), strict=True):
        share, mean, step = (
            [row[key] for row in rows] for key in ("eval/violating", "eval/mean_return", "global_step")
        )
        figure.colorbar(axes.scatter(share, mean, c=step), label="training step")
        axes.set(title=task, xlabel="share of a test's episodes that violate", ylabel="mean return", xlim=(-0.05, 1.05))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out, dpi=110)
    print(f"{table(args.runs)}\n\nThe plot is {args.out}.")


if __name__ == "__main__":
    main()
