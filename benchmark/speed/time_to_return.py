"""How soon PB-SAC reaches a good policy, beside the SAC of Stable-Baselines3 and SBX. Needs the `peers` extra.

    python benchmark/speed/time_to_return.py
    python benchmark/speed/time_to_return.py --tasks Walker2d-v5 --seeds 1 --out runs/race.jsonl

Each run is a process on one core, with its library's defaults, and its time is that process's CPU time. On Walker2d
and HalfCheetah, the clock stops every 5,000 steps for a test of the deterministic policy. On Humanoid, PB-SAC runs
until its certificate shows the target, and a peer only has to make 100,000 steps. A peer is stopped once it has taken
several times PB-SAC's median. Results are appended to --out, and a second call makes only the runs that are missing.
"""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import itertools
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym

TARGETS = {"Humanoid-v5": 6_000, "Walker2d-v5": 3_000, "HalfCheetah-v5": 6_000}
CERTIFIED, PEER_STEPS = "Humanoid-v5", 100_000
OURS, PATIENCE = "pb_sac", {"stable_baselines3": 5, "sbx": 3}  # in multiples of our time
WARM_UP, TEST_FREQUENCY, TEST_EPISODES = 5_000, 5_000, 10
EARLY = 100_000  # our return at this step is noted too, even if the target came sooner
Result = dict[str, Any]


class Over(Exception):
    """The run has reached its target, or its time is up."""


class Referee:
    """Keeps a run's clock, and tests its policy."""

    def __init__(self, task: str, limit: float) -> None:
        self.task, self.limit, self.env, self.testing = task, limit, gym.make(task), 0.0
        self.result: Result = dict(reached=False, tests=[])

    def test(self, act: Callable[[Any], Any], step: int, whole: bool = False) -> float:
        """The mean return. A test that falls far short is ended early, which can only delay a run's success."""
        returns: list[float] = []
        hopeless = -math.inf if whole else 0.8 * TARGETS[self.task]
        while len(returns) < TEST_EPISODES and statistics.mean(returns or [math.inf]) > hopeless:
            obs, done = self.env.reset(seed=step + len(returns))[0], False
            returns.append(0.0)
            while not done:
                obs, reward, terminated, truncated, _ = self.env.step(act(obs))
                returns[-1], done = returns[-1] + float(reward), terminated or truncated
        return statistics.mean(returns)

    def watch(self, step: int, act: Callable[[Any], Any]) -> None:
        now = time.process_time()
        self.result.update(steps=step, seconds=round(now - self.testing, 1))
        if step == WARM_UP + 200:  # SBX has compiled by now
            self.result["learning_since"] = [step, self.result["seconds"]]
        if self.task == CERTIFIED:
            self.result["reached"] = step >= PEER_STEPS
        elif step % TEST_FREQUENCY == 0:
            self.result["tests"].append([step, round(mean := self.test(act, step))])
            self.result["reached"] = mean >= TARGETS[self.task]
            self.testing += time.process_time() - now


def certify_ours(referee: Referee, seed: int, folder: str) -> None:
    script: Any = importlib.import_module("pb_sac_continuous")
    keep_if_best, result = script.Run.keep_if_best, referee.result

    def keep_and_watch(run: Any, returns: Any, *costs: float) -> None:
        keep_if_best(run, returns, *costs)
        result.update(steps=run.progress.step, seconds=round(time.process_time(), 1))
        if run.progress.step >= EARLY:
            result.setdefault("early_return", float(returns.mean()))
        if result["seconds"] > referee.limit:
            raise Over

    script.Run.keep_if_best = keep_and_watch
    goal = dict(clip_below=0, threshold=TARGETS[CERTIFIED], stop_when_certified=True)
    code = script.main(script.Args(env_id=CERTIFIED, seed=seed, run_dir=folder, cuda=False, **goal))
    final = json.loads(Path(folder, "certificate.json").read_text())
    result.update(reached=code == 0, steps=final["global_step"], seconds=round(time.process_time(), 1))
    result.update(certificate=final["lower_bound"], attempt=final["attempt"])


