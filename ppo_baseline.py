# /// script
# requires-python = ">=3.11"
# dependencies = [
#   "gymnasium>=1.2,<2", "icu-sepsis>=2.0.1,<3", "imageio>=2.34", "moviepy>=2.1", "mujoco>=3.2,<4.3", "numpy>=2.0",
#   "pygame-ce>=2.5", "torch>=2.9", "tqdm>=4.66", "tyro>=1.0,<2", "wandb>=0.32",
# ]
# ///
"""Proximal Policy Optimization (Schulman et al., 2017) for Box, Discrete or MultiDiscrete actions.

python ppo_baseline.py
python ppo_baseline.py --env-id HalfCheetah-v5

From the top: the settings, `main`, acting and the update, and the networks.
Below the divider is what surrounds the algorithm: storage, environments, checks, resuming and the run folder.
`load_policy(run_dir)` gives back a saved policy.
"""

import contextlib
import copy
import ctypes.util
import dataclasses
import difflib
import fcntl
import functools
import hashlib
import importlib.metadata
import inspect
import io
import itertools
import json
import math
import os
import random
import re
import select
import shlex
import signal
import socket
import sys
import threading
import time
import traceback
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, NoReturn, Self, TypedDict, TypeVar

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn
from tqdm import tqdm

ALGORITHM = "ppo_baseline"
SCRIPT = Path(globals().get("__file__", ALGORITHM)).stem  # a renamed copy goes by its own name
FORMAT = 1

# A setting left at AUTO takes its value from DEFAULTS, so every value that the user gives wins.
AUTO: Any = None
T = TypeVar("T")
if TYPE_CHECKING:
    Auto = Annotated[T, "filled in by set_up"]
    Json = Any  # text or a dict; a dict after set_up
else:
    Auto = Annotated[tyro.conf.DisallowNone[T | None], tyro.conf.arg(help_behavior_hint="(default: automatic)")]
    Json = Annotated[str, tyro.conf.arg(metavar="JSON")]


@dataclasses.dataclass
class Args:
    """Train PPO on an environment with Box, Discrete or MultiDiscrete actions."""

    exp_name: str = SCRIPT
    """name of the experiment"""
    seed: int = 1
    """seed of every random stream in the run"""
    torch_deterministic: bool = True
    """ask cuDNN for repeatable results"""
    cuda: bool = True
    """train on an accelerator if torch finds one"""
    threads: Auto[int] = AUTO
    """torch threads in the training process: half of the cores allowed, at most 4"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "pb-sac"
    """W&B project"""
    wandb_entity: str | None = None
    """W&B user or team"""
    capture_video: bool = False
    """record some training episodes in the run folder"""
    run_dir: str | None = None
    """where the run's files go, instead of a new folder under runs/"""
    resume: str | None = None
    """go on with the run in this folder"""
    checkpoint_frequency: Auto[int] = AUTO
    """steps between checkpoints; each waits for the end of an episode"""
    log_frequency: Auto[int] = AUTO
    """steps between rows of metrics"""
    env_id: str = "Sepsis/ICU-Sepsis-v2"
    """a Gymnasium id; module:Name-v0 imports your module first"""
    env_kwargs: Json = "{}"
    """arguments for gym.make"""
    max_episode_steps: Auto[int] = AUTO
    """time limit of an episode: the environment's own, or 1,000 if it has none"""
    total_timesteps: Auto[int] = AUTO
    """stop after this many steps"""
    total_episodes: Auto[int] = AUTO
    """stop after this many episodes, if that comes first"""

    hidden_size: int = 64
    """width of the two hidden layers"""
    learning_rate: Auto[float] = AUTO
    """learning rate of the actor and the critic"""
    anneal_lr: bool = True
    """lower the learning rate linearly over the run"""
    num_envs: Auto[int] = AUTO
    """environments that are played side by side"""
    num_steps: Auto[int] = AUTO
    """steps of each environment between updates"""
    gamma: Auto[float] = AUTO
    """discount factor"""
    gae_lambda: Auto[float] = AUTO
    """lambda of generalised advantage estimation"""
    num_minibatches: Auto[int] = AUTO
    """minibatches in an epoch"""
    update_epochs: Auto[int] = AUTO
    """passes over each rollout"""
    norm_adv: bool = True
    """standardise the advantages of each minibatch"""
    norm_obs: Auto[bool] = AUTO
    """standardise observations by running statistics, which are saved with the policy; not for tables"""
    norm_reward: Auto[bool] = AUTO
    """learn from rewards divided by the running deviation of the discounted return; logs stay raw"""
    clip_coef: Auto[float] = AUTO
    """how far the probability ratio may move from 1"""
    clip_vloss: bool = False
    """clip the value's move by the same amount"""
    ent_coef: Auto[float] = AUTO
    """weight of the entropy bonus"""
    vf_coef: float = 0.5
    """weight of the value loss"""
    max_grad_norm: float = 0.5
    """the gradient is scaled down to this norm"""
    target_kl: float | None = None
    """end an update's epochs once the policy has moved this far"""
    action_mask: bool = True
    """take only the actions that a mask allows: in info, in the observation, or from action_masks()"""

    from_env_fn: tyro.conf.Suppress[bool] = False
    """set by `main`: the environment came from the caller's function, and no id rebuilds it"""
    typed: tyro.conf.Suppress[tuple[str, ...]] = ()
    """the settings named on the command line, which --resume checks even if they equal a default"""

    _: dataclasses.KW_ONLY
    eval_frequency: Auto[int] = AUTO
    """steps between tests of the deterministic policy, whose best is kept; by default never, unless a flag needs it"""
    eval_episodes: int = 10
    """episodes in each of those tests, which no certificate counts"""
    final_policy: Literal["last", "best"] = "last"
    """which becomes policy.pt"""
    shrink_rewards: Auto[bool] = AUTO
    """once a reward passes 1,000, learn from rewards in units of the largest one's power of ten; logs stay raw"""
    default_limit: tyro.conf.Suppress[bool] = False
    """set by `main`: neither the user nor the environment chose the time limit"""

    def check(self, env: gym.Env) -> None:
        require(self, "hidden_size num_envs num_steps num_minibatches update_epochs", lambda x: x >= 1, "at least 1")
        size = self.num_envs * self.num_steps
        require(self, "num_minibatches", lambda x: x <= size / 2, "at most half of --num-envs times --num-steps")
        require(self, "gamma gae_lambda", lambda x: 0 <= x <= 1, "from 0 to 1")
        require(self, "learning_rate clip_coef max_grad_norm target_kl", lambda x: x > 0, "above 0")
        require(self, "ent_coef vf_coef", lambda x: x >= 0, "0 or more")
        features = 1 if kind_of(env) == "table" else gym.spaces.flatdim(env.observation_space)
        require_memory(size * (16 * features + 512), "A rollout", "lower --num-envs or --num-steps")


# Later rows override earlier ones: "all", the kind of environment, and "sepsis" on ICU-Sepsis.
DEFAULTS: dict[str, dict[str, Any]] = {
    "all": dict(
        checkpoint_frequency=100_000, log_frequency=1_000, gamma=0.99, gae_lambda=0.95, clip_coef=0.2, ent_coef=0.01,
        norm_obs=True, norm_reward=True,
    ),
    "box": dict(
        total_timesteps=1_000_000, learning_rate=3e-4, num_envs=4, num_steps=512, num_minibatches=16,
        update_epochs=10, ent_coef=0.0,
    ),
    "vector": dict(
        total_timesteps=100_000, learning_rate=1e-3, num_envs=4, num_steps=128, num_minibatches=4, update_epochs=4,
    ),
    "table": dict(
        total_timesteps=1_000_000, learning_rate=0.05, num_envs=1, num_steps=1_024, num_minibatches=1,
        update_epochs=8, gae_lambda=0.8, norm_obs=False, norm_reward=False,
    ),
    "sepsis": dict(
        total_episodes=300_000, total_timesteps=150_000_000, checkpoint_frequency=500_000, log_frequency=5_000,
        gamma=1.0, gae_lambda=0.4, learning_rate=0.03, clip_coef=0.5, num_envs=4, update_epochs=4, ent_coef=0.005,
    ),
}  # fmt: skip


def main(args: Args, env_fn: "EnvFn | None" = None) -> int:
    args, env, make_env, device = set_up(args, env_fn)
    agent = make_agent(args, env, device)
    others = side_by_side(env, make_env, agent)

    with Run(args, env, agent) as run:
        envs = [run.env, *map(run.cleanup.enter_context, others)]
        players, run.test_env = [Player(each, agent, run) for each in envs[: args.num_envs]], envs[-1]
        while run.progress() < 1:
            rate = annealed(args.learning_rate, run) if args.anneal_lr else args.learning_rate
            agent.learn(roll_out(players, agent, run), rate)
            run.log_losses(agent.losses | {"charts/learning_rate": rate})
            run.pause()
        return hand_over(run, make_env)


def make_agent(args: Args, env: gym.Env, device: torch.device) -> "PPO":
    return PPO(args, env, device)


# -------------------------------------------------------------------------------------------------- acting and learning


def annealed(rate: float, run: "Run") -> float:
    """A learning rate that falls linearly, then holds above zero so that a lengthened run still learns."""
    return rate * max(1 - run.schedule(), 0.02)


# ---------------------------------------------------------------------------------------------- rollouts and the update


class Rollout(NamedTuple):
    """Each is (steps, envs, ...)."""

    obs: Tensor
    mask: Tensor
    action: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor  # terminated, or at the time limit
    next_obs: Tensor  # the true last observation where an episode ends
    running_return: Tensor  # discounted, for scaling the rewards


class Player:
    """One environment and its episode so far. It resets itself, so no step is spent on a reset as in a vector env."""

    def __init__(self, env: gym.Env, agent: "PPO", run: "Run") -> None:
        self.env, self.agent, self.policy, self.run = env, agent, agent.policy, run
        self.reset()

    def reset(self) -> None:
        self.agent.counts["resets"] += 1
        obs, info = self.env.reset(
            seed=episode_seed(self.env, self.run.args.seed, "train", self.agent.counts["resets"])
        )
        self.features, self.mask = self.policy.observe(obs, info)
        self.episode_return, self.running_return, self.length, self.extras = 0.0, 0.0, 0, dict[str, float]()

    def step(self, action: Any) -> tuple:
        """Take the action, and return a row of `Rollout`."""
        self.run.step += 1
        before = self.features, self.mask
        obs, reward, terminated, truncated, info = self.env.step(self.policy.to_env(action))
        reward, done = self.run.take_in(reward, info, self.extras), bool(terminated or truncated)
        self.features, self.mask = self.policy.observe(obs, {} if done else info)
        self.episode_return, self.length = self.episode_return + reward, self.length + 1
        self.running_return = self.run.args.gamma * self.running_return + reward
        row = (*before, action, reward, bool(terminated), done, self.features, self.running_return)
        if done:
            self.run.end_episode(self.episode_return, self.length, self.extras)
            self.reset()
        return row


