"""The networks and optimisers of a checkpoint of format 1, as format 2 holds them.

Format 1 has an optimiser as a list: its count of steps, each weight's mean gradient, and each one's mean square.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

Weights = dict[str, Tensor]
STATISTICS = (".mean", ".var", ".count")  # in a network, but not learned


class Moments(NamedTuple):
    steps: Tensor
    means: Weights
    squares: Weights


def under(prefix: str, weights: Weights) -> Weights:
    return {f"{prefix}.{name}": weight for name, weight in weights.items()}


def take_moments(stored: list[Tensor], weights: Weights) -> Moments:
    """Remove one optimiser's state from the front of `stored`."""
    names = [name for name in weights if not name.endswith(STATISTICS)]
    steps, means, squares = stored.pop(0), *({name: stored.pop(0) for name in names} for _ in range(2))
    if any(not weights[name].shape == means[name].shape == squares[name].shape for name in names):
        raise ValueError("its optimisers don't fit its networks")
    return Moments(steps, means, squares)


def adam_state(*groups: tuple[Moments, float], eps: float = 1e-8) -> dict[str, Any]:
    """The `state_dict` of a torch.optim.Adam with these moments and learning rates."""
    optimizer = torch.optim.Adam(
        [{"params": [torch.zeros_like(mean) for mean in moments.means.values()], "lr": lr} for moments, lr in groups],
        eps=eps,
        fused=True,
    )
    states = [
        {"step": steps.clone(), "exp_avg": mean, "exp_avg_sq": squares[name]}
        for (steps, means, squares), _ in groups
        for name, mean in means.items()
    ]
    return optimizer.state_dict() | {"state": dict(enumerate(states))}


def separate_critics(weights: Weights) -> Weights:
    """For Discrete actions, format 1 has one table, or both networks' layers stacked as (2, inputs, outputs)."""
    if "net.weight" in weights:
        return {"0.weight": weights["net.weight"]}
    if "net.0.weight" not in weights:
        return weights
    return {
        f"{i}.{name.removeprefix('net.')}": (weight[i].T if name.endswith("weight") else weight[i, 0]).contiguous()
        for i in range(2)
        for name, weight in weights.items()
    }


def sac_state(parts: dict[str, Any], args: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    stored, log_alpha = list(parts["optimizers"]), {"log_alpha": parts["log_alpha"].detach()}
    actor, critics, alpha = (take_moments(stored, weights) for weights in (parts["actor"], parts["critics"], log_alpha))
    if stored:
        raise ValueError("it has an optimiser that the released scripts don't")
    critics = Moments(critics.steps, separate_critics(critics.means), separate_critics(critics.squares))
    weights = under("policy.net", parts["actor"]) | log_alpha
    weights |= under("critics", separate_critics(parts["critics"])) | under(
        "targets", separate_critics(parts["targets"])
    )
    spread = parts.get("spread", dict(running=0.0, count=0, mean=0.0, var=0.0))
    for_box = "n_atoms" in args
    spread = spread | ({"largest": 0.0} if for_box else {})
    return ({"average": None} if for_box else {}) | {
        "state_dict": weights,
        "actor_optimizer": adam_state((actor, args["policy_lr"]), (alpha, args["q_lr"])),
        "critic_optimizer": adam_state((critics, args["q_lr"])),
        "reward_scale": spread | {"power_of_ten": 1.0 if args["norm_rewards"] else run.get("reward_unit", 1.0)},
        "multiplier": 0.3,
        "updates": run["step"] // args["update_frequency"],  # only its remainder counts, for the actor's turn
    }


def dqn_state(parts: dict[str, Any], args: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    return {
        "state_dict": under("policy.net", parts["q"]) | under("target", parts["target"]),
        "optimizer": adam_state((take_moments(list(parts["optimizer"]), parts["q"]), args["learning_rate"])),
        "reward_scale": {"power_of_ten": run.get("reward_unit", 1.0)},
    }


def ppo_state(parts: dict[str, Any], args: dict[str, Any], run: dict[str, Any]) -> dict[str, Any]:
    weights = under("policy.net", parts["actor"]) | under("critic", parts["critic"])
    weights["log_std"] = parts["log_std"].detach()
    steps, means, squares = take_moments(list(parts["optimizer"]), weights)
    moments = Moments(steps, {"log_std": means["log_std"]} | means, squares)  # it now comes first
    return {
        "state_dict": weights | under("return_statistics", parts["returns"]),
        "optimizer": adam_state((moments, args["learning_rate"]), eps=1e-5),
        "reward_scale": {"power_of_ten": run.get("reward_unit", 1.0)},
        "resets": parts["counts"]["resets"],
    }
