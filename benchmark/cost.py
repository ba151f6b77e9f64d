"""What one training run costs: time, steps a second and peak memory. Run it on an idle machine.

    python benchmark/cost.py pb_sac_continuous.py --env-id Humanoid-v5 --total-timesteps 45000
    python benchmark/cost.py --bare icu_sepsis:Sepsis/ICU-Sepsis-v2 pb_sac_discrete.py

--bare ID also times that environment's `step` alone, before and after the run, as the peer to compare with.
"""

import argparse
import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil


def bare_step_seconds(env_id: str, duration: float = 5.0) -> float:
    env, rng, spent, steps = gym.make(env_id), np.random.default_rng(0), 0.0, 0
    _, info = env.reset(seed=0)
    while spent < duration:
        allowed = info.get("admissible_actions")
        action = allowed[int(rng.random() * len(allowed))] if allowed else env.action_space.sample()
        start = time.perf_counter()
        _, _, terminated, truncated, info = env.step(action)
        spent, steps = spent + time.perf_counter() - start, steps + 1
        if terminated or truncated:
            _, info = env.reset()
    return spent / steps


def resident_bytes(process: psutil.Process) -> int:
    """Of the process and its workers. Libraries that they share count once for each."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def watch(command: list[str], folder: Path) -> tuple[int, float, int, dict[int, float]]:
    """Returns the exit code, the seconds, the peak memory, and when each logged step was first seen."""
    start, process, peak, position = time.time(), psutil.Popen(command), 0, 0
    seen: dict[int, float] = {}
    while process.poll() is None:
        peak = max(peak, resident_bytes(process))
        with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
            file.seek(position)
            for line in file:
                if line.endswith(b"\n"):
                    position += len(line)
                    seen.setdefault(json.loads(line)["global_step"], time.time() - start)
        time.sleep(0.5)
    return process.returncode, time.time() - start, peak, seen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bare", metavar="ID")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="the run folder; a temporary one if left out")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a training script and its flags")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a training script")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        before = bare_step_seconds(args.bare) if args.bare else 0
        code, seconds, peak, seen = watch([sys.executable, *args.command, "--run-dir", str(folder)], folder)
        if code not in (0, 3):
            return code
        warm_up = json.loads((folder / "config.json").read_text()).get("learning_starts", 0)
    last = max(seen, default=0)
    print(f"\n{seconds:.0f} s for {last:,} steps; peak memory {peak / 1e9:.2f} GB")
    first = min((step for step in seen if step > warm_up), default=last)
    if first < last and seen[first] < seen[last]:
        speed = (last - first) / (seen[last] - seen[first])
        print(f"{speed:,.0f} steps/s after the warm-up; {seconds - seen[last]:.0f} s after the last step")
    if args.bare:
        after = bare_step_seconds(args.bare)
        bare = (before + after) / 2 * last
        print(
            f"{seconds / bare:.2f} times the {bare:.0f} s of bare steps ({before * 1e6:.1f}, {after * 1e6:.1f} us each)"
        )
    return code


if __name__ == "__main__":
    sys.exit(main())
