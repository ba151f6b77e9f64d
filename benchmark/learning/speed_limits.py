"""MuJoCo bodies with a speed limit, and a plot of return against violations over training.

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
    print(args.out)


if __name__ == "__main__":
    main()
