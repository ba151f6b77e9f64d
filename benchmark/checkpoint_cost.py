"""Memory and time of checkpoints with Humanoid's replay buffer full. Needs 1.6 GB of disk in the temporary folder.

    python benchmark/checkpoint_cost.py

The buffer is filled with copies of one step. The updates and checkpoints are the script's own.
"""

import contextlib
import resource
import statistics
import sys
import tempfile
import time

import numpy as np
import psutil

import sac_baseline as sac


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def main(folder: str, cleanup: contextlib.ExitStack) -> None:
    args, env, _ = sac.set_up(sac.Args(env_id="Humanoid-v5", preset="cleanrl", run_dir=folder), None, cleanup)
    agent, buffer = sac.SAC(args, env), sac.ReplayBuffer(args, env)
    run, row = sac.Run(args, env, cleanup, agent, buffer), agent.policy.observe(*env.reset(seed=0))

    def checkpoint_after(steps: int) -> float:
        for _ in range(steps):
            buffer.add(*row)
        start = time.perf_counter()
        run.checkpoint()
        return time.perf_counter() - start

    empty = psutil.Process().memory_info().rss / 1e9
    whole = checkpoint_after(args.buffer_size)
    print(f"full buffer: {buffer.rows.nbytes / 1e9:.2f} GB, saved at once in {whole:.1f} s")
    print(f"process: {empty:.2f} GB with an empty buffer, {peak_gb():.2f} GB at the peak of that save")
    usual = statistics.median(checkpoint_after(args.checkpoint_frequency) for _ in range(5))
    start, rng = time.perf_counter(), np.random.default_rng(0)
    for _ in range(500):
        agent.update(buffer, rng, run.progress)
    between = (time.perf_counter() - start) / 500 * args.checkpoint_frequency
    print(f"a checkpoint takes {usual:.2f} s every {between:.0f} s of updates: {usual / between:.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        main(scratch, stack)
