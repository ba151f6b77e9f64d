"""What each optimisation of SAC's training step gives, and how near the step is to this core's limit.

    python benchmark/optimisations.py --env-id Humanoid-v5

Each contender is the baseline's SAC with one optimisation undone. They take short turns on one core of an idle machine.
"""

import argparse
import contextlib
import math
import statistics
import time
import timeit
from collections.abc import Callable, Iterable
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import sac_baseline as sac

TURN = 10  # steps


class JoinedCritic(nn.Module):
    def __init__(self, args: sac.Args, features: int, actions: int) -> None:
        super().__init__()
        self.net = sac.mlp(features + actions, args.hidden_size, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], 1)).squeeze(1)


class AlwaysWithGradients(sac.ContinuousCritics):
    def requires_grad_(self, requires_grad: bool = True) -> Self:
        return self


def sample_by_distribution(actor: Any, outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = actor.gaussian(outputs)
    normal = torch.distributions.Normal(mean, log_std.exp())
    raw = normal.rsample()
    action = raw.tanh()
    return action, (normal.log_prob(raw) - (1 - action.square() + 1e-6).log()).sum(-1)


def unfused_adam(weights: Iterable[Tensor], lr: float) -> torch.optim.Adam:
    return torch.optim.Adam(weights, lr)


# For each contender: the attribute to replace, and with what.
UNDONE: dict[str, tuple[Any, str, Any]] = {
    "nothing undone (the noise)": (sac, "SCRIPT", sac.SCRIPT),
    "torch.optim.Adam, not fused": (sac, "adam", unfused_adam),
    "denormals kept": (torch, "set_flush_denormal", lambda on: None),
    "the actor's loss also reaches the critics' weights": (sac, "ContinuousCritics", AlwaysWithGradients),
    "critics of nn.Linear on the joined input": (sac, "Critic", JoinedCritic),
    "log-probability by torch.distributions": (sac.GaussianActor, "sample", sample_by_distribution),
}


class Products(TorchDispatchMode):
    """Counts the floating-point operations in matrix products."""

    operations = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "mv", "addmv"):
            self.operations += 2 * args[-2].numel() * math.prod(args[-1].shape[1:])
        return function(*args, **kwargs or {})


def contender(args: sac.Args, env: Any, buffer: sac.ReplayBuffer, patch: Any) -> Callable[[int], float]:
    """A function that takes training steps, and returns their seconds."""
    with patch:
        agent = sac.SAC(args, env)
    progress, rng = sac.Progress((args.total_timesteps, None), id=""), np.random.default_rng(0)
    features, mask = agent.policy.observe(*env.reset(seed=0))

    def steps(count: int) -> float:
        with patch:
            start = time.perf_counter()
            for _ in range(count):
                env.step(agent.policy.to_env(agent.policy.explore(features, mask, rng, uniform=False)))
                agent.update(buffer, rng, progress)
            seconds = time.perf_counter() - start
        env.reset()
        return seconds

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env-id", default="HalfCheetah-v5", help="one with Box actions and flat observations")
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    given = sac.Args(
        env_id=options.env_id, preset="cleanrl", policy_frequency=1, threads=1, cuda=False, buffer_size=5_000
    )
    args, env, _ = sac.set_up(given, None, contextlib.ExitStack())
    if options.rounds < 1 or sac.kind_of(env) != "box":
        parser.error("give at least one round, and an environment with Box actions")
    buffer, policy = sac.ReplayBuffer(args, env), sac.GaussianActor(args, env)
    while buffer.written < buffer.size:
        buffer.add(*policy.observe(*env.reset()), first=True)
        done = False
        while not done:
            action = np.random.uniform(-1, 1, policy.size)
            obs, reward, terminated, truncated, info = env.step(policy.to_env(action))
            buffer.add(*policy.observe(obs, info), action, float(reward), terminated)
            done = terminated or truncated

    patches = {name: mock.patch.object(*change) for name, change in UNDONE.items()}
    ours = contender(args, env, buffer, contextlib.nullcontext())
    others = {name: contender(args, env, buffer, patch) for name, patch in patches.items()}
    others["denormals kept"](1_500)  # Adam's averages take some 800 updates to decay that far
    with Products() as products:
        ours(1)
    matrix = torch.randn(512, 512)
    seconds: dict[Any, list[float]] = {name: [] for name in ("ours", "limit", *others)}
    for _ in range(options.rounds):
        for name, steps in ({"ours": ours} | others).items():
            seconds[name].append(steps(TURN) / TURN)
        rate = 2 * 512**3 * TURN / timeit.timeit(lambda: matrix @ matrix, number=TURN)
        seconds["limit"].append(products.operations / rate)

    def over_ours(name: str) -> float:
        return statistics.median(theirs / own for theirs, own in zip(seconds[name], seconds["ours"], strict=True))

    print("| Instead | Time of a step |\n|---|---|")
    for name in others:
        print(f"| {name} | {over_ours(name) - 1:+.0%} |")
    step, limit = statistics.median(seconds["ours"]), statistics.median(seconds["limit"])
    print(f"\n{1 / step:.0f} steps/s, which is {over_ours('limit'):.0%} of the {1 / limit:.0f} steps/s that the matrix")
    print(f"products alone allow at this core's {products.operations / limit / 1e9:.0f} GFLOPS.")


if __name__ == "__main__":
    main()
