"""How far a cycle's certificate lies below the sample mean, as a multiple of the statistical limit.

    python benchmark/tightness.py RUN_DIR

Plays new batches of the run's last posterior as a cycle does, with the floor of its last cycle. Each batch is kept in
RUN_DIR/tightness, so a stopped measurement goes on where it was.
"""

import dataclasses
import io
import json
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import scipy.special
import torch
import tyro

import pb_sac_continuous
import pb_sac_discrete as pb_sac
from pb_certify.commands.exits import exit_codes
from pb_certify.errors import RunError, refuse
from pb_certify.policies.saved import read_torch
from pb_certify.sim.environments import env_factory


@dataclasses.dataclass
class Args:
    """Measure the tightness of a PB-SAC run's cycle certificates."""

    run_dir: tyro.conf.Positional[Path]
    """a finished run with at least one cycle"""
    batches: int = 20
    """batches to average over"""
    episodes: int = 10_000
    """counted episodes of a batch"""
    delta: float = 0.05
    """the chance that a certificate is wrong"""


def statistical_limit(returns: np.ndarray, floor: float, delta: float) -> float:
    """About the smallest gap that a valid bound can have: the sampling error, or the cost of an unseen fall."""
    sampling = -scipy.special.ndtri(delta) * returns.std() / math.sqrt(len(returns))
    return float(max(sampling, (returns.mean() - floor) * math.log(1 / delta) / len(returns)))


@exit_codes()
def main(args: Args) -> None:
    log = args.run_dir / "certificates.jsonl"
    if not log.is_file():
        refuse(f"{log} does not exist: name the folder of a PB-SAC run with at least one cycle.")
    cycle = json.loads(log.read_text().splitlines()[-1])
    env, saved = env_factory(cycle["env_id"], cycle["env_kwargs"])(), read_torch(args.run_dir / "posterior.pt")
    script: Any = pb_sac_continuous if isinstance(env.action_space, gym.spaces.Box) else pb_sac
    policy = script.read_policy(args.run_dir / "policy.pt")
    posterior = [torch.nn.utils.parameters_to_vector(saved[part].values()) for part in ("mean", "std")]
    play = pb_sac.sample_sepsis if pb_sac.tables_match_step(env) else script.play_episodes
    numbers, floor, ratios = range(pb_sac.pilot_size(args.episodes) + args.episodes), cycle["floor"], []
    torch.set_num_threads(1)
    (args.run_dir / "tightness").mkdir(exist_ok=True)
    for batch in range(args.batches):
        path = args.run_dir / "tightness" / f"cycle-{cycle['cycle']}-episodes-{args.episodes}-batch-{batch}.npy"
        if not path.exists():
            key = cycle["seed"], "tightness", batch
            rewards, lengths, *_ = play(env, numbers, policy, key, cycle["horizon"], posterior)
            np.save(data := io.BytesIO(), pb_sac.discounted_returns(rewards, lengths, cycle["gamma"]))
            pb_sac.write_bytes(path, data.getbuffer())
        pilot, returns = np.split(np.load(path), [-args.episodes])
        method, bound = pb_sac.mean_bound(pilot, returns, floor, args.delta)
        if bound is None:
            raise RunError(f"a return of batch {batch} is below the floor of {floor}")
        ratios.append((returns.mean() - bound) / statistical_limit(returns, floor, args.delta))
        figures = f"mean {returns.mean():.5g}, std {returns.std():.3g}, {method} bound {bound:.5g}"
        print(f"batch {batch}: {figures}, {ratios[-1]:.3f} times the limit", flush=True)
    print(f"{cycle['env_id']}, floor {floor:.5g}: the gap is {np.mean(ratios):.3f} times the limit on average")


if __name__ == "__main__":
    main(tyro.cli(Args))