def run_ours(referee: Referee, seed: int, folder: str) -> None:
    script: Any = importlib.import_module("pb_sac_continuous")
    log_losses = script.Run.log_losses

    def log_and_watch(run: Any, losses: Any) -> None:
        log_losses(run, losses)
        act, result = functools.partial(script.act, run.policy, info={}), referee.result
        if not result["reached"]:
            referee.watch(run.progress.step, act)
        if run.progress.step == EARLY:
            now, result["early_return"] = time.process_time(), referee.test(act, run.progress.step, whole=True)
            referee.testing += time.process_time() - now
        if run.progress.step >= EARLY if result["reached"] else result["seconds"] > referee.limit:
            raise Over

    script.Run.log_losses = log_and_watch
    script.main(script.Args(env_id=referee.task, seed=seed, run_dir=folder, cuda=False))


def run_peer(referee: Referee, seed: int, library: str) -> None:
    importlib.import_module("torch").set_num_threads(1)
    model = importlib.import_module(library).SAC(
        "MlpPolicy", referee.task, learning_starts=WARM_UP, seed=seed, device="cpu"
    )

    def watch(*_: Any) -> bool:
        referee.watch(model.num_timesteps, lambda obs: model.predict(obs, deterministic=True)[0])
        if referee.result["reached"] or referee.result["seconds"] > referee.limit:
            raise Over
        return True

    model.learn(1_000_000, callback=watch)


def run(task: str, contender: str, seed: int, limit: float) -> Result:
    referee = Referee(task, limit)
    with contextlib.suppress(Over), tempfile.TemporaryDirectory() as folder:
        if contender == OURS:
            (certify_ours if task == CERTIFIED else run_ours)(referee, seed, folder)
        else:
            run_peer(referee, seed, contender)
    return dict(task=task, contender=contender, seed=seed) | referee.result


def runs_of(results: list[Result], task: str, contender: str) -> list[Result]:
    return [result for result in results if (result["task"], result["contender"]) == (task, contender)]


def median(runs: list[Result], key: str) -> float:
    return statistics.median(result[key] for result in runs)


def outcome(result: Result) -> str:
    if result["reached"]:
        return f"{result['seconds']:,.0f} s"
    if result["tests"]:
        return f"stopped after {result['seconds']:,.0f} s, best test {max(mean for _, mean in result['tests']):,}"
    step, since = result.get("learning_since", (0, 0))
    projected = since + (PEER_STEPS - step) * (result["seconds"] - since) / max(result["steps"] - step, 1)
    pace = f", on pace for {projected:,.0f} s" if step else ""
    return f"stopped after {result['seconds']:,.0f} s{pace}"


def table(results: list[Result]) -> str:
    lines = ["| Task | Contender | Median steps | Median seconds | Each seed | Return at 100,000 |", "|---" * 6 + "|"]
    for task, contender in itertools.product(TARGETS, [OURS, *PATIENCE]):
        if runs := runs_of(results, task, contender):
            stopped = [result["seconds"] for result in runs if not result["reached"]]
            over = "over " * (min(stopped, default=math.inf) <= statistics.median_high(r["seconds"] for r in runs))
            medians = f"{over}{median(runs, 'steps'):,.0f} | {over}{median(runs, 'seconds'):,.0f}"
            early = "; ".join(f"{result['early_return']:,.0f}" for result in runs if "early_return" in result)
            lines.append(f"| {task} | {contender} | {medians} | {'; '.join(map(outcome, runs))} | {early} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--contenders", nargs="*", choices=[OURS, *PATIENCE], default=[OURS, *PATIENCE])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="stop any run after this time")
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_return.jsonl"))
    args = parser.parse_args()
    if not all(importlib.util.find_spec(library) for library in set(args.contenders) - {OURS}):
        parser.error("the peers are not installed: pip install -e '.[peers]'")
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # the runs inherit it
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()

    def results() -> list[Result]:
        return [json.loads(line) for line in args.out.read_text().splitlines() if line.strip()]

    for contender, task, seed in itertools.product(sorted(args.contenders), args.tasks, args.seeds):  # ours first
        if seed in [result["seed"] for result in runs_of(results(), task, contender)]:
            continue
        limit = args.limit or math.inf
        if contender != OURS:
            if not (ours := runs_of(results(), task, OURS)) and not args.limit:
                parser.error(f"a peer's time is limited by ours: run {OURS} on {task} first, or give --limit")
            limit = args.limit or median(ours, "seconds") * (1 if task == CERTIFIED else PATIENCE[contender])
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(run, task, contender, seed, limit).result()
        with args.out.open("a") as file:
            print(json.dumps(result), file=file)
    print(table(results()))


if __name__ == "__main__":
    main()
