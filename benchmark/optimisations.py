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
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import sac_baseline as sac

TURN = 10  # steps


class StockAdam:
    def __init__(self, weights: Iterable[Tensor], lr: float, fused: bool = False) -> None:
        self.weights = list(weights)
        self.optimizer = torch.optim.Adam(self.weights, lr, fused=fused)

    def step(self, gradients: Iterable[Tensor]) -> None:
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient.contiguous()
        torch.set_flush_denormal(True)
        self.optimizer.step()
        torch.set_flush_denormal(False)


class JoinedCritic(nn.Module):
    def __init__(self, features: int, actions: int, hidden: int) -> None:
        super().__init__()
        self.net = sac.mlp(features + actions, hidden, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], 1)).squeeze(1)


class BatchedCritics(nn.Module):
    def __init__(self, env: Any, args: sac.Args) -> None:
        super().__init__()
        self.net = sac.twin_mlp(env.observation_space.shape[0] + env.action_space.shape[0], args.hidden_size, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.net(torch.cat([obs, action], 1).expand(2, -1, -1)).squeeze(2)


def descend_by_backward(loss: Tensor, *optimizers: Any) -> None:
    for optimizer in optimizers:
        for weight in optimizer.weights:
            weight.grad = None
    loss.backward()
    for optimizer in optimizers:
        optimizer.step(weight.grad for weight in optimizer.weights)


def sample_by_distribution(actor: Any, outputs: Tensor) -> tuple[Tensor, Tensor]:
    mean, log_std = outputs.chunk(2, dim=-1)
    normal = torch.distributions.Normal(mean, (3.5 * log_std.tanh() - 1.5).exp())
    raw = normal.rsample()
    action = raw.tanh()
    return action, (normal.log_prob(raw) - (1 - action.square() + 1e-6).log()).sum(-1)


@torch.no_grad()
def explore_in_torch(actor: Any, features: np.ndarray, *_: Any) -> np.ndarray:
    return actor.sample(actor.net(torch.as_tensor(features)))[0].numpy()


# For each contender: the attribute to replace, and with what.
UNDONE: dict[str, tuple[Any, str, Any]] = {
    "nothing undone (the noise)": (sac, "SCRIPT", sac.SCRIPT),
    "torch.optim.Adam": (sac, "Adam", StockAdam),
    "torch.optim.Adam, fused": (sac, "Adam", lambda weights, lr: StockAdam(weights, lr, fused=True)),
    "denormals kept": (torch, "set_flush_denormal", lambda on: None),
    "loss.backward(), which also reaches the critics' weights": (sac, "descend", descend_by_backward),
    "critics of nn.Linear on the joined input": (sac, "Critic", JoinedCritic),
    "both critics in one batched product": (sac, "ContinuousCritics", BatchedCritics),
    "log-probability by torch.distributions": (sac.GaussianActor, "sample", sample_by_distribution),
    "actions drawn in torch": (sac.GaussianActor, "explore", explore_in_torch),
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
        agent = sac.SAC(args, sac.GaussianActor(env, args, buffer.device), sac.ContinuousCritics(env, args))
    run: Any = SimpleNamespace(step=args.learning_starts + 1, args=args, reward_unit=1)
    features, mask = agent.policy.observe(*env.reset(seed=0))

    def steps(count: int) -> float:
        with patch:
            start = time.perf_counter()
            for _ in range(count):
                env.step(agent.policy.to_env(agent.explore(features, mask, run)))
                agent.learn(buffer, run)
            seconds = time.perf_counter() - start
        env.reset()
        return seconds

    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env-id", default="HalfCheetah-v5", help="one with Box actions and flat observations")
    parser.add_argument("--rounds", type=int, default=50)
    options = parser.parse_args()
    args, env, _, device = sac.set_up(
        sac.Args(env_id=options.env_id, preset="cleanrl", policy_frequency=1, threads=1, cuda=False), None
    )
    if options.rounds < 1 or sac.kind_of(env) != "box":
        parser.error("give at least one round, and an environment with Box actions")
    buffer, policy = sac.ReplayBuffer(args.learning_starts, env, device), sac.GaussianActor(env, args, device)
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
