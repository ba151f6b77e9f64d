"""What one training run costs: time, steps a second, the share of tests and peak memory. Run it on an idle machine.

    python benchmark/speed/cost.py pb_sac_continuous.py --env-id Humanoid-v5 --total-timesteps 45000
    python benchmark/speed/cost.py --bare icu_sepsis:Sepsis/ICU-Sepsis-v2 pb_sac_discrete.py
    python benchmark/speed/cost.py --beside "sac_baseline.py" --after 20000 pb_sac_continuous.py --total-timesteps 45000

With a peer, the run is paused every two seconds and the peer gets a short turn, so a drift in the machine's speed
meets both alike. Pauses are not counted. The peer is another training command, or an environment's `step` alone.
As in a shell, NAME=VALUE before a script sets a variable for that script alone.
"""

import argparse
import contextlib
import itertools
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil


class Bare:
    """An environment's `step` calls, under random allowed actions."""

    def __init__(self, env_id: str) -> None:
        self.env, self.rng, self.seconds, self.steps = gym.make(env_id), np.random.default_rng(0), 0.0, 0
        self.env.reset(seed=0)

    def turn(self, duration: float) -> None:
        (_, info), end = self.env.reset(), time.perf_counter() + duration
        while time.perf_counter() < end:
            allowed = info.get("admissible_actions")
            action = allowed[int(self.rng.random() * len(allowed))] if allowed else self.env.action_space.sample()
            start = time.perf_counter()
            _, _, terminated, truncated, info = self.env.step(action)
            self.seconds, self.steps = self.seconds + time.perf_counter() - start, self.steps + 1
            if terminated or truncated:
                _, info = self.env.reset()


class Training:
    """A training script and its workers, which run only during their turns."""

    def __init__(self, command: list[str], stack: contextlib.ExitStack, **options: Any) -> None:
        place = next((flag for flag in ("--resume", "--run-dir") if flag in command[:-1]), None)
        folder = command[command.index(place) + 1] if place else stack.enter_context(tempfile.TemporaryDirectory())
        self.folder, self.seconds, self.peak = Path(folder), 0.0, 0
        self.metrics = self.folder / "metrics.jsonl"
        self.position = self.metrics.stat().st_size if self.metrics.exists() else 0
        self.seen: dict[int, float] = {}  # the seconds after which each step was first logged
        self.logged, self.testing = 0.0, 0.0  # the seconds until the latest row, and those in cycles and tests
        variables = list(itertools.takewhile(re.compile(r"\w+=").match, command))
        command = ["env", *variables, sys.executable, *command[len(variables) :]]
        self.process = psutil.Popen(command + ([] if place else ["--run-dir", folder]), process_group=0, **options)
        stack.callback(self.process.wait)
        stack.callback(self.send, signal.SIGKILL)
        self.send(signal.SIGSTOP)

    def send(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def turn(self, duration: float) -> None:
        self.send(signal.SIGCONT)
        start, before = time.perf_counter(), self.seconds
        while self.seconds - before < duration and self.process.poll() is None:
            time.sleep(0.1)
            self.seconds = before + time.perf_counter() - start
            with contextlib.suppress(FileNotFoundError), self.metrics.open("rb") as file:
                file.seek(self.position)
                for line in file:
                    if line.endswith(b"\n"):
                        self.position += len(line)
                        self.note(json.loads(line))
        self.send(signal.SIGSTOP)
        with contextlib.suppress(psutil.NoSuchProcess):  # libraries that the processes share count once for each
            family = [self.process, *self.process.children(recursive=True)]
            self.peak = max(self.peak, sum(each.memory_info().rss for each in family))

    def note(self, row: dict[str, Any]) -> None:
        """A test is charged all the time since the row before its own, so also up to --log-frequency steps."""
        self.seen.setdefault(row["global_step"], self.seconds)
        if any(name.startswith(("pac_bayes/", "eval/", "final/")) for name in row):
            self.testing += self.seconds - self.logged
        self.logged = self.seconds

    def last(self) -> int:
        return max(self.seen, default=0)

    def setting(self, name: str) -> int:
        """0 until the run has logged a row."""
        return json.loads((self.folder / "config.json").read_text()).get(name, 0) if self.seen else 0

    def speed(self, after: int) -> float:
        first = min((step for step in self.seen if step >= after), default=self.last())
        seconds = self.seen[self.last()] - self.seen[first]
        return (self.last() - first) / seconds if seconds else math.nan


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bare", metavar="ID", help="compare with this environment's steps alone")
    parser.add_argument("--beside", metavar="COMMAND", help="compare with this training script and its flags")
    parser.add_argument("--after", type=int, metavar="STEP", help="measure the speed from here; default: the warm-up")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a training script and its flags")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a training script")
    with contextlib.ExitStack() as stack:
        bare = Bare(args.bare) if args.bare else None
        peer = Training(shlex.split(args.beside), stack, stdout=subprocess.DEVNULL) if args.beside else None
        while peer and peer.last() <= peer.setting("learning_starts"):
            if peer.process.poll() is not None:
                parser.error("the command after --beside ended before it began to learn")
            peer.turn(0.1)
        warm, run = peer.last() if peer else 0, Training(args.command, stack)
        while run.process.poll() is None:
            run.turn(2)
            after = args.after or run.setting("learning_starts") + 1
            if bare:
                bare.turn(0.1)
            if peer and after <= run.last() < run.setting("total_timesteps"):
                peer.turn(0.5)
        if run.process.returncode in (0, 3):
            print(f"\n{run.seconds:.0f} s for {run.last():,} steps; peak memory {run.peak / 1e9:.2f} GB")
            print(f"{run.speed(after):,.1f} steps/s; {run.seconds - run.seen[run.last()]:.0f} s after the last step")
            print(f"{run.testing / run.seconds:.0%} of the time in cycles, tests and the certificate")
            if peer:
                print(f"{run.speed(after) / peer.speed(warm):.3f} times the peer's {peer.speed(warm):,.1f} steps/s")
                print(f"the peer's peak memory was {peer.peak / 1e9:.2f} GB after {peer.last():,} steps")
            if bare:
                seconds = bare.seconds / bare.steps * run.last()
                print(f"{run.seconds / seconds:.2f} times the {seconds:.0f} s of as many bare steps")
        return run.process.returncode


if __name__ == "__main__":
    sys.exit(main())
