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

import numpy as np
import scipy.special
import torch
import tyro

import certify
import pb_sac_discrete as pb_sac
from pb_certify.commands.exits import exit_codes
from pb_certify.errors import RunError, refuse
from pb_certify.policies import Policy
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


def numpy_actor(policy: Any, theta: torch.Tensor) -> Policy:
    """SAC's actor for a Box, with the weights `theta`."""
    w1, b1, w2, b2, w3, b3 = (weight.numpy() for weight in pb_sac.as_weights(theta, policy.net).values())
    w3, b3 = w3[: len(policy.low)], b3[: len(policy.low)]  # the other outputs are standard deviations
    centre, reach = np.float32((policy.high + policy.low) / 2), np.float32((policy.high - policy.low) / 2)

    def act(obs: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        hidden = np.maximum(w1.dot(obs.astype(np.float32)) + b1, 0)
        return centre + reach * np.tanh(w3.dot(np.maximum(w2.dot(hidden) + b2, 0)) + b3)

    return act


def play_mujoco(env: Any, numbers: range, policy: Any, key: tuple, horizon: int, posterior: Any) -> pb_sac.Episodes:
    """`play_episodes` in half the time, because torch costs more than the physics for one observation."""
    (mean, std), obs, episodes = posterior, env.reset(seed=0)[0], []
    np.testing.assert_allclose(numpy_actor(policy, pb_sac.as_vector(policy.net))(obs, {}), policy(obs, {}), atol=1e-4)
    for i in numbers:
        noise = torch.randn(len(mean), generator=torch.Generator().manual_seed(pb_sac.seed_for(*key, i, "theta")))
        actor = numpy_actor(policy, mean.addcmul(std, noise))
        episodes.append(pb_sac.play(env, actor, pb_sac.seed_for(*key, i), horizon))
    return np.concatenate(episodes), np.array([len(episode) for episode in episodes])


@exit_codes()
def main(args: Args) -> None:
    log = args.run_dir / "certificates.jsonl"
    if not log.is_file():
        refuse(f"{log} does not exist: name the folder of a PB-SAC run with at least one cycle.")
    cycle = json.loads(log.read_text().splitlines()[-1])
    policy, saved = certify.load_policy(args.run_dir), read_torch(args.run_dir / "posterior.pt")
    posterior = [torch.nn.utils.parameters_to_vector(saved[part].values()) for part in ("mean", "std")]
    env = env_factory(cycle["env_id"], cycle["env_kwargs"])()
    play: Any = pb_sac.sample_sepsis if pb_sac.tables_match_step(env) else pb_sac.play_episodes
    play = play_mujoco if hasattr(env.unwrapped, "do_simulation") else play
    numbers, floor, ratios = range(pb_sac.pilot_size(args.episodes) + args.episodes), cycle["floor"], []
    torch.set_num_threads(1)
    (args.run_dir / "tightness").mkdir(exist_ok=True)
    for batch in range(args.batches):
        path = args.run_dir / "tightness" / f"cycle-{cycle['cycle']}-episodes-{args.episodes}-batch-{batch}.npy"
        if not path.exists():
            key = cycle["seed"], "tightness", batch
            rewards, lengths = play(env, numbers, policy, key, cycle["horizon"], posterior)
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