def roll_out(players: list[Player], agent: "PPO", run: "Run") -> Rollout:
    """--num-steps steps of every environment, or fewer if the run ends first."""
    rows: list[tuple] = []
    while len(rows) < run.args.num_steps * len(players) and run.progress() < 1:
        actions = agent.explore(np.array([p.features for p in players]), np.array([p.mask for p in players]))
        rows += [player.step(action) for player, action in zip(players, actions, strict=True)]
    columns = (
        torch.from_numpy(np.array(column)).unflatten(0, (-1, len(players))) for column in zip(*rows, strict=True)
    )
    rollout = Rollout(*((x.float() if x.is_floating_point() else x).to(agent.policy.device) for x in columns))
    return rollout if run.args.norm_reward else rollout._replace(reward=rollout.reward / run.reward_unit)


def advantages(rollout: Rollout, values: Tensor, next_values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """GAE, (steps, envs). Only termination stops the bootstrap; any episode's end stops the sum."""
    errors = rollout.reward + gamma * next_values.masked_fill(rollout.terminated, 0) - values
    sums, carry = errors.numpy(force=True), (gamma * gae_lambda * ~rollout.done).numpy(force=True)
    for t in reversed(range(len(sums) - 1)):
        sums[t] += carry[t] * sums[t + 1]
    return torch.as_tensor(sums, device=values.device)


class PPO:
    def __init__(self, args: Args, env: gym.Env, device: torch.device) -> None:
        inputs, outputs = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        self.args, self.kind = args, kind_of(env)
        self.normalize = [Normalize(inputs)] if args.norm_obs and self.kind != "table" else []  # shared by both nets
        self.actor: nn.Module
        self.critic: nn.Module
        if self.kind == "table":
            self.actor, self.critic = Table(env), nn.Embedding(inputs, 1, _weight=torch.zeros(inputs, 1))
        else:
            self.actor = tanh_mlp(self.normalize, inputs, args.hidden_size, outputs, 0.01).to(device)
            self.critic = tanh_mlp(self.normalize, inputs, args.hidden_size, 1, 1.0).to(device)
        self.log_std = torch.zeros(outputs, device=device, requires_grad=True)
        self.policy: Any
        if self.kind == "box":
            self.policy = ContinuousPolicy(self.actor, env.observation_space, env.action_space, scaling="clip")
        else:
            kind = DiscretePolicy if isinstance(env.action_space, gym.spaces.Discrete) else MultiDiscretePolicy
            self.policy = kind(self.actor, env.observation_space, env.action_space, args.action_mask)
            self.choices = np.ravel(getattr(env.action_space, "nvec", outputs)).tolist()  # in each dimension
            check_first_mask(self.policy, env)
        weights = [*self.actor.parameters(), *self.critic.parameters(), self.log_std]
        self.optimizer = Adam(weights, args.learning_rate, eps=1e-5)
        self.return_statistics = Normalize(1).to(device)
        self.rng, self.counts = np.random.default_rng(seed_for(args.seed, "agent")), {"resets": 0}
        self.losses: dict[str, Any] = {}  # tensors or numbers; the mean of each is logged as losses/NAME

    def explore(self, features: np.ndarray, mask: np.ndarray) -> np.ndarray:
        outputs = self.policy.outputs(features)  # (envs, A)
        if self.kind == "box":
            return outputs + np.exp(self.log_std.numpy(force=True)) * self.rng.standard_normal(outputs.shape)
        return self.policy.best(outputs + self.rng.gumbel(size=outputs.shape), mask)  # a draw from the softmax

    def log_prob_and_entropy(self, obs: Tensor, mask: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        if self.kind == "box":
            normal = torch.distributions.Normal(self.actor(obs), self.log_std.exp(), validate_args=False)
            return normal.log_prob(action).sum(1), normal.entropy().sum(1)
        logits, masks, chosen, entropies = self.actor(obs).split(self.choices, 1), mask.split(self.choices, 1), [], []
        for i, log_probs in enumerate(map(log_probabilities, logits, masks)):  # the dimensions are independent
            chosen.append(log_probs.gather(1, action.view(len(obs), -1)[:, i, None]).squeeze(1))
            entropies.append(-(log_probs.softmax(-1) * log_probs).sum(1))
        return functools.reduce(torch.add, chosen), functools.reduce(torch.add, entropies)

    def loss(
        self, obs: Tensor, mask: Tensor, action: Tensor, old_log_prob: Tensor, old_value: Tensor, advantage: Tensor
    ) -> Tensor:
        """The clipped surrogate, the value loss and the entropy bonus of a minibatch."""
        args, target = self.args, old_value + advantage
        if args.norm_adv and len(advantage) > 1:
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        log_prob, entropy = self.log_prob_and_entropy(obs, mask, action)
        ratio = (log_prob - old_log_prob).exp()
        clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
        value = self.critic(obs).squeeze(1)
        errors = (value - target).square()
        if args.clip_vloss:
            errors = errors.maximum((value.clamp(old_value - args.clip_coef, old_value + args.clip_coef) - target) ** 2)
        value_loss = errors.mean() / 2
        with torch.no_grad():
            self.losses.update(
                policy_loss=policy_loss.detach(), value_loss=value_loss.detach(), entropy=entropy.detach()
            )
            self.losses.update(approx_kl=ratio - 1 - (log_prob - old_log_prob), clipfrac=(ratio != clipped).float())
            self.losses.update(old_approx_kl=old_log_prob - log_prob)
        return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy.mean()

    def learn(self, rollout: Rollout, learning_rate: float) -> None:
        args = self.args
        self.optimizer.lr = learning_rate
        if args.norm_reward:
            self.return_statistics.update(rollout.running_return.view(-1, 1))
            scaled = rollout.reward / (self.return_statistics.var + 1e-8).sqrt()
            rollout = rollout._replace(reward=scaled.clamp(-10, 10))
        obs, mask, action = (x.flatten(0, 1) for x in (rollout.obs, rollout.mask, rollout.action))
        with torch.no_grad():
            values, next_values = self.critic(rollout.obs).squeeze(2), self.critic(rollout.next_obs).squeeze(2)
            advantage = advantages(rollout, values, next_values, args.gamma, args.gae_lambda).flatten()
            data = obs, mask, action, self.log_prob_and_entropy(obs, mask, action)[0], values.flatten(), advantage
        for _ in range(args.update_epochs):
            order = torch.from_numpy(self.rng.permutation(len(obs))).to(obs.device)
            for rows in order.tensor_split(min(args.num_minibatches, len(obs))):
                loss = self.loss(*(x.index_select(0, rows) for x in data))
                gradients = torch.autograd.grad(loss, self.optimizer.weights, materialize_grads=True)
                scale = (args.max_grad_norm / nn.utils.get_total_norm(gradients)).clamp(max=1)
                self.optimizer.step(gradient * scale for gradient in gradients)
            if args.target_kl and self.losses["approx_kl"].mean() > args.target_kl:
                break
        self.losses.update(
            explained_variance=1
            - advantage.var(correction=0) / ((values.flatten() + advantage).var(correction=0) + 1e-8)
        )
        for layer in self.normalize:  # only now, so that the update saw the policy that acted
            layer.update(obs)

    def parts(self) -> dict[str, Any]:
        """All that a checkpoint must hold."""
        nets = dict(actor=self.actor, critic=self.critic, log_std=self.log_std, returns=self.return_statistics)
        return nets | dict(optimizer=self.optimizer.state, rng=self.rng, counts=self.counts)


# ------------------------------------------------------------------------------------------------------------- networks


def tanh_mlp(first: list["Normalize"], inputs: int, hidden: int, outputs: int, last_gain: float) -> nn.Sequential:
    require_memory(64 * (inputs + hidden + outputs) * hidden, "A network", "lower --hidden-size")
    layers = nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*first, layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Normalize(nn.Module):
    """Standardises by running statistics. They are buffers, so they are saved with the policy and stay fixed in use."""

    mean: Tensor
    var: Tensor
    count: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in dict(mean=torch.zeros(size), var=torch.ones(size), count=torch.tensor(0)).items():
            self.register_buffer(name, value)

    def update(self, x: Tensor) -> None:
        self.count += len(x)
        share, shift = len(x) / self.count, x.mean(0) - self.mean
        self.var += share * (x.var(0, correction=0) - self.var + (1 - share) * shift**2)
        self.mean += share * shift

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).mul_((self.var + 1e-8).rsqrt()).clamp_(-10, 10)


class Table(nn.Module):
    """One row of values for each state."""

    def __init__(self, env: gym.Env, value: float = 0.0) -> None:
        super().__init__()
        shape = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        cure = "give the observations as a Box of features"  # counting Adam's state, targets and checkpoints
        require_memory(128 * math.prod(shape), f"Learning a table of {shape[0]:,} by {shape[1]:,}", cure)
        self.weight = nn.Parameter(torch.full(shape, float(value)))

    def forward(self, states: Tensor) -> Tensor:
        return self.weight.index_select(0, states)


class ContinuousPolicy:
    """A network between the environment's observations and its Box of actions. In here, actions lie in [-1, 1]."""

    def __init__(self, net: nn.Module, observation_space: gym.Space, action_space: Any, scaling: str = "tanh") -> None:
        self.net, self.device = net, next(net.parameters()).device
        self.observation_space, self.action_space = observation_space, action_space
        self.low, self.high = action_space.low.ravel().astype(float), action_space.high.ravel().astype(float)
        self.scaling, self.action_mask, self.mask_source = scaling, False, "info"
        self.mask = np.zeros(0, dtype=bool)  # a Box has no actions to mask

    def observe(self, obs: Any, info: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        return flatten(self.observation_space, obs), self.mask

    def outputs(self, features: np.ndarray) -> np.ndarray:
        return self.net(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        if math.isnan(action.sum()):
            raise RunError("the policy has diverged: its action is NaN")
        scaled = (self.low + (self.high - self.low) * (action + 1) / 2).clip(self.low, self.high)
        return scaled.astype(self.action_space.dtype).reshape(self.action_space.shape)

    def decide(self, features: np.ndarray, mask: np.ndarray) -> np.ndarray:
        mean = self.outputs(features)[: len(self.low)]
        return self.to_env(np.tanh(mean) if self.scaling == "tanh" else mean)

    def __call__(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        """The deterministic action: what is deployed and certified."""
        return self.decide(*self.observe(obs, info))


class DiscretePolicy:
    """A table or network that scores each action of a Discrete. In here, states and actions count from 0."""

    def __init__(self, net: Any, observation_space: Any, action_space: Any, action_mask: bool) -> None:
        self.net, self.device, self.tabular = net, next(net.parameters()).device, isinstance(net, Table)
        self.observation_space, self.action_space = observation_space, action_space
        self.size, self.start = gym.spaces.flatdim(action_space), action_space.start.tolist()
        self.scaling, self.action_mask = "argmax", action_mask
        self.mask_source = "observation" if action_mask and has_mask(observation_space) else "info"
        self.masks: dict[tuple[int, ...] | None, np.ndarray] = {None: np.ones(self.size, dtype=bool)}
        if self.tabular:
            self.states = range(int(observation_space.start), int(observation_space.start + observation_space.n))

    def observe(self, obs: Any, info: dict[str, Any]) -> tuple[Any, np.ndarray]:
        if self.mask_source == "observation" and np.any(obs["action_mask"]):  # a last one may allow nothing
            info = {"action_mask": obs["action_mask"]} | info
        mask = self.allowed(info if self.action_mask else {})
        if not self.tabular:
            return flatten(self.observation_space, obs), mask
        if not self.states.start <= obs < self.states.stop:
            raise RunError(f"the environment gave the observation {obs}, which is not in {self.observation_space}")
        return int(obs) - self.states.start, mask

    def allowed(self, info: dict[str, Any]) -> np.ndarray:
        if "admissible_actions" in info:
            key = tuple(info["admissible_actions"])
            if (known := self.masks.get(key)) is not None:
                return known
            mask = np.isin(np.arange(self.size) + self.start, key)
            if mask.sum() < len(set(key)) or np.array(key).dtype == bool:
                raise RunError(f'info["admissible_actions"] must list actions of {self.action_space}, not {key}')
            if mask.any() and len(self.masks) < 10_000:
                self.masks[key] = mask
        elif "action_mask" in info:
            parts = info["action_mask"]  # a MultiDiscrete's may come as one for each dimension
            mask = np.array(np.hstack(parts) if isinstance(parts, tuple | list) and parts else parts, dtype=bool)
            if mask.shape != (self.size,):
                raise RunError(f'info["action_mask"] has shape {mask.shape}, and there are {self.size} actions')
        else:
            return self.masks[None]
        if not mask.any():
            raise RunError("the action mask allows nothing in a state that is not terminal")
        return mask

    def outputs(self, features: Any) -> np.ndarray:
        if self.tabular:
            return self.net.weight.data.numpy()[features]
        return self.net(torch.as_tensor(features, device=self.device)).numpy(force=True)

    def best(self, scores: np.ndarray, mask: np.ndarray) -> Any:
        return np.where(mask, scores, -np.inf).argmax(-1)

    def to_env(self, action: Any) -> int:
        return int(action) + self.start

    def decide(self, features: Any, mask: np.ndarray) -> int:
        return self.to_env(self.best(self.outputs(features), mask))

    def __call__(self, obs: Any, info: dict[str, Any]) -> int:
        """The deterministic action: what is deployed and certified."""
        if self.mask_source == "method" and not info.keys() & {"action_mask", "admissible_actions"}:
            raise RunError('the policy was trained with masks: give it info | {"action_mask": env.action_masks()}')
        return self.decide(*self.observe(obs, info))


class MultiDiscretePolicy(DiscretePolicy):
    """The scores and the masks of a MultiDiscrete's dimensions lie end to end, and each dimension takes its best."""

    def best(self, scores: np.ndarray, mask: np.ndarray) -> Any:
        parts = np.split(np.where(mask, scores, -np.inf), self.action_space.nvec.cumsum()[:-1], axis=-1)
        return np.stack([part.argmax(-1) for part in parts], axis=-1)

    def to_env(self, action: Any) -> Any:
        return (action.reshape(self.action_space.shape) + self.action_space.start).astype(self.action_space.dtype)


def log_probabilities(logits: Tensor, mask: Tensor) -> Tensor:
    """A masked action gets probability exactly 0, and a finite logarithm so that p log p is 0 and not NaN."""
    return logits.where(mask, -1e9).log_softmax(-1)


# -------------------------------------------------------------------------------------------------- the PAC-Bayes cycle


def play(env: gym.Env, policy: Callable[[Any, dict[str, Any]], Any], seed: int, horizon: int) -> list[float]:
    """The rewards of one episode."""
    rewards: list[float] = []
    obs, info = env.reset(seed=seed)
    if hasattr(policy, "reset"):
        policy.reset()
    try:
        while len(rewards) < horizon:
            obs, reward, terminated, truncated, info = env.step(policy(obs, info))
            rewards.append(finite_reward(reward))
            if terminated or truncated:
                break
    except RunError as error:
        raise RunError(f"{error} (step {len(rewards) + 1} of the test episode with seed {seed})") from None
    return rewards


# ======================================================================================================================
# Nothing below is needed to understand or change the algorithm.
# ======================================================================================================================


# ---------------------------------------------------------------------------------------------- replay storage and Adam


class Adam:
    """torch's fused Adam kernel, called directly: at this size torch.optim's bookkeeping costs more than it does."""

    def __init__(self, weights: Iterable[Tensor], lr: float, beta1: float = 0.9, eps: float = 1e-8) -> None:
        self.weights, self.lr = list(weights), lr
        self.options: dict[str, Any] = dict(
            beta1=beta1, beta2=0.999, eps=eps, weight_decay=0, amsgrad=False, maximize=False
        )
        self.means, self.squares = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self.steps = torch.zeros((), device=self.weights[0].device)
        self.state = [self.steps, *self.means, *self.squares]

    def step(self, gradients: Iterable[Tensor]) -> None:
        gradients, steps = [gradient.contiguous() for gradient in gradients], [self.steps.add_(1)] * len(self.weights)
        torch.set_flush_denormal(True)  # the averages of dead units decay into denormals, which are slow
        torch._fused_adam_(self.weights, gradients, self.means, self.squares, [], steps, lr=self.lr, **self.options)
        torch.set_flush_denormal(False)  # the environment's arithmetic stays as it is in deployment


def frozen(policy: Any) -> Any:
    """A copy of a policy on the CPU, which training no longer changes."""
    twin = copy.copy(policy)
    vars(twin).pop("numpy_net", None)  # it looks at the original's weights
    twin.net, twin.device = copy.deepcopy(policy.net).cpu().requires_grad_(False).eval(), torch.device("cpu")
    return twin


# --------------------------------------------------------------------------------------------------------- environments


EnvFn = Callable[..., gym.Env]


def look_here_first() -> None:
    """Import the user's modules from the current folder, ahead of any others of the same name."""
    sys.path[:] = [os.getcwd(), *(path for path in sys.path if path != os.getcwd())]


def seed_for(*key: int | str) -> int:
    """A 63-bit seed from (run seed, purpose, cycle or attempt, episode), so that no two purposes share an episode."""
    return int.from_bytes(hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()) >> 1


def episode_seed(env: gym.Env, *key: Any) -> int:
    """`seed_for`, or 31 bits where the environment takes no more. Those are counted out, or some would coincide."""
    if "short_seeds" not in vars(env.unwrapped):
        return seed_for(*key)
    *series, number = key
    seed = (seed_for(*series) + (number if isinstance(number, int) else seed_for(number)) * 0x9E3779B1) % 2**29
    return {"cycle": 1, "final": 2, "certify": 3}.get(key[1], 0) << 29 | seed ^ seed >> 15


class SeedsEverything(gym.Wrapper):
    """Seeds the global generators at each reset. A policy or environment that draws from them then plays episode i
    alike in any worker, and two workers never draw the same numbers."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        random.seed(seed_for(str(seed), "random"))
        np.random.seed(divmod(seed_for(str(seed), "numpy"), 2**32))
        torch.default_generator.manual_seed(seed_for(str(seed), "torch"))
        return super().reset(seed=seed, options=options)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Whatever happens inside takes nothing from the global generators."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


class MaskInInfo(gym.Wrapper):
    """Puts what the environment's `action_masks()` says where a policy can see it."""

    def masked(self, info: dict[str, Any]) -> dict[str, Any]:
        return {"action_mask": self.env.get_wrapper_attr("action_masks")()} | info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = super().reset(seed=seed, options=options)
        return obs, self.masked(info)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = super().step(action)
        return obs, reward, terminated, truncated, info if terminated else self.masked(info)


def has_mask(observation_space: gym.Space) -> bool:
    return isinstance(observation_space, gym.spaces.Dict) and "action_mask" in observation_space.spaces


def check_seeding(env: gym.Env) -> None:
    """Find out whether the environment takes long seeds. One that hands them to np.random.seed or to C does not."""
    env.reset(seed=0)
    try:
        env.reset(seed=2**63 - 1)
    except Exception:
        vars(env.unwrapped)["short_seeds"] = True


def adapted(env: gym.Env, masks: bool) -> gym.Env:
    """A new environment, ready for our seeds and, with `masks`, for our way of reading them."""
    check_seeding(env)
    masks &= isinstance(env.action_space, gym.spaces.Discrete | gym.spaces.MultiDiscrete)
    wanted = masks and env.has_wrapper_attr("action_masks") and not has_mask(env.observation_space)
    return MaskInInfo(env) if wanted else env


def registered(name: str) -> dict[str, Any]:
    """The registry's entries for an id, with or without its version, in a form that another process can use."""
    specs: dict[str, Any] = {
        key: copy.copy(spec) for key, spec in gym.registry.items() if name in (key, key.rpartition("-v")[0])
    }
    for spec in specs.values():
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
            spec.entry_point = gym.envs.registration.load_env_creator(spec.entry_point)
    return specs


def env_factory(env_id: str, env_kwargs: dict[str, Any]) -> EnvFn:
    """A function that makes the environment in any process, even if only this one has it registered."""
    module, _, name = env_id.rpartition(":")
    if module:
        look_here_first()

    def import_modules() -> None:
        if name.startswith("Sepsis/"):
            with contextlib.redirect_stderr(io.StringIO()):  # it imports the old Gym, which prints a notice
                importlib.import_module("icu_sepsis")
            warnings.filterwarnings("ignore", ".*The infos returned by")  # it reuses its lists, and we copy them
        if module:
            importlib.import_module(module)

    import_modules()
    specs = registered(name)
    if not specs:
        known = {key.lower(): key for key in sorted([*gym.registry, "Sepsis/ICU-Sepsis-v2"])}
        nearest = difflib.get_close_matches(name.lower(), known, n=1)
        hint = f"Did you mean {known[nearest[0]]}?" if nearest else "Name your own as module:Name-v0."
        refuse(f"there is no environment {name!r}. {hint}")

    def make_env(**overrides: Any) -> gym.Env:
        import_modules()
        gym.registry.update(specs)
        if "mujoco" in sys.modules or any("envs.mujoco" in str(spec.entry_point) for spec in specs.values()):
            mujoco = importlib.import_module("mujoco")  # without a handler, it leaves a MUJOCO_LOG.TXT in this folder
            mujoco.set_mju_user_warning(mujoco.get_mju_user_warning() or warnings.warn)
        return gym.make(name, **env_kwargs | overrides)

    return make_env


def wrappers(env: gym.Env) -> list[gym.Wrapper]:
    return [env, *wrappers(env.env)] if isinstance(env, gym.Wrapper) else []


def wrapper_names(env: gym.Env) -> list[str]:
    return [type(layer).__name__ for layer in wrappers(env) if not isinstance(layer, MaskInInfo)]


def own_wrappers(names: list[str]) -> list[str]:
    """Without those of gym.make, which come and go with how the time limit is set."""
    return [name for name in names if name not in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")]


def time_limits(env: gym.Env) -> list[int]:
    return [layer._max_episode_steps for layer in wrappers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def training_env(args: Args, env_fn: EnvFn | None) -> tuple[gym.Env, EnvFn, bool]:
    """The training environment, a function that makes more of it, and whether its time limit is our default."""
    if env_fn and args.env_kwargs:
        refuse("env_kwargs would not reach the environment: pass them inside env_fn.")
    base, given = env_fn or env_factory(args.env_id, args.env_kwargs), args.max_episode_steps and not args.default_limit
    options = {"max_episode_steps": args.max_episode_steps} if given and not env_fn else {}
    env = base(**options, **({"render_mode": "rgb_array"} if args.capture_video and not env_fn else {}))
    limits, masks = time_limits(env), getattr(args, "action_mask", False) is not False
    if not limits and not given:
        cure = "--max-episode-steps sets another, and its episodes' true length gives the tightest bound"
        say(f"note: the environment has no TimeLimit, so it gets 1,000 steps; {cure}.")
    limit = args.max_episode_steps or min(limits, default=1_000)
    if limit > min(limits, default=limit):
        refuse(f"the time limit is to be {limit}, but the environment's own TimeLimit ends episodes at {min(limits)}.")

    def finished(env: gym.Env) -> gym.Env:
        return adapted(env, masks) if limit in limits else gym.wrappers.TimeLimit(adapted(env, masks), limit)

    def make_env() -> gym.Env:
        gym.registry.update(specs)  # for an env_fn that makes an id which the calling program registered
        return finished(base(**options))

    specs = registered(env.unwrapped.spec.id) if env_fn and env.unwrapped.spec else {}
    return finished(env), make_env, not limits and not given


def open_env(args: Args, env_fn: EnvFn | None) -> tuple[gym.Env, EnvFn]:
    """`training_env`, for programs that want `args` filled in with the time limit."""
    env, make_env, args.default_limit = training_env(args, env_fn)
    args.max_episode_steps = min(time_limits(env))
    return env, make_env


def another_env(env: gym.Env, make_env: EnvFn) -> gym.Env:
    other = make_env()
    if other.unwrapped is env.unwrapped:
        refuse("env_fn returned the same environment twice: it must build a new one each time.")
    return other


def side_by_side(env: gym.Env, make_env: EnvFn, agent: PPO) -> list[gym.Env]:
    """The other copies of the environment for --num-envs, and one for --eval-frequency."""
    args, cure = agent.args, "give --num-envs 1, and no --eval-frequency"
    try:
        others = [another_env(env, make_env) for _ in range(args.num_envs - 1 + bool(args.eval_frequency))]
    except Exception as error:
        refuse(f"another copy of the environment can't be opened ({error}): {cure}.")
    trial = functools.partial(fingerprint, policy=frozen(agent.policy), seed=args.seed, horizon=50)
    with explained_failures():
        if others and share_a_world(env, others[0], trial):
            refuse(f"the copies of the environment drive one simulator, and would disturb each other: {cure}.")
    return others


def kind_of(env: gym.Env) -> str:
    """Which networks and which row of DEFAULTS an environment gets."""
    if isinstance(env.action_space, gym.spaces.Box):
        return "box"
    return "table" if isinstance(env.observation_space, gym.spaces.Discrete) else "vector"


def describe_space(space: gym.Space) -> dict[str, Any]:
    """A space as plain data, for policy.pt."""
    if isinstance(space, gym.spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, gym.spaces.Box):
        return {"type": "Box", "low": space.low.tolist(), "high": space.high.tolist(), "dtype": space.dtype.name}
    if isinstance(space, gym.spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, gym.spaces.MultiBinary):
        return {"type": "MultiBinary", "shape": list(space.shape)}
    if isinstance(space, gym.spaces.Tuple):
        return {"type": "Tuple", "spaces": [describe_space(part) for part in space.spaces]}
    if isinstance(space, gym.spaces.Dict):
        return {"type": "Dict", "spaces": [[key, describe_space(part)] for key, part in space.spaces.items()]}
    cure = "keep only the parts that are numbers, with gymnasium.wrappers.FilterObservation or TransformObservation"
    refuse(f"the space {space} is not supported: {cure}.")


def build_space(description: dict[str, Any]) -> gym.Space:
    """The inverse of `describe_space`."""
    if description["type"] == "Discrete":
        return gym.spaces.Discrete(description["n"], start=description["start"])
    if description["type"] == "Box":
        low, high = (np.array(description[side], description["dtype"]) for side in ("low", "high"))
        return gym.spaces.Box(low, high, dtype=description["dtype"])
    if description["type"] == "MultiDiscrete":
        return gym.spaces.MultiDiscrete(description["nvec"], start=description["start"])
    if description["type"] == "MultiBinary":
        return gym.spaces.MultiBinary(description["shape"])
    if description["type"] == "Tuple":
        return gym.spaces.Tuple([build_space(part) for part in description["spaces"]])
    return gym.spaces.Dict([(key, build_space(part)) for key, part in description["spaces"]])


def flatten(space: gym.Space, obs: Any) -> np.ndarray:
    """A float32 copy of an observation: the environment may reuse its array."""
    features = np.array(obs if isinstance(space, gym.spaces.Box) else gym.spaces.flatten(space, obs), np.float32)
    if not np.isfinite(features).all():
        raise RunError("the environment gave an observation that is NaN or infinite")
    return features.ravel()


def finite_reward(reward: Any) -> float:
    value = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    if not math.isfinite(value):
        raise RunError(f"the environment gave a reward of {value}")
    return value


# --------------------------------------------------------------------------------------------- independence of episodes


def as_bytes(value: Any) -> bytes:
    """An observation or action of any space, in a form that can be compared."""
    if isinstance(value, dict | tuple):
        return b"".join(map(as_bytes, value.values() if isinstance(value, dict) else value))
    with contextlib.suppress(ValueError):
        if (array := np.asarray(value)).dtype != object:
            return array.tobytes()
    return b""


class Transcript(gym.Wrapper):
    """Notes 8 bytes of hash for each answer of the environment and each action, in turn."""

    def note(self, value: Any) -> None:
        self.text += hashlib.blake2b(as_bytes(value), digest_size=8).digest()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.text, result = bytearray(), super().reset(seed=seed, options=options)
        self.note(result[0])
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self.note(action)
        self.note((result := super().step(action))[:4])
        return result


def fingerprint(env: gym.Env, numbers: range, policy: Any, seed: int, horizon: int) -> bytes:
    """The transcript of a trial episode, as a job for `Workers`."""
    transcript = Transcript(SeedsEverything(env))
    play(transcript, policy, episode_seed(env, seed, "trial", numbers.start), horizon)
    return bytes(transcript.text)


def share_a_world(env: gym.Env, other: gym.Env, trial: Callable[[gym.Env, range], bytes]) -> bool:
    """Whether resetting `other` changes an episode of `env`, as where both drive one simulator."""

    seeds = iter(range(3))  # a reset before each of the first steps

    class Disturbed(gym.Wrapper):
        def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
            for seed in itertools.islice(seeds, 1):
                with keeping_random_state():
                    other.reset(seed=seed)
            return super().step(action)

    with keeping_random_state():
        return trial(Disturbed(env), range(0)) != trial(env, range(0)) == trial(env, range(0))


# ------------------------------------------------------------------------------------------------------ rollout workers


PATIENCE = 60.0  # seconds in one call of the environment before that counts as a hang


@contextlib.contextmanager
def watching_for_hangs() -> Iterator[None]:
    """Name a `step` or `reset` that does not return, and let a signal end the process even while C code hangs."""
    watched, (ours, theirs) = threading.get_ident(), socket.socketpair()
    callers = [frame for frame, _ in traceback.walk_stack(sys._getframe())]

    def watch() -> None:
        call, since, told, number = None, 0.0, False, 0
        while (news := ours.recv(1) if select.select([ours], [], [], 1)[0] else b"") != b"\0":
            number = news[0] if news and news[0] in (signal.SIGINT, signal.SIGTERM) else number
            stack = [frame for frame, _ in traceback.walk_stack(sys._current_frames()[watched]) if frame not in callers]
            outermost = next((frame for frame in stack[::-1] if frame.f_code.co_name in ("step", "reset")), None)
            if outermost is None or outermost is not call:
                call, since, told = outermost, time.monotonic(), False
            elif (waited := time.monotonic() - since) > (PATIENCE / 4 if number else math.inf if told else PATIENCE):
                place = f"line {stack[0].f_lineno} of {stack[0].f_code.co_filename}, in process {os.getpid()}"
                text = f"warning: the environment's {call.f_code.co_name} has hung for {waited:.0f} s at {place}.\n"
                told = bool(os.write(2, text.encode()))
                if number:
                    os._exit(128 + number)

    with ours, theirs, contextlib.ExitStack() as stack:
        theirs.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(theirs.fileno()))
        (thread := threading.Thread(target=watch, daemon=True)).start()
        stack.callback(thread.join)
        stack.callback(theirs.send, b"\0")
        yield


# -------------------------------------------------------------------------------------------------- checks and settings


class RunError(Exception):
    """A failure whose message says it all: exit code 1, no traceback."""


class Exit(SystemExit):
    """An exit of ours, as against one that the environment asked for."""

    def __init__(self, code: int, message: str = "") -> None:
        super().__init__(code)
        self.message = message
        if message:
            print(f"error: {message}", file=sys.stderr)


def refuse(message: str) -> NoReturn:
    """Bad input: name the cause and the cure, and leave with exit code 2."""
    raise Exit(2, message)


@contextlib.contextmanager
def explained_failures() -> Iterator[None]:
    """Exit code 1 and a plain message, for what would end in a traceback that helps nobody, or pass for success."""
    try:
        yield
    except RunError as error:
        raise Exit(1, f"{error}.") from None
    except SystemExit as error:
        if isinstance(error, Exit) or isinstance(error.code, str):
            raise
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise Exit(1, f"line {place.lineno} of {place.filename} called exit() before the work was done.") from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|can't allocate memory", str(error)):
            raise
        cure = "lower --buffer-size, --batch-size, --hidden-size or the number of workers or episodes"
        raise Exit(1, f"out of memory: {cure}. {' '.join(getattr(error, '__notes__', ()))}") from None


class PolicyError(Exit, ValueError):
    """A policy can't be loaded. Both `except Exception` and `except SystemExit` catch this."""

    def __str__(self) -> str:
        return self.message


@contextlib.contextmanager
def as_policy_error() -> Iterator[None]:
    try:
        yield
    except Exit as refusal:
        error = PolicyError(2)
        error.message = refusal.message
        raise error from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def say(text: str) -> None:
    try:
        tqdm.write(text)
        sys.stdout.flush()
    except BrokenPipeError:  # `head` has seen enough, or Ctrl-C ended a `tee`; the run and its exit code still count
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def require(args: Args, names: str, holds: Callable[[float], bool], wanted: str) -> None:
    for name in names.split():
        value = getattr(args, name)
        if value is not None and not (math.isfinite(value) and holds(value)):
            refuse(f"{flag(name)} must be {wanted}, not {value}.")


def require_memory(size: float, what: str, cure: str) -> None:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError):  # Slurm and containers set a lower limit on a control group
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        limits = [path.read_text() for part in [group, *group.parents] if (path := part / "memory.max").exists()]
        memory = min([memory, *(int(limit) for limit in limits if limit.strip().isdigit())])
    if size > memory:
        refuse(f"{what} needs {size / 1e9:,.1f} GB, and this process may have {memory / 1e9:,.1f} GB: {cure}.")


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def unread_masks(info: dict[str, Any]) -> list[str]:
    found = [key for key in info if re.search("(valid|legal|avail|allow).*(action|move)|action.*mask", str(key))]
    return [] if info.keys() & {"action_mask", "admissible_actions"} else found


def check_spaces(env: gym.Env) -> None:
    describe_space(env.observation_space)
    space = env.action_space
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.Box):
        refuse(f"the actions {space} are not supported: wrap them to be a Discrete, a MultiDiscrete or a Box.")
    if isinstance(space, gym.spaces.Box) and not (space.is_bounded() and space.dtype.kind == "f"):
        cure = "gymnasium.wrappers.TransformAction can offer such a Box, and round its actions"
        refuse(f"the actions {space} must be floats with finite bounds: {cure}.")
    (obs, info), cure = env.reset(seed=0), "Correct its observation_space, or what it returns."
    if unread := unread_masks(info):
        advice = 'have a wrapper copy it to "admissible_actions" (a list of actions) or "action_mask" (a flag for each)'
        print(f"warning: info[{unread[0]!r}] is not read. If it limits the actions, {advice}.", file=sys.stderr)
    space = env.observation_space
    if not isinstance(space, gym.spaces.Discrete):
        try:
            declared, given = gym.spaces.flatdim(space), flatten(space, obs).size
        except (IndexError, KeyError, TypeError, ValueError) as error:
            refuse(f"the environment's observation does not fit {space} ({type(error).__name__}: {error}). {cure}")
        if declared != given:
            refuse(f"the environment's observation has {declared:,} features declared, and {given:,} given. {cure}")


def has_large_features(args: Args, env: gym.Env) -> bool:
    """Whether a feature averages over 1,000 in a trial. Without --norm-obs, it would drown out the others."""
    policy, sizes = frozen(make_agent(args, env, torch.device("cpu")).policy), []

    def watched(obs: Any, info: dict[str, Any]) -> Any:
        sizes.append(abs(flatten(env.observation_space, obs)))
        return policy(obs, info)

    with watching_for_hangs():
        play(env, watched, episode_seed(env, args.seed, "trial", 0), 100)
    return bool(np.mean(sizes, axis=0, dtype=float).max() > 1_000)


def check_first_mask(policy: DiscretePolicy, env: gym.Env) -> None:
    try:
        policy.allowed(env.reset(seed=0)[1] if policy.action_mask else {})
    except RunError as error:
        refuse(f"{error}. Correct the environment, or give --no-action-mask.")


def check_video(env: gym.Env) -> None:
    try:
        importlib.import_module("moviepy")
        if not isinstance(env.render(), np.ndarray):
            raise ValueError('the environment draws no image; it needs render_mode="rgb_array"')
    except Exception as error:
        cure = "Videos need `pip install moviepy pygame-ce`, and MuJoCo without a screen `apt install libosmesa6`."
        refuse(f"--capture-video can't record: {error}\n{cure}")


def check_run_dir(folder: Path) -> None:
    files = [folder / name for name in ("checkpoint.pt", "config.json", "policy.pt", "certificate.json", *Run.LOGS)]
    if any(path.is_file() and path.stat().st_size for path in files):
        refuse(f"{folder} already holds a run: go on with it by --resume, or choose another --run-dir.")


def settings_of(args: Args) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(args).items() if name != "typed"}


# What the first release behaved by, for settings that its checkpoints and policies lack.
RELEASED: dict[str, Any] = dict(
    default_limit=False, clip_below=None, norm_obs=False, shrink_rewards=False, eval_frequency=0, eval_episodes=10,
    final_policy="last", stop_when_certified=False, n_step=1, layer_norm=False, norm_rewards=False, onednn=False,
    pb_explore=0.0,
)  # fmt: skip


FREE = "total_timesteps total_episodes pb_workers threads cuda track wandb_project_name wandb_entity".split()


def stored_settings(stored: dict[str, Any]) -> dict[str, Any]:
    known = settings_of(Args())
    if unknown := stored.keys() - known:
        refuse(f"this run has the setting {flag(min(unknown))}, and {SCRIPT} does not: use the script that started it.")
    return {name: value for name, value in RELEASED.items() if name in known} | stored


def resumed(args: Args) -> Args:
    """The settings of the run in `args.resume`, with the few changes that are allowed."""
    folder = Path(str(args.resume))
    content = read_torch(folder / "checkpoint.pt")
    if not isinstance(content.get("args"), dict) or "script" not in content:
        refuse(f"{args.resume}/checkpoint.pt is not a checkpoint of these scripts.")
    if content["script"] != ALGORITHM:
        refuse(f"{args.resume} is a run of {content['script']}.py: resume it with that script, or your copy of it.")
    if final := content["parts"].get("pac_bayes", {}).get("certificate"):
        found = {sha256_of(folder / name) for name in ("policy.pt", f"policy-{final['global_step']}.pt")} - {None}
        if found and final["policy_sha256"] not in found:
            refuse(f"{folder / 'policy.pt'} is not the file that was certified, as its hash differs: restore it.")
    saved = stored_settings(content["args"])
    saved.update(resume=args.resume, run_dir=args.resume)
    if saved["from_env_fn"] != args.from_env_fn:
        refuse(f"{args.resume} was started {'with' if saved['from_env_fn'] else 'without'} env_fn: resume it likewise.")
    defaults = settings_of(Args(env_kwargs={}))
    saved |= {name: min(saved[name], allowed_cores()) for name in ("threads", "pb_workers") if name in saved}
    for name, value in settings_of(args).items():
        settled_since = name == "preset" and (value, saved[name]) == ("auto", "fast")
        if (value != defaults[name] or name in args.typed) and value != saved.get(name) and not settled_since:
            if name not in FREE:
                cure = f"Only {', '.join(flag(name) for name in FREE if name in defaults)} may."
                refuse(f"{flag(name)} is {saved.get(name)} in this run, and can't change. {cure}")
            saved[name] = value
    return Args(**saved, typed=args.typed)


def as_plain(args: Args) -> Args:
    """The same settings as plain data, which is all that files hold."""
    plain: dict[str, Any] = {name: str(value) for name, value in vars(args).items() if isinstance(value, Path)}
    plain |= {name: value.item() for name, value in vars(args).items() if isinstance(value, np.generic)}
    try:
        text = args.env_kwargs if isinstance(args.env_kwargs, str) else json.dumps(args.env_kwargs)
        plain["env_kwargs"] = {**json.loads(text)}
        json.dumps(plain["env_kwargs"], allow_nan=False)
    except (TypeError, ValueError):
        refuse(f"""--env-kwargs must be a JSON object such as '{{"g": 9.8}}', not {args.env_kwargs}.""")
    return dataclasses.replace(args, **plain)


def needs_tests(args: Args) -> bool:
    return args.final_policy == "best" or getattr(args, "stop_when_certified", False)


def rows_for(args: Args, env: gym.Env) -> tuple[str, list[str]]:
    """The preset, and the rows of DEFAULTS that apply. `auto` is `fast` on the tasks that have a row for it."""
    kind, simulator, preset = kind_of(env), type(env.unwrapped), getattr(args, "preset", "")
    sepsis = "sepsis" if kind == "table" and simulator.__name__ == "ICUSepsisEnv" else ""
    task = simulator.__name__ if kind == "box" and simulator.__module__.startswith("gymnasium.") else ""
    if preset == "auto" and f"fast {task}" in DEFAULTS and not args.resume:
        preset = "fast"
    return preset, ["all", kind, sepsis, preset, *(f"{preset} {row}" for row in (kind, sepsis, task))]


def settled(args: Args, env: gym.Env, default_limit: bool) -> Args:
    """The settings with all that was left open filled in. From here on they are only read."""
    cores, spec, env_id = allowed_cores(), env.unwrapped.spec, args.env_id
    if args.from_env_fn and not args.resume and env_id == Args.env_id:
        env_id = spec.id if spec else type(env.unwrapped).__name__
    milliseconds = time.time_ns() // 10**6  # a sweep may start several runs of one seed within a second
    usual = {name: value.real for name, value in vars(args).items() if hasattr(value, "is_default")}
    defaults: dict[str, Any] = usual | dict(
        threads=min(max(cores // 2, 1), 4),
        pb_workers=min(cores, 8) if cores > 1 else 0,
        max_episode_steps=min(time_limits(env), default=None),
        shrink_rewards=True, norm_rewards=False, layer_norm=False,
        final_policy="last", eval_frequency=5_000,
    )  # fmt: skip
    preset, rows = rows_for(args, env)
    for row in rows:
        defaults |= DEFAULTS.get(row, {})
    if getattr(args, "alpha", None) is not None:
        defaults["alpha_decay"] = 1  # the user's alpha stays as given
    if preset == "paper" and getattr(args, "threshold", None) is not None and getattr(args, "action_mask", 0) is None:
        refuse("--preset paper ignores masks: for a verdict, give --action-mask or --no-action-mask.")
    if args.eval_frequency == 0:
        defaults["final_policy"] = "last"
    if getattr(args, "stop_when_certified", False):
        defaults["eval_frequency"] = 5_000
    elif (args.final_policy or defaults["final_policy"]) == "last":
        defaults["eval_frequency"] = 0
    run_dir = args.run_dir or "runs/" + file_name(f"{env_id}__{args.exp_name}__{args.seed}__{milliseconds}")
    chosen = {name: value for name, value in defaults.items() if name in usual or getattr(args, name, 0) is None}
    chosen |= {"preset": preset} if preset else {}
    return dataclasses.replace(args, **chosen, env_id=env_id, run_dir=run_dir, default_limit=default_limit)


@explained_failures()
def set_up(args: Args, env_fn: EnvFn | None) -> tuple[Args, gym.Env, EnvFn, torch.device]:
    """Settle and check every setting, open the environment and seed everything. Writes nothing."""
    args = as_plain(dataclasses.replace(args, from_env_fn=env_fn is not None))
    if args.resume:
        args = resumed(args)
    elif args.run_dir:
        check_run_dir(Path(args.run_dir))
    counts = "threads total_timesteps total_episodes max_episode_steps checkpoint_frequency log_frequency eval_episodes"
    require(args, counts, lambda x: x >= 1, "at least 1")
    require(
        args, "eval_frequency", lambda x: x >= needs_tests(args), "0 or more, and above 0 for flags that need tests"
    )
    require(args, "seed", lambda x: 0 <= x < 2**32, "from 0 to 4294967295")

    if args.capture_video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "osmesa" if ctypes.util.find_library("OSMesa") else "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    try:
        with watching_for_hangs():
            env, make_env, default_limit = training_env(args, env_fn)
    except Exception as error:
        if env_fn:
            raise
        flags = "--env-id, --env-kwargs and --capture-video" if args.capture_video else "--env-id and --env-kwargs"
        cure = "Install that module, or check --env-id" if isinstance(error, ModuleNotFoundError) else f"Check {flags}"
        refuse(f"can't make {args.env_id}: {type(error).__name__}: {error}\n{cure}.")
    check_spaces(env)
    args = settled(args, env, default_limit)
    args.check(env)
    if args.norm_obs is None:
        torch.manual_seed(args.seed)
        args = dataclasses.replace(args, norm_obs=kind_of(env) != "table" and has_large_features(args, env))
    if args.capture_video:
        check_video(env)
    if args.total_timesteps <= getattr(args, "learning_starts", 0):
        say("warning: the run ends before --learning-starts, so nothing will be learned.")

    random.seed(args.seed)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)
    torch.set_num_threads(args.threads)
    torch.backends.cudnn.deterministic = args.torch_deterministic
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator if accelerator and args.cuda and kind_of(env) != "table" else torch.device("cpu")
    return args, env, make_env, device


# --------------------------------------------------------------------------------------------------- run folder and W&B


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """Replace a file whole or not at all, whether the process is killed or the disk fills up."""
    draft = path.with_name(path.name + ".tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT} | content, indent=2, allow_nan=False).encode() + b"\n")


def write_torch(path: Path, content: dict[str, Any]) -> None:
    torch.save({"format": FORMAT} | content, data := io.BytesIO())
    write_bytes(path, data.getbuffer())


def read_torch(path: Path) -> dict[str, Any]:
    if not path.is_file():
        refuse(f"{path} does not exist: name the folder of a run, with all of its files.")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not compare the checksums
            if archive.testzip():
                raise ValueError
        content = torch.load(path, map_location="cpu", weights_only=True)  # never runs code from the file
        version = int(content["format"] if isinstance(content, dict) else "")
    except Exception:
        refuse(f"{path} is cut off, damaged or not written by these scripts: restore it from a copy.")
    if version > FORMAT:
        refuse(f"{path} has format {version}, and this script reads up to {FORMAT}: use a newer release.")
    return content


def sha256_of(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def append_line(path: Path, row: dict[str, Any]) -> None:
    line = json.dumps(row, allow_nan=False).encode() + b"\n"
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        if file.write(line) < len(line):
            file.truncate(size)
            raise OSError(f"no space left for {path}")


def prefixed(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    """A name that has a prefix of its own keeps that."""
    return {name if "/" in name else f"{prefix}/{name}": value for name, value in metrics.items()}


def as_number(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return torch.as_tensor(value).detach().float().mean().item()
    return value.item() if isinstance(value, np.generic) else value


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", text)


@functools.cache
def version_of(package: str) -> str:
    return importlib.metadata.version(package)


def versions() -> dict[str, str]:
    found = {"python": sys.version.split()[0]}
    for name in "torch", "gymnasium", "mujoco", "icu-sepsis", "numpy", "scipy":
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = version_of(name)
    return found


def state_of(part: Any) -> Any:
    if isinstance(part, np.random.Generator):
        return part.bit_generator.state
    return part if isinstance(part, Tensor | list | dict) else part.state_dict()


def restore(part: Any, state: Any) -> None:
    if isinstance(part, np.random.Generator):
        part.bit_generator.state = state
    elif isinstance(part, Tensor):
        part.detach().copy_(state.detach())
    elif isinstance(part, list):
        for item, saved in zip(part, state, strict=True):
            restore(item, saved)
    elif isinstance(part, dict):
        part.update(state)
    else:
        part.load_state_dict(state)


class Tracker:
    """Weights & Biases under --track. Once it has started, no failure of it stops training."""

    def __init__(self, args: Args, run_id: str) -> None:
        self.run: Any = None
        self.dir = Path(str(args.run_dir))
        self.videos = set(self.dir.glob("videos/*.mp4"))
        if not args.track:
            return
        try:
            self.wandb = importlib.import_module("wandb")
            self.run = self.wandb.init(
                project=args.wandb_project_name, entity=args.wandb_entity, name=self.dir.name,
                id=None if os.environ.get("WANDB_SWEEP_ID") else run_id, resume="allow",
                settings=self.wandb.Settings(init_timeout=30, finish_timeout=120),
            )  # fmt: skip
            self.run.config.update(settings_of(args), allow_val_change=True)
            self.run.define_metric("global_step")
            self.run.define_metric("*", step_metric="global_step")
        except Exception as error:
            cure = "Check the network and run `wandb login`, or set WANDB_MODE=offline, or leave out --track."
            refuse(f"Weights & Biases could not start: {str(error).partition(chr(10))[0]}\n{cure}")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            print(f"warning: tracking has stopped ({error}); metrics.jsonl still gets every row.", file=sys.stderr)
            self.run = None

    def log(self, row: dict[str, Any], latest_step: int) -> None:
        if self.run:
            with self.guarded():
                self.run.log(row)  # with step=, W&B would drop a cycle's late row
                if row["global_step"] < latest_step:
                    self.run.summary["global_step"] = latest_step
                self.log_videos(latest_step)

    def log_videos(self, step: int) -> None:
        for path in sorted(set(self.dir.glob("videos/*.mp4")) - self.videos):
            self.videos.add(path)
            self.run.log({"global_step": step, "videos": self.wandb.Video(str(path), format="mp4")})

    def publish(self, files: list[str], summary: dict[str, Any]) -> None:
        if self.run:
            with self.guarded():
                artifact = self.wandb.Artifact(f"{file_name(self.dir.name)[:100]}-{self.run.id}", type="model")
                for name in files:
                    artifact.add_file(str(self.dir / name))
                self.run.log_artifact(artifact)
                self.run.summary.update(summary)

    def close(self, step: int, failed: bool) -> None:
        if self.run:
            with self.guarded():
                self.log_videos(step)
                self.run.finish(exit_code=int(failed))


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only process that writes this folder. The lock has a file of its own: on SMB it would block our writes."""
    path = folder / ".lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = path.open("ab")
    except OSError as error:
        refuse(f"can't write to {folder} ({error.strerror}): choose another --run-dir.")
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(file.fileno()), path.stat()):  # its last holder has just removed it
                raise BlockingIOError
        except (BlockingIOError, PermissionError, FileNotFoundError):
            refuse(f"another process is writing to {folder}: stop it, or choose another --run-dir.")
        except OSError as error:
            refuse(f"can't lock {folder} ({error.strerror}): choose another --run-dir.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def catching_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                stack.callback(signal.signal, number, signal.signal(number, handler))
        with watching_for_hangs():
            yield


class Speedometer:
    """The speed and the time left: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, step: int, progress: float, earlier: tuple[int, float]) -> None:
        self.first_step, self.started, self.earlier = step, time.time(), earlier
        self.shown, self.pace_from = self.started, (self.started, step, progress)
        self.bar = tqdm(total=1.0, bar_format="{percentage:3.0f}%|{bar}| {desc}", disable=None, leave=False)

    def timed(self, step: int) -> tuple[int, float]:
        """Steps and seconds so far, with those before a resume."""
        return self.earlier[0] + step - self.first_step, self.earlier[1] + time.time() - self.started

    def show(self, step: int, progress: float, recent_return: float, warming_up: bool) -> None:
        now, (then, first, start) = time.time(), self.pace_from
        if warming_up:  # that trains nothing, so its pace is no guide to the time left
            self.pace_from = now, step, progress
        if now - self.shown > (20 if self.bar.disable else 1) and progress > start:
            left = tqdm.format_interval((1 - progress) * (now - then) / (progress - start))
            recent = "" if math.isnan(recent_return) else f", recent return {recent_return:,.4g}"
            text = f"step {step:,}, {(step - first) / (now - then):,.0f} steps/s{recent}, {left} left"
            self.shown = now
            if self.bar.disable:
                say(f"{progress:4.0%} {text}")
            else:
                self.bar.n = progress
                self.bar.set_description_str(text)


# ---------------------------------------------------------------------------------------------------------- checkpoints


def outline(net: nn.Module) -> str:
    """A network's layers, and the names that its own `forward` methods use: enough to notice most edits."""
    own = [type(layer) for layer in net.modules() if not type(layer).__module__.startswith("torch.")]
    return repr(net) + repr([sorted(inspect.unwrap(kind.forward).__code__.co_names) for kind in own])


def write_checkpoint(run: "Run") -> None:
    run.check_finite()
    logs = [run.dir / name for name in run.LOGS if (run.dir / name).exists()]
    for path in logs:  # a checkpoint must not be ahead of its rows after a power cut
        with path.open("rb") as file:
            os.fsync(file.fileno())
    losses = {name: torch.as_tensor(value).detach() for name, value in run.agent.losses.items()}
    content: dict[str, Any] = dict(
        script=ALGORITHM,
        file=SCRIPT,
        wrappers=run.wrappers,
        args=settings_of(run.args),
        run={name: getattr(run, name) for name in run.SAVED},
        parts={name: state_of(part) for name, part in run.parts.items()} | {"losses": losses},
        outlines={name: outline(part) for name, part in run.parts.items() if isinstance(part, nn.Module)},
        torch_rng=torch.get_rng_state(),
        log_sizes={path.name: path.stat().st_size for path in logs},
        replay=run.buffer.save(run.dir / "replay") if run.buffer else [],
    )
    write_torch(run.dir / "checkpoint.pt", content)
    needed = {f"{start}-{end}.pt" for start, end in content["replay"]}
    for path in run.dir.glob("replay/[0-9]*-[0-9]*.pt*"):
        if path.name not in needed:
            path.unlink()


def read_checkpoint(run: "Run") -> dict[str, int]:
    """Take up the checkpoint. Returns the sizes that the logs had then."""
    content = read_torch(run.dir / "checkpoint.pt")
    if own_wrappers(content["wrappers"]) != own_wrappers(run.wrappers):
        refuse(f"this run's environment had the wrappers {content['wrappers']}, and they can't change.")
    vars(run).update({name: value for name, value in content["run"].items() if name in run.SAVED})
    edited = [
        name for name, was in content.get("outlines", {}).items() if outline(run.parts.get(name, nn.Module())) != was
    ]
    try:
        for name, part in run.parts.items():
            restore(part, content["parts"][name])
        name = "replay buffer"
        if run.buffer:
            run.buffer.load(run.dir / "replay", content["replay"])
    except (KeyError, RuntimeError, ValueError):
        cause = f"the networks or the environment were edited since {content.get('file', ALGORITHM)} saved it"
        refuse(f"the checkpoint in {run.dir} does not fit the {name} of {SCRIPT}: {cause}.")
    if edited:
        say(f"warning: {SCRIPT}'s networks ({', '.join(edited)}) were edited since, and go on from the saved weights.")
    torch.manual_seed(seed_for(run.args.seed, "resume", run.step))  # an accelerator's stream starts anew
    torch.set_rng_state(content["torch_rng"])
    done, new, old = dict(total_timesteps=run.step, total_episodes=run.episodes), vars(run.args), content["args"]
    for name, count in done.items() if any(new[name] != old[name] for name in done) else ():
        if new[name] and (count > new[name] or count == new[name] == old[name]):
            refuse(f"the run has reached {count:,} for {flag(name)}, and can't be made shorter: give more.")
    return content["log_sizes"]


# ----------------------------------------------------------------------------------------------------- the saved policy


def first_observations(env: gym.Env, seed: int) -> list[Any]:
    """A few observations to save with the policy. Through flatten and back, they are copies in the space's types."""
    space = env.observation_space
    with keeping_random_state():
        starts = (env.reset(seed=episode_seed(env, seed, "probe", i))[0] for i in range(8))
        return [gym.spaces.unflatten(space, np.array(gym.spaces.flatten(space, obs))) for obs in starts]


def policy_content(run: "Run", policy: Any, env: gym.Env) -> dict[str, Any]:
    """All of a policy.pt. It calls nothing of the environment, which may have failed by now."""
    args, policy, space = run.args, frozen(policy), env.observation_space
    by_method = policy.action_mask and any(isinstance(layer, MaskInInfo) for layer in wrappers(env))
    seen = [policy.observe(obs, {}) for obs in run.probes]
    content = dict(
        kind="deterministic", script=SCRIPT, global_step=run.step,
        lowest_return=run.worst_episode[0] if run.worst_episode[1] else None,
        layers=[type(layer).__name__ for layer in list(policy.net.children()) or [policy.net]],
        scaling=policy.scaling, action_mask=policy.action_mask,
        mask_source="method" if by_method else policy.mask_source,
        observation_space=describe_space(space), action_space=describe_space(env.action_space),
        env_id=args.env_id, env_kwargs=args.env_kwargs, max_episode_steps=args.max_episode_steps,
        default_limit=args.default_limit, wrappers=wrapper_names(env), from_env_fn=args.from_env_fn,
        settings={name: value for name, value in settings_of(args).items() if name not in [*FREE, "run_dir", "resume"]},
        probes=dict(
            observations=space.to_jsonable(run.probes),
            outputs=[policy.outputs(features).tolist() for features, _ in seen],
            actions=[np.asarray(policy.decide(*each)).tolist() for each in seen],
        ),
    )  # fmt: skip
    content = json.loads(json.dumps(content, default=np.ndarray.tolist))  # plain data, and the same bytes each time
    return content | {"weights": {name: weight.clone() for name, weight in policy.net.state_dict().items()}}


def write_policy(folder: Path, content: dict[str, Any], resumed_at: int) -> None:
    """Write policy.pt. An earlier one stays if it has these very weights, and is otherwise set aside."""
    if (path := folder / "policy.pt").exists():
        earlier: dict[str, Any] = {}
        with contextlib.suppress(SystemExit), contextlib.redirect_stderr(io.StringIO()):
            earlier = read_torch(path)
        old, new = earlier.get("weights", {}), content["weights"]
        if old.keys() == new.keys() and all(torch.equal(old[name], new[name]) for name in new):
            return
        set_aside(folder, earlier.get("global_step", resumed_at))
    write_torch(path, content)


def set_aside(folder: Path, step: int) -> None:
    """Put the step into the names of policy.pt and of the certificates about it, so that none lies beside another."""
    sha, paths = str(sha256_of(folder / "policy.pt")), []
    for path in sorted(folder.glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if json.loads(path.read_bytes())["policy_sha256"] == sha and not path.stem.endswith(f"-{step}"):
                paths.append(path)
    for path in [*paths, folder / "policy.pt"]:
        kept = path.with_stem(f"{path.stem}-{step}")
        kept = path.rename(kept.with_stem(f"{path.stem}-{sha[:8]}-{step}") if kept.exists() else kept)
        say(f"note: the earlier {path.name} is now {kept.name}.")


def load_policy(path: str | Path) -> Callable[[Any, dict[str, Any]], Any]:
    """`policy(obs, info) -> action` from a run folder or a policy.pt, built with this file's own networks."""
    path = Path(path, "policy.pt") if Path(path).is_dir() else Path(path)
    with as_policy_error(), keeping_random_state():
        saved = read_torch(path)
        try:
            spaces: Any = gym.Env()
            spaces.observation_space = build_space(saved["observation_space"])
            spaces.action_space = build_space(saved["action_space"])
            observations = spaces.observation_space.from_jsonable(saved["probes"]["observations"])
            spaces.reset = lambda seed: (observations[0], {})
            width = next(len(weight) for weight in saved["weights"].values() if weight.ndim == 2)
            shown = dict(hidden_size=width, norm_obs="Normalize" in saved["layers"], action_mask=saved["action_mask"])
            settings = saved.get("settings") or {name: value for name, value in shown.items() if hasattr(Args, name)}
            args = settled(Args(**stored_settings(settings)), spaces, False)
            policy = frozen(make_agent(args, spaces, torch.device("cpu")).policy)
            policy.net.load_state_dict(saved["weights"])
            policy.mask_source, expected = saved.get("mask_source", "info"), np.array(saved["probes"]["outputs"])
            outputs = [policy.outputs(policy.observe(obs, {})[0]) for obs in observations]
            if not np.allclose(outputs, expected, rtol=1e-4, atol=1e-4 * abs(expected).max()):  # CPUs round apart
                raise ValueError("its outputs differ from those saved with it")
        except Exception as error:
            fault = " ".join(str(error).split())[:300]
            refuse(f"{path} does not fit the networks of {SCRIPT} ({fault}): load it with the script that saved it.")
    return policy


class Tests(TypedDict):
    """What --eval-frequency adds to a checkpoint."""

    step: int  # of the last test
    returns: list[float]
    best_step: int
    best_return: float
    best_weights: dict[str, Tensor]


def evaluate(run: "Run") -> None:
    """Test the deterministic policy, on seeds that nothing else uses, and keep it if it is the best so far."""
    args, tests, policy, env = run.args, run.tests, frozen(run.agent.policy), SeedsEverything(run.test_env)
    seeds = [episode_seed(env, args.seed, "eval", run.step, i) for i in range(args.eval_episodes)]
    with keeping_random_state():
        tests["step"], tests["returns"] = (
            run.step,
            [sum(play(env, policy, seed, args.max_episode_steps)) for seed in seeds],
        )
    run.worst_episode = min(run.worst_episode, (min(tests["returns"]), run.step))
    run.log({"eval/mean_return": (mean := float(np.mean(tests["returns"])))})
    if mean >= tests["best_return"]:
        tests["best_step"], tests["best_return"], tests["best_weights"] = run.step, mean, policy.net.state_dict()
        write_torch(run.dir / "best_policy.pt", policy_content(run, policy, run.plain_env))


# -------------------------------------------------------------------------------------------------------------- the run


class Run:
    """Where training stands, and its rows of metrics. It ties together the run folder's pieces above."""

    LOGS = ("metrics.jsonl", "certificates.jsonl")
    SAVED = ("step", "episodes", "lengths", "window", "extras", "last_row", "recent_return", "worst_episode",
             "reward_unit", "timed", "id")  # fmt: skip

    def __init__(self, args: Args, env: gym.Env, agent: Any, buffer: Any = None, **parts: Any) -> None:
        self.args, self.env, self.agent, self.buffer = args, env, agent, buffer
        self.dir, self.parts = Path(str(args.run_dir)), agent.parts() | parts | {"losses": agent.losses}
        self.plain_env, self.test_env, self.wrappers = env, env, wrapper_names(env)  # without the video recorder
        self.tests = Tests(step=0, returns=[], best_step=0, best_return=-math.inf, best_weights={})
        self.parts |= {"tests": self.tests} if args.eval_frequency else {}
        self.between_episodes: Callable[[Run], None] = lambda run: None  # it may set `stopped`, to end training early
        self.step = self.episodes = self.last_row = self.saved_step = self.signal = 0
        self.lengths = (args.total_timesteps, args.total_episodes)  # of the schedules, however long the run is made
        self.window: list[tuple[float, int]] = []  # returns and lengths that are in no row yet
        self.extras: dict[str, list[float]] = {}  # and those episodes' costs and successes
        self.timed = (0, 0.0)  # the steps and seconds behind charts/SPS, at the last row
        self.worst_episode = (math.inf, 0)  # its return, and the step at which it ended
        self.reward_unit, self.signalled = 1.0, 0.0  # see --shrink-rewards, and `on_signal`
        self.in_episode, self.stopped, self.recent_return, self.id = False, False, math.nan, uuid.uuid4().hex[:12]

    def __enter__(self) -> Self:
        with explained_failures(), contextlib.ExitStack() as stack:
            self.probes, log_sizes = first_observations(self.env, self.args.seed), {}
            if self.args.resume:
                self.lock(stack)
                log_sizes = self.load()
            self.tracker = Tracker(self.args, self.id)
            self.id = str(self.tracker.run.id) if self.tracker.run else self.id  # a sweep's agent chooses its own
            stack.push(lambda kind, error, trace: self.tracker.close(self.step, failed=kind is not None))
            stack.callback(lambda: self.env.close())
            if not self.args.resume:
                self.lock(stack)
                check_run_dir(self.dir)  # another process may have been quicker
            for name in self.LOGS:  # rows written after the checkpoint will be written again
                if (path := self.dir / name).exists():
                    os.truncate(path, min(path.stat().st_size, log_sizes.get(name, 0)))
            stack.enter_context(catching_signals(self.on_signal))
            try:
                (self.dir / self.LOGS[0]).touch()
                self.checkpoint()
                write_json(
                    self.dir / "config.json", settings_of(self.args) | {"script": SCRIPT, "versions": versions()}
                )
            except OSError as error:
                raise SystemExit(f"error: can't write to {self.dir}: {error}.") from None
            if self.args.capture_video:
                folder, prefix = str(self.dir / "videos"), f"from-step-{self.step}"
                self.env = gym.wrappers.RecordVideo(self.env, folder, name_prefix=prefix)
            preset = f" with --preset {name}" if (name := getattr(self.args, "preset", "auto")) != "auto" else ""
            say(f"{SCRIPT} on {self.args.env_id}{preset}, from step {self.step:,}, in {self.dir}")
            self.meter = Speedometer(self.step, self.progress(), self.timed)
            stack.enter_context(self.meter.bar)
            self.cleanup = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        with explained_failures():
            self.cleanup.__exit__(kind, error, trace)
            advice = f"The last good checkpoint, of step {self.saved_step:,}, stays in {self.dir}."
            if isinstance(error, RunError | OSError):
                raise Exit(1, f"at step {self.step:,}, {error}.\n{advice}") from None
            if error:
                error.add_note(f"The run failed at step {self.step:,}. {advice}")
                raise error

    def progress(self, lengths: tuple[int, int | None] | None = None) -> float:
        steps, episodes = lengths or (self.args.total_timesteps, self.args.total_episodes)
        return min(1.0, max(self.step / steps, self.episodes / episodes if episodes else 0))

    def schedule(self) -> float:
        return self.progress(self.lengths)

    def log(self, metrics: dict[str, Any], step: int | None = None) -> None:
        """Write a row. A value is a number, or a tensor whose mean is wanted."""
        row = {"global_step": self.step if step is None else step} | {name: as_number(x) for name, x in metrics.items()}
        if broken := [name for name, value in row.items() if value is not None and not math.isfinite(value)]:
            raise RunError(f"training has diverged: {broken[0]} is {row[broken[0]]}")
        append_line(self.dir / self.LOGS[0], row)
        self.tracker.log(row, self.step)

    def log_losses(self, losses: dict[str, Any]) -> None:
        steps, seconds = self.timed = self.meter.timed(self.step)
        self.log({"charts/SPS": round(steps / seconds)} | prefixed("losses", losses))
        self.meter.show(self.step, self.progress(), self.recent_return, warming_up=not losses)

    def take_in(self, reward: Any, info: dict[str, Any], extras: dict[str, float]) -> float:
        """A step's reward as a number. The episode's `extras` get the sum of its costs, and its last is_success."""
        reward = finite_reward(reward)
        if abs(reward) > max(1_000, 10 * self.reward_unit) and self.args.shrink_rewards:
            self.reward_unit = 10.0 ** math.floor(math.log10(abs(reward)))
        extras.pop("is_success", None)
        for name in "cost", "is_success":
            if name in info and isinstance(info[name], int | float | np.number | np.bool) and np.isfinite(info[name]):
                extras[name] = extras.get(name, 0) + float(info[name])
        return reward

    def end_episode(self, episode_return: float, length: int, extras: dict[str, float] | None = None) -> None:
        self.episodes += 1
        for name, value in (({"cost": 0.0} if "cost" in self.extras else {}) | (extras or {})).items():
            self.extras.setdefault(name, []).append(value)
        self.window.append((episode_return, length))
        self.worst_episode = min(self.worst_episode, (episode_return, self.step))
        if self.step - self.last_row >= self.args.log_frequency:
            self.log_episodes()

    def log_episodes(self) -> None:
        self.recent_return, length = np.mean(self.window, axis=0).tolist()
        charts = dict(episodic_return=self.recent_return, episodic_length=length, episodes=self.episodes)
        self.log(prefixed("charts", charts | {name: np.mean(seen) for name, seen in self.extras.items() if seen}))
        self.window, self.extras, self.last_row = [], {name: [] for name in self.extras}, self.step

    def end_training(self) -> None:
        self.meter.bar.close()
        if self.window:
            self.log_episodes()
        if self.args.eval_frequency and self.tests["step"] != self.step:
            evaluate(self)
        self.checkpoint()

    def on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGTERM and time.monotonic() < self.signalled + 5:
            return  # one request that came by two ways, from Slurm and from the job's script
        if self.signal:
            os._exit(128 + number)
        self.signal, self.signalled = number, time.monotonic()
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping at the next checkpoint; a second signal leaves at once.\n")

    def pause(self) -> None:
        """Between episodes, where a run can be taken up again exactly."""
        if (every := self.args.eval_frequency) and self.step // every > self.tests["step"] // every:
            evaluate(self)
        self.between_episodes(self)
        if self.signal:
            self.leave()
        if self.step // self.args.checkpoint_frequency > self.saved_step // self.args.checkpoint_frequency:
            self.checkpoint()

    def leave(self) -> NoReturn:
        self.checkpoint()
        say(f"Stopped at step {self.step:,}. To go on: {resume_command(self.args)}")
        raise Exit(128 + self.signal)

    def check_finite(self) -> None:
        nets = [part for part in self.parts.values() if isinstance(part, nn.Module)]
        values = [*self.agent.losses.values(), *(weight for net in nets for weight in net.parameters())]
        if not all(torch.as_tensor(value).isfinite().all() for value in values):
            raise RunError("training has diverged: a loss or a weight is NaN or infinite")

    def say(self, text: str) -> None:
        say(text)

    def lock(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(locked(self.dir))

    def checkpoint(self) -> None:
        write_checkpoint(self)
        self.saved_step = self.step

    def load(self) -> dict[str, int]:
        return read_checkpoint(self)

    def save_policy(self, env: gym.Env) -> None:
        policy, best = frozen(self.agent.policy), self.args.final_policy == "best" and self.progress() == 1
        if best:
            policy.net.load_state_dict(self.tests["best_weights"])
            say(f"the best policy is that of step {self.tests['best_step']:,}")
        write_policy(self.dir, policy_content(self, policy, env), self.meter.first_step)


def resume_command(args: Args) -> str:
    if not args.typed:
        return f"main(Args(resume={args.run_dir!r}){', env_fn' if args.from_env_fn else ''})"
    program = [sys.argv[0]] if Path(sys.argv[0]).suffix != ".py" else ["python", sys.argv[0]]
    return shlex.join([*program, "--resume", str(args.run_dir)])


def hand_over(run: Run, make_env: EnvFn) -> int:
    run.end_training()
    run.save_policy(run.plain_env)
    run.tracker.publish(["policy.pt"], {})
    say(f"The policy is in {run.dir / 'policy.pt'}; `certify.py policy` can test it for a certificate.")
    return 0


def in_our_words(words: list[str]) -> list[str]:
    """A command line as CleanRL or a W&B sweep writes it: with --flag=True, --save-model or --num-envs 1."""
    fields = {field.name: field.type for field in dataclasses.fields(Args)} | {"save_model": bool}
    ours, rest = [], list(words)
    while rest:
        word = rest.pop(0)
        name, equals, value = word.removeprefix("--").partition("=")
        name = name.replace("-", "_") if word.startswith("--") else ""
        if fields.get(name) in (bool, Auto[bool]):
            value = rest.pop(0) if not equals and rest and rest[0].lower() in ("true", "false") else value
            word = {"true": flag(name), "false": flag(f"no_{name}")}.get(value.lower(), word)
        if name == "num_envs" and name not in fields:
            if (value if equals else rest and rest.pop(0)) != "1":
                refuse(f"{SCRIPT} plays one environment: leave out --num-envs, or use ppo_baseline.py.")
        elif name.removeprefix("no_") != "save_model":  # the policy is always saved
            ours.append(word)
    return ours


def cli() -> NoReturn:
    words = in_our_words(sys.argv[1:])
    args = tyro.cli(Args, args=words)
    names = (word[2:].partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
    args.typed = ("cli", *(name.removeprefix("no_") for name in names))
    try:
        with explained_failures():
            code = main(args)
    except KeyboardInterrupt:  # before training began
        code = 130
    sys.exit(code)


if __name__ == "__main__":
    cli()
